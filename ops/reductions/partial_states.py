"""Reductions that stop before their last rounding, so that chunks reduced apart merge without loss.

They are not in the op set. Each takes a tuple of axes and the dtype of the final result, needs at least one
element, and gives float64 results that keep the reduced axes.
"""

from collections.abc import Callable

import numpy as np

from treadle.graph import Op, Shape
from treadle.lowering import Lowering, View
from treadle.lowering.reductions.tiling import Elements

from .lowerings import DOUBLE, as_floats, for_totals, run
from .rules import count, reduced_shape


def _run(
    lowering: Lowering, name: str, x: Elements, axis: Shape, numbers: list[int], divisor: int = 1
) -> list[View]:
    return run(lowering, name, x, axis, [(number, DOUBLE) for number in numbers], divisor)


def _and_filled(lowering: Lowering, results: list[View], value: float) -> list[View]:
    """Append a constant for the last result, which the kernels compute for float64 elements only."""
    filled = lowering.copy(lowering.constant(value, DOUBLE), lowering.empty(results[0].shape, DOUBLE))
    return [*results, filled]


def _total(lowering: Lowering, x: View, axis: Shape, dtype: str) -> list[View]:
    """Give the sum and its rounding error."""
    elements = for_totals(Elements(x), np.dtype(dtype))
    if elements.dtype == DOUBLE:
        return _run(lowering, "sum", elements, axis, [0, 1])
    return _and_filled(lowering, _run(lowering, "sum", elements, axis, [0]), 0)


def _moments(lowering: Lowering, x: View, axis: Shape, dtype: str) -> list[View]:
    """Give the mean, its rounding error, the variance of `x / unit`, and `unit`, a power of two."""
    elements, size = as_floats(Elements(x), np.dtype(dtype)), count(x.shape, axis)
    if elements.dtype == DOUBLE:
        return _run(lowering, "moments", elements, axis, [1, 2, 3, 4], size)
    return _and_filled(lowering, _run(lowering, "moments", elements, axis, [1, 2, 0], size), 1)


def _op(name: str, emit: Callable[..., list[View]], results: int) -> Op:
    return Op(
        name,
        shape=lambda x, axis, dtype: [reduced_shape(x, axis, True)] * results,
        dtype=lambda x, **attrs: [DOUBLE] * results,
        outputs=lambda **attrs: results,
        lower=emit,
    )


PARTIAL_TOTAL = _op("partial_total", _total, 2)
PARTIAL_MOMENTS = _op("partial_moments", _moments, 4)
