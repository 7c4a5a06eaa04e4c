"""Products that skip the zeros of their left operand, of which a ReLU leaves a half or more.

A row keeps the sums of a band of panels in registers, and visits only the weights that its nonzero elements
pick. The sums grow in the register tile's order, so both give the same bits, and each task takes the quicker.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...arguments.products import BAND_VECTORS, Bands, band_depth
from ...dsl.blocks import Vecs, when
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, constant, fma
from ...dsl.trace import bit_count, helper, lowest_bit, pointer_to, traced, words
from ...jit.target import Target
from ..epilogue import activate, store_finished

# Rough cycles for one row and band: at each element in the register tile, at each nonzero one here, and
# at each chunk here. A chunk's cost is that of loading and storing its sums, and of leaving its loop.
_DENSE, _NONZERO, _CHUNK = 4, 5, 36


def _finder(dtype: np.dtype, depth: int) -> Callable[..., bool]:
    """Return the function that fills `masks[chunk, row]` with a bit for each nonzero element.

    It returns whether skipping the others pays, and gives up after a few rows that are too dense.
    """
    elements = pointer_to(dtype)

    @traced
    def nonzeros(row: Memory, first: Vec, count: Vec) -> Vec:
        return (row.load(first, depth, count) != 0).bits()

    @helper
    def find(args: Bands, masks: list[int]) -> bool:
        dense, gain = _DENSE * args.taps * args.run, 0
        for row in range(args.out.rows):
            at = row
            for tap in range(args.taps):
                x = elements(words(args.table)[tap * args.pitch + row])
                for first in range(0, args.run, depth):
                    masks[at] = bits = nonzeros(x, first, args.run - first)
                    gain -= _NONZERO * bit_count(bits) + _CHUNK
                    at += args.out.rows
            gain += dense
            if 2 * gain < -dense:
                return False
        return gain > 0

    return find


def bands(unit: Target, dtype_name: str, vectors: int) -> Callable[..., int]:
    """Return the kernel for panels of so many vectors. It returns how many of them it has done.

    That is none if the rows have too few zeros, and otherwise all those that make up whole bands.
    """
    dtype = np.dtype(dtype_name)
    lanes, depth, panel_count = unit.lanes(dtype), band_depth(unit.width), BAND_VECTORS // vectors
    band_bytes, band_columns = BAND_VECTORS * unit.width, BAND_VECTORS * lanes
    find, elements = _finder(dtype, depth), pointer_to(dtype)

    def row_at(address: Vec) -> list[Vec]:
        return [Memory(address, dtype).load(start, lanes) for start in range(0, band_columns, lanes)]

    @traced
    def panels_at(weights: Vec, step: Vec) -> list[Vec]:
        return [weights + step * panel for panel in range(panel_count)]

    @traced
    def update(sums: Vecs, factor: Vec, panels: Sequence[Vec], offset: Vec) -> Vecs:
        lines = [Memory(panel + offset, dtype) for panel in panels]
        weights = [line.load(vector * lanes, lanes) for line in lines for vector in range(vectors)]
        return [fma(w, factor.splat(lanes), total) for w, total in zip(weights, sums, strict=True)]

    @traced
    def fetch_weights(panels: Sequence[Vec], offset: Vec) -> None:
        for panel in panels:
            for line in range(0, vectors * unit.width, 64):
                Memory(panel + offset, "uint8").prefetch(line, locality=2)

    @traced
    def fetch_row(address: Vec) -> None:
        for line in range(0, band_bytes, 64):
            Memory(address, "uint8").prefetch(line)

    @traced
    def claim_row(address: Vec) -> None:
        for line in range(0, band_bytes, 64):
            Memory(address, "uint8").prefetch(line + 63, to_write=True)

    def write_row(address: Vec, vector: int, total: Vec) -> None:
        Memory(address, dtype).store(vector * lanes, total)

    @traced
    def finish(sums: Vecs, residual: Vec, bounds: Record, address: Vec) -> None:
        sums = when(residual != 0, lambda *totals: [*map(Vec.__add__, totals, row_at(residual))], sums)
        store_finished(sums, bounds, functools.partial(write_row, address))

    @traced
    def store(sums: Vecs, address: Vec) -> None:
        for vector, total in enumerate(sums):
            write_row(address, vector, total)

    load, zero = traced(row_at), traced(lambda: constant(0, dtype))
    zeros = traced(lambda: [constant(0, dtype, lanes)] * BAND_VECTORS)
    has_nan = traced(lambda sums: (sum(sums[1:], sums[0]) != 0).bits() != 0)

    @helper
    def unskippable(panels: Sequence[int], step: int, count: int) -> int:
        """Return a mask of the whole chunk if any of its weights is not finite, since 0 times that is NaN."""
        sums = zeros()
        for k in range(count):
            sums = update(sums, zero(), panels, k * step)
        return (2 << (count - 1)) - 1 if has_nan(sums) else 0

    def kernel(args: Bands, tile: int, scratch: int) -> int:
        out, run, step, count = args.out, args.run, args.weight_step, args.out.columns // band_columns
        masks = words(scratch + out.rows * band_bytes)  # after the sums between chunks
        if not count or not find(args, masks):
            return 0
        ahead_step = min(depth * step // out.rows + 1, step)
        for band in range(count):
            left, weights = band * band_bytes, args.weights + band * panel_count * args.panel_step
            start, start_step, at = args.bias + left if args.bias else args.zeros, 0, 0
            for tap in range(args.taps):
                sources = words(args.table + 8 * tap * args.pitch)
                for first in range(0, run, depth):
                    length, panels = min(depth, run - first), panels_at(weights, args.panel_step)
                    is_last = tap + 1 == args.taps and first + length == run
                    kept = unskippable(panels, step, length)
                    # The weights that come next are fetched a little with each row.
                    ahead = length * step + (panel_count - 1) * args.panel_step * is_last
                    for row in range(out.rows):
                        fetch_weights(panels, ahead + row * ahead_step)
                        if not at:  # the last chunk may be brief, and then its stores come in a burst
                            claim_row(out.address + row * out.step + left)
                        residual = args.residual.address
                        if residual and is_last:
                            residual += row * args.residual.step + left
                            fetch_row(residual + 2 * args.residual.step)
                        sums, bits = load(start + row * start_step), masks[at + row] | kept
                        x = elements(sources[row] + first * dtype.itemsize)
                        while bits:
                            k = lowest_bit(bits)
                            sums, bits = update(sums, x[k], panels, k * step), bits & (bits - 1)
                        if is_last:
                            finish(sums, residual, args.bounds, out.address + row * out.step + left)
                        else:
                            store(sums, scratch + row * band_bytes)
                    start, start_step, at, weights = (
                        scratch,
                        band_bytes,
                        at + out.rows,
                        weights + length * step,
                    )
            if args.activation:
                activate(args.activation, out.address + left, out.step, out.rows, band_columns)
        return count * panel_count

    return kernel
