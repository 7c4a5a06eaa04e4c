"""Sliding windows that keep channels apart: max pooling, average pooling and depthwise convolution."""

from typing import Any

import numpy as np

from ._math import at_least, at_most, maximum
from ._memory import Memory
from ._simd import Vec, constant, fma, where
from ._target import Target
from ._trace import as_float, helper, pointer_to, traced, unpacker, words

_UNROLLED = 9  # the taps of the commonest window


@helper
def _list_taps(taps: Any, x: int, weights: int, weight_step: int, line: int, start: int, window: Any) -> int:
    """Fill `taps` with the input's and the weights' address for each tap outside the padding. Count them."""
    lines, line_taps, _, column_taps, _, dilation, _, size, pixel_step = window
    count = 0
    for i in range(line_taps):
        offset = words(lines)[line * line_taps + i]
        for j in range(column_taps):
            position = start + j * dilation
            taps[2 * count] = x + offset + position * pixel_step
            taps[2 * count + 1] = weights + (i * column_taps + j) * weight_step
            count += (offset >= 0) & (position >= 0) & (position < size)
    return count


def slide(unit: Target, dtype_name: str, mode: str) -> Any:
    """Return the kernel for channels-last data. `mode` is "max", "mean" or "weighted".

    For "mean", `weights` and `bias` hold the divisor's factor for each line and for each column.
    """
    dtype = np.dtype(dtype_name)
    item, lanes = dtype.itemsize, 2 * unit.width // max(dtype.itemsize, 4)
    unpack, factors = unpacker(19), pointer_to("float64")
    averages = mode == "mean"

    @traced
    def begin(bias: Vec, channel: Vec, left: Vec) -> Vec:
        if mode == "weighted":
            return Memory(bias, dtype).load(channel, lanes, left)
        lowest = -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
        return constant(lowest if mode == "max" else 0, dtype, lanes)

    def add_tap(total: Vec, taps: Memory, tap: Any, shift: Vec, channel: Vec, left: Any) -> Vec:
        x = Memory(taps[2 * tap] + shift, dtype).load(channel, lanes, left)
        if mode == "weighted":
            return fma(x, Memory(taps[2 * tap + 1], dtype).load(channel, lanes, left), total)
        return maximum(x, total) if mode == "max" else total + x

    include = traced(add_tap)

    @traced
    def include_all(total: Vec, taps: Memory, shift: Vec, channel: Vec) -> Vec:
        for tap in range(_UNROLLED):
            total = add_tap(total, taps, tap, shift, channel, None)
        return total

    @traced
    def end(total: Vec, out: Vec, channel: Vec, left: Vec, divisor: Vec, low: Vec, high: Vec) -> None:
        if mode == "weighted":
            total = at_most(at_least(total, low), high)
        Memory(out, dtype).store(channel, total / divisor if averages else total, left)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        x, weights, bias, y, y_step, channels, pixels, tile_pixels, low, high = values[:10]
        across, column_taps, stride, dilation, padding, size, pixel_step = values[12:]
        taps, count, shift = words(scratch), 0, 0
        line, column = divmod(tile * tile_pixels, across)
        clear = False  # the last window, on this line, was clear of the padding at both ends
        for pixel in range(tile * tile_pixels, min((tile + 1) * tile_pixels, pixels)):
            start = column * stride - padding
            fits = (start >= 0) & (start + (column_taps - 1) * dilation < size)
            if clear and fits:
                shift += stride * pixel_step
            else:
                count, shift = _list_taps(taps, x, weights, channels * item, line, start, values[10:]), 0
            divisor = factors(weights)[line] * factors(bias)[column] if averages else 1.0
            for channel in range(0, channels, lanes):
                left = channels - channel
                total = begin(bias, channel, left)
                if count == _UNROLLED and left >= lanes:
                    total = include_all(total, taps, shift, channel)
                else:
                    for tap in range(count):
                        total = include(total, taps, tap, shift, channel, left)
                end(total, y + pixel * y_step, channel, left, divisor, as_float(low), as_float(high))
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
            count = _list_taps(taps, 0, 0, 0, line, column * stride - padding, values[6:])
            for channel in range(0, channels if count else 0, lanes):
                left = channels - channel
                gradient = read(g + pixel * channels * item, channel, left)
                if averages:
                    amount = share(gradient, factors(first)[line] * factors(second)[column])
                    for tap in range(count):
                        give(amount, result + taps[2 * tap], channel, left)
                    continue
                largest = read(first + taps[0], channel, left)
                for tap in range(1, count):
                    largest = larger(read(first + taps[2 * tap], channel, left), largest)
                for tap in range(count):
                    amount, gradient = claim(gradient, read(first + taps[2 * tap], channel, left), largest)
                    give(amount, result + taps[2 * tap], channel, left)
        return 0

    return kernel
