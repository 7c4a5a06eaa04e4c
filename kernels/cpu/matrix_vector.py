"""A matrix times a vector, with the matrix read where it lies: memory bounds this, so packing cannot pay."""

from typing import Any

import numpy as np

from ..dsl.math import at_least, at_most
from ..dsl.memory import Memory
from ..dsl.simd import Vec, constant, first_lanes, fma, intrinsic
from ..dsl.trace import as_float, traced, unpacker
from ..jit.target import Target
from .epilogue import activate

_ROWS = 4  # read side by side, so that their sums overlap


def dots(unit: Target, dtype_name: str) -> Any:
    """Return the kernel for `y[i] = matrix[i] . vector + bias[i] + residual[i]`, then the epilogue."""
    dtype = np.dtype(dtype_name)
    item, lanes, unpack = dtype.itemsize, 2 * unit.lanes(dtype), unpacker(12)

    @traced
    def begin(matrix: Vec, step: Vec, row: Vec, end: Vec) -> Any:
        rows = [Memory(matrix + step * intrinsic("smin", row + r, end - 1), dtype) for r in range(_ROWS)]
        return rows, [constant(0, dtype, lanes)] * _ROWS

    @traced
    def update(sums: Any, rows: Any, vector: Vec, k: Vec, left: Vec) -> Any:
        mask = first_lanes(left, lanes)
        x = Memory(vector, dtype).load_where(k, mask)
        return [fma(row.load_where(k, mask), x, total) for row, total in zip(rows, sums, strict=True)]

    @traced
    def totals(sums: Any) -> Any:
        return [total.fold(Vec.__add__) for total in sums]

    @traced
    def add(total: Vec, addend: Vec, index: Vec) -> Vec:
        return total + Memory(addend, dtype)[index]

    @traced
    def store(total: Vec, y: Vec, index: Vec, low: Vec, high: Vec) -> None:
        Memory(y, dtype)[index] = at_most(at_least(total, low.astype(dtype)), high.astype(dtype))

    def kernel(args: Any, tile: int, scratch: int) -> int:
        matrix, step, vector, bias, residual, y, count, depth, tile_rows, low, high, activation = unpack(args)
        first, end = tile * tile_rows, min((tile + 1) * tile_rows, count)
        for row in range(first, end, _ROWS):
            rows, sums = begin(matrix, step, row, end)
            for k in range(0, depth, lanes):
                sums = update(sums, rows, vector, k, depth - k)
            for index, total in enumerate(totals(sums), row):
                if index < end:
                    total = add(total, bias, index) if bias else total
                    total = add(total, residual, index) if residual else total
                    store(total, y, index, as_float(low), as_float(high))
        if activation:
            activate(activation, y + first * item, 0, 1, end - first)
        return 0

    return kernel
