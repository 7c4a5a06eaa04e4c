"""A matrix times a vector, with the matrix read in place. Memory limits the speed, so it is not packed."""

from collections.abc import Callable, Sequence

import numpy as np

from ..arguments.products import Dots
from ..dsl.memory import Memory
from ..dsl.record import Record
from ..dsl.simd import Vec, constant, first_lanes, fma, smaller
from ..dsl.trace import traced
from ..jit.target import Target
from .epilogue import activate, clipper

_ROWS = 4  # read side by side, so that their sums overlap


def dots(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel for `y[i] = weights[i] . x + bias[i] + residual[i]`, then the epilogue."""
    dtype = np.dtype(dtype_name)
    item, lanes = dtype.itemsize, 2 * unit.lanes(dtype)

    @traced
    def begin(matrix: Vec, step: Vec, row: Vec, end: Vec) -> tuple[list[Memory], list[Vec]]:
        rows = [Memory(matrix + step * smaller(row + r, end - 1), dtype) for r in range(_ROWS)]
        return rows, [constant(0, dtype, lanes)] * _ROWS

    @traced
    def update(sums: Sequence[Vec], rows: Sequence[Memory], vector: Vec, k: Vec, left: Vec) -> list[Vec]:
        mask = first_lanes(left, lanes)
        x = Memory(vector, dtype).load_where(k, mask)
        return [fma(row.load_where(k, mask), x, total) for row, total in zip(rows, sums, strict=True)]

    @traced
    def totals(sums: Sequence[Vec]) -> list[Vec]:
        return [total.fold(Vec.__add__) for total in sums]

    @traced
    def add(total: Vec, addend: Vec, index: Vec) -> Vec:
        return total + Memory(addend, dtype)[index]

    @traced
    def store(total: Vec, args: Record, index: Vec) -> None:
        Memory(args.y, dtype)[index] = clipper(args.bounds, dtype)(total)

    def kernel(args: Dots, tile: int, scratch: int) -> int:
        first, end = tile * args.tile_rows, min((tile + 1) * args.tile_rows, args.rows)
        for row in range(first, end, _ROWS):
            rows, sums = begin(args.weights, args.weight_step, row, end)
            for k in range(0, args.depth, lanes):
                sums = update(sums, rows, args.x, k, args.depth - k)
            for index, total in enumerate(totals(sums), row):
                if index < end:
                    total = add(total, args.bias, index) if args.bias else total
                    total = add(total, args.residual, index) if args.residual else total
                    store(total, args, index)
        if args.activation:
            activate(args.activation, args.y + first * item, 0, 1, end - first)
        return 0

    return kernel
