"""Drives the engine, its output processors and the paged scheduler against a simulated model."""

import cProfile
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.backends.engine.blocks import SlidingWindow
from rowmill.backends.engine.drafts import Speculation
from rowmill.backends.engine.loop import EngineCore
from rowmill.backends.engine.scheduler import PagedScheduler
from rowmill.backends.engine.scheduler_config import SchedulerConfig
from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.output_processors.images import ImageOutputProcessor
from rowmill.backends.output_processors.scoring import ScoringProcessor
from rowmill.backends.types.batch import ForwardBatch
from rowmill.backends.types.outputs import SampledTokens
from rowmill.backends.types.prompts import PromptImage
from rowmill.backends.types.requests import GenerateRequest, Passage, RequestGroup, Sample, SamplingParams, ScoreRequest
from rowmill.backends.types.results import Failure
from rowmill.backends.types.sequence import Window
from tests.support.marks import slow
from tests.support.simulated_model import EOS, SimulatedModel, logprob, next_token

STEMS = [[], [1] * 16, [1] * 21, [1] * 21 + [2] * 30]
endings = st.lists(st.integers(1, 2), min_size=1, max_size=20)
texts = st.builds(list.__add__, st.sampled_from(STEMS), endings)
_plain_configs = st.builds(
    SchedulerConfig,
    num_blocks=st.sampled_from([1, 6, 9, 14, 200]),
    block_size=st.sampled_from([4, 16]),
    max_rows=st.sampled_from([1, 3, 64]),
    max_tokens=st.sampled_from([2, 19, 999]),
    prefix_sharing=st.booleans(),
    mix_groups=st.booleans(),
    spare_blocks=st.sampled_from([None, 0]),
    backlog=st.sampled_from([0, 9]),
    speculation=st.sampled_from([None, Speculation(8, 2), Speculation(128, 0)]),
)
MODELS = [
    {},
    {"window": Window(5, 7, 2, "keys")},
    {"window": Window(4, 6, 1, "tokens"), "page_groups": 2},
    {"page_groups": 3, "sliding": SlidingWindow(9, 2)},
    {"page_groups": 2, "sliding": SlidingWindow(4, 1), "long_above": 30},
    {"long_above": 24},
    *({"num_states": slots} for slots in (2, 5, 40)),
]
configs = st.builds(lambda config, model: replace(config, **model), _plain_configs, st.sampled_from(MODELS))
ROOMY = SchedulerConfig(999, 16, 64, 999)


def sweep(num_examples, *strategies):
    """Make a test of a property: a quick one with an eighth of the examples, and a slow one with all."""

    def decorate(check):
        @pytest.mark.parametrize("max_examples", [num_examples // 8, slow(num_examples)])
        def test(max_examples):
            settings(max_examples=max_examples)(given(*strategies)(check))()

        return test

    return decorate


def in_groups(rows):
    return st.lists(st.lists(rows, min_size=1, max_size=6), min_size=1, max_size=3)


def sometimes(seed):
    """Memory runs out now and then, in any step that could be smaller."""
    generator = random.Random(seed)
    return lambda place, batch: bool(seed) and batch.num_tokens > 1 and generator.random() < 0.04


def run(config, processor, groups, plan_ahead, **faults):
    model, results = SimulatedModel(config, **faults), {}
    scheduler = PagedScheduler(config, model.reserve)
    reports = EngineCore(scheduler, model, processor, plan_ahead).run(RequestGroup(*each) for each in enumerate(groups))
    for step, report in enumerate(reports):
        assert step < 50_000, "the engine makes no progress"
        for _, result in report.results:
            assert results.setdefault(result.key, result) is result
    assert scheduler.block_manager.held == len(scheduler.sequences) == 0
    assert all(len(batch.spans) <= config.max_rows and batch.num_tokens <= config.max_tokens for batch in model.batches)
    return results, model.batches


def generate(groups, config=ROOMY, plan_ahead=False, ignore_eos=True, stored=lambda *_: ((), False), **faults):
    """A row is a prompt, its new tokens and its samples. From those and a seed, `stored` gives a sample's draft."""

    def request(name, prompt, new, samples):
        sample_list = tuple(Sample(f"{name}.{seed}", 1.0, seed, *stored(prompt, new, seed)) for seed in range(samples))
        return GenerateRequest(tuple(prompt), SamplingParams(new, ignore_eos=ignore_eos), sample_list)

    requests = [[request(f"{g}.{r}", *row) for r, row in enumerate(group)] for g, group in enumerate(groups)]
    return run(
        config, GenerationProcessor(None, 10, frozenset([EOS]), fork_at_once=plan_ahead), requests, plan_ahead, **faults
    )


def seen(tokens, window):
    return window.view(np.array(tokens), window.dropped_at(len(tokens) - 1)).tolist() if window else tokens


def alone(prompt, new, seed, window=None, ends=(EOS,)):
    tokens, logprobs = [], []
    while len(tokens) < new and not set(ends) & set(tokens):
        text = seen(prompt + tokens, window)
        tokens.append(next_token(text, seed))
        logprobs.append(logprob(text, tokens[-1]))
    return tokens, logprobs


@sweep(
    400,
    in_groups(st.tuples(texts, st.integers(1, 25), st.integers(1, 3))),
    configs,
    st.booleans(),
    st.integers(0, 2),
    st.sampled_from([None, 0, 0.1, 1]),
    st.booleans(),
)
def test_every_sample_gets_what_it_would_get_alone(groups, config, plan_ahead, faults, damage, replay):
    """With no stored output, a right one, one with some wrong tokens, and a random one."""
    generator = random.Random(0)

    def stored(prompt, new, seed):
        right = [] if damage is None else alone(prompt, new + 3, seed, config.window, ends=())[0]
        return [generator.choice([1, 2, 77]) if generator.random() < damage else token for token in right], replay

    results, _ = generate(groups, config, plan_ahead, False, stored, fails=sometimes(faults))
    for g, group in enumerate(groups):
        for r, (prompt, new, samples) in enumerate(group):
            for seed in range(samples):
                result = results.pop(f"{g}.{r}.{seed}")
                assert (result.token_ids, result.token_logprobs) == alone(prompt, new, seed, config.window)
    assert not results


@sweep(
    200,
    in_groups(st.tuples(texts, st.lists(endings, min_size=1, max_size=3))),
    configs,
    st.booleans(),
    st.integers(0, 2),
)
def test_every_passage_is_scored_as_it_would_be_alone(groups, config, plan_ahead, faults):
    requests = [
        [
            ScoreRequest(f"{g}.{r}", tuple(Passage((*text, *end), len(end)) for end in ends))
            for r, (text, ends) in enumerate(group)
        ]
        for g, group in enumerate(groups)
    ]
    results, _ = run(config, ScoringProcessor(None, None), requests, plan_ahead, fails=sometimes(faults))
    for request in (request for group in requests for request in group):
        assert results[request.key].token_logprobs == [
            [logprob(seen(list(each.tokens[:at]), config.window), each.tokens[at]) for at in range(-each.scored, 0)]
            for each in request.passages
        ]


IMAGES = [PromptImage(b"", name, length) for name, length in (("a", 7), ("b", 18))]
pieces = st.lists(st.one_of(st.sampled_from([image.tokens for image in IMAGES]), texts), min_size=1, max_size=3)


@sweep(150, in_groups(pieces), _plain_configs, st.sampled_from([MODELS[0], MODELS[3]]), st.booleans())
def test_an_image_whose_tokens_see_one_another_is_computed_in_one_step(groups, config, model, plan_ahead):
    config, conditions = (
        replace(config, max_tokens=max(18, config.max_tokens), **model),
        {i.tokens[0]: i for i in IMAGES},
    )
    prompts = {
        f"{g}.{r}": [t for piece in row for t in (*piece, 3)]
        for g, rows in enumerate(groups)
        for r, row in enumerate(rows)
    }
    requests = [
        [
            GenerateRequest(tuple(prompts[key]), SamplingParams(2), (Sample(key, 1.0, 0),), conditions=conditions)
            for key in (f"{g}.{r}" for r in range(len(rows)))
        ]
        for g, rows in enumerate(groups)
    ]
    processor = ImageOutputProcessor(
        GenerationProcessor(None, 10, frozenset()), True, lambda image: np.zeros((image.length, 1))
    )
    results, batches = run(config, processor, requests, plan_ahead)
    for key, prompt in prompts.items():
        assert results[key].token_ids[0] == next_token([token * (token < 10) for token in prompt], 0)
    for sequence, start, stop, _ in (span for batch in batches for span in batch.spans if span.sequence.images):
        assert not (sequence.images.run_around(start) or sequence.images.run_around(stop))


def tokens_computed(*arguments, **options):
    return sum(batch.num_tokens for batch in generate(*arguments, **options)[1])


def test_a_shared_prefix_is_computed_once_across_groups():
    prefix = list(range(10, 74))
    assert tokens_computed([[([*prefix, last], 1, 1) for last in lasts] for lasts in ((1, 2, 3), (4, 5))]) == 64 + 5


def test_samples_share_one_prefill_even_without_prefix_sharing():
    apart = SchedulerConfig(100, 16, 64, 999, prefix_sharing=False)
    assert tokens_computed([[(list(range(37)), 2, 8)]], apart, plan_ahead=True) == 37 + 8


@pytest.mark.parametrize("plan_ahead", [False, True])
def test_a_recurrent_model_computes_a_shared_prefix_once_and_its_samples_share_a_prefill(plan_ahead):
    prefix, config = list(range(10, 81)), replace(ROOMY, num_states=40)
    assert tokens_computed([[([*prefix, last, 1], 1, 1) for last in range(5)]], config, plan_ahead) == 71 + 5 * 2
    assert tokens_computed([[(prefix, 2, 8)]], config, plan_ahead) <= 71 + 8


@pytest.mark.slow
def test_a_sliding_layer_holds_only_its_window():
    """Five layers in six slide, so twelve long rows run together in a cache that holds three of them whole."""
    rows, config = [[([n] * 20, 600, 1) for n in range(12)]], SchedulerConfig(3 * 40 + 20, 16, 64, 16, page_groups=6)
    whole, sliding = (generate(rows, replace(config, sliding=each))[1] for each in (None, SlidingWindow(32, 5)))
    assert len(sliding) < 640 and len(whole) > 2 * len(sliding)
    assert sum(batch.num_tokens for batch in sliding) == 12 * 619


def test_planning_ahead_wastes_no_step_on_a_row_that_runs_to_its_length():
    assert [batch.num_tokens for batch in generate([[([1] * 5, 4, 1), ([2] * 7, 3, 1)]], plan_ahead=True)[1]] == [
        12,
        2,
        2,
        1,
    ]


def test_planning_ahead_gives_the_device_its_next_step_before_it_waits_for_the_last(monkeypatch):
    events, draw = [], SimulatedModel.draw

    def noted(self, draws):
        pending = draw(self, draws)
        return lambda: events.append("wait") or pending()

    monkeypatch.setattr(SimulatedModel, "draw", noted)
    generate([[([1], 3, 1)]], plan_ahead=True, fails=lambda place, batch: events.append(place))
    assert events == ["forward", "logits", *["forward", "wait", "logits"] * 2, "wait"]


class InstantModel:
    def forward(self, batch):
        ForwardBatch.of(batch, 64)
        return self

    def draw(self, draws):
        tokens = 1000 + draws.counters[:, 1].astype(np.int64)  # None has come before.
        return lambda: SampledTokens(tokens, np.zeros(len(tokens), np.float32))


@pytest.mark.parametrize("plan_ahead", [False, True])
def test_a_decoding_step_makes_as_many_calls_for_a_thousand_rows_as_for_two(plan_ahead):
    def calls(rows):
        params = SamplingParams(40, presence_penalty=0.5, stop_token_ids=(99,))
        requests = [GenerateRequest((row, 1), params, (Sample(str(row), 1.0, row),)) for row in range(rows)]
        scheduler = PagedScheduler(
            SchedulerConfig(2000, 64, 1024, 8192, speculation=Speculation(9999, 2)), lambda blocks: None
        )
        processor = GenerationProcessor(None, 2000, frozenset([98]))
        steps = EngineCore(scheduler, InstantModel(), processor, plan_ahead).run([RequestGroup(0, requests)])
        list(zip(range(5), steps, strict=False))
        with cProfile.Profile() as profile:
            counters = [next(steps).counters for _ in range(10)]
        assert {each["tokens_generated"] for each in counters} == {rows}
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) < 1.05 * calls(2)


def started(scheduler):
    names = []
    while not scheduler.idle:
        (span,) = scheduler.schedule().spans
        names.append(span.sequence.work)
        scheduler.release(span.sequence)
    return names


def test_the_longest_rows_start_first_and_rows_with_a_common_prefix_stay_together():
    prompts = {"short": [1] * 20, "twin": [2] * 32 + [1], "middle": [3] * 20, "long": [2] * 32 + [2]}
    new_tokens = {"short": 2, "twin": 1, "middle": 5, "long": 9}
    scheduler = PagedScheduler(SchedulerConfig(99, 16, 1, 999), SimulatedModel(ROOMY).reserve)
    add = scheduler.sequences.add
    scheduler.add([add(0, each, len(each), len(each) + new_tokens[name], work=name) for name, each in prompts.items()])
    scheduler.add([add(1, [4] * 20, 20, 99, work="later"), add(1, [3] * 21, 21, 22, work="later, like middle")])
    assert started(scheduler) == ["long", "twin", "middle", "later, like middle", "short", "later"]


@pytest.mark.parametrize("plan_ahead", [False, True])
def test_rows_after_one_that_ran_out_of_memory_get_the_whole_budget_again(plan_ahead):
    later = [([3, n, *[1] * 20], 3, 1) for n in range(192)]
    results, batches = generate(
        [[([2] * 90, 3, 1)], later],
        SchedulerConfig(999, 16, 64, 768),
        plan_ahead,
        fails=lambda place, batch: any(span.stop > 40 for span in batch.spans),
    )
    assert [key for key, result in results.items() if isinstance(result, Failure)] == ["0.0.0"]
    last = max(at for at, batch in enumerate(batches) if any(span.sequence.group == 0 for span in batch.spans))
    assert len(batches) - last <= len(generate([later], SchedulerConfig(999, 16, 64, 768), plan_ahead)[1]) + 1


def test_the_budget_recovers_from_a_passing_shortage_and_settles_below_a_lasting_one():
    rows, config = [[([3, n % 9, n // 9, *[1] * 20], 1, 1) for n in range(600)]], SchedulerConfig(999, 16, 64, 512)
    shortages = iter([True] * 8)
    _, batches = generate(rows, config, fails=lambda place, batch: next(shortages, False))
    assert batches[0].num_tokens == 2 and max(batch.num_tokens for batch in batches) == 512
    failures = []
    generate(rows, config, fails=lambda place, batch: batch.num_tokens > 100 and not failures.append(batch))
    assert 3 < len(failures) < 15


@pytest.mark.parametrize("plan_ahead", [False, True])
def test_a_row_that_outgrows_the_device_fails_alone(plan_ahead):
    rows = [([1] * 20, 5, 1), ([2] * 150, 5, 1), ([3] * 90, 9999, 1), ([4] * 200, 5, 1), ([5] * 20, 5, 1)]
    results, _ = generate([rows], SchedulerConfig(3, 16, 64, 999), plan_ahead, max_blocks=10)
    assert [isinstance(results[f"0.{row}.0"], Failure) for row in range(5)] == [False, False, True, True, False]
