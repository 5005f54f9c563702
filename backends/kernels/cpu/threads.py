"""Spreads a kernel's tasks over the threads."""

import threading
from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from rowmill.backends.kernels.cpu.compiling import parallel_kernel
from rowmill.backends.kernels.cpu.ir import I64

# Numba's fallback thread pool aborts if two threads enter it. Held by the heads, which replicas may call at once.
ONE_CALLER = threading.Lock()
# From the address of its arguments to 1 if it failed, else 0.
_ENTRY = ir.FunctionType(I64, [I64])


@intrinsic
def next_task(context: Any, counter: Any) -> Any:
    """Take a number from `counter[0]`, atomically. Even shares would wait for the slowest core, which on a shared
    host is often a fifth slower than the others."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", data, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def _enter(context: Any, entry: Any, given: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.call(builder.inttoptr(arguments[0], _ENTRY.as_pointer()), [arguments[1]])

    return types.int64(types.int64, types.int64), generate


@parallel_kernel
def _enter_on_each(threads: int, entry: int, given: int) -> None:
    failures = 0
    for _ in prange(threads):
        failures += _enter(entry, given)
    if failures:
        raise MemoryError("a kernel could not get memory for its work")


@intrinsic
def on_threads(context: Any, threads: Any, work: Any, given: Any) -> Any:
    """Each thread calls the subroutine `work` with the tuple `given`.

    A `prange` around the call would do the same, but would have all of `work` compiled three more times.
    `threads` must come from `numba.get_num_threads()`, which starts the pool that a cached kernel links against.
    """
    called = context.resolve_function_type(work, tuple(given), {})
    launcher = context.resolve_value_type(_enter_on_each)
    launched = context.resolve_function_type(launcher, (types.int64,) * 3, {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def call(builder: Any, function: Any, own: Any, values: list[Any]) -> None:
            implementation = context.get_function(function, own)
            implementation(builder, values)
            context.add_linking_libs(getattr(implementation, "libs", ()))

        def function_of(kind: Any, name: str) -> tuple[Any, Any]:
            function = ir.Function(builder.module, kind, builder.module.get_unique_name(name))
            function.linkage = "internal"
            return function, ir.IRBuilder(function.append_basic_block())

        # A function of Numba's own convention, through which an error can return, and a plain one around it.
        convention, place = context.call_conv, cgutils.alloca_once_value(builder, arguments[2])
        body, inside = function_of(convention.get_function_type(types.none, [types.int64]), "body")
        values = inside.load(inside.inttoptr(convention.get_arguments(body)[0], place.type))
        call(inside, work, called, cgutils.unpack_tuple(inside, values))
        convention.return_native_none(inside)
        entry, inside = function_of(_ENTRY, "entry")
        status, _ = convention.call_function(inside, body, types.none, [types.int64], entry.args)
        inside.ret(inside.zext(status.is_error, I64))
        call(builder, launcher, launched, [arguments[0], builder.ptrtoint(entry, I64), builder.ptrtoint(place, I64)])

    return types.void(types.int64, work, given), generate
