"""The register tile: the innermost loop of every matrix product."""

from typing import Any

import numpy as np

from ..dsl.math import at_least, at_most
from ..dsl.memory import Memory
from ..dsl.simd import Vec, branch, first_lanes, fma, intrinsic
from ..dsl.trace import as_float, helper, traced, unpacker
from ..jit.target import Target


def _fixed_height(dtype: np.dtype, height: int, vectors: int, lanes: int) -> Any:
    """Rows past the end repeat the last real row, in the pointer table too, so they store what it stores."""
    starts = range(0, vectors * lanes, lanes)

    def row_of(address: Vec, step: Vec, row: int, rows: Vec) -> Memory:
        return Memory(address + step * intrinsic("smin", rows - 1, row), dtype)

    def load(memory: Memory, mask: Any) -> list[Vec]:
        return [memory.load_where(start, chosen) for start, chosen in zip(starts, mask, strict=True)]

    @traced
    def columns_below(count: Vec) -> Any:
        return [first_lanes(count - start, lanes) for start in starts]

    @traced
    def from_bias(bias: Vec, mask: Any) -> Any:
        return [load(Memory(bias, dtype), mask)] * height

    @traced
    def add_rows(sums: Any, address: Vec, step: Vec, rows: Vec, mask: Any) -> Any:
        return [
            list(map(Vec.__add__, row, load(row_of(address, step, r, rows), mask)))
            for r, row in enumerate(sums)
        ]

    @traced
    def sources(table: Vec) -> Any:
        return [Memory(Memory(table, "int64")[r], dtype) for r in range(height)]

    @traced
    def update(sums: Any, left: Any, k: Vec, right: Vec, ahead: Vec) -> Any:
        for line in range(0, min(128, vectors * lanes * dtype.itemsize // 2), 64):
            Memory(ahead, "uint8").prefetch(line, locality=2)
        weights = [Memory(right, dtype).load(start, lanes) for start in starts]
        factors = [row[k].splat(lanes) for row in left]
        return [
            [fma(w, x, t) for w, t in zip(weights, row, strict=True)]
            for x, row in zip(factors, sums, strict=True)
        ]

    @traced
    def store(sums: Any, address: Vec, step: Vec, rows: Vec, columns: Vec, bounds: Any) -> None:
        low, high = (bound.astype(dtype).splat(lanes) for bound in bounds)
        results = [[at_most(at_least(total, low), high) for total in row] for row in sums]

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
    def tile(left: Any, right: Any, start: Any, out: Any, bounds: Any) -> None:
        table, tap_step, taps, first, last, k_step = left
        weights, weight_step, ahead, ahead_step = right
        bias, addend, addend_step = start
        result, result_step, rows, columns = out
        mask = columns_below(columns)
        sums = from_bias(bias, mask)
        if addend:
            sums = add_rows(sums, addend, addend_step, rows, mask)
        for tap in range(taps):
            pointers = sources(table + tap * tap_step)
            for k in range(first, last):
                sums = update(sums, pointers, k * k_step, weights, ahead)
                weights += weight_step
                ahead += ahead_step
        store(sums, result, result_step, rows, columns, bounds)

    return tile


def strips(unit: Target, dtype_name: str, height: int, vectors: int) -> Any:
    """Return the kernel that adds one chunk of the inner dimension to a panel, `height` rows at a time.

    The left operand's rows are found through a table of pointers, `[tap, row]`. The chunk's weights serve
    all the strips while the next chunk, which follows them in memory, is fetched a little at each step.
    The caller may name other memory to fetch, and its bytes for each step.
    Other kernels call this one, so it is compiled once for them all.
    """
    dtype = np.dtype(dtype_name)
    middle, least = (4, 2) if height > 4 else (height // 2, 1)
    tall, medium, short = (
        _fixed_height(dtype, n, vectors, unit.lanes(dtype)) for n in (height, middle, least)
    )
    unpack, row_bytes = unpacker(19), vectors * unit.width

    def kernel(args: Any, tile: int, scratch: int) -> int:
        values = unpack(args)
        table, pitch, taps, first, last, k_step, weights, weight_step, bias = values[:9]
        addend, addend_step, result, result_step, rows, columns, low, high, ahead, ahead_step = values[9:]
        length = taps * (last - first)
        if not ahead_step:
            ahead = weights + length * weight_step
            ahead_step = min(128, np.int32(row_bytes * height) // np.int32(pitch) + 1)
        bounds = as_float(low), as_float(high)
        for row in range(0, rows, height):
            left = (table + 8 * row, 8 * pitch, taps, first, last, k_step)
            right = (weights, weight_step, ahead, ahead_step)
            start = (bias, addend + row * addend_step if addend else 0, addend_step)
            out = (result + row * result_step, result_step, rows - row, columns)
            if rows - row > middle:
                tall(left, right, start, out, bounds)
            elif rows - row > least:
                medium(left, right, start, out, bounds)
            else:
                short(left, right, start, out, bounds)
            ahead += length * ahead_step
        return 0

    return kernel
