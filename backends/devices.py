"""What this machine has to compute on."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

from rowmill.schemas.errors import JobError
from rowmill.schemas.stored import Environment

_LIBRARIES = ("rowmill", "transformers", "tokenizers", "numba", "numpy")
_version = cache(version)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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

    @property
    def environment(self) -> Environment:
        return Environment(
            processor=self.processor, versions={name: _version(name) for name in _LIBRARIES + self.libraries}
        )


def host_machine(libraries: tuple[str, ...]) -> Machine:
    return Machine("cpu", _cpu_name(), 1, _memory(), _cores(), libraries)


def find_machine(accelerator: str) -> Machine:
    """As torch sees it."""
    if accelerator == "tpu":
        raise JobError("hardware.accelerator: a TPU needs hardware.backend: jax.")
    if accelerator == "cpu":
        return host_machine(("torch",))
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
        gpu = torch.cuda.get_device_properties(0)
        return Machine("cuda", gpu.name, torch.cuda.device_count(), gpu.total_memory, _cores())
    if accelerator == "mps":
        return Machine("mps", f"{_cpu_name()} (MPS)", 1, torch.mps.recommended_max_memory(), _cores())
    return host_machine(("torch",))


def is_out_of_memory(error: BaseException) -> bool:
    """torch raises RuntimeErrors, with other words on each device."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def return_freed_memory() -> None:
    """glibc would keep the holes that a checkpoint's tensors leave in the heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reuse_freed_memory() -> None:
    """glibc would give each layer's large arrays back to the system, and fault them in again for the next."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 32 << 20)
        tune(_M_TRIM_THRESHOLD, 128 << 20)


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _container_limit(name: str) -> list[int]:
    """The numbers in a cgroup limit file. Empty if there is no limit."""
    try:
        return [int(word) for word in (Path("/sys/fs/cgroup") / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := _container_limit("cpu.max"):
        allowed = min(allowed, math.ceil(quota[0] / quota[1]))
    return allowed


def _memory() -> int:
    return min([psutil.virtual_memory().total, *_container_limit("memory.max")])
