"""How kernels are compiled."""

import math
import time
from collections.abc import Callable
from typing import Any

import numba
from loguru import logger
from numba.core import event
from numba.extending import overload, register_jitable

# Array expressions stay serial: a parallel reduction would sum in an order that follows the thread count.
_ONLY_LOOPS = dict.fromkeys(["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"], False)
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_QUIET_SECONDS = 2.0


class _Announcer(event.Listener):
    """Says what a machine's first job is waiting for. Kernels that come from the cache raise no event."""

    def __init__(self) -> None:
        self._depth, self._said_at = 0, -math.inf

    def on_start(self, started: event.Event) -> None:
        self._depth += 1
        module = started.data["dispatcher"].py_func.__module__
        if self._depth == 1 and module.startswith(__package__) and time.monotonic() - self._said_at > _QUIET_SECONDS:
            why = " for this processor. They are kept, so later jobs start sooner" if self._said_at < 0 else ""
            logger.info("Compiling the kernels of {}{}", module.rpartition(".")[2], why)
            self._said_at = time.monotonic()

    def on_end(self, ended: event.Event) -> None:
        self._depth -= 1


event.register("numba:compile", _Announcer())


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile `function` on first use, and keep the machine code on disk where some folder is writable."""
    options = _OPTIONS | {"nogil": True, "parallel": {"prange": True} | _ONLY_LOOPS if parallel else False}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """A kernel whose `prange` loops are spread over the threads."""
    return kernel(function, parallel=True)


def subroutine(function: Callable[..., Any]) -> Any:
    """What only kernels call. It needs no entry from Python, which can take as long to compile as the rest."""
    return register_jitable(**_OPTIONS)(function)


def task_loop(function: Callable[..., Any]) -> Any:
    """A subroutine that each thread runs. Neither it nor what it calls can allocate, and so they count no references.

    Counting them takes an atomic operation for every slice, which costs attention a fifth of its time.
    """
    return register_jitable(**_OPTIONS, _nrt=False)(function)


def by_element_type(**versions: Callable[..., Any]) -> Any:
    """A subroutine with a version for each element type of its first argument, an array. Only those used compile."""

    def dispatch(*arguments: Any) -> Any:
        raise NotImplementedError("only kernels call it")

    overload(dispatch, jit_options=_OPTIONS, strict=False)(lambda *given: versions[given[0].dtype.name])
    return dispatch
