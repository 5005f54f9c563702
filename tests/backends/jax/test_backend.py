import json
import os
import random
import re
import shutil
from collections import Counter

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from torch.utils._python_dispatch import TorchDispatchMode

from rowmill.backends.configure import configure_execution
from rowmill.backends.devices import Machine
from rowmill.backends.jax.backend import device_grid, open_model_runner
from rowmill.backends.model.decoders import weights
from rowmill.backends.model.decoders.architectures import model_types
from rowmill.runner.audit.verify import verify
from rowmill.schemas import JobError, load_job
from tests.support.agreement import CONFIG_FEATURES, REAL_PROMPTS, TINY_PROMPTS, assert_matches, reference, run_rows
from tests.support.batches import batch_of
from tests.support.marks import slow_except
from tests.support.mill import read_output, setup_of
from tests.support.models import DECODERS, GPT2, PYTHIA, SMOLLM2, load_reference, random_model, with_lora
from tests.support.texts import byte_level_tokenizer, prompts

JAX = {"backend": "jax"}
XL_GENERATE = {"sampling": {"max_new_tokens": 30}, "xl_memory": {"segment_length": 8, "memory_length": 12, "sinks": 3}}
TOKENS = random.Random(0).choices(range(320), k=70)


def model_runner_for(mill, model, shards=1):
    job = mill.job(["a"], model={"uri": str(model)}, hardware=JAX | {"tensor_parallel": shards})
    setup = setup_of(load_job(job))
    mesh = Mesh(device_grid(setup.execution)[0], ("model",))
    return open_model_runner(setup.sources.fetch(tensors=True), setup.facts, setup.execution, mesh, Counter())


def assert_logits_match(model_runner, loaded, last_alone=0):
    model_runner.reserve(5)
    split = len(TOKENS) - last_alone
    spans = [(TOKENS[:split], [3, 1, 4, 0, 2], 0), (TOKENS, [3, 1, 4, 0, 2], split)][: 1 + bool(last_alone)]
    logits = np.concatenate([model_runner.logits(model_runner.forward(batch_of([span]))) for span in spans])
    np.testing.assert_allclose(logits, loaded(torch.tensor([TOKENS])).logits[0].detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    slow_except(
        [("gemma3_text", {})],
        [*((family, {}) for family in DECODERS if family in model_types("jax")), *CONFIG_FEATURES],
    ),
    ids=str,
)
def test_logits_match_transformers(mill, zoo, family, changes):
    model = zoo.folder(family, **changes)
    assert_logits_match(model_runner_for(mill, model), load_reference(model), last_alone=0 if changes else 2)


@pytest.mark.parametrize(
    ("family", "shards"),
    slow_except(
        [("qwen2", 4)],
        [("gptj", 2), ("gpt_neox", 4), ("gpt2", 2), ("qwen2", 4), ("qwen3", 2), ("gemma3_text", 2), ("olmo3", 2)],
    ),
)
def test_logits_match_when_the_model_is_split(mill, zoo, family, shards):
    model = zoo.folder(family, vocab_size=331, **{"intermediate_size": 101} if family == "qwen2" else {})
    assert_logits_match(model_runner_for(mill, model, shards), load_reference(model))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "shards"), [(SMOLLM2, 1), (GPT2, 4), (PYTHIA, 2)])
def test_real_models(mill, model, shards):
    run = run_rows(mill, model, REAL_PROMPTS, tensor_parallel=shards, max_batch_rows=4, max_batch_tokens=128, **JAX)
    assert_matches(run, reference(model, REAL_PROMPTS), 2e-2 if model == PYTHIA else 1e-3)


@pytest.mark.parametrize(
    ("family", "shards"), slow_except([("llama", 2)], [("llama", 2), ("gpt2", 1), ("gpt2", 2), ("gpt2", 4)])
)
def test_meshes_give_torchs_tokens_and_replicas_change_no_bit(mill, zoo, family, shards):
    # No number of shards divides GPT-2's real vocabulary.
    model = {"uri": str(zoo.folder(family, **{"vocab_size": 50_257} if family == "gpt2" else {}))}

    def run(replicas):
        hardware = JAX | {"data_parallel": replicas, "tensor_parallel": shards}
        return mill.run(prompts(12), model=model, hardware=hardware, output={"rows_per_part": 3})

    single = run(1)
    assert single["out_token_ids"] == mill.run(model=model)["out_token_ids"]
    if shards < 4:
        double = run(2)
        assert double.table == single.table
        assert double.result.counters["programs"] > single.result.counters["programs"]


def test_each_device_holds_its_share_and_no_step_gathers_weights(mill, zoo):
    model_runner = model_runner_for(
        mill, zoo.folder("llama", num_key_value_heads=4, hidden_size=128, vocab_size=1000), 4
    )
    model_runner.reserve(9)
    model_runner.forward(batch_of([([5], [0], 0)]))
    for arrays in ((model_runner.outside, model_runner.layers), model_runner.caches):
        leaves, held = jax.tree.leaves(arrays), Counter()
        for shard in (shard for leaf in leaves for shard in leaf.addressable_shards):
            held[shard.device] += shard.data.nbytes
        assert list(held.values()) == pytest.approx([sum(leaf.nbytes for leaf in leaves) / 4] * 4, rel=0.02)
    (program,) = (program.as_text() for key, program in model_runner.programs.compiled.items() if key[0] == "layer")
    assert set(re.findall(r" (all-\w+|collective-\w+)[\w-]*\(", program)) == {"all-reduce"}


@pytest.mark.parametrize(
    "settings",
    slow_except(
        [XL_GENERATE],
        [
            {"sampling": {"n": 3, "temperature": 0.9, "top_p": 0.9, "max_new_tokens": 30}},
            {"task": {"kind": "score"}, "sampling": {"logprobs": True}},
            {"task": {"kind": "choose", "choices": ["mill", "the old wheel", "slow water " * 9]}},
            XL_GENERATE,
            {
                "task": {"kind": "score"},
                "sampling": {"logprobs": True},
                "xl_memory": {"segment_length": 8, "memory_length": 12, "sinks": 3},
            },
        ],
    ),
    ids=["sampled", "score", "choose", "xl-generate", "xl-score"],
)
@pytest.mark.usefixtures("in_float32")
def test_tasks_match_the_torch_back_end(mill, settings):
    expected, on_jax = (mill.run(prompts(14), hardware=hardware, **settings) for hardware in ({}, JAX))
    for column in set(expected.table.column_names) - {"out_key"}:
        close = [pytest.approx(cell, abs=1e-3) for cell in expected[column]] if "prob" in column else expected[column]
        assert on_jax[column] == close


@pytest.mark.slow
def test_a_shared_prefix_is_computed_once_and_batch_slots_are_reused(mill):
    rows = [{"prompt": "stone " * 99 + text, "budget": 1 + 29 * (n % 4 == 0)} for n, text in enumerate(prompts(16))]
    run = mill.run(rows, sampling={"columns": {"max_new_tokens": "budget"}}, hardware=JAX | {"max_batch_rows": 4})
    assert run.manifest["engines"] == ["paged"]
    assert run.result.counters["prefix_hit_tokens"] >= 15 * 96
    assert run.result.counters["steps"] < 2 * 30


@pytest.mark.slow
def test_a_thousand_mixed_lengths_compile_at_most_twelve_programs(mill):
    compiled = []
    listener = lambda event, *_, **__: compiled.append(event.endswith("backend_compile_duration"))  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    run = mill.run(prompts(1000, longest=180), hardware=JAX, sampling={"max_new_tokens": 3})
    jax.monitoring.unregister_event_duration_listener(listener)
    assert len(set(run["out_prompt_tokens"])) > 150
    assert 3 < sum(compiled) == run.result.counters["programs"] <= 12


@pytest.mark.slow
def test_a_restart_gives_the_same_bits_with_a_cache_that_had_to_grow(mill):
    settings = {"out": "out", "hardware": JAX | {"cache_memory": "20KiB"}, "output": {"rows_per_part": 4}}
    first = mill.run(prompts(12), **settings)
    (first.folder / "data/part-00001.parquet").unlink()
    assert mill.run(prompts(12), **settings).table == first.table
    assert first["out_token_ids"] == mill.run(prompts(12))["out_token_ids"]
    report = verify(str(first.folder), 4, 0, [])
    assert (report["problems"], report["comparison"]) == ([], "bit for bit")


@pytest.mark.slow
def test_the_command_makes_its_own_devices_and_mends_its_compilation_cache(mill):
    environment = os.environ | {"XDG_CACHE_HOME": str(mill.folder / "cache")}
    job = mill.job(prompts(4), hardware=JAX | {"tensor_parallel": 2})
    assert mill.command("run", job, "output.uri=a", env=environment).returncode == 0
    entries = list((mill.folder / "cache/rowmill/jax").glob("jit_layer-*"))
    os.truncate(entries[0], 100)
    done = mill.command("run", job, "output.uri=b", env=environment)
    assert done.returncode == 0 and "Warning" not in done.stderr
    assert entries[0].stat().st_size > 100
    assert read_output(mill.folder / "a") == read_output(mill.folder / "b")


def test_no_torch_operation_runs_but_for_transformers_rotary_frequencies(mill, monkeypatch):
    class Forbidden(TorchDispatchMode):
        def __torch_dispatch__(self, operation, *_, **__):
            raise AssertionError(operation)

    rotary = weights.rotary_of(load_reference(mill.model).config, 12, None)
    monkeypatch.setattr(weights, "rotary_of", lambda *_: rotary)
    with Forbidden():
        assert mill.run(["the mill"], hardware=JAX).result.rows_failed == 0


def test_bfloat16(mill):
    run = mill.run(TINY_PROMPTS, model={"dtype": "bfloat16"}, sampling={"max_new_tokens": 1}, hardware=JAX)
    exact = [logprobs[0] for _, logprobs in reference(mill.model, TINY_PROMPTS)]
    assert run["out_logprob"] == pytest.approx(exact, abs=0.25)
    assert run["out_logprob"] != pytest.approx(exact, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", slow_except(["sharded"], ["sharded", "pickled"]))
def test_checkpoint_formats(mill, form):
    model = random_model("gptj").to(torch.bfloat16)
    model.save_pretrained(mill.folder / "model", max_shard_size="40KB" if form == "sharded" else "1GB")
    byte_level_tokenizer().save_pretrained(mill.folder / "model")
    if form == "pickled":
        (mill.folder / "model/model.safetensors").unlink()
        torch.save(model.state_dict(), mill.folder / "model/pytorch_model.bin")
    assert len(list((mill.folder / "model").glob("*.safetensors"))) != 1
    assert_logits_match(model_runner_for(mill, mill.folder / "model"), load_reference(mill.folder / "model"))


@pytest.mark.parametrize(
    ("family", "targets"),
    slow_except([("llama", ["q_proj", "down_proj"])], [("llama", ["q_proj", "down_proj"]), ("gpt2", ["c_attn"])]),
)
def test_lora(mill, zoo, family, targets):
    with_lora(zoo.folder(family), mill.folder / "adapter", targets)
    expected, on_jax = (run_rows(mill, zoo.folder(family), adapter="adapter", **hardware) for hardware in ({}, JAX))
    assert on_jax["out_token_ids"] == expected["out_token_ids"] != run_rows(mill, zoo.folder(family))["out_token_ids"]


def write_slim(model, folder, shards=8):
    """Save a model as mesh-transformer-jax does. Biases that are summed over shards are spread unevenly."""
    state = {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}

    def columns(name):
        return np.split(state[name].T, shards, axis=-1)

    def spread(bias):
        return [2 * bias, -bias, *[0 * bias] * (shards - 2)]

    def norm(name):
        return {"offset": [state[f"{name}.bias"]] * shards, "scale": [state[f"{name}.weight"]] * shards}

    shift = np.full(model.config.n_embd, 0.5, np.float32)
    tree = {
        "embedding_shard/~/linear": {"w": np.split(state["transformer.wte.weight"], shards), "b": spread(shift)},
        "projection_shard/~/linear": {"w": columns("lm_head.weight"), "b": columns("lm_head.bias")},
        "projection_shard/~/replicated_layer_norm": norm("transformer.ln_f"),
    }
    for index in range(model.config.n_layer):
        ours, theirs = f"layer_{index}/~/", f"transformer.h.{index}."
        for suffix, letter in (("", "q"), ("_1", "v"), ("_2", "k")):
            tree[f"{ours}linear{suffix}"] = {"w": columns(f"{theirs}attn.{letter}_proj.weight")}
        tree[f"{ours}linear_3"] = {"w": np.split(state[f"{theirs}attn.out_proj.weight"].T, shards)}
        tree[f"{ours}linear_4"] = {"w": columns(f"{theirs}mlp.fc_in.weight"), "b": columns(f"{theirs}mlp.fc_in.bias")}
        down = np.split(state[f"{theirs}mlp.fc_out.weight"].T, shards)
        tree[f"{ours}linear_5"] = {"w": down, "b": spread(state[f"{theirs}mlp.fc_out.bias"])}
        tree[f"{ours}replicated_layer_norm"] = norm(f"{theirs}ln_1")
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list))
    for shard in range(shards):
        (folder / f"shard_{shard}").mkdir(parents=True)
        arrays = [*(leaf[shard].astype(ml_dtypes.bfloat16).view("V2") for leaf in leaves), np.array(383_500)]
        for piece, members in enumerate(np.array_split(range(len(arrays)), 16)):
            np.savez(folder / f"shard_{shard}/{piece}.npz", *(arrays[member] for member in members))
    model.float().transformer.wte.weight.data += 0.5


def test_a_slim_checkpoint(mill):
    model, folder = random_model("gptj", num_hidden_layers=11, num_attention_heads=8).bfloat16(), mill.folder / "slim"
    write_slim(model, folder)
    tokenizer = {"uri": "slim", "tokenizer": str(mill.model)}
    with pytest.raises(JobError, match=r"put a GPT-J config\.json beside the shards"):
        mill.run(["a"], model=tokenizer, hardware=JAX)
    model.config.save_pretrained(folder)
    with pytest.raises(JobError, match=r"Set hardware\.backend: jax"):
        mill.run(["a"], model=tokenizer)
    byte_level_tokenizer().save_pretrained(folder)
    fresh = random_model("gptj", num_hidden_layers=11, num_attention_heads=8)
    fresh.load_state_dict(model.state_dict())
    assert_logits_match(model_runner_for(mill, folder, 2), fresh)


@pytest.mark.parametrize(
    ("family", "changes", "hardware", "message"),
    [
        ("llama", {}, {"tensor_parallel": 3}, "choose from 1x1, 1x2, 1x4"),
        ("llama", {}, {"accelerator": "tpu"}, "JAX finds no tpu device"),
        ("llama", {}, {"batching": "packed"}, "hardware.batching"),
        ("mixtral", {}, {}, "the architecture mixtral"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, {}, "rotary scaling dynamic"),
        ("llama", {"hidden_act": "tanh"}, {}, "the activation tanh"),
        ("bloom", {}, {}, "the architecture bloom"),
    ],
)
def test_refusals(mill, zoo, family, changes, hardware, message):
    with pytest.raises(JobError, match=message):
        mill.run(["a"], model={"uri": str(zoo.folder(family, **changes))}, hardware=JAX | hardware)


def test_a_tensor_that_the_decoder_would_ignore_is_refused(mill, zoo):
    config = shutil.copytree(zoo.folder("qwen3"), mill.folder / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "llama"}))
    with pytest.raises(JobError, match=r"no use for 4 tensors .* layers\.0\.self_attn\.k_norm"):
        mill.run(["a"], model={"uri": "model"}, hardware=JAX)


def test_meshes_on_a_tpu_host(mill):
    def mesh(**hardware):
        setup = setup_of(load_job(mill.job(["a"], hardware=JAX | hardware)))
        return configure_execution(setup.job, setup.facts, "bfloat16", Machine("tpu", "TPU", 8, 2**34, 96)).mesh

    assert mesh(tensor_parallel=2) == (4, 2)
    with pytest.raises(JobError, match=r"there are 8 devices.*8x1, 4x2, 2x4"):
        mesh(data_parallel=4, tensor_parallel=4)
