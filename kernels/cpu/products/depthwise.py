"""Depthwise convolution on channels-last data, a block of neighbouring pixels at a time."""

from collections.abc import Callable, Sequence

import numpy as np

from ...arguments.products import Depthwise
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, constant, fma, where
from ...dsl.trace import traced, words
from ...jit.target import Target
from ..epilogue import activate, clipper
from ..window import list_lines


def depthwise(
    unit: Target, dtype_name: str, lanes: int, block: int, taps: int, stride: int
) -> Callable[..., int]:
    """Return the kernel for at least `lanes` channels.

    The window is cut into runs of `taps` along a line. The pixels of a block share what they read of a run:
    pixel p multiplies slot `p * stride + tap`. Scratch lists, for each run that is not on a line of padding,
    the address of each slot and then that of the weights.
    """
    dtype = np.dtype(dtype_name)
    item, slots = dtype.itemsize, (block - 1) * stride + taps
    entry_bytes = 8 * (slots + 1)

    @traced
    def point(entry: Vec, line: Vec, first: Vec, args: Record) -> None:
        distances, step = constant(range(slots), "int64") * args.slot_step, args.window.pixel_step
        inside = (distances + first).view("uint64") < args.window.size
        Memory(entry, "int64").store(0, where(inside, distances * step + (line + first * step), args.zeros))

    @traced
    def begin(bias: Vec, channel: Vec) -> list[Vec]:
        return [Memory(bias, dtype).load(channel, lanes)] * block

    @traced
    def update(sums: Sequence[Vec], entry: Vec, channel: Vec, channels: Vec) -> list[Vec]:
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
    def store(sums: Sequence[Vec], out: Vec, count: Vec, spill: Vec, channel: Vec, args: Record) -> None:
        clip = clipper(args.bounds, dtype, lanes)
        for pixel, total in enumerate(sums):
            Memory(where(count > pixel, out + pixel * args.y_step, spill), dtype).store(channel, clip(total))

    def kernel(args: Depthwise, tile: int, scratch: int) -> int:
        window, channels, y_step, table = args.window, args.channels, args.y_step, scratch + args.table_start
        across, step = window.across, window.pixel_step
        line, column = divmod(tile * args.tile_blocks, (across + block - 1) // block)
        column *= block
        list_lines(words(scratch), window, line)
        for _ in range(min(args.tile_blocks, args.blocks - tile * args.tile_blocks)):
            end = table
            for i in range(window.line_taps):
                offset = words(scratch)[i]
                for j in range(0, window.column_taps if offset >= 0 else 0, taps):
                    first = column * window.stride + j * window.dilation - window.padding
                    point(end, args.x + offset, first, args)
                    words(end)[slots] = args.weights + (i * window.column_taps + j) * channels * item
                    end += entry_bytes
            out, count = args.y + (line * across + column) * y_step, min(block, across - column)
            # A block jumps between its pixels, so the hardware prefetcher does not see a stream.
            newest = words(max(table, end - entry_bytes))[taps - 1] + block * stride * step
            for start in range(0, channels, lanes):
                if args.streams:
                    fetch(out + block * y_step, start)
                    for down in range(stride):
                        for part in range(stride):
                            fetch(newest + (part * block - down * window.size) * step, start)
                channel = min(start, channels - lanes)  # the last vector overlaps its neighbour
                sums, entry = begin(args.bias, channel), table
                while entry < end:
                    sums = update(sums, entry, channel, channels)
                    entry += entry_bytes
                store(sums, out, count, scratch + window.list_bytes, channel, args)
            if args.activation:
                activate(args.activation, out, y_step, count, channels)
            line, column = (line, column + block) if column + block < across else (line + 1, 0)
            if not column:
                list_lines(words(scratch), window, line)
        return 0

    return kernel
