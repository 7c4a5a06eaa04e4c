"""Sliding windows that keep channels apart: max pooling, average pooling and depthwise convolution."""

from typing import Any

import numpy as np

from ._math import at_least, at_most, maximum
from ._memory import Memory
from ._simd import Vec, constant, fma
from ._target import Target
from ._trace import as_float, pointer_to, traced, unpacker, words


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

    @traced
    def include(total: Vec, source: Vec, weights: Vec, channel: Vec, left: Vec) -> Vec:
        x = Memory(source, dtype).load(channel, lanes, left)
        if mode == "weighted":
            return fma(x, Memory(weights, dtype).load(channel, lanes, left), total)
        return maximum(x, total) if mode == "max" else total + x

    @traced
    def end(total: Vec, out: Vec, channel: Vec, left: Vec, divisor: Vec, low: Vec, high: Vec) -> None:
        if mode == "weighted":
            total = at_most(at_least(total, low), high)
        Memory(out, dtype).store(channel, total / divisor if averages else total, left)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        x, weights, bias, y, y_step, channels, pixels, tile_pixels, low, high = values[:10]
        lines, line_taps, across, column_taps, stride, dilation, padding, size, pixel_step = values[10:]
        taps = words(scratch)
        line, column = divmod(tile * tile_pixels, across)
        for pixel in range(tile * tile_pixels, min((tile + 1) * tile_pixels, pixels)):
            count = 0
            for i in range(line_taps):
                offset = words(lines)[line * line_taps + i]
                for j in range(column_taps):
                    position = column * stride + j * dilation - padding
                    taps[2 * count] = x + offset + position * pixel_step
                    taps[2 * count + 1] = weights + (i * column_taps + j) * channels * item
                    count += (offset >= 0) & (position >= 0) & (position < size)
            divisor = factors(weights)[line] * factors(bias)[column] if averages else 1.0
            for channel in range(0, channels, lanes):
                left = channels - channel
                total = begin(bias, channel, left)
                for tap in range(count):
                    total = include(total, taps[2 * tap], taps[2 * tap + 1], channel, left)
                end(total, y + pixel * y_step, channel, left, divisor, as_float(low), as_float(high))
            column += 1
            if column == across:
                line, column = line + 1, 0
        return 0

    return kernel
