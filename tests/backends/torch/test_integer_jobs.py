"""Whole jobs in int16, the CPU's default, and in int8."""

import numpy as np
import pytest
import torch

from rowmill.backends import devices
from rowmill.runner import verify_output
from rowmill.runner.audit.crosscheck import crosscheck, describe_crosscheck
from rowmill.schemas import JobError, load_job
from tests.support.encoders import saved
from tests.support.marks import slow_except
from tests.support.models import COVERING, DECODERS, load_reference, tokenizer_of, with_lora
from tests.support.texts import prompts

INT8, FLOAT32 = {"quantize": "int8"}, {"dtype": "float32"}


def dtype_of(run):
    return run.manifest["model"]["dtype"]


@pytest.mark.parametrize("family", slow_except(COVERING, DECODERS))
def test_each_architecture_is_ten_times_nearer_to_float32_than_bfloat16_is(mill, zoo, family):
    folder, texts = zoo.folder(family), prompts(4)
    run = mill.run(texts, model={"uri": str(folder)}, task={"kind": "score"}, sampling={"logprobs": True})

    def logprobs(model):
        model.set_experts_implementation("eager")
        for text, scored in zip(texts, run["out_token_ids"], strict=True):
            tokens = torch.tensor([tokenizer_of(folder).bos_token_id, *tokenizer_of(folder).encode(text)])
            assert tokens[1:].tolist() == scored
            yield model(tokens[None]).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]

    with torch.no_grad():
        exact, half = (
            np.concatenate([*logprobs(load_reference(folder).to(kind))]) for kind in (torch.float32, torch.bfloat16)
        )
    gaps = np.abs(np.concatenate(run["out_token_logprobs"]) - exact)
    assert dtype_of(run) == "int16" and 0 < np.median(gaps) < 0.1 * np.median(np.abs(half - exact))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int16"])
def test_half_types_run_packed_as_int16(mill, dtype):
    named, usual = mill.run(prompts(3), model={"dtype": dtype}), mill.run()
    assert (named.table, dtype_of(named), named.result.reproducibility) == (usual.table, "int16", "row")
    assert crosscheck(load_job(mill.job(model={"dtype": dtype})), 3)["ok"]


def test_what_is_not_packed_stays_in_float32(mill):
    assert dtype_of(mill.run(prompts(2), hardware={"batching": "left_pad"})) == "float32"


def test_a_folder_keeps_its_type_and_passes_it_on(mill):
    first = mill.run(prompts(3), "first", model=FLOAT32)
    longer, reusing = mill.run(prompts(4), "first"), mill.run(prompts(5), output={"reuse_from": "first"})
    assert [(dtype_of(run), run.result.rows_computed) for run in (longer, reusing)] == [("float32", 1)] * 2
    assert reusing.table.slice(0, 3) == first.table
    with pytest.raises(JobError, match=r'model\.dtype was "float32", is now "int16"'):
        mill.run(out="first", model={"dtype": "int16"})
    assert dtype_of(mill.run(out="first", model={"dtype": "int16"}, overwrite=True)) == "int16"
    assert mill.run(out="first").result.rows_computed == 0


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_in_int16_gets_no_left_padded_rows_under_that_name(mill, overwrite):
    mill.run(prompts(2), "out")
    padded = {"hardware": {"batching": "left_pad"}}
    with pytest.raises(JobError, match=r"begun in int16.*left_pad.*set model\.dtype: float32 and run with --overwrite"):
        mill.run(prompts(3), "out", overwrite=overwrite, **padded)
    run = mill.run(out="out", model=FLOAT32, overwrite=True, **padded)
    assert (dtype_of(run), run.manifest["engines"], run.result.rows_computed) == ("float32", ["left_pad"], 3)


def test_a_left_padded_folder_in_a_half_type_keeps_it(mill):
    mill.run(prompts(3), "out", model={"dtype": "bfloat16"}, hardware={"batching": "left_pad"})
    longer = mill.run(prompts(4), "out", model={"dtype": "bfloat16"})
    assert (dtype_of(longer), longer.manifest["engines"]) == ("bfloat16", ["left_pad"])


def test_int8_passes_no_type_on(mill):
    mill.run(prompts(2), "out", model=INT8)
    assert dtype_of(mill.run(output={"reuse_from": "out"})) == dtype_of(mill.run(out="out", overwrite=True)) == "int16"


@pytest.mark.parametrize(
    ("sections", "is_exact"),
    [
        ({}, True), ({"model": INT8}, True), ({"task": {"kind": "score"}}, True), ({"model": FLOAT32}, False),
        ({"task": {"kind": "embed"}}, False), ({"model": {"adapter": "./lora"}}, False),
    ],
    ids=str,
)  # fmt: skip
def test_verify_on_another_processor(mill, monkeypatch, log, sections, is_exact):
    with_lora(mill.model, mill.folder / "lora")
    run = mill.run(prompts(3), "out", **sections)
    monkeypatch.setattr(devices, "_cpu_name", lambda: "another processor")
    report = verify_output(run.folder)
    assert report["ok"] and (report["comparison"] == "bit for bit") == is_exact


@pytest.mark.parametrize("name", slow_except(["llama", "qwen3_5_text"], ["llama", "gpt2", "qwen3_moe", "qwen3_5_text"]))
def test_a_decoder_has_the_same_bits_in_any_batch(mill, zoo, name):
    model, sampling = {"uri": str(zoo.folder(name))}, {"temperature": 1, "n": 2, "logprobs": True}
    together = mill.run(prompts(9), model=model | INT8, sampling=sampling, hardware={"threads": 3})
    alone = mill.run(model=model | INT8, sampling=sampling, hardware={"max_batch_rows": 1, "max_batch_tokens": 7})
    assert together.table == alone.table and together.result.reproducibility == "row"
    assert verify_output(together.folder)["comparison"] == "bit for bit"
    assert together["out_logprob"] != mill.run(model=model, sampling=sampling)["out_logprob"]
    report = crosscheck(load_job(mill.job(model=model | INT8, task={"kind": "score"})), 8)
    assert report["ok"] and 0 < report["mean_difference"] < 0.05 * report["mean_size"]
    assert "perplexity" in describe_crosscheck(report)


@pytest.mark.parametrize(("precision", "min_cosine"), [({}, 0.999_99), (INT8, 0.995)], ids=str)
def test_an_encoder_stays_close_and_keeps_its_bits(mill, precision, min_cosine):
    saved(mill.folder / "model", "DistilBertForMaskedLM")
    settings = {"model": {"uri": "./model"} | precision, "task": {"kind": "embed", "normalize": True}}
    embeddings = mill.run(prompts(9, longest=5), **settings)["out_embedding"]
    assert embeddings == mill.run(**settings, hardware={"max_batch_rows": 1})["out_embedding"]
    wide = mill.run(**settings | {"model": {"uri": "./model"} | FLOAT32})["out_embedding"]
    assert embeddings != wide and (np.multiply(embeddings, wide).sum(axis=1) > min_cosine).all()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": INT8 | {"dtype": "bfloat16"}}, "Remove model.dtype"),
        ({"model": INT8, "hardware": {"batching": "left_pad"}}, "needs the packed engine"),
        ({"model": INT8, "hardware": {"backend": "jax"}}, "needs hardware.backend: torch"),
        ({"model": {"dtype": "int16"}, "hardware": {"batching": "left_pad"}}, "int16 needs the packed engine"),
        ({"model": {"dtype": "int16"}, "hardware": {"backend": "jax"}}, "int16 needs the packed engine"),
    ],
)
def test_refusals(mill, sections, message):
    with pytest.raises(JobError, match=message):
        mill.run(["a"], **sections)
