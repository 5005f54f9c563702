"""Which engine a job gets, on machines described by hand, and what happens when a device runs out of memory."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from transformers import GptOssConfig

from rowmill.backends.configure import configure_execution
from rowmill.backends.devices import Machine, _cuda_machine
from rowmill.backends.engine.decoder import PackedDecoder
from rowmill.backends.jax.model_runner import JaxModelRunner
from rowmill.backends.kernels.cpu.kernels import CpuKernels
from rowmill.backends.model.facts import read_facts
from rowmill.backends.torch.padded import PaddedModel
from rowmill.backends.torch.verdicts import Verdict
from rowmill.backends.types.execution import ModelFiles
from rowmill.runner.audit.dry_run import _memory_lines
from rowmill.schemas import Job, JobError
from tests.support.marks import slow_except
from tests.support.texts import prompts

CPU, OLD_GPU, MPS = (
    Machine(kind, "x", n, 2**36, 32, indices=tuple(range(n))) for kind, n in (("cpu", 1), ("cuda", 2), ("mps", 1))
)
CUDA = replace(OLD_GPU, kernel_dtypes=("bfloat16", "float16"))


def job_on(hardware, **sections):
    return Job(input={"uri": "i"}, model={"uri": "m"}, output={"uri": "o"}, hardware=hardware, **sections)


@pytest.fixture
def facts(zoo):
    return read_facts(ModelFiles(str(zoo.folder("llama")), None))


@pytest.mark.parametrize(
    ("machine", "hardware", "expected"),
    [
        (CPU, {}, ("packed", "row", ("cpu",) * 4, 8)),
        (CPU, {"data_parallel": 2}, ("packed", "row", ("cpu",) * 2, 16)),
        (CPU, {"data_parallel": 2, "batching": "left_pad"}, ("left_pad", "batch", ("cpu",) * 2, 8)),
        (CUDA, {}, ("left_pad", "batch", ("cuda:0", "cuda:1"), 16)),
        (CUDA, {"batching": "packed", "data_parallel": 1}, ("packed", "batch", ("cuda:0",), 32)),
        (MPS, {}, ("left_pad", "batch", ("mps",), 32)),
    ],
)
def test_the_engine_level_devices_and_threads(facts, machine, hardware, expected):
    execution = configure_execution(job_on(hardware), facts, "float32", machine)
    assert (execution.engine, execution.level, execution.devices, execution.limits.threads) == expected


PASSED, OTHER_BITS, WRONG = Verdict("row"), Verdict("batch", "other bits"), Verdict(None, "wrong values")
XL = {"xl_memory": {"segment_length": 8, "memory_length": 8}}


@pytest.mark.parametrize(
    ("machine", "verdict", "hardware", "sections", "expected"),
    [
        (CUDA, PASSED, {}, {}, ("cuda", "row")),
        (CUDA, PASSED, {}, XL, ("cuda", "row")),
        (CUDA, PASSED, {}, {"task": {"kind": "embed"}}, ("cuda", "row")),
        (CUDA, OTHER_BITS, {}, {}, ("cuda", "batch")),
        (CUDA, WRONG, {}, {}, (None, "batch")),
        (CUDA, WRONG, {}, XL, ("reference", "batch")),
        (CUDA, WRONG, {"batching": "packed"}, {}, ("reference", "batch")),
        (CUDA, None, {"batching": "left_pad"}, {}, (None, "batch")),
        (OLD_GPU, None, {}, {}, (None, "batch")),
    ],
)
def test_the_self_test_decides_the_kernels_and_the_level(facts, log, machine, verdict, hardware, sections, expected):
    execution = configure_execution(
        job_on(hardware, **sections), facts, "bfloat16", machine, self_test=lambda *_: verdict
    )
    assert (execution.kernels, execution.level, execution.devices) == (*expected, ("cuda:0", "cuda:1"))
    assert (
        execution.environment.kernels == {"cuda": "cuda 2", "reference": "reference 2", None: None}[execution.kernels]
    )
    assert [verdict.problem in line for line in log] == [True] * (verdict in (OTHER_BITS, WRONG))


def test_a_job_takes_gpus_of_one_model(facts):
    small, large = (
        SimpleNamespace(name=name, total_memory=size << 30, major=major, minor=0)
        for name, size, major in (("A10", 24, 8), ("H100", 80, 9))
    )
    machine = _cuda_machine([small, large, small, large], is_nvidia=True)
    execution = configure_execution(job_on({}), facts, "bfloat16", machine, self_test=lambda *_: PASSED)
    assert (execution.devices, execution.environment.processor, execution.level) == (
        ("cuda:1", "cuda:3"),
        "H100",
        "row",
    )


def test_gpt_oss_120b_fits_an_h100(tmp_path):
    """transformers' defaults are that model's sizes. Its model card gives the checkpoint as 60.8 GiB."""
    GptOssConfig(quantization_config={"quant_method": "mxfp4"}, architectures=["GptOssForCausalLM"]).save_pretrained(
        tmp_path
    )
    h100, facts = replace(CUDA, devices=1, memory=81_559 << 20), read_facts(ModelFiles(str(tmp_path), None))
    execution = configure_execution(job_on({}), facts, "bfloat16", h100, self_test=lambda *_: PASSED)
    assert (execution.kernels, execution.mxfp4) == ("cuda", True)
    assert execution.weight_bytes == pytest.approx(60.8 * 2**30, rel=0.01)
    assert _memory_lines(execution.weight_bytes, execution.device_bytes) == [
        "memory    the weights take 60.7 GiB, and a GPU has 79.6 GiB"
    ]


@pytest.mark.parametrize("hardware", [{"data_parallel": 3}, {"cache_memory": "1GiB"}])
def test_a_setting_that_the_path_cannot_honour_is_refused(facts, hardware):
    with pytest.raises(JobError, match=rf"hardware\.{next(iter(hardware))}"):
        configure_execution(job_on(hardware), facts, "float32", CUDA)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_device_is_refused(mill, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(JobError, match="finds no cuda device"):
        mill.run(["a"], hardware={"accelerator": "cuda"})


def limit_memory(monkeypatch, model_runner, too_large):
    forward = model_runner.forward

    def guarded(self, batch):
        if too_large(batch.spans):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, batch)

    monkeypatch.setattr(model_runner, "forward", guarded)


@pytest.mark.parametrize(
    ("batching", "model_runner", "level"), [("left_pad", PaddedModel, "none"), ("packed", PackedDecoder, "row")]
)
def test_a_batch_that_runs_out_of_memory_is_split(mill, monkeypatch, batching, model_runner, level):
    settings = {"hardware": {"batching": batching}, "sampling": {"temperature": 1, "n": 2}}
    unsplit = mill.run(prompts(9), **settings)
    limit_memory(monkeypatch, model_runner, lambda spans: len(spans) > 3)
    split = mill.run(prompts(9), **settings)
    assert split.result.counters["batches_split"] > 0
    assert split["out_token_ids"] == unsplit["out_token_ids"]
    assert split.result.reproducibility == level


@pytest.mark.parametrize(("batching", "model_runner"), [("left_pad", PaddedModel), ("packed", PackedDecoder)])
def test_a_row_too_large_for_memory_fails_alone_and_can_be_retried(mill, monkeypatch, batching, model_runner):
    rows, settings = ["a mill", "stone " * 60, "a river"], {"out": "out", "hardware": {"batching": batching}}
    with monkeypatch.context() as patch:
        limit_memory(patch, model_runner, lambda spans: any(span.stop > 40 for span in spans))
        assert mill.run(rows, **settings).error_codes == [None, "out_of_memory", None]
    assert mill.run(rows, **settings).result.rows_failed == 1
    retried = mill.run(rows, retry_errors=True, **settings)
    assert (retried.result.rows_failed, retried.result.rows_computed) == (0, 1)


@pytest.mark.parametrize(
    ("hardware", "owner"),
    slow_except(
        [({"batching": "left_pad"}, PaddedModel), ({}, CpuKernels)],
        [({"batching": "left_pad"}, PaddedModel), ({}, CpuKernels), ({"backend": "jax"}, JaxModelRunner)],
    ),
    ids=str,
)
@pytest.mark.parametrize("settings", [{"sampling": {"temperature": 1, "n": 2}}, {"task": {"kind": "score"}}], ids=str)
def test_running_out_of_memory_in_the_logits_splits_the_batch_too(mill, monkeypatch, hardware, owner, settings):
    unsplit, logits, calls = mill.run(prompts(9), hardware=hardware, **settings), owner.logits, count()

    def limited(self, states, *head):
        if len(states) > 2 and next(calls) < 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits(self, states, *head)

    monkeypatch.setattr(owner, "logits", limited)
    split = mill.run(prompts(9), hardware=hardware, **settings)
    assert split.result.counters["batches_split"] == 2
    assert split["out_logprob"] == pytest.approx(unsplit["out_logprob"], abs=1e-3 if hardware else 0)
