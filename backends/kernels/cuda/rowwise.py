"""Row-wise kernels: embeddings, norms and row selection. A program's shape depends only on the width."""

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.kernels.cuda.inputs import StepInputs
from rowmill.backends.kernels.cuda.linear import CudaMatrix
from rowmill.backends.kernels.protocol import Norm
from rowmill.backends.model.decoders.quantized import FP8_LARGEST

_VALUES_PER_PROGRAM = 4096
_FP8_LARGEST = tl.constexpr(FP8_LARGEST)


def launch_over_rows(
    gpu: Gpu, kernel: object, rows: int, width: int, *arguments: object, per_program: int = _VALUES_PER_PROGRAM
) -> None:
    """Launch a kernel whose last arguments are the width, its next power of two, and the rows per program."""
    padded = triton.next_power_of_2(width)
    height = max(1, per_program // padded)
    warps = 8 * min(4, height * padded // per_program)
    gpu.launch(kernel, (triton.cdiv(rows, height),), *arguments, width, padded, height, num_warps=warps)


@triton.jit(do_not_specialize=["vocabulary"], do_not_specialize_on_alignment=["Used"])
def _embed(
    Table: tl.tensor, Learned: tl.tensor, Embeddings: tl.tensor, Drawn: tl.tensor, Tokens: tl.tensor,
    Virtual: tl.tensor, Coordinates: tl.tensor, Out: tl.tensor, Used: tl.tensor, vocabulary: tl.tensor,
    scale: tl.tensor,
    EMBEDDINGS_WIDTH: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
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
        x = (x.to(tl.float32) * scale).to(Out.dtype.element_ty)
        if Embeddings is not None:
            x = tl.where(
                virtual < 0, x, tl.load(Embeddings + virtual * EMBEDDINGS_WIDTH + column, inside & (virtual >= 0), 0.0)
            )
        if Learned is not None:
            position = tl.load(Coordinates + 4 * row, live, 0).to(tl.int64)
            x = x.to(tl.float32) + tl.load(Learned + position * WIDTH + column, inside, 0.0).to(tl.float32)
        tl.store(Out + row * WIDTH + column, x.to(Out.dtype.element_ty), inside)


def embed(
    gpu: Gpu, inputs: StepInputs, max_tokens: int, tokens: CudaMatrix, positions: CudaMatrix | None, use_virtual: bool
) -> Rows:
    """A token's row of `positions` is its first coordinate. An id beyond the table gives NaN, and fails one row."""
    out = gpu.empty(max_tokens, tokens.weight.shape[1], dtype=tokens.weight.dtype)
    tables = tokens.weight, positions and positions.weight, inputs.embeddings if use_virtual else None, inputs.drawn
    arrays = inputs["tokens"], inputs["virtual"], inputs["coordinates"]
    sizes = tokens.outputs, float(tokens.scale), inputs.embeddings.shape[1]
    launch_over_rows(gpu, _embed, *out.shape, *tables, *arrays, out, inputs.count("tokens"), *sizes)
    return Rows(out, inputs.count("tokens"))


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _add_virtual_embeddings(
    X: tl.tensor, Embeddings: tl.tensor, Virtual: tl.tensor, Used: tl.tensor,
    EMBEDDINGS_WIDTH: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        virtual = tl.load(Virtual + row, row < used, -1).to(tl.int64)
        inside = (virtual >= 0) & (column < WIDTH)
        x = tl.load(X + row * WIDTH + column, inside, 0.0).to(tl.float32)
        x += tl.load(Embeddings + virtual * EMBEDDINGS_WIDTH + column, inside, 0.0).to(tl.float32)
        tl.store(X + row * WIDTH + column, x.to(X.dtype.element_ty), inside)


def add_virtual_embeddings(gpu: Gpu, x: Rows, inputs: StepInputs, part: int) -> None:
    embeddings = inputs.embeddings[:, part * x.values.shape[1] :]
    launch_over_rows(
        gpu,
        _add_virtual_embeddings,
        *x.values.shape,
        x.values,
        embeddings,
        inputs["virtual"],
        x.used,
        embeddings.stride(0),
    )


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
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Residual: tl.tensor, Out: tl.tensor, Used: tl.tensor,
    epsilon: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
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
        if Residual is not None:
            x = (x + tl.load(Residual + row * WIDTH + column, inside, 0.0).to(tl.float32)) * scale
        tl.store(Out + row * WIDTH + column, x.to(Out.dtype.element_ty), inside)


def normalize(gpu: Gpu, x: Rows, norm: Norm, residual: Rows | None) -> Rows:
    out = gpu.empty(*x.values.shape, dtype=x.values.dtype)
    arrays = x.values, norm.weight, norm.bias, residual and residual.values, out, x.used
    launch_over_rows(gpu, _normalize, *out.shape, *arrays, norm.epsilon, float(norm.scale))
    return Rows(out, x.used)


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _normalize_runs(
    X: tl.tensor, Weight: tl.tensor, Used: tl.tensor, epsilon: tl.tensor,
    STRIDE: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used) * RUNS
    if tl.program_id(0) * ROWS < used:
        run, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        pointers, inside = X + run // RUNS * STRIDE + run % RUNS * WIDTH + column, (run < used) & (column < WIDTH)
        x = tl.load(pointers, inside, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
        tl.store(pointers, (x * tl.load(Weight + column, column < WIDTH)).to(X.dtype.element_ty), inside)


def normalize_runs(gpu: Gpu, x: Rows, norm: Norm, start: int, runs: int) -> None:
    arguments = x.values[:, start:], norm.weight, x.used, norm.epsilon, x.values.shape[1], runs
    launch_over_rows(gpu, _normalize_runs, len(x.values) * runs, len(norm.weight), *arguments)


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _quantize(
    X: tl.tensor, Out: tl.tensor, Scales: tl.tensor, Used: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    used = tl.load(Used)
    if tl.program_id(0) * ROWS < used:
        row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
        inside = (row < used) & (column < WIDTH)
        x = tl.load(X + row * WIDTH + column, inside, 0.0).to(tl.float32)
        # The cast would hide a NaN or an infinity, so those are moved into the scale.
        largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)[:, None]
        scale = tl.div_rn(tl.maximum(largest, 1e-12), _FP8_LARGEST)
        x = tl.div_rn(x, scale)
        # Adding this leaves three bits after the first, rounded to even. Casts round otherwise on some targets.
        rounder = (
            tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-6) * 1572864.0
        )
        tl.store(Out + row * WIDTH + column, (x + rounder - rounder).to(Out.dtype.element_ty), inside)
        tl.store(Scales + row, tl.where(largest < float("inf"), scale, float("nan")), row < used)


def quantize(gpu: Gpu, x: Rows) -> tuple[Rows, torch.Tensor]:
    """Quantise to FP8, with one scale per row."""
    out, scales = gpu.empty(*x.values.shape, dtype=torch.float8_e4m3fn), gpu.empty(len(x.values), dtype=torch.float32)
    launch_over_rows(gpu, _quantize, *out.shape, x.values, out, scales, x.used)
    return Rows(out, x.used), scales
