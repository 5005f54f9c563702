"""Matrix products, with their bias, activation, gate and residual.

One program sums an output over all inputs, DEPTH at a time and in order. Only the tile's other two sizes follow the
batch, and every tile is tall enough to get the same tensor-core instruction. In FP8 the weight's
shape decides the whole tile, since there the order of a sum may follow the tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.model.decoders.quantized import FP8_DEPTH

DEPTH = 64
# So many tiles of rows pass over a tile of weights together, while it is in the second cache.
_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


TILES = (Tile(128, 256, 8, 3), Tile(128, 128, 8, 3), Tile(64, 64, 4, 6), Tile(64, 32, 4, 8))
_WIDEST = max(tile.columns for tile in TILES)
# Each block of inputs is summed apart from the running total, which takes twice the registers.
_FP8_TILES = Tile(64, 128, 8, 4), Tile(64, 64, 4, 5)
# With fewer outputs, the wide tile would leave multiprocessors idle in decoding.
_FP8_WIDE_FROM = 8192


@dataclass(frozen=True)
class CudaMatrix:
    # [outputs, inputs] or one for each expert, filled up with zeros to whole tiles. If gated, each row of the gate is
    # followed by the row that it multiplies, so that the two sums end in one thread.
    weight: torch.Tensor
    bias: torch.Tensor | None
    outputs: int
    gated: bool
    # In FP8: [1 or one for each block of inputs, the rows of `weight`], or that for each expert.
    scales: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def pack(
        cls, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool, scales: torch.Tensor | None
    ) -> "CudaMatrix":
        axis, rows = weight.ndim - 2, weight.shape[-2]

        def arranged(tensor: torch.Tensor) -> torch.Tensor:
            padded = tensor.new_zeros(
                *tensor.shape[:axis], triton.cdiv(rows, _WIDEST) * _WIDEST, *tensor.shape[axis + 1 :]
            )
            for index, part in enumerate(tensor.chunk(1 + gated, axis)):
                padded.movedim(axis, 0)[index : rows : 1 + gated] = part.movedim(axis, 0)
            return padded

        return cls(
            arranged(weight), None if bias is None else arranged(bias), rows // (1 + gated), gated,
            None if scales is None else arranged(scales).mT.contiguous(),
        )  # fmt: skip


class Epilogue(NamedTuple):
    activation: str = ""
    # What becomes of the values where the result goes: "", "add" or "multiply".
    combine: str = ""
    # Of the activations that have them.
    slope: float = 0.0
    limit: float = 0.0


class Grouping(NamedTuple):
    """Sends each row to an expert. Row i of the result is the product of row i // `share` of the input."""

    # [experts + 1]: where each expert's rows start in `order`.
    starts: torch.Tensor
    order: torch.Tensor
    share: int


@triton.jit
def _activate(x: tl.tensor, slope: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "clamped_silu":
        x = tl.where(x > limit, limit, x)
        x = x * tl.sigmoid(slope * x)
    elif ACTIVATION == "soft_cap":
        x = limit * (2 * tl.sigmoid(x * (2 / limit)) - 1)
    return x


@triton.jit
def _sum_over_inputs(
    left: tl.tensor, right: tl.tensor, scales: tl.tensor, inputs: tl.tensor, height: tl.tensor,
    DEPTH: tl.constexpr, WHOLE_DEPTHS: tl.constexpr, SCALE_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    sums, depth = tl.zeros([left.shape[0], right.shape[1]], tl.float32), tl.arange(0, DEPTH)
    for at in range(0, inputs, DEPTH):
        if WHOLE_DEPTHS:
            x, weight = tl.load(left), tl.load(right)
        else:
            x = tl.load(left, depth[None, :] < inputs - at, 0.0)
            weight = tl.load(right, depth[:, None] < inputs - at, 0.0)
        if SCALE_ROWS == 0:
            sums = tl.dot(x, weight, sums, input_precision="ieee")
        else:
            # Tensor cores keep few bits of a sum of FP8 products, so they are given one block at a time.
            sums += tl.dot(x, weight) * tl.load(scales + at // DEPTH % SCALE_ROWS * height)[None, :]
        left += DEPTH
        right += DEPTH
    return sums


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _multiply(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, Used: tl.tensor, RowScales: tl.tensor,
    Scales: tl.tensor, Starts: tl.tensor, Order: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, height: tl.tensor,
    scale: tl.tensor, slope: tl.tensor, limit: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE_DEPTHS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, COMBINE: tl.constexpr, SCALE_ROWS: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, SHARE: tl.constexpr,
) -> None:  # fmt: skip
    """`height` is the rows of one expert's weight."""
    WIDTH: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    program, column_tiles = tl.program_id(0), tl.cdiv(outputs, WIDTH)
    if Starts is None:
        stop = tl.load(Used)
        row_tiles = tl.cdiv(stop, ROWS)
    else:
        each = tl.arange(0, PADDED_EXPERTS)
        starts, stops = tl.load(Starts + each, each < EXPERTS, 0), tl.load(Starts + each + 1, each < EXPERTS, 0)
        tiles = tl.cdiv(stops - starts, ROWS)
        row_tiles = tl.sum(tiles)
    if program < row_tiles * column_tiles:
        band_start = program // (_BAND * column_tiles) * _BAND
        band, within = tl.minimum(row_tiles - band_start, _BAND), program % (_BAND * column_tiles)
        tile, column = band_start + within % band, within // band * COLUMNS + tl.arange(0, COLUMNS)
        # Spare rows repeat the last one, which is cheaper than a mask.
        if Starts is None:
            expert, row = 0, tile * ROWS + tl.arange(0, ROWS)
            live, source = row < stop, tl.minimum(row, stop - 1)
        else:
            earlier = tl.cumsum(tiles, 0) <= tile
            expert = tl.sum(earlier.to(tl.int64))
            first = tl.load(Starts + expert) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
            place, stop = first + tl.arange(0, ROWS), tl.load(Starts + expert + 1)
            live, row = place < stop, tl.load(Order + tl.minimum(place, stop - 1))
            source = row // SHARE
        depth, scales = tl.arange(0, DEPTH), None
        left = X + source.to(tl.int64)[:, None] * inputs + depth[None, :]
        right = Weight + (expert * height + column).to(tl.int64)[None, :] * inputs + depth[:, None]
        if Scales is not None:
            scales = Scales + expert * SCALE_ROWS * height + column
        sums = _sum_over_inputs(left, right, scales, inputs, height, DEPTH, WHOLE_DEPTHS, SCALE_ROWS)
        if Scales is not None:
            sums *= tl.load(RowScales + source)[:, None]
        if Bias is not None:
            sums += tl.load(Bias + expert * height + column).to(tl.float32)[None, :]
        if GATED:
            gate, signal = tl.split(tl.reshape(sums, [ROWS, WIDTH, 2]))
            if ACTIVATION == "clamped_silu":
                signal = tl.where(signal > limit, limit, tl.where(signal < -limit, -limit, signal)) + 1
            result = _activate(gate, slope, limit, ACTIVATION) * signal
        else:
            result = _activate(sums * scale, slope, limit, ACTIVATION)
        own = within // band * WIDTH + tl.arange(0, WIDTH)
        target = Out + row.to(tl.int64)[:, None] * outputs + own[None, :]
        inside = live[:, None] & (own < outputs)[None, :]
        if COMBINE == "add":
            result += tl.load(target, inside).to(tl.float32)
        elif COMBINE == "multiply":
            result *= tl.load(target, inside).to(tl.float32)
        tl.store(target, result.to(Out.dtype.element_ty), inside)


def multiply(
    gpu: Gpu,
    tiles: Sequence[Tile],
    x: Rows,
    matrix: CudaMatrix,
    out: torch.Tensor,
    epilogue: Epilogue,
    row_scales: torch.Tensor | None = None,
    grouping: Grouping | None = None,
) -> Rows:
    """Into `out`, which may be as wide as the matrix's padding. In FP8, `x` is so too, with `row_scales`."""
    room, inputs, columns = len(out), x.values.shape[1], out.shape[1] * (1 + matrix.gated)
    experts = len(matrix.weight) if grouping else 1

    def programs(tile: Tile) -> int:
        # Each expert's last tile may be nearly empty.
        return (triton.cdiv(room, tile.rows) + min(experts, room) - 1) * triton.cdiv(columns, tile.columns)

    # The multiprocessors take programs in waves, and a program's time follows the values that it loads.
    fitting = [tile for tile in tiles if tile.rows <= max(room // experts, DEPTH) or not grouping] or tiles
    tile = min(fitting, key=lambda tile: triton.cdiv(programs(tile), gpu.multiprocessors) * (tile.rows + tile.columns))
    if epilogue.activation == "gelu" and not matrix.gated:  # Beside the widest tile's sums, erf finds no registers.
        tile = tile._replace(columns=min(tile.columns, _WIDEST // 2))
    depth, scale_rows = DEPTH, 0
    if matrix.scales is not None:
        tile, depth, scale_rows = _FP8_TILES[columns * experts < _FP8_WIDE_FROM], FP8_DEPTH, matrix.scales.shape[-2]
    stage_bytes = (tile.rows + tile.columns) * depth * x.values.itemsize
    starts, order, share = grouping or (None, None, 1)
    gpu.launch(
        _multiply, (programs(tile),), x.values, matrix.weight, matrix.bias, out, x.used, row_scales, matrix.scales,
        starts, order, inputs, out.shape[1], matrix.weight.shape[-2], float(matrix.scale), float(epilogue.slope),
        float(epilogue.limit), tile.rows, tile.columns, depth, inputs % depth == 0, epilogue.activation, matrix.gated,
        epilogue.combine, scale_rows, experts, triton.next_power_of_2(max(2, experts)), share,
        num_warps=tile.warps, num_stages=min(tile.stages, gpu.shared_memory // stage_bytes),
    )  # fmt: skip
    return Rows(out, x.used)
