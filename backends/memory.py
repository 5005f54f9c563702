"""Recognises out-of-memory errors, and tunes the host's allocator."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

Value = TypeVar("Value")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. torch and JAX raise RuntimeErrors, worded by device."""
    phrases = ("out of memory", "can't allocate memory", "Invalid buffer size", "RESOURCE_EXHAUSTED")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def if_it_fits(work: Callable[[], Value]) -> Value | None:
    """The result of `work`, or None if memory ran out. The traceback, which holds its tensors, is freed by then."""
    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def return_freed_memory() -> None:
    """Give freed heap back to the system. glibc would keep the holes that a checkpoint's tensors leave."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def reuse_freed_memory() -> None:
    """Keep freed arrays in the heap. glibc would return each layer's to the system, and fault them in again."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_MMAP_THRESHOLD, 32 << 20)
        tune(_M_TRIM_THRESHOLD, 128 << 20)
