"""Makes Triton's interpreter sum as a GPU does. Python loads this in each process that a test starts."""

import os
from dataclasses import replace
from functools import partial


def dot_in_float64(dot, left, right, sums, *options):
    """On some CPUs NumPy's summation order depends on a row's index, unlike a tensor core's."""
    handle = type(sums)
    wide = dot(left, right, handle(sums.data.astype("float64"), tl.float64), *options)
    return handle(wide.data.astype(sums.data.dtype), sums.dtype.scalar)


if os.environ.get("TRITON_INTERPRET") == "1":
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.create_dot = partial(dot_in_float64, partial(type(builder).create_dot, builder))
    # The interpreter would spend a third of its time preparing overflow assertions that it then skips.
    builder.options = replace(builder.options, sanitize_overflow=False)
