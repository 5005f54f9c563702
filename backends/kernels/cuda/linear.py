"""Matrix products, fused with their bias, activation, gate and residual.

One program sums an output over all inputs, in order. Only the tile's other two sizes depend on the batch, and every
tile is tall enough for the same tensor-core instruction. `tuning` chooses among tiles that give equal bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from rowmill.backends.kernels.cuda.device import Gpu, Rows, with_all_registers
from rowmill.backends.model.decoders.quantized import FP8_DEPTH, MXFP4_GROUP

DEPTH = 64
_MXFP4_GROUP = tl.constexpr(MXFP4_GROUP)
# This many row tiles pass over a tile of weights together, while it is in L2.
_BAND = tl.constexpr(8)


class Tile(NamedTuple):
    """The launch configuration of a product."""

    rows: int
    columns: int
    warps: int
    stages: int


TILES = (
    Tile(128, 256, 8, 4), Tile(128, 128, 8, 3), Tile(64, 128, 4, 4), Tile(64, 64, 4, 6), Tile(64, 32, 4, 8),
)  # fmt: skip
_NARROWEST, _WIDEST = min(tile.columns for tile in TILES), max(tile.columns for tile in TILES)
# Only Hopper keeps the operands out of its registers. FP8 sums each block of inputs apart from the total, and MXFP4
# widens its weights: both take registers too, as erf does.
_WIDEST_WITH_FEW_REGISTERS = 128


@dataclass(frozen=True)
class CudaMatrix:
    """A weight matrix on the GPU."""

    # [outputs, inputs], or a stack for experts, zero-padded to full tiles. If gated, each gate row is followed by the
    # row that it multiplies, so that both sums end in one thread.
    weight: torch.Tensor
    bias: torch.Tensor | None
    outputs: int
    gated: bool
    # In FP8: [1 or one for each block of inputs, the rows of `weight`], or that for each expert. In MXFP4, where a byte
    # of `weight` holds two inputs: an exponent for each group of them, laid out as `weight` is.
    scales: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def pack(
        cls, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool, scales: torch.Tensor | None
    ) -> "CudaMatrix":
        axis, rows = weight.ndim - 2, weight.shape[-2]
        tile = _WIDEST if scales is None else _WIDEST_WITH_FEW_REGISTERS

        def arranged(tensor: torch.Tensor) -> torch.Tensor:
            padded = tensor.new_zeros(*tensor.shape[:axis], triton.cdiv(rows, tile) * tile, *tensor.shape[axis + 1 :])
            for index, part in enumerate(tensor.chunk(1 + gated, axis)):
                padded.movedim(axis, 0)[index : rows : 1 + gated] = part.movedim(axis, 0)
            return padded

        if scales is not None:
            scales = arranged(scales) if weight.dtype == torch.uint8 else arranged(scales).mT.contiguous()
        return cls(arranged(weight), None if bias is None else arranged(bias), rows // (1 + gated), gated, scales)

    @property
    def format(self) -> str:
        return {torch.float8_e4m3fn: "fp8", torch.uint8: "mxfp4"}.get(self.weight.dtype, "plain")


class Epilogue(NamedTuple):
    """What is applied to a product before it is stored."""

    activation: str = ""
    # How the result is combined with the values already in the output: "", "add" or "multiply".
    combine: str = ""
    # Parameters of the activations that take them.
    slope: float = 0.0
    limit: float = 0.0


class Grouping(NamedTuple):
    """Assigns rows to experts. Row i of the result is computed from row i

    `choices_per_row` of the input.
    """

    # [experts + 1]: where each expert's rows start in `order`.
    starts: torch.Tensor
    order: torch.Tensor
    choices_per_row: int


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
    elif ACTIVATION == "tanh":
        x = 2 * tl.sigmoid(2 * x) - 1
    elif ACTIVATION == "clamped_silu":
        x = tl.where(x > limit, limit, x)
        x = x * tl.sigmoid(slope * x)
    elif ACTIVATION == "soft_cap":
        x = limit * (2 * tl.sigmoid(x * (2 / limit)) - 1)
    return x


@triton.jit
def _add_product(sums: tl.tensor, x: tl.tensor, weight: tl.tensor, scales: tl.tensor) -> tl.tensor:
    if scales is None:
        sums = tl.dot(x, weight, sums, input_precision="ieee")
    else:
        # Tensor cores keep few bits of a sum of FP8 products, so they are given one block at a time.
        sums = tl.fma(tl.dot(x, weight), scales[None, :], sums)
    return sums


@triton.jit
def _widen_mxfp4(packed: tl.tensor, exponents: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Widen [outputs, inputs / 2] bytes, low half first, with [outputs, groups] exponents. Nothing is rounded."""
    halves = tl.join(packed & 15, packed >> 4).reshape(packed.shape[0], exponents.shape[1], _MXFP4_GROUP).to(tl.uint16)
    # The sign, exponent and fraction go where float16 has them, which gives 2^-14 of the value.
    small = ((halves & 8) << 12 | (halves & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
    powers = (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 2.0**14
    return (small.to(tl.float32) * powers[:, :, None]).reshape(packed.shape[0], 2 * packed.shape[1]).to(dtype)


@triton.jit
def _sum_over_inputs(
    X: tl.tensor, Weight: tl.tensor, Scales: tl.tensor, source: tl.tensor, column: tl.tensor, expert: tl.tensor,
    first_row: tl.tensor, first_column: tl.tensor, inputs: tl.tensor, height: tl.tensor,
    FORMAT: tl.constexpr, TMA: tl.constexpr, DEPTH: tl.constexpr, WHOLE_DEPTHS: tl.constexpr, SCALE_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With `TMA`, X and Weight are descriptors, and the rows and columns are those from the first on."""
    sums, depth = tl.zeros([source.shape[0], column.shape[0]], tl.float32), tl.arange(0, DEPTH)
    weight_rows = (expert * height + column).to(tl.int64)
    for at in range(0, inputs, DEPTH):
        scales = None
        if FORMAT == "fp8":
            scales = tl.load(Scales + (expert * SCALE_ROWS + at // DEPTH % SCALE_ROWS) * height + column)
        if TMA:
            x, weight = X.load([first_row, at]), Weight.load([first_column, at]).T
        else:
            x = _read(X + source.to(tl.int64) * inputs, at + depth, inputs, WHOLE_DEPTHS)
            if FORMAT == "mxfp4":
                # Counted in groups, the compiler sees that each row of bytes starts at a multiple of 16.
                groups, group = inputs // _MXFP4_GROUP, at // DEPTH * 2 + tl.arange(0, 2)
                pairs, pair = groups * (_MXFP4_GROUP // 2), at // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2)
                packed = _read(Weight + weight_rows * pairs, pair, pairs, WHOLE_DEPTHS)
                exponents = _read(Scales + weight_rows * groups, group, groups, WHOLE_DEPTHS)
                weight = _widen_mxfp4(packed, exponents, x.dtype).T
            else:
                weight = _read(Weight + weight_rows * inputs, at + depth, inputs, WHOLE_DEPTHS).T
        sums = _add_product(sums, x, weight, scales)
    return sums


@triton.jit
def _read(rows: tl.tensor, columns: tl.tensor, width: tl.tensor, INSIDE: tl.constexpr) -> tl.tensor:
    """Load [rows, columns], with zeros from `width` on unless all columns are known to be `INSIDE`."""
    pointers = rows[:, None] + columns[None, :]
    return tl.load(pointers) if INSIDE else tl.load(pointers, (columns < width)[None, :], 0.0)


@triton.jit(do_not_specialize_on_alignment=["Used"])
def _multiply(
    X: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, Used: tl.tensor, RowScales: tl.tensor,
    Scales: tl.tensor, Starts: tl.tensor, Order: tl.tensor, inputs: tl.tensor, outputs: tl.tensor, height: tl.tensor,
    scale: tl.tensor, slope: tl.tensor, limit: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, FORMAT: tl.constexpr, TMA: tl.constexpr, DEPTH: tl.constexpr,
    WHOLE_DEPTHS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, COMBINE: tl.constexpr,
    SCALE_ROWS: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, CHOICES_PER_ROW: tl.constexpr,
) -> None:  # fmt: skip
    """`height` is the rows of one expert's weight."""
    WIDTH: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    program, column_tiles = tl.program_id(0), tl.cdiv(outputs, WIDTH)
    if Starts is None:
        stop = tl.load(Used)
        row_tiles = tl.cdiv(stop, ROWS)
    else:
        expert_ids = tl.arange(0, PADDED_EXPERTS)
        starts, stops = (
            tl.load(Starts + expert_ids, expert_ids < EXPERTS, 0),
            tl.load(Starts + expert_ids + 1, expert_ids < EXPERTS, 0),
        )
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
            choice, stop = first + tl.arange(0, ROWS), tl.load(Starts + expert + 1)
            live, row = choice < stop, tl.load(Order + tl.minimum(choice, stop - 1))
            source = row // CHOICES_PER_ROW
        sums = _sum_over_inputs(
            X, Weight, Scales, source, column, expert, tile * ROWS, within // band * COLUMNS, inputs, height, FORMAT,
            TMA, DEPTH, WHOLE_DEPTHS, SCALE_ROWS,
        )  # fmt: skip
        if FORMAT == "fp8":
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
        out_column = within // band * WIDTH + tl.arange(0, WIDTH)
        target = Out + row.to(tl.int64)[:, None] * outputs + out_column[None, :]
        inside = live[:, None] & (out_column < outputs)[None, :]
        if COMBINE == "add":
            result += tl.load(target, inside).to(tl.float32)
        elif COMBINE == "multiply":
            result *= tl.load(target, inside).to(tl.float32)
        tl.store(target, result.to(Out.dtype.element_ty), inside)


@dataclass(frozen=True)
class Product:
    """The arguments of one product, apart from its tile. `out` may include the matrix's padding columns."""

    x: Rows
    matrix: CudaMatrix
    out: torch.Tensor
    epilogue: Epilogue
    # For an FP8 matrix, `x` is in FP8 too, with these scales.
    row_scales: torch.Tensor | None = None
    grouping: Grouping | None = None

    def ranked(self, gpu: Gpu, tiles: Sequence[Tile]) -> list[Tile]:
        """The tiles that can compute this product, fastest first by estimate."""
        has_erf = self.epilogue.activation == "gelu" and not self.matrix.gated
        has_registers = gpu.capability // 10 == 9 and self.matrix.format == "plain" and not has_erf
        needed = max(_NARROWEST, triton.next_power_of_2(self.out.shape[1] * (1 + self.matrix.gated)))
        widest = min(needed, _WIDEST if has_registers else _WIDEST_WITH_FEW_REGISTERS)
        tiles = [tile._replace(columns=min(tile.columns, widest)) for tile in tiles]
        if self.grouping:
            tiles = [tile for tile in tiles if tile.rows <= max(len(self.out) // self._experts, DEPTH)] or tiles

        def cost(tile: Tile) -> int:
            # The multiprocessors take programs in waves, and a program's time follows the values that it loads.
            return triton.cdiv(self._programs(tile), gpu.multiprocessors) * (tile.rows + tile.columns)

        return sorted(dict.fromkeys(tiles), key=cost)

    def launch(self, gpu: Gpu, tile: Tile) -> None:
        x, matrix, epilogue, experts = self.x.values, self.matrix, self.epilogue, self._experts
        inputs, depth = x.shape[1], FP8_DEPTH if matrix.format == "fp8" else DEPTH
        operands: tuple[Any, Any] = x, matrix.weight
        if tma := not self.grouping and gpu.takes_descriptors(*operands):
            operands = gpu.descriptor(x, tile.rows, depth), gpu.descriptor(matrix.weight, tile.columns, depth)
        # Before Hopper, Triton keeps one buffer fewer than its stages.
        buffers = (gpu.shared_memory - 2048) // ((tile.rows + tile.columns) * depth * x.itemsize)
        stages = min(tile.stages, buffers + (not 90 <= gpu.capability < 120))
        starts, order, choices_per_row = self.grouping or (None, None, 1)
        gpu.launch(
            _multiply, (self._programs(tile),), *operands, matrix.bias, self.out, self.x.used, self.row_scales,
            matrix.scales, starts, order, inputs, self.out.shape[1], matrix.weight.shape[-2], float(matrix.scale),
            float(epilogue.slope), float(epilogue.limit), tile.rows, tile.columns, matrix.format, tma, depth,
            inputs % depth == 0, epilogue.activation, matrix.gated, epilogue.combine,
            matrix.scales.shape[-2] if matrix.scales is not None and matrix.format == "fp8" else 0, experts,
            triton.next_power_of_2(max(2, experts)), choices_per_row, num_stages=stages,
            **with_all_registers(tile.warps),
        )  # fmt: skip

    @property
    def _experts(self) -> int:
        return len(self.matrix.weight) if self.grouping else 1

    def _programs(self, tile: Tile) -> int:
        max_rows, columns = len(self.out), self.out.shape[1] * (1 + self.matrix.gated)
        # Each expert's last tile may be nearly empty.
        return (triton.cdiv(max_rows, tile.rows) + min(self._experts, max_rows) - 1) * triton.cdiv(
            columns, tile.columns
        )
