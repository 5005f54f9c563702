"""Top log-probabilities, scoring given tokens, logit biases, and the other columns made from logits."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion
from sentence_transformers import SentenceTransformer

from rowmill.runner.audit.verify import verify
from rowmill.runner.execute import EXECUTORS
from rowmill.runner.execute.local import LocalExecutor
from rowmill.schemas import JobError
from tests.support.batch_files import HELLO, exported, lines
from tests.support.encoders import saved
from tests.support.models import load_reference, tokenizer_of
from tests.support.texts import prompts

TEXTS = prompts(6)
ENGINES = [{}, {"batching": "left_pad"}, pytest.param({"backend": "jax"}, marks=pytest.mark.slow)]
SAMPLED = {"temperature": 1, "n": 2, "logprobs": True, "top_logprobs": 5}
COLUMNS = ["token_ids", "token_logprobs", "top_token_ids", "top_logprobs"]


@torch.no_grad()
def logits_after(model, text, tokens):
    prompt = tokenizer_of(model).encode(text)
    return load_reference(model)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :]


@pytest.mark.parametrize("hardware", ENGINES, ids=str)
@pytest.mark.parametrize("task", [{}, {"kind": "score", "continuation": " the old mill"}], ids=["generate", "score"])
@pytest.mark.usefixtures("in_float32")
def test_top_logprobs_are_those_of_a_plain_forward_pass(mill, hardware, task):
    run = mill.run(TEXTS, task=task, sampling={"top_logprobs": 5} | ({} if task else SAMPLED), hardware=hardware)
    for row in run.table.to_pylist():
        best = logits_after(mill.model, row["prompt"], row["out_token_ids"][:-1]).log_softmax(-1).topk(5)
        assert row["out_top_token_ids"] == best.indices.tolist()
        np.testing.assert_allclose(row["out_top_logprobs"], best.values, atol=1e-4)


@pytest.mark.parametrize("chat", [False, True])
def test_scoring_a_generations_own_tokens_repeats_its_bits(mill, zoo, chat):
    mill.model = zoo.folder("qwen3_5_text", tokenizer={"chat": chat, "adds_bos": True})
    student = mill.run(TEXTS, sampling=SAMPLED)
    teacher = mill.run(
        input={"uri": str(student.folder)},
        task={"kind": "score", "continuation_tokens_column": "out_token_ids"},
        sampling={"logprobs": True, "top_logprobs": 5},
        output={"prefix": "teacher_"},
    )
    assert [teacher[f"teacher_{name}"] for name in COLUMNS] == [student[f"out_{name}"] for name in COLUMNS]
    assert verify(str(teacher.folder), 9, 0, [])["problems"] == []


def test_bad_tokens_fail_their_row(mill):
    rows = [{"prompt": "a", "ids": ids} for ids in (None, [], [5, 9999], [-1], [5] * 300, [5])]
    run = mill.run(rows, task={"kind": "score", "continuation_tokens_column": "ids"})
    assert run.error_codes == ["null_value", "empty_continuation", "bad_value", "bad_value", "prompt_too_long", None]


@pytest.mark.slow
def test_every_new_column_keeps_its_bits(mill, monkeypatch):
    sampling = SAMPLED | {"presence_penalty": 1, "reasoning": {"start": "", "end": "the", "budget": 2}}
    job = {"sampling": sampling, "output": {"rows_per_part": 2}}
    usual = mill.run(TEXTS, "out", **job)
    assert mill.run(TEXTS, hardware={"max_batch_rows": 1, "max_batch_tokens": 7}, **job).table == usual.table
    (usual.folder / "data/part-00001.parquet").unlink()
    assert mill.run([*TEXTS, "more"], "out", **job).table[: len(usual.table)] == usual.table
    monkeypatch.setitem(EXECUTORS, "local", LocalExecutor)
    assert mill.run(TEXTS, hardware={"data_parallel": 2}, **job).table == usual.table


@pytest.mark.parametrize("hardware", ENGINES, ids=str)
def test_penalties_and_biases_follow_openais_formula(mill, hardware):
    bias = {7: 4.5, 300: 4.0, 1: -100}
    settings = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": bias, "max_new_tokens": 30}
    run = mill.run(TEXTS, sampling=settings, hardware=hardware)
    for text, tokens in zip(TEXTS, run["out_token_ids"], strict=True):
        for step, logits in enumerate(logits_after(mill.model, text, tokens[:-1])):
            logits[list(bias)] += torch.tensor(list(bias.values()))
            for token, count in Counter(tokens[:step]).items():
                logits[token] -= 0.4 * count + 0.7
            assert logits.argmax() == tokens[step]
    assert 1 < run["out_token_ids"][0].count(7) < 15


def test_batch_lines_have_their_own(mill, zoo):
    mill.model = zoo.folder("llama", tokenizer={"chat": True})
    requests = lines(
        {"messages": HELLO, "logprobs": True, "top_logprobs": 3},
        {"prompt": "the mill", "logprobs": 2},
        {"prompt": "the mill", "logit_bias": {"299": 100}, "frequency_penalty": 0.5},
        {"prompt": "the mill", "logit_bias": {"9999": 1}},
    )
    run = mill.run(requests, input={"format": "openai_batch"})
    chat, plain, _, _ = (each["response"] and each["response"]["body"] for each in exported(run))
    for step in ChatCompletion.model_validate(chat, strict=True).choices[0].logprobs.content:
        assert (len(step.top_logprobs), step.top_logprobs[0].logprob) == (3, step.logprob)
    found = Completion.model_validate(plain, strict=True).choices[0].logprobs
    assert [max(step.values()) for step in found.top_logprobs] == found.token_logprobs
    assert (run["out_token_ids"][2], run.error_codes[3]) == ([299] * 8, "bad_setting")


@pytest.mark.usefixtures("in_float32")
def test_choices_have_probabilities_and_labels_logits(mill):
    run = mill.run(TEXTS, task={"kind": "choose", "choices": ["a", "the", "mill"]})
    np.testing.assert_allclose(
        run["out_choice_probabilities"], torch.tensor(run["out_choice_logprobs"]).softmax(1), atol=1e-6
    )
    model = saved(mill.folder / "model", "BertForSequenceClassification", num_labels=3)
    (found,) = mill.run(["the mill"], model={"uri": "model"}, task={"kind": "classify"})["out_logits"]
    inputs = tokenizer_of(mill.folder / "model")("the mill", return_tensors="pt")
    assert found == pytest.approx(model(**inputs).logits[0].tolist(), abs=1e-4)


@pytest.mark.usefixtures("in_float32")
def test_an_embedding_is_cut_before_it_is_normalised(mill):
    saved(mill.folder / "model", "BertModel")
    job, task = {"model": {"uri": "model"}}, {"kind": "embed", "normalize": True}
    expected = SentenceTransformer(str(mill.folder / "model")).encode(
        "the mill", truncate_dim=5, normalize_embeddings=True
    )
    (found,) = mill.run(["the mill"], task=task | {"dimensions": 5}, **job)["out_embedding"]
    assert found == pytest.approx(expected.tolist(), abs=1e-5) and math.hypot(*found) == pytest.approx(1)
    run = mill.run(lines({"input": "the mill", "dimensions": 5}), input={"format": "openai_batch"}, task=task, **job)
    assert exported(run)[0]["response"]["body"]["data"][0]["embedding"] == pytest.approx(found, abs=1e-5)
    with pytest.raises(JobError, match=r"task\.dimensions: the model's embeddings have only 48"):
        mill.run(["a"], task=task | {"dimensions": 49}, **job)
