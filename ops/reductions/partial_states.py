"""Reductions that stop before their last rounding, so that chunks reduced apart merge without loss.

They are not in the op set. Each takes a tuple of axes and the dtype of the final result, needs at least one
element, and gives float64 results that keep the reduced axes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import Op
from treadle.lowering import View
from treadle.lowering.reductions.tiling import Elements

from . import lowerings as lower
from . import rules as rules

_DOUBLE = np.dtype("float64")


def _run(
    lowering: Any, name: str, x: Elements, axis: Any, numbers: list[int], divisor: int = 1
) -> list[View]:
    return lower.run(lowering, name, x, axis, [(number, _DOUBLE) for number in numbers], divisor)


def _and_filled(lowering: Any, results: list[View], value: float) -> list[View]:
    """Add the result that elements narrower than float64 have no need of."""
    filled = lowering.copy(lowering.constant(value, _DOUBLE), lowering.empty(results[0].shape, _DOUBLE))
    return [*results, filled]


def _total(lowering: Any, x: View, axis: tuple[int, ...], dtype: str) -> list[View]:
    """Give the sum, and what rounding it has lost."""
    elements = lower.for_totals(Elements(x), np.dtype(dtype))
    if elements.dtype == _DOUBLE:
        return _run(lowering, "sum", elements, axis, [0, 1])
    return _and_filled(lowering, _run(lowering, "sum", elements, axis, [0]), 0)


def _moments(lowering: Any, x: View, axis: tuple[int, ...], dtype: str) -> list[View]:
    """Give the mean, what rounding it has lost, the variance of `x / unit`, and `unit`, a power of two."""
    elements, count = lower.as_floats(Elements(x), np.dtype(dtype)), rules.count(x.shape, axis)
    if elements.dtype == _DOUBLE:
        return _run(lowering, "moments", elements, axis, [1, 2, 3, 4], count)
    return _and_filled(lowering, _run(lowering, "moments", elements, axis, [1, 2, 0], count), 1)


def _op(name: str, emit: Callable[..., list[View]], results: int) -> Op:
    return Op(
        name,
        shape=lambda x, axis, dtype: [rules.reduced_shape(x, axis, True)] * results,
        dtype=lambda x, **attrs: [_DOUBLE] * results,
        outputs=lambda **attrs: results,
        lower=emit,
    )


PARTIAL_TOTAL = _op("partial_total", _total, 2)
PARTIAL_MOMENTS = _op("partial_moments", _moments, 4)
