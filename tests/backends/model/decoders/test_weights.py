"""The architecture table, the streaming loader and what is read from a config, against transformers and PEFT."""

import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.model import tensors
from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.model.decoders.rotary import rotary_of
from rowmill.backends.model.decoders.weights import Checkpoint
from rowmill.backends.model.facts import read_facts
from rowmill.backends.types.execution import ModelFiles
from rowmill.runner import verify_output
from rowmill.schemas import JobError
from tests.support.agreement import CONFIG_FEATURES, NEW_TOKENS, TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.models import generate_alone, load_reference, random_model, tokenizer_of

pytestmark = pytest.mark.usefixtures("in_float32")

QWEN3_30B_A3B = {
    "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
}  # fmt: skip


def facts_of(folder, family, **settings):
    AutoConfig.for_model(family, **settings).save_pretrained(folder)
    return read_facts(ModelFiles(str(folder), None))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", QWEN3_30B_A3B),
        *((family, {}) for family in ("gpt2", "gpt_neox", "llama", "gemma3_text", "mixtral", "qwen2_moe", "gpt_oss")),
        *((family, {}) for family in ("gemma4_text", "qwen3_5_text", "nemotron_h")),
    ],
)
def test_the_estimate_of_parameters(tmp_path, family, settings):
    facts = facts_of(tmp_path, family, **settings)
    with torch.device("meta"):
        counted = AutoModelForCausalLM.from_config(facts.config).num_parameters()
    assert facts.parameters == pytest.approx(counted, rel=0.02)


@pytest.mark.parametrize(("family", "context"), [("gemma3_text", 4096), ("llama", 32768)])
def test_scaling_lengthens_the_context_only_if_every_layer_has_it(tmp_path, family, context):
    scaling = {"rope_type": "linear", "factor": 8.0}
    assert facts_of(tmp_path, family, max_position_embeddings=4096, rope_scaling=scaling).context == context


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt_neox", {}), *(case for case in CONFIG_FEATURES if "rope_parameters" in case[1])],
    ids=str,
)
def test_rotary_frequencies_have_transformers_bits(family, changes):
    model = random_model(family, **changes)
    ours, theirs = (
        rotary_of(model.config, read_architecture(model.config).layers[0].mixer.rotated, None),
        model.base_model.rotary_emb,
    )
    assert (ours.frequencies.tobytes(), ours.scale) == (theirs.inv_freq.numpy().tobytes(), theirs.attention_scaling)


def edited(mill, source, edit):
    """A copy of a model, with `edit` applied to its tensors."""
    folder = shutil.copytree(source, mill.folder / "model")
    state = load_file(folder / "model.safetensors")
    edit(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    "edit",
    [
        lambda state: state.update({HEAD: state.pop(EMBEDDING)}),
        lambda state: state.update({HEAD: state[EMBEDDING].clone()}),
        lambda state: state.update({HEAD: state[EMBEDDING].flip(0)}),
    ],
    ids=["only the head", "both", "both, and they differ"],
)
def test_a_tied_head_is_whatever_transformers_makes_of_it(mill, zoo, edit):
    folder = edited(mill, zoo.folder("llama", tie_word_embeddings=True), edit)
    assert_matches(run_rows(mill, folder, batching="packed"), reference(folder, TINY_PROMPTS))


@pytest.mark.parametrize("form", ["shards", "zip", "before zip", "without the model's prefix"])
def test_checkpoint_formats(mill, form):
    folder, model = shutil.copytree(mill.model, mill.folder / "model"), load_reference(mill.model)
    (folder / "model.safetensors").unlink()
    if form == "shards":
        model.save_pretrained(folder, max_shard_size="50KB")
    elif "zip" in form:
        torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "zip")
    else:
        state = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}
        save_file(state, folder / "model.safetensors")
    assert_matches(run_rows(mill, folder, batching="packed"), reference(mill.model, TINY_PROMPTS))


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop(UP), r"lacks layers\.1\.mlp\.up_proj\.weight"),
        (lambda state: state.update({UP: state[UP][:7].clone()}), r"has the shape \(7, 48\)"),
    ],
    ids=["missing", "another shape"],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(mill, edit, message):
    with pytest.raises(JobError, match=rf"model\.uri: .*{message}"):
        run_rows(mill, edited(mill, mill.model, edit))


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "target_modules": ["k_proj", "gate_proj", "lm_head"]},
        {"layers_to_transform": [1]},
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_adapters_give_pefts_results(mill, options):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 8, "init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]}
    adapted = get_peft_model(load_reference(mill.model), LoraConfig(**settings | options)).eval()
    adapted.save_pretrained(mill.folder / "adapter", save_embedding_layers=False)
    expected = [generate_alone(adapted, tokenizer_of(mill.model).encode(text), NEW_TOKENS) for text in TINY_PROMPTS]
    assert_matches(run_rows(mill, mill.model, adapter="adapter", batching="packed"), expected)


def test_weights_stream_without_a_full_copy_on_the_host(zoo, monkeypatch):
    folder, read = zoo.folder("llama", num_hidden_layers=8), tensors._read_safetensor
    alive, peaks = weakref.WeakValueDictionary(), []

    def watched(*location):
        tensor = read(*location)
        alive[len(peaks)] = tensor.base  # The base owns the memory, and lives as long as any view of it.
        peaks.append(sum(array.nbytes for array in alive.values()))
        return tensor

    monkeypatch.setattr(tensors, "_read_safetensor", watched)
    PackedDecoder(Checkpoint.open(str(folder), AutoConfig.from_pretrained(folder), "float32", None), CpuKernels())
    sizes = [tensor.nbytes for tensor in load_file(folder / "model.safetensors").values()]
    assert len(peaks) == len(sizes)
    assert max(peaks) < 1.2 * max(sizes) < sum(sizes) / 8


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_decoders_packed_embeddings_equal_transformers_and_keep_their_bits(mill, pooling):
    task = {"kind": "embed", "pooling": pooling}
    runs = [
        mill.run(TINY_PROMPTS, task=task, hardware=hardware)
        for hardware in ({}, {"max_batch_rows": 1, "max_batch_tokens": 7}, {"batching": "left_pad"})
    ]
    assert (runs[0].result.reproducibility, runs[0]["out_embedding"]) == ("row", runs[1]["out_embedding"])
    np.testing.assert_allclose(runs[0]["out_embedding"], runs[2]["out_embedding"], atol=1e-4)


def test_a_decoders_embeddings_that_were_begun_left_padded_resume_and_verify_so(mill):
    settings = {"out": "out", "task": {"kind": "embed"}, "output": {"rows_per_part": 4}}
    first = mill.run(TINY_PROMPTS, hardware={"batching": "left_pad"}, **settings)
    (first.folder / "data/part-00001.parquet").unlink()
    resumed = mill.run(**settings)
    assert (resumed.table, resumed.result.rows_computed, resumed.manifest["engines"]) == (first.table, 3, ["left_pad"])
    report = verify_output(resumed.folder)
    assert report["ok"] and report["comparison"] == "bit for bit"


def test_each_stored_type_is_read_without_parsing_the_header_again(tmp_path):
    kinds = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e8m0fnu int64 int32 int16 int8 uint8 bool"
    state = {kind: torch.tensor([[1, 2, 4], [64, 8, 1]]).to(getattr(torch, kind)) for kind in kinds.split()}
    state |= {"scalar": torch.tensor(0.5), "empty": torch.ones(0, 3)}
    save_file(state | {"other": torch.ones(1).to(torch.float8_e5m2)}, path := tmp_path / "model.safetensors")
    readers = tensors.read_tensors(tmp_path, path.name)
    with path.open("r+b") as file:
        file.write(bytes(16))
    for name, expected in state.items():
        tensor = tensors.to_torch(readers[name]())
        assert (tensor.dtype, tensor.shape, tensor.tolist()) == (expected.dtype, expected.shape, expected.tolist())
    with pytest.raises(ValueError, match="the type F8_E5M2"):
        readers["other"]()


@pytest.mark.slow
def test_only_a_process_that_reads_bfloat16_loads_that_type(tmp_path):
    save_file({"wide": torch.ones(1), "half": torch.tensor([1.5]).bfloat16()}, tmp_path / "model.safetensors")
    script = """
import pathlib, sys, rowmill.runner.execute.worker_process
from rowmill.backends.model.tensors import read_tensors

for name in ("wide", "half"):
    print(float(read_tensors(pathlib.Path(), "model.safetensors")[name]()[0]), "ml_dtypes" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["1.0 False", "1.5 True"]
