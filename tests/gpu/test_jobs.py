"""Whole jobs on the CUDA kernels, against transformers and against the CPU engine."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rowmill.backends.kernels.cuda.linear import CudaMatrix
from tests.support.encoders import saved
from tests.support.gpu import FINEST, HALF_TYPES, ON_GPU, TOLERANCES, by_device, needs_fp8
from tests.support.marks import slow, slow_except
from tests.support.models import DECODERS, generate_alone, load_reference, token_logprobs, tokenizer_of, with_lora
from tests.support.quantized import block_scaled, compressed, in_mxfp4
from tests.support.texts import prompts
from tests.support.vision_language import ROWS, with_pictures

TEXTS = by_device(["the mill", *(f"{prompts(1)[0]} {word} and a stone" for word in ("old", "new"))], prompts(40))
NEW_TOKENS = by_device(3, 24)
# Of a log-probability, whose logits are some times larger than 1.
TOLERANCE = 10 * TOLERANCES[FINEST]
XL = {"segment_length": 16, "memory_length": 20, "sinks": 3}


@pytest.fixture
def on_cuda(trusting_mill):
    def run(rows=TEXTS, model=None, dtype=FINEST, **sections):
        model = {"uri": str(trusting_mill.model), "dtype": dtype} | (model or {})
        found = trusting_mill.run(rows, model=model, hardware={"accelerator": "cuda", "data_parallel": 1}, **sections)
        assert (found.manifest["environments"][0]["kernels"], found.result.reproducibility) == ("cuda 2", "row")
        assert not any(found["out_error"])
        return found

    return run


@torch.no_grad()
def assert_greedy(run, model, tokenizer):
    """In a half type a near tie may go the other way, so there transformers is given our tokens."""
    for text, tokens, logprobs in zip(TEXTS, run["out_token_ids"], run["out_token_logprobs"], strict=True):
        prompt = tokenizer.encode(text)
        expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -len(tokens) :].log_softmax(-1)
        assert logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=TOLERANCE)
        assert logprobs == pytest.approx(expected.amax(-1).tolist(), abs=2 * TOLERANCE)
        assert ON_GPU or tokens == generate_alone(model, prompt, NEW_TOKENS)[0]


@pytest.mark.parametrize("family", slow_except(["gpt_oss", "qwen3_5_moe_text"], DECODERS))
def test_each_architecture_past_its_window(on_cuda, zoo, family):
    """The three quick ones launch every kernel between them."""
    folder = zoo.folder(family)
    run = on_cuda(model={"uri": str(folder)}, sampling={"max_new_tokens": NEW_TOKENS, "logprobs": True})
    assert max(run["out_prompt_tokens"]) > 64
    assert_greedy(run, load_reference(folder), tokenizer_of(folder))


@pytest.mark.parametrize(
    "family", by_device([slow("gemma3"), "qwen3_vl"], ["gemma3", "qwen3_vl", "qwen2_5_vl", "qwen3_vl_moe"])
)
def test_images(on_cuda, trusting_mill, zoo, family):
    run, rows = with_pictures(trusting_mill, zoo), by_device(ROWS[3:4], ROWS)
    choose = {"task": {"kind": "choose", "choices": ["mill", "the old wheel"]}}
    found = run(family, rows, model={"dtype": FINEST}, hardware={"accelerator": "cuda", "data_parallel": 1}, **choose)
    assert found.manifest["environments"][0]["kernels"] == "cuda 2"
    expected = run(family, rows, **choose)["out_choice_logprobs"]
    assert found["out_choice_logprobs"] == [pytest.approx(each, abs=TOLERANCE) for each in expected]


@pytest.mark.parametrize(
    ("name", "task", "changes"),
    [
        slow("BertModel", {"kind": "embed", "pooling": "mean"}, {}),
        slow("ModernBertModel", {"kind": "embed", "pooling": "cls", "normalize": True}, {}),
        slow("RobertaForSequenceClassification", {"kind": "classify"}, {}),
        ("BertForSequenceClassification", {"kind": "classify", "pair_column": "other"}, {}),
        slow("DistilBertForSequenceClassification", {"kind": "classify"}, {}),
        slow("ModernBertForSequenceClassification", {"kind": "classify"}, {"classifier_pooling": "mean"}),
        ("ModernBertForTokenClassification", {"kind": "tag"}, {"id2label": {0: "O", 1: "B-X", 2: "B-Y"}}),
        slow("BertForTokenClassification", {"kind": "tag"}, {"id2label": {0: "O", 1: "B-X", 2: "B-Y"}}),
        ("XLMRobertaForMaskedLM", {"kind": "fill_mask"}, {}),
        *(slow(f"{family}ForMaskedLM", {"kind": "fill_mask"}, {}) for family in ("Bert", "DistilBert", "ModernBert")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("in_float32")
def test_encoders(on_cuda, mill, gpu, monkeypatch, name, task, changes):
    """RoBERTa's positions skip its pad token."""
    saved(mill.folder / "model", name, **changes)
    texts = ["the [MASK] mill [PAD] by a [MASK]", "[MASK] river", " ".join(["old stone [MASK]"] * 13)]
    rows = [{"prompt": text, "other": "a wheel"} for text in texts]
    job = {"model": {"uri": "model"}, "task": task | ({"top_n": 32} if task["kind"] == "fill_mask" else {})}

    def numbers(run):
        if task["kind"] == "fill_mask":
            masks = (sorted(mask, key=lambda guess: guess["token_id"]) for row in run["out_top"] for mask in row)
            return [guess["score"] for mask in masks for guess in mask]
        if task["kind"] == "tag":
            return [entity["score"] for row in run["out_entities"] for entity in row]
        return np.ravel(run["out_embedding" if task["kind"] == "embed" else "out_logits"]).tolist()

    sizes, download = [], type(gpu).download
    monkeypatch.setattr(type(gpu), "download", lambda self, some: sizes.append(some.shape) or download(self, some))
    found = on_cuda(rows, **job)
    assert numbers(found) and numbers(found) == pytest.approx(numbers(mill.run(rows, **job)), abs=TOLERANCE)
    assert sizes[-1][0] == 3 or sizes[-1][1] < 48, "the tokens' states came back to the host"
    assert on_cuda(rows[1:2], **job).table.drop(["out_row"]) == found.table.drop(["out_row"]).slice(1, 1)


@pytest.mark.slow
def test_mxfp4_experts_stay_narrow_and_give_the_bits_of_widened_ones(on_cuda, mill, monkeypatch):
    held, pack = [], CudaMatrix.pack.__func__
    monkeypatch.setattr(CudaMatrix, "pack", classmethod(lambda *given: held.append(pack(*given)) or held[-1]))
    job, (narrow, wide) = {"task": {"kind": "score"}, "sampling": {"logprobs": True}}, in_mxfp4(mill.folder)
    found = on_cuda(TEXTS[:1], {"uri": str(narrow)}, HALF_TYPES[0], **job)["out_token_logprobs"]
    assert {matrix.format for matrix in held if matrix.weight.ndim == 3} == {"mxfp4"}
    assert found == on_cuda(TEXTS[:1], {"uri": str(wide)}, HALF_TYPES[0], **job)["out_token_logprobs"]


@needs_fp8
@pytest.mark.parametrize("source", slow_except(["quantize"], ["blocks", "experts", "compressed-tensors", "quantize"]))
def test_fp8_stays_near_the_widened_model_and_keeps_its_bits(on_cuda, mill, zoo, source):
    folder = mill.model
    if source == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
        folder, _ = compressed(mill.folder, "FP8_DYNAMIC")
    elif source != "quantize":
        folder = block_scaled(mill.folder / "model", "qwen3" if source == "blocks" else "qwen3_moe")
    job, model = {"task": {"kind": "score"}, "sampling": {"logprobs": True}}, {"uri": str(folder)}
    rows, own = (
        by_device(["the old mill by a slow river", "the old stone"], TEXTS),
        model | {"quantize": "fp8" if source == "quantize" else None},
    )
    together, alone = (on_cuda(some, own, HALF_TYPES[0], **job) for some in (rows, rows[1:2]))
    assert alone["out_token_logprobs"] == together["out_token_logprobs"][1:2]
    found, expected = (
        np.concatenate(run["out_token_logprobs"]) for run in (together, mill.run(rows, model=model, **job))
    )
    # Inputs rounded to three bits move a log-probability far more than a half type does.
    assert 0.02 < np.abs(found - expected).mean() < 0.4


@pytest.mark.slow
def test_lora(on_cuda, mill):
    adapted = with_lora(mill.model, mill.folder / "adapter")
    run = on_cuda(model={"adapter": "adapter"}, sampling={"max_new_tokens": NEW_TOKENS, "logprobs": True})
    assert_greedy(run, adapted, tokenizer_of(mill.model))


@pytest.mark.parametrize(
    ("family", "sections", "column"),
    [
        slow("llama", {"task": {"kind": "choose", "choices": ["mill", "the old wheel", "a river"]}}, "choice_logprobs"),
        ("llama", {"task": {"kind": "score"}, "sampling": {"logprobs": True}, "xl_memory": XL}, "token_logprobs"),
        slow("gpt2", {"task": {"kind": "score"}, "sampling": {"logprobs": True}, "xl_memory": XL}, "token_logprobs"),
        slow("qwen3", {"task": {"kind": "embed"}}, "embedding"),
        ("mistral", {"task": {"kind": "embed", "pooling": "mean", "normalize": True}}, "embedding"),
        slow(
            "llama",
            {"task": {"kind": "choose", "choices": ["mill", "river"]}}
            | {
                "conditioning": {"placeholder": "<s>", "vector": [1.0, -2.0] * 24},
                "prompt": {"template": "<s>{{ prompt }}"},
            },
            "choice_logprobs",
        ),
    ],
    ids=["choose", "xl-keys", "xl-tokens", "embed-last", "embed-mean", "conditioning"],
)
@pytest.mark.usefixtures("in_float32")
def test_tasks_equal_those_on_the_cpu(on_cuda, mill, zoo, family, sections, column):
    """A decoder's embeddings on the CPU are transformers' own."""
    rows = by_device([prompts(2, longest=3)[1], "the mill"], TEXTS) if "xl_memory" in sections else TEXTS
    model = {"uri": str(zoo.folder(family))}
    found, expected = (run(rows, model=model, **sections)[f"out_{column}"] for run in (on_cuda, mill.run))
    assert found == [pytest.approx(each, abs=TOLERANCE) for each in expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        slow(
            {
                "sampling": {
                    "n": 2,
                    "temperature": 1.5,
                    "top_k": 40,
                    "top_p": 0.9,
                    "min_p": 0.01,
                    "repetition_penalty": 1.4,
                }
            }
        ),
        slow({"sampling": {"temperature": 1, "regex": "(the|a) (mill|river)s?"}}),
        slow({"sampling": {"temperature": 1, "stop": ["e", "l", " "]}}),
        slow({"sampling": {"ignore_eos": True}, "xl_memory": {"segment_length": 2, "memory_length": 2, "sinks": 1}}),
        {"sampling": {"temperature": 1, "reasoning": {"start": "", "end": " the", "budget": 1}, "regex": "a|mill"}},
        slow({"sampling": {"frequency_penalty": 1.5, "logit_bias": {7: 5}, "top_logprobs": 3}}),
    ],
    ids=["filters", "constraint", "stop", "xl", "reasoning", "shifts"],
)
def test_samples_are_those_of_the_cpu(on_cuda, mill, settings):
    rows = by_device(["the mill", "a river"], TEXTS)
    settings["sampling"] |= {"max_new_tokens": 12 if "regex" in settings["sampling"] else 5}
    found, expected = (
        list(zip(run["out_token_ids"], run["out_text"], run["out_finish_reason"], strict=True))
        for run in (on_cuda(rows, **settings), mill.run(rows, **settings))
    )
    # In a half type a near tie may go the other way.
    assert sum(a == b for a, b in zip(found, expected, strict=True)) >= by_device(1, 0.8) * len(expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_the_error_is_no_more_than_one_and_a_half_times_transformers_own(on_cuda, zoo, gpu, dtype):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
    folder = zoo.folder("qwen3", **by_device({}, sizes | {"num_hidden_layers": 8}))
    rows = np.random.default_rng(0).integers(2, 320, by_device((1, 60), (16, 250))).tolist()
    settings = {"prompt": {"tokens_column": "ids"}, "task": {"kind": "score"}, "sampling": {"logprobs": True}}
    ours = on_cuda([{"ids": [0, *row]} for row in rows], {"uri": str(folder)}, dtype, **settings)["out_token_logprobs"]
    exact = np.array([token_logprobs(load_reference(folder), [0, *row]) for row in rows])
    half, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(gpu.place), torch.tensor(rows)
    with torch.no_grad():
        logits = half(torch.nn.functional.pad(ids, (1, -1)).to(gpu.place)).logits.float().cpu()
    theirs = logits.log_softmax(-1).gather(2, ids[..., None])[..., 0].numpy()
    errors = [float(np.sqrt(np.mean(np.square(each - exact)))) for each in (np.array(ours), theirs)]
    print(json.dumps({"dtype": dtype, "rowmill": errors[0], "transformers": errors[1]}))
    assert 0 < errors[0] <= 1.5 * errors[1]
