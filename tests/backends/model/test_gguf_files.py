"""A GGUF file as `model.uri`, against the model that it was written from, and against transformers' own reading."""

import gguf
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from benchmarks.peers.gguf_export import write_gguf
from rowmill.runner import verify_output
from rowmill.runner.audit.crosscheck import crosscheck
from rowmill.schemas import JobError, load_job
from tests.support.agreement import NEW_TOKENS, TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.marks import slow_except
from tests.support.models import SMOLLM2, generate_alone, tokenizer_of

LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}  # fmt: skip
MODELS = [
    ("llama", {}), ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}), ("granite", {}), ("qwen3", {}),
    ("qwen2", {"use_sliding_window": False}),
]  # fmt: skip


def written(mill, folder=None, kind="F32", split="gpt-2"):
    return write_gguf(folder or mill.model, mill.folder / "model.gguf", kind, split)


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize(("family", "changes"), slow_except(MODELS[1:4:2], MODELS), ids=str)
def test_it_gives_what_the_model_gives(mill, zoo, family, changes):
    file = written(mill, folder := zoo.folder(family, **changes), split="qwen2" if family == "qwen2" else "gpt-2")
    for batching in ("packed", "left_pad"):
        assert_matches(run_rows(mill, file, batching=batching), reference(folder, TINY_PROMPTS), 1e-4)


@pytest.mark.usefixtures("in_float32")
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "BF16"])
def test_quantised_tensors_are_those_that_transformers_reads(mill, zoo, kind):
    file = written(mill, folder := zoo.folder("llama", hidden_size=64, intermediate_size=96), kind)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(mill.folder, gguf_file=file.name, dtype=torch.float32),
        tokenizer_of(folder),
    )
    expected = [generate_alone(model, tokenizer.encode(text), NEW_TOKENS) for text in TINY_PROMPTS]
    assert_matches(run_rows(mill, file), expected, 1e-4)


@pytest.mark.slow
def test_a_real_model_chats_as_from_its_own_files(mill):
    written(mill, SMOLLM2, "BF16", "smollm")
    rows, sampling = ["What is 17 times 230?", "Say hi. \u00e9\u4e2d"], {"max_new_tokens": 24}
    original, from_gguf = (mill.run(rows, model={"uri": uri}, sampling=sampling) for uri in (SMOLLM2, "model.gguf"))
    assert all(
        original[name] == from_gguf[name] for name in ("out_prompt_tokens", "out_token_ids", "out_finish_reason")
    )
    assert (
        from_gguf.manifest["model"]["dtype"] == "int16"
        and verify_output(from_gguf.folder)["comparison"] == "bit for bit"
    )
    # Here transformers' own class departs from the published tokenizer, which llama.cpp follows.
    spaced = mill.run(
        ["It is  17\n\n 1"], model={"uri": "model.gguf"}, task={"kind": "score"}, sampling={"logprobs": True}
    )
    assert spaced["out_token_ids"][0][-5:] == Tokenizer.from_pretrained(SMOLLM2).encode("It is  17\n\n 1").ids[-5:]


def test_a_file_in_storage_is_pinned_by_its_content(mill, zoo):
    model = {"uri": "memory://models/a.GGUF", "quantize": "int8"}
    MemoryFileSystem().pipe_file("/models/a.GGUF", written(mill).read_bytes())
    assert mill.run(TINY_PROMPTS, "out", model=model).result.reproducibility == "row"
    assert crosscheck(load_job(mill.job(model=model)), 3)["ok"]
    MemoryFileSystem().pipe_file("/models/a.GGUF", written(mill, zoo.folder("llama", seed=1)).read_bytes())
    with pytest.raises(JobError, match="weights was"):
        mill.run(out="out", model=model)


def test_an_unknown_way_to_split_text_needs_a_tokenizer(mill):
    model = {"uri": str(written(mill, split="viking"))}
    with pytest.raises(JobError, match=r"model\.tokenizer"):
        mill.run(TINY_PROMPTS, model=model)
    assert mill.run(model=model | {"tokenizer": str(mill.model)})["out_token_ids"] == mill.run()["out_token_ids"]


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        (lambda writer: writer.add_sliding_window(8), "llama.attention.sliding_window = 8"),
        (lambda writer: writer.add_rope_dimension_count(4), "llama.rope.dimension_count = 4"),
        (lambda writer: writer.add_uint16("split.count", 2), "llama-gguf-split --merge"),
    ],
)
def test_what_would_be_misread_is_refused(mill, monkeypatch, addition, message):
    monkeypatch.setattr(gguf.GGUFWriter, "add_add_bos_token", lambda writer, _: addition(writer))
    with pytest.raises(JobError, match=message):
        mill.run(TINY_PROMPTS, model={"uri": str(written(mill))})


def test_a_missing_or_cut_file_is_named(mill):
    with pytest.raises(JobError, match="there is no file"):
        mill.run(TINY_PROMPTS, model={"uri": "absent.gguf"})
    (file := written(mill)).write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(JobError, match="cannot read the GGUF file"):
        mill.run(model={"uri": str(file)})
