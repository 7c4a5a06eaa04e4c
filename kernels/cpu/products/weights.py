"""Making panels of weights that lie column by column, as those of convolutions and linear layers do."""

from collections.abc import Callable

import numpy as np

from ...arguments.products import WeightColumns
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, constant, transposed, where
from ...dsl.trace import traced
from ...jit.target import Target

_AHEAD = 64  # elements of a column between those that are read and those that are prefetched


def is_out_of_range(weights: Vec, product: Vec) -> Vec:
    """Return the lanes in which scaled weights are not finite, or have underflowed."""
    limits = np.finfo(product.dtype)
    return ~(abs(product) <= limits.max) | ((abs(product) < limits.tiny) & (weights != 0))


def in_panels(unit: Target) -> Callable[..., int]:
    """Return the float32 kernel. It gives 1 if a product is out of range, but writes all."""
    dtype = np.dtype("float32")
    lanes = unit.lanes(dtype)

    @traced
    def square(args: Record, x: Vec, y: Vec, factors: Vec, row: Vec) -> Vec:
        """Write the elements of some columns from `x` on, the first to a row of `y`. Return the odd lanes."""
        columns = [Memory(x + i * args.column_step, dtype) for i in range(lanes)]
        factor = Memory(factors, dtype).load(0, lanes)
        is_odd = constant(0, dtype, lanes) != 0
        for column in columns:
            column.prefetch(_AHEAD)
        for weights in transposed([column.load(0, lanes) for column in columns]):
            product = weights * factor
            is_odd |= is_out_of_range(weights, product)
            Memory(y, dtype).store(row * args.width, product)
            row += args.channels
            row = where(row >= args.depth, row - args.depth + 1, row)
        return is_odd.bits()

    def kernel(args: WeightColumns, tile: int, scratch: int) -> int:
        depth, width, is_odd = args.depth, args.width, 0
        taps = depth // args.channels
        for column in range(0, args.columns, lanes):
            panel, lane = divmod(column, width)
            x, y = args.x + column * args.column_step, args.y + 4 * (panel * depth * width + lane)
            for start in range(0, depth, lanes):
                first = min(start, depth - lanes)  # the last square overlaps its neighbour
                channel, tap = divmod(first, taps)
                row = tap * args.channels + channel
                is_odd |= square(args, x + 4 * first, y, args.factors + 4 * column, row)
        return 1 if is_odd else 0

    return kernel
