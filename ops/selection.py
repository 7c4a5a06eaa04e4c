"""Ops whose results' sizes follow from values.

Each is two nodes or more: one finds a count, and a later one takes that count as an attribute.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, Expression, Op, Plain, Shape, T, Tensor, add_op, apply, group
from treadle.graph.checks import expect_rank, integer, one_axis
from treadle.kernels import Kernel
from treadle.kernels.arguments.selection import Nonzero
from treadle.lowering import Lowering, View

from .indexing import getitem_gradient, take, take_gradient
from .shapes import ravel

__all__ = ["argwhere", "compress", "count_nonzero", "flatnonzero", "nonzero", "unique"]


def _count(count: int) -> int:
    return count if count is UNKNOWN else integer(count, "the count", 0)


def _mask_dtype(mask: np.dtype, **_: object) -> type:
    if mask.kind != "b":
        raise TypeError(f"expected a mask of bools, got {mask}")
    return np.int64


def _miscounted() -> None:
    raise ValueError("expected as many true elements as were counted")


def _lower_true_indices(lowering: Lowering, mask: View, count: int) -> View:
    y = lowering.output()
    args = Nonzero(mask=lowering.dense(mask), y=y, sizes=mask.shape, size=mask.size, count=count)
    lowering.step(
        Kernel("selection", "nonzero"), args, [y], cost=0.3 * mask.size + y.size, explain=_miscounted
    )
    return y


add_op(
    Op(
        "true_indices",
        shape=lambda mask, count: (len(mask), _count(count)),
        dtype=_mask_dtype,
        reference=lambda mask, count: np.argwhere(mask).T.copy(),
        lower=_lower_true_indices,
        counts=("count",),
        expects={0: "bool"},
    )
)


def _leading_shape(x: Shape, count: int) -> Shape:
    if not x or _count(count) > x[0]:
        raise ValueError(f"expected at least {count} rows, got shape {x}")
    return (count, *x[1:])


add_op(
    Op(
        "leading",
        shape=_leading_shape,
        reference=lambda x, count: x[:count],
        lower=lambda lowering, x, count: x.narrow(0, 0, count),
        gradient=lambda g, y, x, count: getitem_gradient(g, x.shape, ((None, count, None),)),
        counts=("count",),
        view=True,
    )
)


def _as_mask(x: T | Plain) -> T:
    is_mask = isinstance(x, Tensor) and x.dtype is not None and x.dtype == bool
    return x if is_mask else apply("not_equal", x, 0)  # type: ignore[return-value]


def count_nonzero(
    x: T | Plain, axis: int | Sequence[int] | None = None, *, keepdims: bool = False, name: str | None = None
) -> T:
    """Return how many elements are not zero, as int64."""
    return _as_mask(x).sum(axis=axis, dtype=np.int64, keepdims=keepdims, name=name)


def indices_of(x: T | Plain, name: str | None = None) -> T:
    """Return the indices of the elements that are not zero, in C order, as [axis, element]."""
    return _true_indices(_as_mask(x), name)


def _true_indices(mask: T, name: str | None = None) -> T:
    return apply("true_indices", mask, count=mask.sum(dtype=np.int64), name=name)


def _together(results: Sequence[T]) -> Any:
    """Return several results as a group of symbols, or a tuple of arrays."""
    symbols = [x for x in results if isinstance(x, Expression)]
    return group(type(symbols[0]), symbols) if symbols else tuple(results)


def nonzero(x: T | Plain, *, name: str | None = None) -> tuple[T, ...]:
    """As `numpy.nonzero`: the int64 indices along each axis.

    For a symbol of unknown rank they are the rows of one tensor, which is indexed in the same way.
    """
    indices = indices_of(x, name)
    if indices.shape is None:
        return indices  # type: ignore[return-value]
    if not indices.shape[0]:
        raise ValueError("nonzero: expected at least one axis, got a scalar")
    return _together([indices[axis] for axis in range(indices.shape[0])])


def argwhere(x: T | Plain, *, name: str | None = None) -> T:
    """As `numpy.argwhere`: a row of int64 indices for each element that is not zero."""
    return indices_of(x, name).T


def flatnonzero(x: T | Plain, *, name: str | None = None) -> T:
    """As `numpy.flatnonzero`: the int64 positions, in C order, of the elements that are not zero."""
    return _true_indices(ravel(_as_mask(x)), name)[0]


def compress(condition: T | Plain, x: T | Plain, axis: int | None = None, *, name: str | None = None) -> T:
    """As `numpy.compress`: the slices along `axis` at which the vector `condition` is true."""
    if not isinstance(condition, Tensor) and isinstance(x, Expression):
        return take(x, np.flatnonzero(np.asarray(condition)), axis, name=name)
    return take(x, apply("squeeze", indices_of(condition), axis=0), axis, name=name)


def _merged(x: Shape, mask: Shape, axis: int) -> Shape:
    """Return the shape in which the axes that a mask covers are one."""
    covered = x[integer(axis, "the axis", 0) :][: len(mask)]
    if len(x) < axis + len(mask) or any(a != b for a, b in zip(covered, mask, strict=True)):
        raise IndexError(f"expected a mask with the sizes of {x} from axis {axis} on, got {mask}")
    return (*x[:axis], math.prod(covered), *x[axis + len(mask) :])


def _masked_shape(x: Shape, mask: Shape, positions: Shape, axis: int) -> Shape:
    expect_rank("positions", positions, 1)
    return (*x[:axis], *positions, *_merged(x, mask, axis)[axis + 1 :])


def _take_masked(x: Any, mask: Any, positions: Any, axis: int) -> Any:
    return x.reshape(_merged(x.shape, mask.shape, axis)).take(positions, axis)


def _masked_gradient(g: T, y: T, x: T, mask: T, positions: T, axis: int) -> tuple[T, None, None]:
    return take_gradient(g, positions, _merged(x.shape, mask.shape, axis), axis).reshape(x.shape), None, None


add_op(
    Op(
        "take_masked",
        shape=_masked_shape,
        reference=_take_masked,
        lower=lambda lowering, x, mask, positions, axis: _take_masked(x, mask, positions, axis),
        gradient=_masked_gradient,
    )
)


def masked(x: T, mask: T, axis: int, name: str | None = None) -> T:
    """Return `x[:, ..., :, mask]`, with the mask at `axis`."""
    return apply("take_masked", x, mask, _true_indices(ravel(mask))[0], axis=axis, name=name)


def _distinct_shapes(x: Shape, axis: int, ascending: bool) -> list[Shape]:
    return [(x[one_axis(axis, len(x))],)] * 3 + [()]


def _distinct(x: np.ndarray, axis: int, ascending: bool) -> list[np.ndarray]:
    """Return where each distinct slice first stands, which of them each slice is, their counts, and how many.

    The first and the third are padded with zeros.
    """
    _, first, which, counts = np.unique(x, True, True, True, one_axis(axis, x.ndim))
    order, spare = np.arange(len(first)) if ascending else np.argsort(first), (0, which.size - len(first))
    which = which.ravel() if ascending else np.argsort(order)[which.ravel()]
    return [np.pad(first[order], spare), which, np.pad(counts[order], spare), np.array(len(first))]


add_op(
    Op(
        "distinct",
        shape=_distinct_shapes,
        dtype=lambda x, **_: [np.int64] * 4,
        reference=_distinct,
        outputs=lambda **_: 4,
    )
)


def distinct_places(x: T | Plain, axis: int, ascending: bool) -> list[T]:
    """Return where each distinct slice first stands, which of them each slice is, and their counts."""
    first, which, counts, count = apply("distinct", x, axis=axis, ascending=ascending)
    return [apply("leading", first, count=count), which, apply("leading", counts, count=count)]


def unique(
    x: T | Plain,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    name: str | None = None,
) -> Any:
    """As `numpy.unique`: the distinct elements or slices in ascending order, and what else is asked."""
    slices = ravel(x) if axis is None else x
    first, which, counts = distinct_places(slices, axis or 0, True)
    if return_inverse and axis is None:
        which = apply("shaped_like", which, x)
    asked = [(first, return_index), (which, return_inverse), (counts, return_counts)]
    values, more = (
        take(slices, first, axis or 0, name=name),
        [result for result, is_asked in asked if is_asked],
    )
    return _together([values, *more]) if more else values
