"""Level `row` on CUDA: nothing about how a job runs changes a bit of its results."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from rowmill.backends.devices import find_machine
from rowmill.backends.kernels.cuda.device import Gpu, Interpreter
from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.model.decoders.architectures import read_architecture
from rowmill.backends.torch import verdicts
from rowmill.backends.torch.verdicts import Verdict
from rowmill.runner.audit.verify import verify
from tests.support.drafts import damaged_drafts
from tests.support.gpu import HALF_TYPES, ON_GPU, by_device
from tests.support.marks import slow, slow_except
from tests.support.mill import read_output
from tests.support.models import DECODERS
from tests.support.processes import has_ended, part_stamps, running, wait_until
from tests.support.texts import BOS, prompts

DEVICE = Gpu if ON_GPU else Interpreter
SHAPE = by_device(
    {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1},
    {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"head_dim": 128, "num_hidden_layers": 4, "vocab_size": 32_000, "max_position_embeddings": 2048},
)
SAMPLING = {"max_new_tokens": by_device(3, 130), "temperature": 0.9, "ignore_eos": True, "logprobs": True}
SAMPLING |= by_device({}, {"top_p": 0.9, "repetition_penalty": 1.2, "n": 2})


def id_rows(count):
    """Two in three share a prefix, and each of the first few ends with a block."""
    random = np.random.default_rng(0)
    prefix = random.integers(2, 320, by_device(70, 700)).tolist()
    rows = [
        prefix * bool(row % 3) + random.integers(2, 320, random.integers(1, by_device(9, 300))).tolist()
        for row in range(count)
    ]
    return [
        {"ids": [BOS, *((ids * 63)[: len(ids) // 64 * 64 + 63] if row < 4 else ids)]} for row, ids in enumerate(rows)
    ]


ROWS = id_rows(by_device(4, 48))
BLOCK_BYTES = 64 * 2 * 2 * by_device(24, 4 * 8 * 128)
# Settings of `hardware`, and what shows that they changed how the job ran.
VARIANTS = {
    "one row": ({"max_batch_rows": 1}, lambda counts: counts["step_rows"] == counts["steps"]),
    "few rows": ({"max_batch_rows": by_device(2, 5)}, lambda counts: 1 < counts["step_rows"] / counts["steps"] <= 5),
    "small budget": ({"max_batch_tokens": 53}, lambda counts: counts["tokens_computed"] <= 53 * counts["steps"]),
    "other budget": ({"max_batch_tokens": by_device(130, 1000)}, lambda counts: True),
    "no sharing": ({"prefix_sharing": False}, lambda counts: True),
    "no graphs": ({"cuda_graphs": False}, lambda counts: "replays" not in counts),
    "tight cache": ({"cache_memory": by_device(6, 36) * BLOCK_BYTES}, lambda counts: counts["preemptions"] > 0),
}


def settings(zoo, dtype, **hardware):
    return {
        "model": {"uri": str(zoo.folder("qwen3", tokenizer=False, **SHAPE)), "dtype": dtype},
        "prompt": {"tokens_column": "ids"},
        "sampling": SAMPLING,
        "hardware": {"accelerator": "cuda", "data_parallel": 1} | hardware,
    }


def bits(run):
    assert run.result.reproducibility == "row"
    assert not any(run["out_error"])
    return run["out_token_ids"], [[each.hex() for each in row] for row in run["out_token_logprobs"]]


def count_replays(monkeypatch):
    replays, capture = [], DEVICE.capture

    def counted(self, work):
        replay = capture(self, work)
        return lambda: replays.append(1) or replay()

    monkeypatch.setattr(DEVICE, "capture", counted)
    return replays


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("names", [pytest.param(["small budget"], id="one"), slow(list(VARIANTS), id="all")])
def test_batches_sharing_graphs_and_the_cache(trusting_mill, zoo, monkeypatch, dtype, names):
    replays, found, variants = count_replays(monkeypatch), {}, {name: VARIANTS[name] for name in names}
    for name, (hardware, differed) in ({"default": ({}, lambda counts: counts["replays"] > 2)} | variants).items():
        replays.clear()
        run = trusting_mill.run(ROWS, **settings(zoo, dtype, **hardware))
        counts = run.result.counters | ({"replays": len(replays)} if replays else {})
        found[name] = bits(run), counts
        assert differed(counts), (name, counts)
    assert [name for name, (own, _) in found.items() if own != found["default"][0]] == []
    assert len({json.dumps(counts) for _, counts in found.values()}) == len(found)


@pytest.mark.slow
@pytest.mark.parametrize("family", by_device(["gemma4_text", "gpt_oss", "qwen3_5_moe_text"], DECODERS))
def test_each_architecture(trusting_mill, rehearsals, zoo, family):
    """In the interpreter, three that between them take every kernel."""
    stem, model = id_rows(2)[1]["ids"][:70], {"uri": str(zoo.folder(family)), "dtype": HALF_TYPES[0]}
    rows = [{"ids": [*stem, *range(5 + row, 7 + 2 * row)]} for row in range(by_device(2, 24))]
    sampling, runs = SAMPLING | {"max_new_tokens": by_device(2, 100), "n": 2}, []
    for hardware in (
        {},
        {"max_batch_tokens": 53, "cache_memory": "80KiB"},
        {"max_batch_rows": 1, "prefix_sharing": False},
    ):
        rehearsals.are_run = ON_GPU or not runs
        runs.append(trusting_mill.run(rows, **settings(zoo, "", **hardware) | {"model": model, "sampling": sampling}))
    assert bits(runs[0]) == bits(runs[1]) == bits(runs[2])
    assert len({json.dumps(run.result.counters) for run in runs}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_scoring_a_generated_row_repeats_its_bits(trusting_mill, zoo, dtype):
    generated = trusting_mill.run(ROWS, **settings(zoo, dtype))
    rows = [{"ids": ids + new} for ids, new in zip(generated["ids"], generated["out_token_ids"], strict=True)]
    scoring = settings(zoo, dtype) | {"task": {"kind": "score"}, "sampling": {"logprobs": True}}
    scored = trusting_mill.run(rows[: by_device(1, None)], **scoring)["out_token_logprobs"]
    assert [row[-SAMPLING["max_new_tokens"] :] for row in scored] == generated["out_token_logprobs"][: len(scored)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"frequency_penalty": 0.4, "top_logprobs": 2},
        {"stop": ["xx", " the"], "ignore_eos": False},
        {"reasoning": {"start": "", "end": " the", "budget": 4}, "regex": "((the|a) mills? ){9}", "ignore_eos": False},
    ][by_device(3, 0) :],
    ids=lambda settings: next(iter(settings)),
)
def test_good_damaged_and_no_drafts(trusting_mill, monkeypatch, sampling):
    mill, rows = trusting_mill, by_device(["the old mill by a slow river"], prompts(12))
    own = {"model": {"dtype": HALF_TYPES[0]}, "sampling": SAMPLING | {"max_new_tokens": by_device(14, 90)} | sampling}
    hardware = {"accelerator": "cuda", "data_parallel": 1}
    plain = mill.run(rows, hardware=hardware | {"speculation": False}, **own)
    # The CPU's tokens in float32 are nearly the same.
    mill.run(rows, "earlier", sampling=own["sampling"])
    for share in by_device([0.3], [0, 0.3, 1]):
        with damaged_drafts(monkeypatch, share):
            run = mill.run(rows, hardware=hardware, output={"reuse_from": "earlier"}, **own)
        assert run.table == plain.table
        drafted, accepted = (run.result.counters.get(f"drafted_tokens{each}", 0) for each in ("", "_accepted"))
        assert (accepted or share == 1) and (accepted < drafted or share != 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("place", slow_except(["run"], ["run", "logits", "capture", "load", "cache"]))
def test_running_out_of_memory_changes_no_bit(trusting_mill, zoo, monkeypatch, log, place):
    rows, own = by_device([{"ids": [BOS, 5, 6]}, {"ids": [BOS, 7]}], ROWS), settings(zoo, HALF_TYPES[0])
    expected, engine_started = bits(trusting_mill.run(rows, **own)), []

    def failing(owner, name, when):
        method = getattr(owner, name)

        def fails_once(self, *arguments, **options):
            if when(*arguments) and not failures:
                failures.append(name)
                raise torch.OutOfMemoryError("CUDA out of memory")
            return method(self, *arguments, **options)

        monkeypatch.setattr(owner, name, fails_once)

    failures = []
    if place == "capture":
        failing(DEVICE, "capture", lambda work: True)
    elif place == "load":
        failing(CudaKernels, "rehearse", lambda tokens, layers: True)
    elif place == "cache":
        failing(CudaKernels, "reserve", lambda blocks, states=0: blocks > 1)
    else:
        failing(
            CudaKernels,
            "run",
            lambda step, _: not engine_started.append(1) and place == "run" and len(engine_started) > 1,
        )
        failing(CudaKernels, "logits", lambda states: place == "logits" and len(engine_started) > 1)
    assert bits(trusting_mill.run(rows, **own)) == expected
    assert failures and any("memory" in line for line in log)


def test_the_cache_takes_what_is_free(trusting_mill, zoo, monkeypatch):
    reserved, reserve = [], CudaKernels.reserve
    monkeypatch.setattr(CudaKernels, "reserve", lambda self, *sizes: reserved.append(sizes[0]) or reserve(self, *sizes))
    sizes = []
    for free in (1000, 1400):
        monkeypatch.setattr(DEVICE, "free_memory", lambda self, free=free: free * BLOCK_BYTES)
        own = settings(zoo, HALF_TYPES[0], max_batch_rows=999, max_batch_tokens=64)
        trusting_mill.run([{"ids": [5]}], **own | {"sampling": {"max_new_tokens": 1}})
        sizes.append(reserved[-1])
    assert 500 < sizes[0] < 1000 and sizes[1] - sizes[0] == pytest.approx(390, abs=by_device(10, 60))


@pytest.mark.slow
def test_kill_9_then_run_then_verify(trusting_mill, zoo, monkeypatch):
    """As users run it: by the command, with a worker that is given its groups ahead, and on a GPU the self-test."""
    mill, rows = trusting_mill, by_device([{"ids": [5 + n, 6]} for n in range(6)], ROWS * 4)
    own = settings(zoo, HALF_TYPES[0], max_batch_rows=by_device(1, 5)) | {"output": {"rows_per_part": by_device(2, 16)}}
    job, out = mill.job(rows, "out", **own), mill.folder / "out"
    if not ON_GPU:
        monkeypatch.setattr(verdicts, "_run_in_subprocess", lambda *_: Verdict("row"))
        architecture = read_architecture(AutoConfig.from_pretrained(own["model"]["uri"]))
        verdicts.cuda_verdict(find_machine("cuda"), architecture, HALF_TYPES[0])
    with running(job) as process:
        wait_until(lambda: part_stamps(out) or has_ended(process))
        children = process.children()
        process.kill()
    wait_until(lambda: all(map(has_ended, children)), seconds=20)
    assert part_stamps(out) and not (out / "_SUCCESS").exists()
    done = mill.command("run", job, "hardware.max_batch_rows=auto", "--json")
    result = json.loads(done.stdout)
    assert result["reproducibility"] == "row" and result["rows_reused"] and result["rows_computed"]
    assert "testing the CUDA kernels" not in done.stderr
    verified = verify(str(out), 32, 0, by_device(["hardware.accelerator=cuda"], []))
    assert (verified["problems"], verified["comparison"]) == ([], "bit for bit")
    assert read_output(out) == mill.run(rows, **settings(zoo, HALF_TYPES[0])).table
