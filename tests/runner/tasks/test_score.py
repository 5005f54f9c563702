"""`score` and `choose`, against lm-evaluation-harness and against a plain forward pass."""

import random
from types import SimpleNamespace

import pytest
import torch
from lm_eval.models.huggingface import HFLM

from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.kernels.cpu.outputs import LOGIT_ROWS
from rowmill.schemas import JobError
from tests.support.marks import slow_except
from tests.support.models import GPT2, load_reference, token_logprobs, tokenizer_of
from tests.support.texts import BOS, prompts, sentence

PAIR = {"kind": "score", "continuation": "{{ ending }}"}
CHOOSE = {"kind": "choose", "choices_column": "options"}
ENGINES = [{"batching": "packed"}, {"batching": "left_pad"}]
both_engines = pytest.mark.parametrize("hardware", ENGINES, ids=str)


def harness(model):
    return HFLM(pretrained=load_reference(model), tokenizer=tokenizer_of(model), batch_size=16)


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def questions(count):
    generator = random.Random(1)
    return [
        {"prompt": text, "options": [sentence(generator, generator.randint(1, 5)) for _ in range(4)]}
        for text in prompts(count)
    ]


@pytest.mark.parametrize("hardware", slow_except(ENGINES[:1], ENGINES), ids=str)
@pytest.mark.usefixtures("in_float32")
def test_pairs_equal_lm_eval(mill, hardware):
    generator = random.Random(0)
    pairs = [(text, " " + sentence(generator, generator.randint(1, 9))) for text in prompts(200)]
    pairs += [("the mill ", "turns"), ("the mill\n", "turns"), ("", "the mill"), ("stone " * 400, "turns")]
    for context in prompts(9):
        greedy = mill.run([context], sampling={"max_new_tokens": 1})["out_text"][0]
        pairs += [(context, greedy)] if greedy.startswith(" ") else []
    expected = harness(mill.model).loglikelihood(requests(*pairs))
    rows = [{"prompt": context, "ending": ending} for context, ending in pairs]
    run = mill.run(rows, task=PAIR, prompt={"overflow": "truncate_left"}, hardware=hardware)
    assert run["out_logprob"] == pytest.approx([logprob for logprob, _ in expected], abs=1e-3)
    assert run["out_is_greedy"] == [greedy for _, greedy in expected]


@pytest.mark.slow
@pytest.mark.usefixtures("in_float32")
def test_a_real_model_equals_lm_eval(mill):
    pairs = [("The capital of France is", " Paris"), ("One, two, three, four,", " five, six"), ("Q: Why?\n", "A: No")]
    expected = harness(GPT2).loglikelihood(requests(*pairs))
    run = mill.run([{"prompt": a, "ending": b} for a, b in pairs], task=PAIR, model={"uri": GPT2})
    assert run["out_logprob"] == pytest.approx([logprob for logprob, _ in expected], abs=1e-3)
    assert run["out_is_greedy"] == [greedy for _, greedy in expected] == [False, True, False]


@both_engines
@pytest.mark.parametrize(
    "family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow), pytest.param("mistral", marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("in_float32")
def test_choices_equal_lm_eval(mill, zoo, family, hardware):
    rows, model = questions(100), zoo.folder(family)
    pairs = [(row["prompt"], f" {option}") for row in rows for option in row["options"]]
    expected = torch.tensor([logprob for logprob, _ in harness(model).loglikelihood(requests(*pairs))]).view(-1, 4)
    run = mill.run(rows, task=CHOOSE, model={"uri": str(model)}, hardware=hardware)
    assert torch.tensor(run["out_choice_logprobs"]).sub(expected).abs().max() < 1e-3
    assert run["out_choice_index"] == expected.argmax(1).tolist()
    assert run["out_choice"] == [row["options"][i] for row, i in zip(rows, run["out_choice_index"], strict=True)]


@pytest.mark.parametrize("hardware", slow_except(ENGINES[:1], ENGINES), ids=str)
@pytest.mark.usefixtures("in_float32")
def test_rolling_documents_equal_lm_eval(mill, zoo, hardware):
    generator, model = random.Random(0), zoo.folder("gpt2", max_position_embeddings=32)
    texts = [sentence(generator, words) for words in range(1, 201)]
    expected = harness(model).loglikelihood_rolling(requests(*zip(texts)))
    run = mill.run(texts, task={"kind": "score"}, model={"uri": str(model)}, hardware=hardware)
    assert run["out_logprob"] == pytest.approx(expected, abs=1e-3)
    assert run["out_scored_tokens"] == [len(tokenizer_of(model).encode(text)) for text in texts]


@pytest.mark.usefixtures("in_float32")
def test_seven_tokens_in_windows_of_three(mill, zoo):
    model, t = zoo.folder("gpt2", max_position_embeddings=3), [10, 11, 12, 13, 14, 15, 16]
    loaded = load_reference(model)
    expected = (
        token_logprobs(loaded, [BOS, *t[:3]]) + token_logprobs(loaded, t[2:6]) + token_logprobs(loaded, t[3:])[2:]
    )
    settings = {"model": {"uri": str(model)}, "prompt": {"tokens_column": "ids"}, "sampling": {"logprobs": True}}
    run = mill.run([{"ids": t}, {"ids": [BOS, *t]}], task={"kind": "score"}, **settings)
    assert run["out_token_logprobs"] == [pytest.approx(expected, abs=1e-4)] * 2


@pytest.mark.parametrize("family", [pytest.param("gemma2", marks=pytest.mark.slow), "bloom", "mamba", "bart", "opt"])
def test_other_models_score_through_their_own_head(mill, zoo, family):
    model = zoo.folder(family, **{"final_logit_softcapping": 2.0} if family == "gemma2" else {})
    rows, loaded, tokenizer = questions(4), load_reference(model), tokenizer_of(model)
    run = mill.run(rows, task=CHOOSE, model={"uri": str(model)})
    for row, found in zip(rows, run["out_choice_logprobs"], strict=True):
        skip = len(tokenizer.encode(row["prompt"])) - 1
        wholes = [tokenizer.encode(f"{row['prompt']} {option}") for option in row["options"]]
        assert found == pytest.approx([sum(token_logprobs(loaded, whole)[skip:]) for whole in wholes], abs=1e-3)


def test_a_token_that_spans_the_join_is_scored_as_written(mill):
    rows = [
        {"prompt": "the Ans", "ending": "wer"},
        {"prompt": "the", "ending": " Answer"},
        {"prompt": "a", "ending": ""},
    ]
    run = mill.run(rows, task=PAIR)
    assert run["out_logprob"][0] == run["out_logprob"][1] < 0
    assert run.error_codes == [None, None, "empty_continuation"]


@pytest.mark.usefixtures("in_float32")
def test_scoring_is_plain_unless_a_chat_is_asked_for(mill, zoo):
    model = zoo.folder("llama", tokenizer={"adds_bos": True, "chat": True})
    tokenizer, loaded = tokenizer_of(model), load_reference(model)
    for chat, text in (("auto", "<s>the mill"), (True, "<s>[user]the mill</s>[assistant]")):
        run = mill.run(
            [{"prompt": "the mill", "ending": " turns"}], task=PAIR, model={"uri": str(model)}, prompt={"chat": chat}
        )
        expected = token_logprobs(loaded, tokenizer.encode(text + " turns", add_special_tokens=False))
        assert run["out_logprob"] == pytest.approx([expected[-1]], abs=1e-4)


def test_length_normalisation_is_per_character(mill):
    run = mill.run(questions(20), task=CHOOSE | {"length_normalize": True})
    logprobs = torch.tensor(run["out_choice_logprobs"])
    lengths = torch.tensor([list(map(len, options)) for options in run["options"]])
    assert run["out_choice_index"] == (logprobs / lengths).argmax(1).tolist() != logprobs.argmax(1).tolist()


def test_choices_as_templates_and_bad_rows(mill):
    run = mill.run(
        [{"prompt": "a", "x": "mill"}, {"prompt": "a"}], task={"kind": "choose", "choices": ["no", "{{ x }}"]}
    )
    assert (run["out_choices"], run.error_codes) == ([["no", "mill"], None], [None, "null_value"])
    rows = [{"prompt": "a", "options": options} for options in ([], ["a", ""], None)]
    run = mill.run([*rows, {"prompt": "stone " * 300, "options": ["a"]}], task=CHOOSE)
    assert run.error_codes == ["bad_value", "empty_continuation", "null_value", "prompt_too_long"]


@pytest.mark.parametrize("hardware", [{"prefix_sharing": False}, {"batching": "left_pad"}], ids=str)
def test_a_context_is_computed_once_for_all_choices(mill, hardware):
    run = mill.run(questions(12), task=CHOOSE, hardware=hardware)
    endings = sum(len(tokenizer_of(mill.model).encode(f" {text}")) - 1 for row in run["options"] for text in row)
    assert run.result.counters["tokens_computed"] <= sum(run["out_prompt_tokens"]) + endings


@pytest.mark.parametrize("task", [CHOOSE, {"kind": "score"}], ids=["choose", "score"])
def test_the_same_bits(mill, task):
    variants = [
        {"max_batch_rows": 1},
        {"max_batch_tokens": 7, "threads": 3},
        {"prefix_sharing": False},
        {"cache_memory": "90KiB"},
    ]
    first, *others = (mill.run(questions(20), task=task, hardware=hardware) for hardware in [{}, *variants])
    assert len({repr(sorted(run.result.counters.items())) for run in (first, *others)}) >= 4
    assert all(run.table == first.table for run in others)
    assert first.result.reproducibility == "row"


def test_logits_exist_only_in_chunks(mill, monkeypatch):
    heights, logits = [], CpuKernels.logits
    monkeypatch.setattr(CpuKernels, "logits", lambda self, x, head: heights.append(len(x)) or logits(self, x, head))
    mill.run(prompts(40), task={"kind": "score"})
    assert max(heights) == LOGIT_ROWS


def test_settings_of_another_task_are_refused(mill):
    with pytest.raises(JobError, match=r"sampling\.temperature: the task score samples nothing"):
        mill.run(["a"], task={"kind": "score"}, sampling={"temperature": 1})
    with pytest.raises(JobError, match=r"task\.choices: it applies to kind choose"):
        mill.run(["a"], task={"kind": "score", "choices": ["a"]})
