"""Depthwise convolution on channels-last data, a block of neighbouring pixels at a time."""

from typing import Any

import numpy as np

from ..dsl.math import at_least, at_most
from ..dsl.memory import Memory
from ..dsl.simd import Vec, constant, fma, where
from ..dsl.trace import as_float, traced, unpacker, words
from ..jit.target import Target
from .epilogue import activate


def depthwise(unit: Target, dtype_name: str, lanes: int, block: int, taps: int, stride: int) -> Any:
    """Return the kernel for at least `lanes` channels.

    The window is cut into runs of `taps` along a line. The pixels of a block share what they read of a run:
    pixel p multiplies slot `p * stride + tap`. Scratch lists, for each run that is not on a line of padding,
    the address of each slot and then that of the weights.
    """
    dtype, unpack = np.dtype(dtype_name), unpacker(24)
    item, slots = dtype.itemsize, (block - 1) * stride + taps
    entry_bytes = 8 * (slots + 1)

    @traced
    def point(entry: Vec, line: Vec, first: Vec, slot_step: Vec, size: Vec, step: Vec, zeros: Vec) -> None:
        distances = constant(range(slots), "int64") * slot_step
        inside = (distances + first).view("uint64") < size
        Memory(entry, "int64").store(0, where(inside, distances * step + (line + first * step), zeros))

    @traced
    def begin(bias: Vec, channel: Vec) -> Any:
        return [Memory(bias, dtype).load(channel, lanes)] * block

    @traced
    def update(sums: Any, entry: Vec, channel: Vec, channels: Vec) -> Any:
        table, sums = Memory(entry, "int64"), list(sums)
        weights = [Memory(table[slots], dtype).load(channel + tap * channels, lanes) for tap in range(taps)]
        for slot in range(slots):
            x = Memory(table[slot], dtype).load(channel, lanes)
            for pixel in range(block):
                if 0 <= (tap := slot - pixel * stride) < taps:
                    sums[pixel] = fma(x, weights[tap], sums[pixel])
        return sums

    @traced
    def fetch(start: Vec, channel: Vec) -> None:
        """Prefetch this vector's share of a block of pixels, in the order of memory."""
        for line in range(0, block * lanes * item, 64):
            Memory(start + channel * (block * item), "uint8").prefetch(line)

    @traced
    def store(sums: Any, out: Vec, step: Vec, count: Vec, spill: Vec, channel: Vec, bounds: Any) -> None:
        low, high = (bound.astype(dtype).splat(lanes) for bound in bounds)
        for pixel, total in enumerate(sums):
            goal = Memory(where(count > pixel, out + pixel * step, spill), dtype)
            goal.store(channel, at_most(at_least(total, low), high))

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        x, weights, bias, y, zeros, y_step, channels, blocks, tile_blocks, slot_step = values[:10]
        table_start, low, high, activation, lines, line_taps, across, column_taps = values[10:18]
        pixel_stride, dilation, padding, size, step, streams = values[18:]
        table, bounds = scratch + table_start, (as_float(low), as_float(high))
        line, column = divmod(tile * tile_blocks, (across + block - 1) // block)
        column *= block
        for _ in range(min(tile_blocks, blocks - tile * tile_blocks)):
            end = table
            for i in range(line_taps):
                offset = words(lines)[line * line_taps + i]
                for j in range(0, column_taps if offset >= 0 else 0, taps):
                    first = column * pixel_stride + j * dilation - padding
                    point(end, x + offset, first, slot_step, size, step, zeros)
                    words(end)[slots] = weights + (i * column_taps + j) * channels * item
                    end += entry_bytes
            out, count = y + (line * across + column) * y_step, min(block, across - column)
            # The block walks across its pixels, which hides from the processor that it reads in order.
            newest = words(max(table, end - entry_bytes))[taps - 1] + block * stride * step
            for start in range(0, channels, lanes):
                if streams:
                    fetch(out + block * y_step, start)
                    for down in range(stride):
                        for part in range(stride):
                            fetch(newest + (part * block - down * size) * step, start)
                channel = min(start, channels - lanes)  # the last vector overlaps its neighbour
                sums, entry = begin(bias, channel), table
                while entry < end:
                    sums = update(sums, entry, channel, channels)
                    entry += entry_bytes
                store(sums, out, y_step, count, scratch, channel, bounds)
            if activation:
                activate(activation, out, y_step, count, channels)
            line, column = (line, column + block) if column + block < across else (line + 1, 0)
        return 0

    return kernel
