"""The one kernel behind matmul and convolution: the register tile over rows that are found through pointers.

Row m of the left operand is an output pixel. Its entries are `taps` runs of adjacent elements, one for each
position of the window, and a tap in the padding points at zeros. A plain matmul has one tap.
"""

from typing import Any

import numpy as np

from ..dsl.memory import Memory
from ..dsl.simd import Vec
from ..dsl.trace import helper, invoke_with, traced, unpacker, words
from ..jit.target import Target

UNBOUNDED = tuple(np.array([-np.inf, np.inf]).view(np.int64).tolist())


@helper
def _point(table: Any, pitch: int, x: int, zeros: int, first: int, count: int, window: Any) -> None:
    """Fill `table[tap * pitch + row]` with the address of each tap of `count` pixels from `first` on."""
    lines, line_taps, across, column_taps, stride, dilation, padding, size, pixel_step = window
    line, column = divmod(first, across)
    row = 0
    while row < count:  # a stretch of one line at a time
        length, at = min(count - row, across - column), row
        for i in range(line_taps):
            offset = words(lines)[line * line_taps + i]
            limit = np.uint64(size if offset >= 0 else 0)
            for j in range(column_taps):
                position = column * stride + j * dilation - padding
                for k in range(at, at + length):
                    table[k] = x + offset + position * pixel_step if np.uint64(position) < limit else zeros
                    position += stride
                at += pitch
        row, line, column = row + length, line + 1, 0
    for at in range(0, line_taps * column_taps * pitch, pitch):
        for k in range(at + count, at + pitch):
            table[k] = table[at + count - 1]


def multiply(unit: Target) -> Any:
    """Return the kernel that runs one task of a product."""
    seven, eight, nine = unpacker(7), unpacker(8), unpacker(9)

    @traced
    def skip(args: Memory, count: Vec) -> Memory:
        return Memory(args.at(count), "int64")

    def kernel(args: Any, tile: int, scratch: int) -> int:
        x, w, bias, residual, y, zeros, group_table = seven(args)
        window = nine(skip(args, 7))
        rows, columns, run, y_step, residual_step, weight_step, panel_step = seven(skip(args, 16))
        task_rows, task_panels, groups, downs, acrosses, group_step, down_step, across_step = eight(
            skip(args, 23)
        )
        chunk_taps, chunk_run, low, high, activation, strips, height, width, item = nine(skip(args, 31))
        taps, run_step = window[1] * window[3], args[40]
        ahead_step = args[41]

        offsets = words(group_table + 40 * (tile // group_step % groups))
        top = tile // down_step % downs * task_rows
        count = min(task_rows, rows - top)
        pitch = (count + height - 1) // height * height
        _point(words(scratch), pitch, x + offsets[0], zeros, top, count, window)
        ahead = x + offsets[0] + (top + count) * window[8]  # the next task's rows, if `ahead_step` is not 0

        first_panel = tile // across_step % acrosses * task_panels
        for panel in range(first_panel, min(first_panel + task_panels, (columns + width - 1) // width)):
            left = panel * width
            weights = w + offsets[1] + panel * panel_step
            result = y + offsets[4] + top * y_step + left * item
            addend = residual + offsets[3] + top * residual_step + left * item if residual else 0
            start = (bias + offsets[2] + left * item if bias else zeros, addend, residual_step)
            out = (result, y_step, count, min(width, columns - left))
            tap = first = 0
            while tap < taps:
                tap_count, last = min(chunk_taps, taps - tap), min(first + chunk_run, run)
                bounds = (low, high) if tap + tap_count == taps and last == run else UNBOUNDED
                chunk = (
                    scratch + 8 * tap * pitch,
                    pitch,
                    tap_count,
                    first,
                    last,
                    run_step,
                    weights,
                    weight_step,
                )
                invoke_with(strips, (chunk, start, out, bounds, (ahead, ahead_step)))
                ahead += pitch // height * (last - first) * ahead_step
                weights += tap_count * (last - first) * weight_step
                start = (zeros, result, y_step)
                tap, first = (tap + tap_count, 0) if last == run else (tap, last)
            if activation:
                invoke_with(activation, (out[3], count, (result, 1, y_step), (result, 1, y_step)))
        return 0

    return kernel
