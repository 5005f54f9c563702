"""What this machine has to compute on."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from rowmill.backends.cgroups import core_limits, memory_limits
from rowmill.schemas.errors import JobError
from rowmill.schemas.job import Dtype
from rowmill.schemas.stored import Environment

_LIBRARIES = ("rowmill", "transformers", "tokenizers", "numba", "numpy")
# Raise one whenever a change can move its bits. Below level `row`, a change to the scheduler can.
KERNEL_VERSIONS = {"cpu": 1, "cuda": 1, "reference": 2, "jax": 2}
_CUDA_LIBRARIES = ("torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12")


@dataclass(frozen=True)
class Machine:
    accelerator: str  # cpu, cuda, mps or tpu
    processor: str
    devices: int
    # Of one device, in bytes. The total and not what is free: sizes that follow from it must repeat between runs.
    memory: int
    cores: int
    # Those that compute, beside the ones that every back end uses.
    libraries: tuple[str, ...] = ("torch",)
    # The types in which the CUDA kernels run on it.
    kernel_dtypes: tuple[Dtype, ...] = ()
    # Whether its tensor cores take FP8.
    fp8: bool = False

    def environment(self, kernels: str | None) -> Environment:
        return Environment(
            processor=self.processor,
            versions={name: found for name in _LIBRARIES + self.libraries if (found := _version(name))},
            kernels=kernels and f"{kernels} {KERNEL_VERSIONS[kernels]}",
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
    return Machine("cpu", _cpu_name(), 1, host_memory(), _cores(), libraries)


def find_machine(accelerator: str) -> Machine:
    """As torch sees it."""
    if accelerator == "tpu":
        raise JobError("hardware.accelerator: a TPU needs hardware.backend: jax.")
    if accelerator == "cpu":
        return host_machine(("torch",))
    if accelerator == "cuda" and interprets_cuda():
        return Machine(
            "cuda", "Triton's interpreter", 1, 2**30, _cores(), _CUDA_LIBRARIES, ("float16", "float32"), True
        )
    import torch

    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if accelerator == "auto":
        accelerator = next(name for name, found in available.items() if found)
    if not available[accelerator]:
        raise JobError(
            f"hardware.accelerator: torch {torch.__version__} finds no {accelerator} device here. "
            "Set it to auto or cpu, or install a torch build for the device."
        )
    if accelerator == "cuda":
        gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        name, memory = " and ".join(sorted({gpu.name for gpu in gpus})), min(gpu.total_memory for gpu in gpus)
        # torch also calls AMD's GPUs cuda.
        fits = torch.version.cuda and all(gpu.major >= 8 for gpu in gpus)
        fp8 = bool(fits) and all((gpu.major, gpu.minor) >= (8, 9) for gpu in gpus)
        dtypes: tuple[Dtype, ...] = ("bfloat16", "float16") if fits else ()
        return Machine("cuda", name, len(gpus), memory, _cores(), _CUDA_LIBRARIES, dtypes, fp8)
    if accelerator == "mps":
        return Machine("mps", f"{_cpu_name()} (MPS)", 1, torch.mps.recommended_max_memory(), _cores())
    return host_machine(("torch",))


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *core_limits()])


def host_memory() -> int:
    return min([psutil.virtual_memory().total, *memory_limits()])
