"""Matrix products, with their bias, activation, gate and residual.

One program sums an output over all inputs, DEPTH at a time and in order. Only the tile's other two sizes follow the
batch, and every tile is tall enough to get the same tensor-core instruction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows
from rowmill.backends.model.architectures import Activation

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


@dataclass(frozen=True)
class CudaMatrix:
    # [outputs, inputs], filled up with zeros to whole tiles. If gated, each row of the gate is followed by the row
    # that it multiplies, so that the two sums end in one thread.
    weight: torch.Tensor
    bias: torch.Tensor | None
    outputs: int
    gated: bool

    @classmethod
    def pack(cls, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool) -> "CudaMatrix":
        def arranged(tensor: torch.Tensor) -> torch.Tensor:
            padded = tensor.new_zeros(triton.cdiv(len(tensor), _WIDEST) * _WIDEST, *tensor.shape[1:])
            for index, part in enumerate(tensor.chunk(1 + gated)):
                padded[index : len(tensor) : 1 + gated] = part
            return padded

        return cls(arranged(weight), None if bias is None else arranged(bias), len(weight) // (1 + gated), gated)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    return x


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _multiply(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, Used: tl.tensor,
    inputs: tl.tensor, outputs: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, WHOLE_DEPTHS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    used, program = tl.load(Used), tl.program_id(0)
    row_tiles, column_tiles = tl.cdiv(used, ROWS), tl.cdiv(outputs, WIDTH)
    if program < row_tiles * column_tiles:
        band_start = program // (_BAND * column_tiles) * _BAND
        band, within = tl.minimum(row_tiles - band_start, _BAND), program % (_BAND * column_tiles)
        row = (band_start + within % band) * ROWS + tl.arange(0, ROWS)
        column, depth = within // band * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
        # Spare rows repeat the last one, which is cheaper than a mask.
        left = X + tl.minimum(row, used - 1).to(tl.int64)[:, None] * inputs + depth[None, :]
        right = Weight + column.to(tl.int64)[None, :] * inputs + depth[:, None]
        sums = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, inputs, DEPTH):
            if WHOLE_DEPTHS:
                x, weight = tl.load(left), tl.load(right)
            else:
                x = tl.load(left, depth[None, :] < inputs - at, 0.0)
                weight = tl.load(right, depth[:, None] < inputs - at, 0.0)
            sums = tl.dot(x, weight, sums, input_precision="ieee")
            left += DEPTH
            right += DEPTH
        if Bias is not None:
            sums += tl.load(Bias + column).to(tl.float32)[None, :]
        if GATED:
            gate, signal = tl.split(tl.reshape(sums, [ROWS, WIDTH, 2]))
            result = _activate(gate, ACTIVATION) * signal
        else:
            result = _activate(sums, ACTIVATION)
        own = within // band * WIDTH + tl.arange(0, WIDTH)
        target = Out + row.to(tl.int64)[:, None] * outputs + own[None, :]
        inside = (row < used)[:, None] & (own < outputs)[None, :]
        if ADD:
            result += tl.load(target, inside).to(tl.float32)
        tl.store(target, result.to(Out.dtype.element_ty), inside)


def multiply(
    gpu: Gpu,
    tiles: Sequence[Tile],
    x: Rows,
    matrix: CudaMatrix,
    out: torch.Tensor,
    activation: Activation | None = None,
    add: bool = False,
) -> Rows:
    """Into `out`, or added to it. It may be as wide as the matrix's padding."""
    (room, inputs), columns = x.values.shape, out.shape[1] * (1 + matrix.gated)

    def programs(tile: Tile) -> int:
        return triton.cdiv(room, tile.rows) * triton.cdiv(columns, tile.columns)

    # The multiprocessors take programs in waves, and a program's time follows the values that it loads.
    tile = min(tiles, key=lambda tile: triton.cdiv(programs(tile), gpu.multiprocessors) * (tile.rows + tile.columns))
    if activation == "gelu" and not matrix.gated:  # Beside the widest tile's sums, erf finds no registers.
        tile = tile._replace(columns=min(tile.columns, _WIDEST // 2))
    stage_bytes = (tile.rows + tile.columns) * DEPTH * x.values.itemsize
    gpu.launch(
        _multiply, (programs(tile),), x.values, matrix.weight, matrix.bias, out, x.used, inputs, out.shape[1],
        tile.rows, tile.columns, DEPTH, inputs % DEPTH == 0, activation or "", matrix.gated, add,
        num_warps=tile.warps, num_stages=min(tile.stages, gpu.shared_memory // stage_bytes),
    )  # fmt: skip
    return Rows(out, x.used)
