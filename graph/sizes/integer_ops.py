"""Ops on small arrays of sizes, done on the symbolic elements. Exported models compute their shapes this way.

The results stay polynomials, so what a reshape is given can be matched with what its operand has.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import SizedArray, array_of_sizes
from .values import symbolic_parts

MOST_ELEMENTS = 64

# Ops whose NumPy reference works on objects as it does on integers
_AS_THEY_ARE = """
    absolute add broadcast_to clip concatenate copy expand_dims flatten flip floor_divide getitem maximum
    minimum multiply negative positive remainder reshape split square squeeze subtract tile transpose where
"""
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_REFERENCES = frozenset([*_AS_THEY_ARE.split(), *_COMPARISONS])


def _total(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, **_: combine(x.flat) if x.ndim < 2 and axis != () else None


_OTHERS: dict[str, Callable[..., Any]] = {
    "astype": lambda x, dtype: x if np.dtype(dtype).kind == "i" else None,
    "fmod": np.frompyfunc(lambda a, b: a % abs(b) if a >= 0 else -(-a % abs(b)), 2, 1),
    "prod": _total(math.prod),
    "sum": _total(sum),
    "take": lambda x, indices, axis: np.take(x, np.array(indices.tolist(), np.int64), axis),
}


def _as_objects(array: Any) -> np.ndarray | None:
    if type(array) is SizedArray:
        return array.elements
    array = np.asarray(array)
    return array.astype(object) if array.dtype.kind in "ib" and array.size <= MOST_ELEMENTS else None


def on_elements(
    name: str,
    reference: Callable[..., Any],
    arrays: Sequence[Any],
    attrs: Mapping[str, Any],
    types: Sequence[tuple[Any, Any]],
) -> list[Any] | None:
    """Return the results of an op, which have these (dtype, shape), or None if it is not one of this kind."""
    function = reference if name in _REFERENCES else _OTHERS.get(name)
    if function is None or symbolic_parts((attrs, types)):
        return None
    operands = [_as_objects(array) for array in arrays]
    if any(operand is None for operand in operands):
        return None
    for dtype, shape in types:
        if not (dtype.kind == "i" or name in _COMPARISONS) or math.prod(shape) > MOST_ELEMENTS:
            return None
    try:
        answer = function(*operands, **attrs)
    except ZeroDivisionError:  # NumPy's integers give 0
        return None
    if answer is None:
        return None
    results = []
    for result, (dtype, shape) in zip(answer if name == "split" else [answer], types, strict=True):
        sizes = list(result.flat) if isinstance(result, np.ndarray) else [result]
        most = 2 ** (8 * dtype.itemsize - 1)
        if not all(-most <= size < most for size in sizes):  # they would wrap round
            return None
        results.append(array_of_sizes(sizes, shape, dtype))
    return results
