"""`data_parallel` gives a worker to each GPU."""

from dataclasses import replace

import pytest
import torch

from rowmill.backends.kernels.cuda.kernels import CudaKernels
from rowmill.backends.registry import open_backend
from rowmill.backends.torch import backend, cuda
from rowmill.schemas import load_job
from tests.support.gpu import FINEST, HALF_TYPES, ON_GPU, TOLERANCES
from tests.support.mill import setup_of
from tests.support.texts import prompts

JOB = {"model": {"dtype": HALF_TYPES[0]}, "output": {"rows_per_part": 8}, "sampling": {"logprobs": True}}


@pytest.mark.skipif(ON_GPU, reason="it makes up a second device")
def test_each_replica_opens_its_own_device(trusting_mill, gpu, monkeypatch):
    setup = setup_of(load_job(trusting_mill.job(hardware={"accelerator": "cuda"}, **JOB)))
    execution, opened = replace(setup.execution, devices=("cuda:0", "cuda:1")), []
    monkeypatch.setattr(backend, "interprets_cuda", lambda: False)
    monkeypatch.setattr(torch.cuda, "set_device", opened.append)
    monkeypatch.setattr(cuda, "open_device", lambda name: opened.append(name) or gpu)
    open_backend(setup.sources.fetch(tensors=True), execution, 1)
    assert opened == ["cuda:1"] * 2


@pytest.mark.skipif(not ON_GPU or torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_two_gpus_give_the_bits_of_one(spawning_mill):
    one, two = (
        spawning_mill.run(prompts(64), hardware={"accelerator": "cuda", "data_parallel": count}, **JOB)
        for count in (1, 2)
    )
    assert (two.result.workers, two.result.reproducibility, two.table) == (2, "row", one.table)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_model_split_over_two_devices_of_which_one_runs_short_while_sizing(trusting_mill, monkeypatch, log):
    rehearse, failed = CudaKernels.rehearse, set()

    def fails_once(self, *arguments):
        """Only in this process, and so on the first device."""
        if self not in failed:
            failed.add(self)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return rehearse(self, *arguments)

    monkeypatch.setattr(CudaKernels, "rehearse", fails_once)
    job = {"model": {"dtype": FINEST}, "task": {"kind": "score"}}
    whole, split = (
        trusting_mill.run(
            ["the old mill", "a river"],
            hardware={"accelerator": "cuda", "data_parallel": 1, "tensor_parallel": count},
            **job,
        )
        for count in (1, 2)
    )
    assert split["out_logprob"] == pytest.approx(whole["out_logprob"], abs=20 * TOLERANCES[FINEST])
    assert split.manifest["environments"][0]["kernels"] == "cuda 2"
    assert sum("little free memory" in line for line in log) == 2
