import json
import math
import shutil
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.backends.output_processors import factory
from rowmill.backends.output_processors.generation import GenerationProcessor
from rowmill.backends.types.requests import packed_ids
from rowmill.runner.tasks.generate import tokens_digest
from rowmill.schemas import JobError
from rowmill.schemas.digests import digest
from tests.support.marks import slow
from tests.support.models import tokenizer_of
from tests.support.texts import VOCABULARY, prompts

both_engines = pytest.mark.parametrize("hardware", [{"batching": "packed"}, {"batching": "left_pad"}], ids=str)


def test_the_columns(mill):
    run = mill.run([{"n": 7, "prompt": "the mill"}], sampling={"logprobs": True})
    assert run.table.column_names == [
        "n", "prompt", "out_row", "out_key", "out_sample_index", "out_text", "out_token_ids", "out_logprob",
        "out_finish_reason", "out_temperature", "out_token_logprobs", "out_prompt_tokens", "out_truncated_tokens",
        "out_error",
    ]  # fmt: skip
    (row,), tokenizer = run.table.to_pylist(), tokenizer_of(mill.model)
    assert row["out_text"] == tokenizer.decode(row["out_token_ids"])
    assert row["out_logprob"] == math.fsum(row["out_token_logprobs"])
    assert (row["out_finish_reason"], row["out_prompt_tokens"]) == ("length", len(tokenizer.encode("the mill")))


@both_engines
def test_eight_samples_differ_and_repeat(mill, hardware):
    first, again, reseeded = (
        mill.run(["the mill"] * 2, sampling={"n": 8, "temperature": 1, "seed": seed}, hardware=hardware)
        for seed in (1, 1, 2)
    )
    assert (first["out_row"], first["out_sample_index"]) == ([0] * 8 + [1] * 8, [*range(8)] * 2)
    assert len({tuple(tokens) for run in (first, reseeded) for tokens in run["out_token_ids"]}) == 32
    assert first.table == again.table


def test_both_engines_draw_the_same_samples(mill):
    packed, padded = (
        mill.run(prompts(6), sampling={"n": 5, "temperature": 1}, hardware={"batching": name, "max_batch_rows": 4})
        for name in ("packed", "left_pad")
    )
    assert packed["out_token_ids"] == padded["out_token_ids"]


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"hardware": {"batching": "left_pad"}},
        slow({"hardware": {"batching": "left_pad", "max_batch_rows": 3}}),
        {"xl_memory": {"segment_length": 4, "memory_length": 8, "sinks": 2}},
    ],
    ids=str,
)
def test_samples_share_their_work_until_they_draw_different_tokens(mill, monkeypatch, sections):
    sampling = {"n": 8, "temperature": 0.1, "max_new_tokens": 16}
    shared = mill.run(prompts(4), sampling=sampling, **sections)
    monkeypatch.setattr(
        factory, "GenerationProcessor", lambda *given: GenerationProcessor(*given[:4], fork_at_once=True)
    )
    apart = mill.run(prompts(4), sampling=sampling, **sections)
    tokens = shared["out_token_ids"]
    assert any(a[:3] == b[:3] and a != b for a, b in pairwise(tokens)), "no samples parted late"
    assert tokens == apart["out_token_ids"]
    assert shared["out_logprob"] == pytest.approx(apart["out_logprob"], abs=1e-3 if "hardware" in sections else 0)
    assert shared.result.counters["step_rows"] < 0.9 * apart.result.counters["step_rows"]


def test_identical_greedy_rows_are_computed_once(mill):
    run = mill.run(["the mill"] * 5, sampling={"n": 2})
    assert len(run.table) == 10
    assert run.result.counters["tokens_generated"] == 8


def test_a_temperature_range_draws_one_per_result(mill):
    run = mill.run(["a"], sampling={"n": 40, "max_new_tokens": 1, "temperature": {"min": 0.6, "max": 1.2}})
    drawn = run["out_temperature"]
    assert len(set(drawn)) == 40
    assert 0.6 <= min(drawn) < 0.7 and 1.1 < max(drawn) <= 1.2


def test_settings_from_columns(mill):
    cells = [(2, None, None), (None, None, None), (None, 1.5, 1), (None, 1.5, 2), (-1, None, None), (999, None, None)]
    rows = [{"prompt": "the mill", "budget": budget, "heat": heat, "s": seed} for budget, heat, seed in cells]
    run = mill.run(rows, sampling={"columns": {"max_new_tokens": "budget", "temperature": "heat", "seed": "s"}})
    short, plain, hot, other = run["out_token_ids"][:4]
    assert short == plain[:2] and len({tuple(plain), tuple(hot), tuple(other)}) == 3
    assert run.error_codes == [None] * 4 + ["bad_setting"] * 2


@both_engines
def test_one_rows_stop_ends_no_other(mill, hardware):
    free = mill.run(prompts(5), hardware=hardware)["out_token_ids"]
    stop = free[0][2]
    run = mill.run(prompts(5), sampling={"stop_token_ids": stop}, hardware=hardware)
    assert run["out_token_ids"] == [row[: row.index(stop) + 1] if stop in row else row for row in free]
    assert {"stop", "length"} <= set(run["out_finish_reason"])


def test_generation_config_gives_all_its_eos_ids_and_no_sampling_default(mill):
    free = mill.run(prompts(2))["out_token_ids"]
    model = shutil.copytree(mill.model, mill.folder / "model")
    ends = [free[0][3], free[1][5]]
    config = {"eos_token_id": ends, "do_sample": True, "temperature": 5.0, "repetition_penalty": 9.0}
    (model / "generation_config.json").write_text(json.dumps(config))
    run = mill.run(prompts(2), model={"uri": "model"}, sampling={"stop": "never"})
    assert run["out_finish_reason"] == ["eos", "eos"]
    assert run["out_token_ids"] == [row[: min(row.index(e) for e in ends if e in row) + 1] for row in free]


def test_a_padded_vocabulary(mill, zoo):
    model = {"uri": str(zoo.folder("llama", vocab_size=4 * VOCABULARY))}
    run = mill.run(prompts(4), model=model, sampling={"temperature": 2})
    assert max(token for row in run["out_token_ids"] for token in row) < VOCABULARY


def test_max_new_tokens_beyond_the_context_is_refused(mill):
    with pytest.raises(JobError, match=r"sampling\.max_new_tokens: 256 leaves no room"):
        mill.run(["a"], sampling={"max_new_tokens": 256})


_ids = st.sampled_from([1, 999, 2**17, 2**20 - 1, 2**20, 2**63 - 1]).flatmap(
    lambda most: st.lists(st.integers(0, most), max_size=9).map(lambda ids: [*ids, most])
)


@given(_ids, st.sampled_from([{}, {"stop": ["é\0"], "max_new_tokens": 3}]))
def test_a_prompt_has_the_key_of_its_json(tokens, settings):
    assert tokens_digest("0f", packed_ids(tokens), settings) == digest("0f", tokens, settings)
