"""Describes this machine's processors, GPUs and memory."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil

from rowmill.backends.cgroups import core_limits, memory_limits
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype
from rowmill.schemas.stored import Environment

_LIBRARIES = ("rowmill", "transformers", "tokenizers", "numba", "numpy")
# Raise a version whenever a change can move that kernel set's bits. Below level `row`, a change to the scheduler can.
KERNEL_VERSIONS = {"cpu": 1, "cuda": 2, "reference": 2, "jax": 2}
_CUDA_LIBRARIES = ("torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12")


@dataclass(frozen=True)
class Machine:
    """The devices of one kind that a job can run on."""

    accelerator: str  # cpu, cuda, mps or tpu
    processor: str
    devices: int
    # The bytes of one device. This is the total and not what is free, so that sizes derived from it repeat between
    # runs.
    memory: int
    cores: int
    # The libraries whose versions can change results, beside those that every back end uses.
    libraries: tuple[str, ...] = ("torch",)
    # The dtypes in which the CUDA kernels run on these devices.
    kernel_dtypes: tuple[Dtype, ...] = ()
    # Whether the tensor cores take FP8.
    fp8: bool = False
    # torch's indices of these GPUs. The machine may have GPUs of other models too.
    indices: tuple[int, ...] = (0,)

    def environment(self, kernels: str | None, portable: bool = False) -> Environment:
        """The record of processor, libraries and kernels that is stored with each part."""
        return Environment(
            processor=self.processor,
            versions={name: installed for name in _LIBRARIES + self.libraries if (installed := _version(name))},
            kernels=kernels and f"{kernels} {KERNEL_VERSIONS[kernels]}",
            portable=portable,
        )


@cache
def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def interprets_cuda() -> bool:
    """Whether Triton's interpreter, on the host, stands in for a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def host_machine(libraries: tuple[str, ...]) -> Machine:
    return Machine("cpu", _cpu_name(), 1, host_memory(), usable_cores(), libraries)


def find_machine(accelerator: str) -> Machine:
    """The devices that torch finds for a `hardware.accelerator` setting."""
    if accelerator == "tpu":
        raise JobError("hardware.accelerator: a TPU needs hardware.backend: jax.")
    if accelerator == "cpu":
        return host_machine(("torch",))
    if accelerator == "cuda" and interprets_cuda():
        return Machine(
            "cuda", "Triton's interpreter", 1, 2**30, usable_cores(), _CUDA_LIBRARIES, ("float16", "float32"), True
        )
    import torch

    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if accelerator == "auto":
        accelerator = next(name for name, is_available in available.items() if is_available)
    if not available[accelerator]:
        raise JobError(
            f"hardware.accelerator: torch {torch.__version__} finds no {accelerator} device here. "
            "Set it to auto or cpu, or install a torch build for the device."
        )
    if accelerator == "cuda":
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        # torch also calls AMD's GPUs cuda.
        return _cuda_machine(gpus, is_nvidia=bool(torch.version.cuda))
    if accelerator == "mps":
        return Machine("mps", f"{_cpu_name()} (MPS)", 1, torch.mps.recommended_max_memory(), usable_cores())
    return host_machine(("torch",))


def _cuda_machine(gpus: list[Any], is_nvidia: bool) -> Machine:
    """Different GPU models give different bits, so a job uses one model: that with the most memory in total."""
    models: dict[str, list[int]] = {}
    for index, gpu in enumerate(gpus):
        models.setdefault(gpu.name, []).append(index)
    indices = max(models.values(), key=lambda group: sum(gpus[index].total_memory for index in group))
    gpu, memory = gpus[indices[0]], min(gpus[index].total_memory for index in indices)
    capability = 10 * gpu.major + gpu.minor if is_nvidia else 0
    dtypes: tuple[Dtype, ...] = ("bfloat16", "float16") if capability >= 80 else ()
    sizes = len(indices), memory, usable_cores()
    return Machine("cuda", gpu.name, *sizes, _CUDA_LIBRARIES, dtypes, capability >= 89, tuple(indices))


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *core_limits()])


def host_memory() -> int:
    return min([psutil.virtual_memory().total, *memory_limits()])
