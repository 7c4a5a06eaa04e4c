"""Max and average pooling on channels-last data, and their gradients."""

from typing import Any

import numpy as np

from ..dsl.math import maximum
from ..dsl.memory import Memory
from ..dsl.simd import Vec, constant, where
from ..dsl.trace import helper, pointer_to, traced, unpacker, words
from ..jit.target import Target

_UNROLLED = 9  # the taps of the commonest window


@helper
def _list_taps(taps: Any, x: int, line: int, start: int, window: Any) -> int:
    """Fill `taps` with the address of each tap outside the padding, and count them."""
    lines, line_taps, _, column_taps, _, dilation, _, size, pixel_step = window
    count = 0
    for i in range(line_taps):
        offset = words(lines)[line * line_taps + i]
        for j in range(column_taps):
            position = start + j * dilation
            taps[count] = x + offset + position * pixel_step
            count += (offset >= 0) & (position >= 0) & (position < size)
    return count


def slide(unit: Target, dtype_name: str, mode: str) -> Any:
    """Return the kernel of "max" or "mean". A mean's divisor has a factor for each line and each column."""
    dtype = np.dtype(dtype_name)
    lanes = 2 * unit.width // max(dtype.itemsize, 4)
    unpack, factors, averages = unpacker(17), pointer_to("float64"), mode == "mean"

    @traced
    def begin() -> Vec:
        lowest = -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
        return constant(0 if averages else lowest, dtype, lanes)

    def add_tap(total: Vec, taps: Memory, tap: Any, shift: Vec, channel: Vec, left: Any) -> Vec:
        x = Memory(taps[tap] + shift, dtype).load(channel, lanes, left)
        return total + x if averages else maximum(x, total)

    include = traced(add_tap)

    @traced
    def include_all(total: Vec, taps: Memory, shift: Vec, channel: Vec) -> Vec:
        for tap in range(_UNROLLED):
            total = add_tap(total, taps, tap, shift, channel, None)
        return total

    @traced
    def end(total: Vec, out: Vec, channel: Vec, left: Vec, divisor: Vec) -> None:
        Memory(out, dtype).store(channel, total / divisor if averages else total, left)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        x, by_line, by_column, y, y_step, channels, pixels, tile_pixels = values[:8]
        across, column_taps, stride, dilation, padding, size, pixel_step = values[10:]
        taps, count, shift = words(scratch), 0, 0
        line, column = divmod(tile * tile_pixels, across)
        clear = False  # the last window, on this line, was clear of the padding at both ends
        for pixel in range(tile * tile_pixels, min((tile + 1) * tile_pixels, pixels)):
            start = column * stride - padding
            fits = (start >= 0) & (start + (column_taps - 1) * dilation < size)
            if clear and fits:
                shift += stride * pixel_step
            else:
                count, shift = _list_taps(taps, x, line, start, values[8:]), 0
            divisor = factors(by_line)[line] * factors(by_column)[column] if averages else 1.0
            for next_channel in range(0, channels, lanes):
                channel = max(0, min(next_channel, channels - lanes))  # the last vector overlaps, if it can
                left, total = channels - channel, begin()
                if count == _UNROLLED and left >= lanes:
                    total = include_all(total, taps, shift, channel)
                else:
                    for tap in range(count):
                        total = include(total, taps, tap, shift, channel, left)
                end(total, y + pixel * y_step, channel, left, divisor)
            column, clear = column + 1, fits
            if column == across:
                line, column, clear = line + 1, 0, False
        return 0

    return kernel


def spread(unit: Target, dtype_name: str, mode: str) -> Any:
    """Return the kernel that adds a pooling's gradient to that of its input, one image to a tile.

    For "max", `first` is the input, laid out as its gradient is. For "mean", `first` and `second` hold the
    divisor's factors.
    """
    dtype = np.dtype(dtype_name)
    item, lanes = dtype.itemsize, 2 * unit.lanes(dtype)
    unpack, factors, averages = unpacker(15), pointer_to("float64"), mode == "mean"

    @traced
    def read(address: Vec, channel: Vec, left: Vec) -> Vec:
        return Memory(address, dtype).load(channel, lanes, left)

    larger = traced(maximum)

    @traced
    def share(gradient: Vec, divisor: Vec) -> Vec:
        return gradient / divisor

    @traced
    def give(amount: Vec, goal: Vec, channel: Vec, left: Vec) -> None:
        memory = Memory(goal, dtype)
        memory.store(channel, memory.load(channel, lanes, left) + amount, left)

    @traced
    def claim(gradient: Vec, x: Vec, largest: Vec) -> Any:
        wins = (x == largest) | (x != x)
        return where(wins, gradient, 0), where(wins, 0, gradient)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        g, first, second, result, channels, pixels = values[:6]
        across, stride, padding, taps = values[8], values[10], values[12], words(scratch)
        for pixel in range(tile * pixels, (tile + 1) * pixels):
            line, column = divmod(pixel, across)
            count = _list_taps(taps, 0, line, column * stride - padding, values[6:])
            for channel in range(0, channels if count else 0, lanes):
                left = channels - channel
                gradient = read(g + pixel * channels * item, channel, left)
                if averages:
                    amount = share(gradient, factors(first)[line] * factors(second)[column])
                    for tap in range(count):
                        give(amount, result + taps[tap], channel, left)
                    continue
                largest = read(first + taps[0], channel, left)
                for tap in range(1, count):
                    largest = larger(read(first + taps[tap], channel, left), largest)
                for tap in range(count):
                    amount, gradient = claim(gradient, read(first + taps[tap], channel, left), largest)
                    give(amount, result + taps[tap], channel, left)
        return 0

    return kernel
