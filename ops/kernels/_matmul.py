"""The one kernel behind matmul and convolution: a register tile over rows that are found through pointers.

Row m of the left operand is an output pixel. Its entries are `taps` runs of adjacent elements, one for each
position of the window, and a tap in the padding points at zeros. A plain matmul has one tap.
"""

from typing import Any

import numpy as np

from ._math import at_least, at_most
from ._memory import Memory
from ._simd import Vec, fma, intrinsic
from ._target import Target
from ._trace import as_float, helper, invoke, traced, unpacker, words


def _register_tile(dtype: np.dtype, height: int, width: int) -> Any:
    """Return a function that adds one chunk of the inner dimension to `height` rows of `width` results.

    Rows past the end repeat the last real row, in the pointer table too, so they store what it stores.
    """

    def row_of(address: Vec, step: Vec, row: int, rows: Vec) -> Memory:
        return Memory(address + step * intrinsic("smin", rows - 1, row), dtype)

    @traced
    def from_bias(bias: Vec, columns: Vec) -> Any:
        return [Memory(bias, dtype).load(0, width, columns)] * height

    @traced
    def add_rows(sums: Any, address: Vec, step: Vec, rows: Vec, columns: Vec) -> Any:
        return [
            total + row_of(address, step, r, rows).load(0, width, columns) for r, total in enumerate(sums)
        ]

    @traced
    def sources(table: Vec) -> Any:
        return [Memory(Memory(table, "int64")[r], dtype) for r in range(height)]

    @traced
    def update(sums: Any, left: Any, k: Vec, right: Vec, ahead: Vec) -> Any:
        Memory(ahead, "uint8").prefetch(0, locality=2)
        weights = Memory(right, dtype).load(0, width)
        return [fma(weights, row[k], total) for row, total in zip(left, sums, strict=True)]

    @traced
    def store(sums: Any, address: Vec, step: Vec, rows: Vec, columns: Vec, bounds: Any) -> None:
        low, high = (bound.astype(dtype).splat(width) for bound in bounds)
        for r, total in enumerate(sums):
            row_of(address, step, r, rows).store(0, at_most(at_least(total, low), high), columns)

    @helper
    def tile(left: Any, right: Any, start: Any, out: Any, bounds: Any) -> None:
        table, tap_step, taps, first, last = left
        weights, weight_step, ahead, ahead_step = right
        bias, addend, addend_step = start
        result, result_step, rows, columns = out
        sums = from_bias(bias, columns)
        if addend:
            sums = add_rows(sums, addend, addend_step, rows, columns)
        for tap in range(taps):
            pointers = sources(table + tap * tap_step)
            for k in range(first, last):
                sums = update(sums, pointers, k, weights, ahead)
                weights += weight_step
                ahead += ahead_step
        store(sums, result, result_step, rows, columns, bounds)

    return tile


@helper
def _point(table: Any, pitch: int, x: int, zeros: int, first: int, count: int, window: Any) -> None:
    """Fill `table[tap * pitch + row]` with the address of each tap of `count` pixels from `first` on."""
    lines, line_taps, across, column_taps, stride, dilation, padding, size, pixel_step = window
    line, column = divmod(first, across)
    for row in range(pitch):
        at = row
        for i in range(line_taps):
            offset = words(lines)[line * line_taps + i]
            for j in range(column_taps):
                position = column * stride + j * dilation - padding
                inside = (offset >= 0) & (position >= 0) & (position < size)
                table[at] = x + offset + position * pixel_step if inside else zeros
                at += pitch
        if row + 1 < count:
            column += 1
            if column == across:
                line, column = line + 1, 0


def multiply(unit: Target, dtype_name: str, height: int, vectors: int) -> Any:
    """Return the kernel for panels of `vectors` registers. `ops/_products.py` lays out its arguments."""
    dtype = np.dtype(dtype_name)
    item, width = dtype.itemsize, vectors * unit.lanes(dtype)
    tall, medium, short = (_register_tile(dtype, rows, width) for rows in (height, 4, 2))
    operands, window, sizes, blocking, finish = (
        unpacker(7),
        unpacker(9),
        unpacker(7),
        unpacker(8),
        unpacker(3),
    )

    @traced
    def skip(args: Memory, count: Vec) -> Memory:
        return Memory(args.at(count), "int64")

    def kernel(args: Any, tile: int, scratch: int) -> int:
        x, w, bias, residual, y, zeros, groups = operands(args)
        shape = window(skip(args, 7))
        rows, columns, run, y_step, residual_step, weight_step, panel_step = sizes(skip(args, 16))
        task_rows, task_panels, downs, acrosses, down_step, across_step, chunk_taps, chunk_run = blocking(
            skip(args, 23)
        )
        low, high, activation = finish(skip(args, 31))
        taps = shape[1] * shape[3]

        group, task = divmod(tile, downs * acrosses)
        offsets = words(groups + 40 * group)
        top = task // down_step % downs * task_rows
        count = min(task_rows, rows - top)
        strips = (count + height - 1) // height
        pitch = strips * height
        table = scratch + 64
        _point(words(table), pitch, x + offsets[0], zeros, top, count, shape)

        panel = task // across_step % acrosses * task_panels
        for left in range(panel * width, min((panel + task_panels) * width, columns), width):
            weights = w + offsets[1] + left // width * panel_step
            result = y + offsets[4] + top * y_step + left * item
            start_bias = bias + offsets[2] + left * item if bias else zeros
            addend = residual + offsets[3] + top * residual_step + left * item if residual else 0
            addend_step = residual_step
            tap = first = 0
            while tap < taps:
                # One chunk of weights serves all the strips while the next is fetched, a little at each step.
                tap_count, last = min(chunk_taps, taps - tap), min(first + chunk_run, run)
                length = tap_count * (last - first)
                ahead, ahead_step = weights + length * weight_step, min(64, width * item // strips + 1)
                final = tap + tap_count == taps and last == run
                bounds = (as_float(low), as_float(high)) if final else (-np.inf, np.inf)
                for row in range(0, count, height):
                    source = (table + 8 * (tap * pitch + row), 8 * pitch, tap_count, first, last)
                    right = (weights, weight_step, ahead, ahead_step)
                    start = (start_bias, addend + row * addend_step if addend else 0, addend_step)
                    out = (result + row * y_step, y_step, count - row, columns - left)
                    if count - row > 4:
                        tall(source, right, start, out, bounds)
                    elif count - row > 2:
                        medium(source, right, start, out, bounds)
                    else:
                        short(source, right, start, out, bounds)
                    ahead += length * ahead_step
                weights += length * weight_step
                start_bias, addend, addend_step = zeros, result, y_step
                tap, first = (tap + tap_count, 0) if last == run else (tap, last)
            if activation:
                block = words(scratch)
                block[0], block[1] = min(width, columns - left), count
                block[2], block[3], block[4] = result, 1, y_step
                block[5], block[6], block[7] = result, 1, y_step
                invoke(activation, scratch, 0, 0)
        return 0

    return kernel
