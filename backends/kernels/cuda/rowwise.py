"""Embeddings, norms and selections, each row on its own. A program's shape follows the width alone."""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.linear import CudaMatrix
from rowmill.backends.kernels.protocol import Norm

_VALUES_PER_PROGRAM = 4096


def launch_over_rows(gpu: Gpu, kernel: object, rows: int, width: int, *arguments: object) -> None:
    """The kernel's last arguments are WIDTH, the next power of two, and the rows of one program."""
    padded = triton.next_power_of_2(width)
    height = max(1, _VALUES_PER_PROGRAM // padded)
    warps = 8 * min(4, height * padded // _VALUES_PER_PROGRAM)
    gpu.launch(kernel, (triton.cdiv(rows, height),), *arguments, width, padded, height, num_warps=warps)


@triton.jit(do_not_specialize=["vocabulary"], do_not_specialize_on_alignment=["Used"])
def _embed(
    Table: tl.tensor, Learned: tl.tensor, Given: tl.tensor, Drawn: tl.tensor, Tokens: tl.tensor, Virtual: tl.tensor,
    Positions: tl.tensor, Out: tl.tensor, Used: tl.tensor, vocabulary: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        live, column = row < used, tl.arange(0, PADDED)[None, :]
        inside = live & (column < WIDTH)
        token, virtual = tl.load(Tokens + row, live, 0), tl.load(Virtual + row, live, -1).to(tl.int64)
        # A pending token has never left the device.
        token = tl.where(token < 0, tl.load(Drawn - 1 - token, token < 0, 0), token).to(tl.int64)
        x = tl.load(Table + token * WIDTH + column, inside & (token < vocabulary), float("nan"))
        x = tl.where(virtual < 0, x, tl.load(Given + virtual * WIDTH + column, inside & (virtual >= 0), 0.0))
        if Learned is not None:
            position = tl.load(Positions + row, live, 0).to(tl.int64)
            x = x.to(tl.float32) + tl.load(Learned + position * WIDTH + column, inside, 0.0).to(tl.float32)
        tl.store(Out + row * WIDTH + column, x.to(Out.dtype.element_ty), inside)


def embed(gpu: Gpu, inputs: StepInputs, room: int, tokens: CudaMatrix, positions: CudaMatrix | None) -> Rows:
    """An id beyond the table gives NaN, and so fails its row alone."""
    out = gpu.empty(room, tokens.weight.shape[1], dtype=tokens.weight.dtype)
    tables = tokens.weight, positions and positions.weight, inputs.embeddings, inputs.drawn
    arrays = inputs["tokens"], inputs["virtual"], inputs["positions"]
    launch_over_rows(gpu, _embed, *out.shape, *tables, *arrays, out, inputs.count("tokens"), tokens.outputs)
    return Rows(out, inputs.count("tokens"))


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _select(
    X: tl.tensor, Indices: tl.tensor, Out: tl.tensor, Used: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        source, inside = tl.load(Indices + row, row < used, 0).to(tl.int64), (row < used) & (column < WIDTH)
        tl.store(Out + row * WIDTH + column, tl.load(X + source * WIDTH + column, inside), inside)


def select(gpu: Gpu, x: Rows, indices: torch.Tensor, used: torch.Tensor) -> Rows:
    out = gpu.empty(*x.values.shape, dtype=x.values.dtype)
    launch_over_rows(gpu, _select, *out.shape, x.values, indices, out, used)
    return Rows(out, used)


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _normalize(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, Used: tl.tensor, epsilon: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        inside = (row < used) & (column < WIDTH)
        x = tl.load(X + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if Bias is not None:
            x = tl.where(column < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
        x *= tl.load(Weight + column, column < WIDTH).to(tl.float32)
        if Bias is not None:
            x += tl.load(Bias + column, column < WIDTH).to(tl.float32)
        tl.store(Out + row * WIDTH + column, x.to(Out.dtype.element_ty), inside)


def normalize(gpu: Gpu, x: Rows, norm: Norm) -> Rows:
    out = gpu.empty(*x.values.shape, dtype=x.values.dtype)
    launch_over_rows(gpu, _normalize, *out.shape, x.values, norm.weight, norm.bias, out, x.used, norm.epsilon)
    return Rows(out, x.used)
