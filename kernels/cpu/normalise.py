"""softmax, log_softmax and layer_norm over rows of adjacent elements.

A few rows at a time go through all the passes while they are cached. A result may take its operand's place.
The arguments start with the operand, the bytes between its rows, the result, the length of a row, the number
of rows, and how many of them make a tile and a group.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..dsl.blocks import Rows, Spot, Vecs, loop, smaller
from ..dsl.math import log, sqrt
from ..dsl.memory import Memory
from ..dsl.reducers import Moments, exp_below_zero, highest
from ..dsl.simd import Vec, branch, constant, fma, where
from ..dsl.trace import traced
from ..jit.target import Target

_ADDS = 32  # that one lane may make in float32 before the roundings would show


def _over_groups(
    unit: Target, dtype: np.dtype, normalise: Callable[[Rows, Rows, Rows, list[Vec]], None]
) -> Any:
    """Return the kernel that calls `normalise(operand, spare, result, further arguments)` for each group."""

    @traced
    def work(args: Memory, tile: Vec, scratch: Vec) -> None:
        x, x_step, y, length, rows, tile_rows, group_rows, *further = (args[i] for i in range(10))
        y_step, first = length * dtype.itemsize, tile * tile_rows
        padded = (y_step + 127) & -128
        count, group = smaller(rows - first, tile_rows), smaller(group_rows, unit.width // 8)

        def some_rows(start: Vec) -> None:
            row, left = first + start, smaller(count - start, group)
            places = (x + row * x_step, x_step), (scratch + Rows.SCRATCH, padded), (y + row * y_step, y_step)
            source, spare, result = (
                Rows(unit, dtype, at, step, length, left, scratch) for at, step in places
            )
            normalise(source, spare, result, further)

        loop(count, group, some_rows)

    def kernel(args: Any, tile: int, scratch: int) -> int:
        work(args, tile, scratch)
        return 0

    return kernel


def _put(y: Rows, spot: Spot, value: Vec) -> None:
    y.row(spot.row).store(spot.start, value, spot.count)


def _prefetch(rows: Rows, later: Any, spot: Spot, lanes: int) -> None:
    """Ask for the place of `spot`, `later` rows on. Each pass that computes hides the misses of another."""
    for line in range(0, lanes, 64 // rows.dtype.itemsize):
        rows.row(spot.row + later).prefetch(spot.start + line)


def softmax(unit: Target, dtype_name: str, logarithm: bool) -> Any:
    """Return the kernel of softmax or log_softmax."""
    dtype = np.dtype(dtype_name)

    def normalise(x: Rows, spare: Rows, y: Rows, further: list[Vec]) -> None:
        def weigh(value: Vec, spot: Spot, peak: Vec, total: Vec) -> Vecs:
            weight = exp_below_zero(value - peak)
            if not logarithm:
                # Whole vectors in padded rows: a load that overlaps a masked store would stall.
                spare.row(spot.row).store(spot.start, weight)
            _prefetch(y, 0, spot, value.lanes)
            _prefetch(x, x.count, spot, value.lanes)
            return [total + weight.astype(total.dtype)]

        def add_up(wide: Any) -> Vec:
            return x.fold([constant(0, wide)], weigh, operator.add, peak)[0].astype(dtype)

        peak = highest(x)
        if dtype == np.float64:
            total = add_up(dtype)
        else:
            short = x.size <= _ADDS * 2 * unit.lanes(dtype)
            total = branch(short, lambda: add_up(dtype), lambda: add_up("float64"))
        if logarithm:
            x.each(lambda value, spot, peak, shift: _put(y, spot, value - peak - shift), peak, log(total))
        else:
            spare.each(lambda weight, spot, scale: _put(y, spot, weight * scale), 1 / total)

    return _over_groups(unit, dtype, normalise)


def layer_norm(unit: Target, dtype_name: str) -> Any:
    """Return the kernel of layer_norm. Its further arguments are gamma, beta and eps."""
    dtype = np.dtype(dtype_name)
    moments = Moments(dtype)

    def normalise(x: Rows, spare: Rows, y: Rows, further: list[Vec]) -> None:
        gamma, beta, eps = Memory(further[0], dtype), Memory(further[1], dtype), further[2].view("float64")

        def write(value: Vec, spot: Spot, centre: Vec, scale: Vec, shift: Vec) -> None:
            factor, offset = (memory.load(spot.start, value.lanes, spot.count) for memory in (gamma, beta))
            _prefetch(y, y.count, spot, value.lanes)
            _put(y, spot, fma(fma(value - centre, scale, shift), factor, offset))

        unused = constant(0, "int64")
        state, count = moments.summarise(x, unused, unused), x.size.astype("float64")
        variance, mean, mean_low, *_ = moments.finish(state, count, constant(False, bool))
        deviation = sqrt(variance + eps)
        if moments.double:  # the variance may be out of range though its root is not
            alone = moments.finish(state, count, constant(True, bool))[0]
            deviation = where((deviation == math.inf) | (eps == 0).splat(x.lanes), alone, deviation)
        # What rounding the mean loses is taken off after the subtraction, which is exact for a large offset.
        centre, scale = mean.astype(dtype), 1 / deviation
        shift = (centre.astype("float64") - mean - mean_low) * scale
        x.each(write, centre, scale.astype(dtype), shift.astype(dtype))

    return _over_groups(unit, dtype, normalise)
