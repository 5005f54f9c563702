"""Running out of memory, and how the host's allocator keeps it."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

Value = TypeVar("Value")


def is_out_of_memory(error: BaseException) -> bool:
    """torch and JAX raise RuntimeErrors, with other words on each device."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size", "RESOURCE_EXHAUSTED")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def if_it_fits(work: Callable[[], Value]) -> Value | None:
    """None if memory ran out. The traceback, which holds the tensors of `work`, is gone by then."""
    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def return_freed_memory() -> None:
    """glibc would keep the holes that a checkpoint's tensors leave in the heap."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reuse_freed_memory() -> None:
    """glibc would give each layer's large arrays back to the system, and fault them in again for the next."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 32 << 20)
        tune(_M_TRIM_THRESHOLD, 128 << 20)
