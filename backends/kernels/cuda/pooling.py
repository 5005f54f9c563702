"""Pools each span's hidden states into one row. The order of a sum depends only on positions within the span."""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs

_TOKENS, _COLUMNS = 32, 128


@triton.jit(do_not_specialize=["first_column"], do_not_specialize_on_alignment=["Count"])
def _pool(
    X: tl.tensor, Offsets: tl.tensor, Count: tl.tensor, Out: tl.tensor, first_column: tl.tensor,
    MODE: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
    SKIPPED: tl.constexpr,
) -> None:  # fmt: skip
    span, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if span < tl.load(Count):
        first, stop = tl.load(Offsets + span), tl.load(Offsets + span + 1)
        start = tl.minimum(first + SKIPPED, stop - 1)
        if MODE == "cls":
            stop = start + 1
        elif MODE == "last":
            start = stop - 1
        NOTHING: tl.constexpr = -float("inf") if MODE == "max" else 0.0
        pooled, length = tl.full([TOKENS, COLUMNS], NOTHING, tl.float32), (stop - start).to(tl.float32)
        for at in range(start, stop, TOKENS):
            token = at + tl.arange(0, TOKENS)[:, None]
            inside = (token < stop) & (column < WIDTH)[None, :]
            x = tl.load(X + token.to(tl.int64) * WIDTH + column[None, :], inside, NOTHING).to(tl.float32)
            if MODE == "max":
                # Reductions drop NaN, and a row with one must fail.
                pooled = tl.maximum(pooled, tl.where(x == x, x, float("inf")))
            else:
                pooled += x * (token - first + 1) if MODE == "weightedmean" else x
        if MODE == "max":
            result = tl.max(pooled, 0)
        elif MODE == "weightedmean":
            result = tl.sum(pooled, 0) / (length * (length + 1) / 2 + length * (start - first))
        else:
            result = tl.sum(pooled, 0) / (length if MODE == "mean" else tl.sqrt(length))
        tl.store(Out + span * OUT_WIDTH + first_column + column, result.to(Out.dtype.element_ty), column < WIDTH)


def pool(
    gpu: Gpu, x: Rows, inputs: StepInputs, spans: int, modes: tuple[str, ...], dtype: torch.dtype, skipped: int
) -> Rows:
    """Concatenate the results of all `modes`, for a step of up to `spans` spans with one output each."""
    width, count = x.values.shape[1], inputs.count("outputs")
    out = gpu.empty(spans, len(modes) * width, dtype=dtype)
    for index, mode in enumerate(modes):
        gpu.launch(
            _pool, (spans, triton.cdiv(width, _COLUMNS)), x.values, inputs["offsets"], count, out, index * width, mode,
            width, out.shape[1], _TOKENS, _COLUMNS, skipped,
        )  # fmt: skip
    return Rows(out, count)
