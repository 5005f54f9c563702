"""The decorators that compile kernels with Numba."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from loguru import logger
from numba.core import event
from numba.extending import overload, register_jitable

from rowmill.backends.kernels.cpu.disk_cache import kernel_cache_folder, using_kernel_cache

# Array expressions stay serial: a parallel reduction would sum in an order that follows the thread count.
_ONLY_LOOPS = dict.fromkeys(["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"], False)
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_QUIET_SECONDS = 2.0


class _CompileLogger(event.Listener):
    """Logs what a machine's first job is waiting for. Kernels loaded from the cache raise no event."""

    def __init__(self) -> None:
        self._depth, self._logged_at = 0, -math.inf

    def on_start(self, started: event.Event) -> None:
        self._depth += 1
        module = started.data["dispatcher"].py_func.__module__
        if self._depth == 1 and module.startswith(__package__) and time.monotonic() - self._logged_at > _QUIET_SECONDS:
            why = " for this processor. They are kept, so later jobs start sooner" if self._logged_at < 0 else ""
            logger.info("Compiling the kernels of {}{}", module.rpartition(".")[2], why)
            self._logged_at = time.monotonic()

    def on_end(self, ended: event.Event) -> None:
        self._depth -= 1


event.register("numba:compile", _CompileLogger())


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile `function` on first use, and cache the machine code on disk."""
    options = _OPTIONS | {"nogil": True, "parallel": {"prange": True} | _ONLY_LOOPS if parallel else False}
    # Numba refuses to cache a function that has no source file, as in a frozen application.
    with using_kernel_cache(), suppress(RuntimeError):
        return numba.njit(cache=kernel_cache_folder() is not None, **options)(function)
    return numba.njit(**options)(function)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """A kernel whose `prange` loops are spread over the threads."""
    return kernel(function, parallel=True)


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. Leaving out its Python entry point can halve the compile time."""
    return register_jitable(**_OPTIONS)(function)


def task_loop(function: Callable[..., Any]) -> Any:
    """A subroutine that each thread runs, without reference counting. Neither it nor its callees may allocate.

    Reference counting takes an atomic operation for every slice, which costs attention a fifth of its time.
    """
    return register_jitable(**_OPTIONS, _nrt=False)(function)


def by_element_type(**versions: Callable[..., Any]) -> Any:
    """A subroutine that picks its version by the dtype of its first argument. Only versions in use are compiled."""

    def dispatch(*arguments: Any) -> Any:
        raise NotImplementedError("only kernels call it")

    overload(dispatch, jit_options=_OPTIONS, strict=False)(lambda *arguments: versions[arguments[0].dtype.name])
    return dispatch
