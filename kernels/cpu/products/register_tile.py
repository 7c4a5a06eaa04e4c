"""The register tile: the innermost loop of every matrix product."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...arguments.products import Strips
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, add_outer_product, branch, first_lanes, smaller
from ...dsl.trace import helper, traced
from ...jit.target import Target
from ..epilogue import finished

Sums = Sequence[Sequence[Vec]]  # the tile's accumulators, by row and by vector
_BUSY = 8  # sums that keep two multiply-add units busy


def _fixed_height(unit: Target, dtype: np.dtype, height: int, vectors: int) -> Callable[..., None]:
    """Return the loop of one tile.

    Rows past the end repeat the last real row, in the pointer table too, so they store what it stores.
    """
    lanes, row_bytes = unit.lanes(dtype), vectors * unit.width
    starts = range(0, vectors * lanes, lanes)

    def row_of(address: Vec, step: Vec, row: int, rows: Vec) -> Memory:
        return Memory(address + step * smaller(rows - 1, row), dtype)

    def load(memory: Memory, mask: Sequence[Vec]) -> list[Vec]:
        return [memory.load_where(start, chosen) for start, chosen in zip(starts, mask, strict=True)]

    @traced
    def columns_below(count: Vec) -> list[Vec]:
        return [first_lanes(count - start, lanes) for start in starts]

    @traced
    def from_bias(bias: Vec, mask: Sequence[Vec]) -> Sums:
        return [load(Memory(bias, dtype), mask)] * height

    @traced
    def from_rows(term: Record, first: Vec, rows: Vec, mask: Sequence[Vec]) -> Sums:
        return [
            load(row_of(term.address + first * term.step, term.step, r, rows), mask) for r in range(height)
        ]

    @traced
    def add(sums: Sums, terms: Sums) -> Sums:
        return [list(map(Vec.__add__, row, more)) for row, more in zip(sums, terms, strict=True)]

    @traced
    def fetch(address: Vec, step: Vec) -> None:
        for r, line in itertools.product(range(height), range(0, row_bytes, 64)):
            Memory(address + step * r, "uint8").prefetch(line)

    @traced
    def sources(table: Vec) -> list[Memory]:
        return [Memory(Memory(table, "int64")[r], dtype) for r in range(height)]

    @traced
    def update(sums: Sums, left: Sequence[Memory], k: Vec, right: Vec, ahead: Vec) -> Sums:
        for line in range(0, min(128, row_bytes // 2), 64):
            Memory(ahead, "uint8").prefetch(line, locality=2)
        weights = [Memory(right, dtype).load(start, lanes) for start in starts]
        return add_outer_product(sums, (row[k] for row in left), weights, unit.registers)

    @traced
    def store(sums: Sums, address: Vec, step: Vec, rows: Vec, columns: Vec, bounds: Record) -> None:
        flat = finished([total for row in sums for total in row], bounds)
        results = [flat[first : first + vectors] for first in range(0, len(flat), vectors)]

        def write(vector: int, mask: Vec | None) -> None:
            for r, row in enumerate(results):
                row_of(address, step, r, rows).store_where(starts[vector], row[vector], mask)

        def write_from(vector: int) -> None:
            """Only a vector that the edge cuts is masked, which is slow on some processors."""
            left = columns - starts[vector]

            def whole() -> None:
                write(vector, None)
                if vector + 1 < vectors:
                    write_from(vector + 1)

            def part() -> None:
                branch(left <= 0, lambda: None, lambda: write(vector, first_lanes(left, lanes)))

            branch(left >= lanes, whole, part)

        write_from(0)

    @helper
    def tile(args: Strips, row: int, ahead: int, ahead_step: int) -> None:
        chunk, start, residual, out = args.chunk, args.start, args.residual, args.out
        weights, rows, mask = chunk.weights, out.rows - row, columns_below(out.columns)
        sums = from_rows(start, row, rows, mask) if start.step else from_bias(start.address, mask)
        if residual.address:
            fetch(residual.address + row * residual.step, residual.step)
        for tap in range(chunk.taps):
            pointers = sources(chunk.table + 8 * (tap * chunk.pitch + row))
            for k in range(chunk.first, chunk.last):
                sums = update(sums, pointers, k * chunk.run_step, weights, ahead)
                weights += chunk.weight_step
                ahead += ahead_step
        if residual.address:
            sums = add(sums, from_rows(residual, row, rows, mask))
        store(sums, out.address + row * out.step, out.step, rows, out.columns, args.bounds)

    return tile


def strips(unit: Target, dtype_name: str, height: int, vectors: int) -> Callable[..., int]:
    """Return the kernel that adds one chunk of the inner dimension to a panel, `height` rows at a time.

    The left operand's rows are found through a table of pointers, `[tap, row]`. Every strip reads the same
    weights. Meanwhile the next chunk, which follows them in memory, is prefetched a little at each step.
    Other kernels call this one, so it is compiled once for them all.
    """
    dtype = np.dtype(dtype_name)
    middle, least = (4, 2) if height > 4 else (height // 2, 1)
    tall, medium, short = (_fixed_height(unit, dtype, n, vectors) for n in (height, middle, least))
    row_bytes = vectors * unit.width
    # A tile with few sums waits for each one, so two medium tiles are quicker than a tall and a short one.
    paired = 2 * middle if vectors * least < _BUSY <= vectors * middle else 0

    def kernel(args: Strips, tile: int, scratch: int) -> int:
        chunk, rows, ahead, ahead_step = args.chunk, args.out.rows, args.ahead, args.ahead_step
        length = chunk.taps * (chunk.last - chunk.first)
        if not ahead_step:
            ahead = chunk.weights + length * chunk.weight_step
            share: Any = np.int32(row_bytes * height) // np.int32(chunk.pitch)  # faster in 32 bits
            ahead_step = min(128, share + 1)
        row = 0
        while row < rows:
            if rows - row > middle and not height < rows - row <= paired:
                tall(args, row, ahead, ahead_step)
                row += height
            elif rows - row > least:
                medium(args, row, ahead, ahead_step)
                row += middle
            else:
                short(args, row, ahead, ahead_step)
                row += least
            ahead += length * ahead_step
        return 0

    return kernel
