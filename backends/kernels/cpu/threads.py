"""Spreads a kernel's tasks over the threads."""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.kernels.cpu.compiling import parallel_kernel, subroutine
from rowmill.backends.kernels.cpu.ir import I32, I64, call, inlined
from rowmill.backends.kernels.cpu.simd import address_of

# Numba's fallback thread pool aborts if two threads enter it at once. The samplers hold this, since replicas share
# them.
PARALLEL_LOCK = threading.Lock()
# The entry point takes a thread's number, and the address of the other arguments.
_ENTRY = ir.FunctionType(ir.VoidType(), [I64, I64])
# A waiting thread yields its core after this many polls, in case the thread that it waits for has none.
_MAX_SPINS = 4096
# The index of the second counter, on a cache line of its own.
_FINISHED = 16


@subroutine
def task_counters() -> np.ndarray:
    """Two counters for `next_task` and `finish_task`: tasks taken, and tasks finished."""
    return np.zeros(2 * _FINISHED, np.int64)


@inlined(types.int64)
def _count(builder: Any, address: Any) -> Any:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@inlined(types.int64)
def _read_count(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@inlined()
def _yield_core(builder: Any) -> None:
    call(builder, "sched_yield", I32)


@subroutine
def next_task(counters: np.ndarray) -> int:
    """Take the next task's number. A static split would wait for the slowest core, often a fifth slower than others."""
    return _count(address_of(counters))


@subroutine
def finish_task(counters: np.ndarray) -> None:
    _count(address_of(counters) + 8 * _FINISHED)


@subroutine
def wait_for_tasks(counters: np.ndarray, count: int) -> None:
    """Wait until `finish_task` has been called `count` times. Threads must have taken all those tasks already."""
    spins = 0
    while _read_count(address_of(counters) + 8 * _FINISHED) < count:
        spins += 1
        if spins > _MAX_SPINS:
            _yield_core()


@inlined()
def _enter(builder: Any, entry: Any, thread: Any, task_arguments: Any) -> None:
    builder.call(builder.inttoptr(entry, _ENTRY.as_pointer()), [thread, task_arguments])


@parallel_kernel
def _enter_on_each(threads: int, entry: int, task_arguments: int) -> None:
    for thread in prange(threads):
        _enter(entry, thread, task_arguments)


@intrinsic
def on_threads(context: Any, threads: Any, work: Any, task_arguments: Any) -> Any:
    """Call `work(thread, *task_arguments)` on each thread. `work` is a `task_loop` that raises nothing.

    A `prange` around the call would do the same, but would have all of `work` compiled three more times.
    `threads` must come from `numba.get_num_threads()`, which starts the pool that a cached kernel links against.
    """
    called = context.resolve_function_type(work, (types.int64, *task_arguments), {})
    launcher = context.resolve_value_type(_enter_on_each)
    launched = context.resolve_function_type(launcher, (types.int64,) * 3, {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def invoke(builder: Any, function: Any, call_signature: Any, values: list[Any]) -> None:
            implementation = context.get_function(function, call_signature)
            implementation(builder, values)
            context.add_linking_libs(getattr(implementation, "libs", ()))

        def function_of(kind: Any, name: str) -> tuple[Any, Any]:
            function = ir.Function(builder.module, kind, builder.module.get_unique_name(name))
            function.linkage = "internal"
            return function, ir.IRBuilder(function.append_basic_block())

        # `work` can be called only from a function with Numba's calling convention, so a plain C function wraps one.
        convention, stored = context.call_conv, cgutils.alloca_once_value(builder, arguments[2])
        body, inside = function_of(convention.get_function_type(types.none, [types.int64] * 2), "body")
        thread, address = convention.get_arguments(body)
        values = cgutils.unpack_tuple(inside, inside.load(inside.inttoptr(address, stored.type)))
        invoke(inside, work, called, [thread, *values])
        convention.return_native_none(inside)
        entry, inside = function_of(_ENTRY, "entry")
        convention.call_function(inside, body, types.none, [types.int64] * 2, entry.args)
        inside.ret_void()
        invoke(builder, launcher, launched, [arguments[0], builder.ptrtoint(entry, I64), builder.ptrtoint(stored, I64)])

    return types.void(types.int64, work, task_arguments), generate
