"""Weights in int16 or int8: a scale for each output's weights, and one for each group of a row's inputs.

A group's products are summed exactly, and the groups' sums are then added in order, in float32. A tile's strips of
inputs are followed by headers, [groups, rows, 2]: a group's scale, and in int8 the value that its sums start from.
"""

from typing import Any

import numpy as np
from numba import get_num_threads
from numba.core import cgutils

from rowmill.backends.kernels.cpu.compiling import by_element_type, kernel, task_loop
from rowmill.backends.kernels.cpu.instructions import INT8, INT16, Instructions
from rowmill.backends.kernels.cpu.ir import FLOAT_BYTES, I32, I64, inlined, offset
from rowmill.backends.kernels.cpu.quantizing import (
    INT8_GROUP,
    INT16_GROUP,
    LARGEST_INT8,
    quantize_int8_inputs,
    round_int8_weights,
    round_to_int16,
    scale_by_largest,
    scale_by_length,
    transform_group,
    untransformed,
)
from rowmill.backends.kernels.cpu.simd import (
    LANES,
    address_of,
    aligned_zeros,
    copy_strided,
    float_at,
    round_up,
    set_float,
)
from rowmill.backends.kernels.cpu.threads import next_task, on_threads, task_counters
from rowmill.backends.kernels.cpu.tiles import PANEL, VECTORS, TileWriter, streaming

HEADER = 2
# The size of a group, in 32-bit words.
INT16_STEPS, INT8_STEPS = INT16_GROUP // 2, INT8_GROUP // 4


def pack(element: type, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[experts, halves, outputs, inputs] -> panels of [steps, PANEL words] in `element`, and the outputs' scales."""
    experts, halves, outputs, inputs = weight.shape
    # bfloat16 is widened on the way, a row at a time.
    is_narrow = weight.dtype.name == "bfloat16"
    stored = np.ascontiguousarray(weight, None if is_narrow else np.float32).view(np.uint16)
    steps = round_up(-(-inputs * np.dtype(element).itemsize // FLOAT_BYTES), LANES)
    panels = aligned_zeros(experts * round_up(outputs, PANEL) // PANEL, halves, steps, PANEL)
    scales = np.zeros((len(panels), halves, PANEL), np.float32)
    _fill_panels(stored, inputs, panels.view(element), scales, get_num_threads())
    return panels.view(element), scales


def _round_int16_row(panels: np.ndarray, target: int, values: np.ndarray) -> np.float32:
    scale = np.float32(0)
    for start in range(0, len(values), INT16_GROUP):
        group_scale = scale_by_length(address_of(values) + start * FLOAT_BYTES, min(INT16_GROUP, len(values) - start))
        scale = group_scale if group_scale > scale or np.isnan(group_scale) else scale
    round_to_int16(target, LANES, address_of(values), len(values), scale)
    return scale


def _round_int8_row(panels: np.ndarray, target: int, values: np.ndarray) -> np.float32:
    for start in range(0, len(values), INT8_GROUP):
        transform_group(address_of(values) + start * FLOAT_BYTES)
    scale = scale_by_largest(address_of(values), len(values), LARGEST_INT8)
    for start in range(0, len(values), INT8_GROUP):
        round_int8_weights(target + start, address_of(values) + start * FLOAT_BYTES, scale)
    return scale


# Rounds one output's weights to `target`, and returns their scale. It may overwrite `values`.
_round_row = by_element_type(int16=_round_int16_row, int8=_round_int8_row)


@task_loop
def _packing_tasks(
    thread: int, stored: np.ndarray, inputs: int, panels: np.ndarray, scales: np.ndarray, rows: np.ndarray,
    rounded: np.ndarray, counters: np.ndarray,
) -> None:  # fmt: skip
    """One thread's loop, with a task per panel. `stored` holds bfloat16 values, or both halves of float32 values."""
    (_, halves, outputs, width), steps = stored.shape, panels.shape[2]
    count, bits, columns_rounded = -(-outputs // PANEL), rows[thread], rounded[thread]
    task = next_task(counters)
    while task < len(panels) * halves:
        index, half = divmod(task, halves)
        first = index % count * PANEL
        columns = min(PANEL, outputs - first)
        for column in range(columns):
            row = stored[index // count, half, first + column]
            if width == inputs:
                for at in range(inputs):
                    bits[at] = np.uint32(row[at]) << np.uint32(16)
            else:
                copy_strided(address_of(bits), FLOAT_BYTES, address_of(row), FLOAT_BYTES, inputs)
            for at in range(inputs, len(bits)):
                bits[at] = 0
            scales[index, half, column] = _round_row(panels, address_of(columns_rounded[column]), bits)
        for step in range(steps):
            target, source = address_of(panels[index, half, step]), address_of(columns_rounded) + step * FLOAT_BYTES
            copy_strided(target, FLOAT_BYTES, source, columns_rounded.strides[0], columns)
        task = next_task(counters)


@kernel
def _fill_panels(stored: np.ndarray, inputs: int, panels: np.ndarray, scales: np.ndarray, threads: int) -> None:
    steps = panels.shape[2]
    rows = np.empty((threads, steps * panels.shape[3] // PANEL), np.uint32)
    # An odd number of cache lines keeps the outputs' words from mapping to the same few CPU cache sets.
    rounded = np.empty((threads, PANEL, (steps // LANES | 1) * LANES), np.uint32)
    on_threads(threads, _packing_tasks, (stored, inputs, panels, scales, rows, rounded, task_counters()))


def unpack_int16(panels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(panels.view(np.uint32)[outputs // PANEL, 0, :, outputs % PANEL]).view(panels.dtype)


def unpack_int8(panels: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    # Flipping the sign bit removes the bias of 128.
    integers = unpack_int16(panels, outputs) ^ np.int8(-INT8.bias)
    return untransformed(integers).astype(np.float32) / np.float32(INT8_GROUP)


def lay_out_int16(panels: np.ndarray, x: np.ndarray, left: int) -> None:
    height, inputs = x.shape
    for group, start in enumerate(range(0, inputs, INT16_GROUP)):
        count = min(INT16_GROUP, inputs - start)
        # All scales first, so that their long chains of arithmetic overlap.
        header = left + (inputs // 2 + group * HEADER) * height * FLOAT_BYTES
        for row in range(height):
            scale = scale_by_length(address_of(x) + (row * inputs + start) * FLOAT_BYTES, count)
            set_float(header + row * HEADER * FLOAT_BYTES, scale)
        for row in range(height):
            source = address_of(x) + (row * inputs + start) * FLOAT_BYTES
            target = left + (start // 2 * height + row * LANES) * FLOAT_BYTES
            round_to_int16(target, height * LANES, source, count, float_at(header + row * HEADER * FLOAT_BYTES))


def lay_out_int8(panels: np.ndarray, x: np.ndarray, left: int) -> None:
    height, inputs = x.shape
    headers = left + inputs * height
    for row in range(height):
        for group in range(inputs // INT8_GROUP):
            index, source = group * height + row, address_of(x) + (row * inputs + group * INT8_GROUP) * FLOAT_BYTES
            quantize_int8_inputs(left + index * INT8_GROUP, headers + index * HEADER * FLOAT_BYTES, source)


def _slab_multiplier(instructions: Instructions, group_steps: int) -> Any:
    @inlined()
    def product(
        builder: Any, height: Any, out: Any, begun: Any, left: Any, headers: Any, right: Any, depth: Any, ahead: Any,
        ahead_step: Any,
    ) -> None:  # fmt: skip
        """Add the groups' products to the sums at `begun`, and store those at `out`. Both are [rows, PANEL]."""
        prefetching = streaming(builder, ahead, ahead_step)
        for tile in TileWriter.of_each_height(builder, height, VECTORS, instructions):
            with cgutils.for_range_slice(builder, I64(0), depth, I64(group_steps)) as (first, group):

                def right_of(strip: Any, tile: TileWriter = tile, first: Any = first) -> Any:
                    start = builder.mul(builder.add(first, builder.mul(strip, I64(LANES))), I64(PANEL))
                    strip_start = offset(builder, right, start)
                    return lambda step: tile.vectors_at(offset(builder, strip_start, builder.mul(step, I64(PANEL))))

                header = offset(builder, headers, builder.mul(group, I64(tile.rows * HEADER)))
                tile.start(tile.row_values(offset(builder, header, 1), HEADER, I32) if instructions.bias else None)
                strips, max_strips = builder.sdiv(builder.sub(depth, first), I64(LANES)), I64(group_steps // LANES)
                strips = (
                    max_strips
                    if group_steps == LANES
                    else builder.select(builder.icmp_signed("<", strips, max_strips), strips, max_strips)
                )
                strips_start = offset(builder, left, builder.mul(first, I64(tile.rows)))
                tile.multiply(strips_start, I64(tile.rows * LANES), right_of, strips, prefetching=prefetching)
                earlier = builder.select(builder.icmp_signed("==", first, I64(0)), begun, out)
                tile.fold(out, earlier, I64(PANEL), tile.row_values(header, HEADER))

    def multiply_slab(
        panel: np.ndarray, height: int, out: int, adds: bool, begun: int, left: int, start: int, depth: int,
        is_first: bool, copy: int, ahead: int, ahead_step: int,
    ) -> None:  # fmt: skip
        strips_start, right = left + start * height * FLOAT_BYTES, address_of(panel) + start * panel.strides[0]
        headers = left + (len(panel) + start // group_steps * HEADER) * height * FLOAT_BYTES
        product(height, out, begun, strips_start, headers, right, depth, ahead, ahead_step)

    return multiply_slab


multiply_int16_slab, multiply_int8_slab = _slab_multiplier(INT16, INT16_STEPS), _slab_multiplier(INT8, INT8_STEPS)
