"""The gradient of all the slices and gathers of one value, at a cost in proportion to what they took.

`sum_of_parts` starts from zeros of `shape`, and adds values at each of its `places` in turn:

    place                   operands            the values are added at
    ("slice", index)        values              an encoded basic index
    ("take", axis, count)   values, indices     indices into `count` axes from `axis` on, flattened
    ("along", axis)         values, indices     the elements that `take_along_axis` reads
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle.graph import Op, Shape, add_op, get
from treadle.graph.checks import broadcast, expect_shape, integer
from treadle.lowering import Buffer, Formula, Lowering, View

from .indexing import check_range, decode_index, scatter_into
from .shapes import index_along

Place = tuple[Any, ...]
X = TypeVar("X")

_OPERANDS = {("slice", 2): 1, ("take", 3): 2, ("along", 2): 2}  # by a place's kind and length


def _parts(operands: Sequence[X], places: Sequence[Place]) -> Iterator[tuple[Place, Sequence[X]]]:
    counts = [_OPERANDS.get((place[0], len(place)), 0) if place else 0 for place in places]
    if not operands or 0 in counts or sum(counts) != len(operands):
        raise ValueError(f"expected places for {len(operands)} operands, got {places}")
    rest = iter(operands)
    return ((place, [next(rest) for _ in range(n)]) for place, n in zip(places, counts, strict=True))


def _merged(shape: Shape, axis: int, count: int) -> Shape:
    if integer(axis, "an axis", 0) + integer(count, "a count of axes", 0) > len(shape):
        raise ValueError(f"expected {count} axes from axis {axis} on, got shape {shape}")
    return (*shape[:axis], math.prod(shape[axis : axis + count]), *shape[axis + count :])


def _shape(*operands: Shape, shape: Shape, places: Sequence[Place]) -> Shape:
    for (kind, where, *count), (values, *indices) in _parts(operands, places):
        if kind == "slice":
            taken: Any = get("getitem").shape(shape, index=where)
        elif kind == "take":
            taken = get("take").shape(_merged(shape, where, *count), *indices, axis=where)
        else:
            taken = (*_merged(shape, where, 1)[:where], *values[where : where + 1], *shape[where + 1 :])
            expect_shape("indices that broadcast to", broadcast(*indices, values), values)
        expect_shape("values", values, tuple(taken))
    return shape


def _dtype(*operands: np.dtype, shape: Shape, places: Sequence[Place]) -> np.dtype:
    for _, (values, *indices) in _parts(operands, places):
        if values != operands[0] or values.kind != "f" or any(each.kind not in "iu" for each in indices):
            raise TypeError(f"expected floats of one dtype, and integer indices, got {(values, *indices)}")
    return operands[0]


def _reference(*operands: np.ndarray, shape: Shape, places: Sequence[Place]) -> np.ndarray:
    result = np.zeros(shape, operands[0].dtype)
    for (kind, where, *count), (values, *indices) in _parts(operands, places):
        if kind == "slice":
            result[decode_index(where)] += values
            continue
        goal = result.reshape(_merged(shape, where, *count or [1]))
        check_range(-goal.shape[where], goal.shape[where], "index", *indices)
        others = index_along(where, slice(0)) if kind == "take" else np.indices(values.shape, sparse=True)
        np.add.at(goal, (*others[:where], indices[0].astype(np.int64), *others[where + 1 :]), values)
    return result


def _add(lowering: Lowering, goal: View, values: View) -> None:
    formula = Formula([goal, values])
    formula.run(lowering, [(formula.add(get("add"), (0, 1), {}, goal.dtype), goal)])  # type: ignore[list-item]


def _add_part(lowering: Lowering, total: View, place: Place, operands: Sequence[View]) -> None:
    (kind, where, *count), (values, *indices) = place, operands
    if kind == "slice":
        _add(lowering, total[decode_index(where)], values)
    elif kind == "along":
        scatter_into(lowering, total, indices[0].spread(values.shape), values, where, "add")
    elif values.size:
        goal, size = total.reshaped(_merged(total.shape, where, *count)), indices[0].size
        updates = values.reshaped((*goal.shape[:where], size, *goal.shape[where + 1 :]))
        scatter_into(lowering, goal, indices[0].reshaped((size,)), updates, where, "add")


class _Sums(dict[Buffer, tuple[View, list[tuple[Place, Sequence[View]]]]]):
    """The results that a lowering has, with their parts."""


def _lower(lowering: Lowering, *operands: View, shape: Shape, places: Sequence[Place]) -> View:
    parts = list(_parts(operands, places))
    order = lowering.natural_order(shape, operands) if all(p[0] == "slice" for p in places) else None
    total = lowering.copy(lowering.constant(0, operands[0].dtype), lowering.output(order=order))
    for number, (place, own) in enumerate(parts):
        if place[0] == "slice" and not number:
            lowering.copy(own[0], total[decode_index(place[1])])
        else:
            _add_part(lowering, total, place, own)
    lowering.backend_state(_Sums)[total.buffer] = total, parts
    return total


def add_to(lowering: Lowering, total: View, gradient: View) -> None:
    """Add a gradient to a C-ordered total in place. Of a `sum_of_parts`, only the parts are ever computed."""
    whole, parts = lowering.backend_state(_Sums).get(gradient.buffer, (None, []))
    if whole is None or not whole.same_elements(gradient):
        return _add(lowering, total, gradient)
    for place, operands in parts:
        _add_part(lowering, total, place, operands)


add_op(Op("sum_of_parts", _shape, _dtype, _reference, lower=_lower))
