"""Ops that go along one axis in order: cumsum, topk and sorting."""

from typing import Any

import numpy as np

from treadle.graph import Shape, apply, define, into
from treadle.graph.checks import integer, one_axis, working
from treadle.kernels import Kernel
from treadle.lowering.reductions.tiling import Elements, Worker, scan

from ..linalg.products import converted
from ..shapes import ravel
from . import rules as rules
from .lowerings import for_totals

__all__ = ["argsort", "cumprod", "cumsum", "sort", "topk"]


def _cumsum_shape(x: Shape, axis: int, dtype: Any) -> Shape:
    one_axis(axis, len(x))
    return x


def _cumsum_reference(x: np.ndarray, axis: int, dtype: Any) -> np.ndarray:
    result = rules.total_dtype(x.dtype, dtype)
    return np.cumsum(x.astype(result, copy=False), axis, rules.widest(result))


def _lower_cumsum(lowering: Any, x: Any, axis: int, dtype: Any) -> Any:
    wanted = lowering.types[0].dtype
    elements = for_totals(Elements(x), wanted)
    kept = wanted if wanted == np.uint64 else elements.dtype  # the kernel's int64 has the same bits
    shape = elements.shape
    result = lowering.empty(shape, kept, lowering.natural_order(shape, elements.views))
    worker = Worker(Kernel("scan", "cumsum", elements.dtype.name), 1, 0.3, [result])
    scan(lowering, elements, axis % len(shape), worker, result.strides, [result])
    return converted(result, wanted)


@define(shape=_cumsum_shape, dtype=rules.total_dtype, reference=_cumsum_reference, lower=_lower_cumsum)
def cumsum(
    x: Any, axis: int | None = None, dtype: Any = None, *, out: Any = None, name: str | None = None
) -> Any:
    """As `numpy.cumsum`. Floats are carried in float64."""
    if axis is None:
        x, axis = ravel(x), 0
    named = None if dtype is None else np.dtype(dtype).name
    return into(out, apply("cumsum", x, axis=axis, dtype=named, name=name), broadcast=False)


def _topk_shape(x: Shape, k: int, axis: int, largest: bool, sorted: bool) -> list[Shape]:
    axis, k = one_axis(axis, len(x)), integer(k, "k", 0)
    if k > x[axis]:
        raise ValueError(f"expected k to be at most the {x[axis]} elements of axis {axis}, got {k}")
    return [(*x[:axis], k, *x[axis + 1 :])] * 2


def _topk_reference(x: np.ndarray, k: int, axis: int, largest: bool, sorted: bool) -> list[np.ndarray]:
    if largest:  # a stable ascending order of the reversed axis, read backwards, keeps ties in order
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = np.take(order, np.arange(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def _lower_topk(lowering: Any, x: Any, k: int, axis: int, largest: bool, sorted: bool) -> list[Any]:
    elements = Elements(x)
    given, axis, k = elements.dtype, axis % len(elements.shape), int(k)
    length = elements.shape[axis]
    dtype = working(given) if given.kind == "f" or given == np.uint64 else np.dtype("int64")
    indices = lowering.output(1)
    values = lowering.empty(indices.shape, dtype)
    capacity = min(2 * k, length + 1)
    options = [values, indices, indices.strides[axis], k, length, -bool(largest), capacity]
    worker = Worker(Kernel("scan", "topk", dtype.name), 0, 0.15 + 100 * k / length, options)
    positions = tuple(0 if i == axis else stride for i, stride in enumerate(indices.strides))
    elements, room = elements.astype(dtype), 32 * (capacity + 2)
    scan(lowering, elements, axis, worker, positions, [values, indices], columns=False, room=room)
    return [converted(values, given), indices]


@define(
    shape=_topk_shape,
    dtype=lambda x, **attrs: [x, np.int64],
    reference=_topk_reference,
    lower=_lower_topk,
    outputs=lambda **attrs: 2,
)
def topk(
    x: Any, k: int, axis: int = -1, largest: bool = True, sorted: bool = True, *, name: str | None = None
) -> Any:
    """Return the `k` largest (or smallest) values along `axis`, best first, and their int64 indices.

    NaN counts as the largest value, and ties go to the lower index. `sorted=False` allows any order.
    """
    return apply("topk", x, k=k, axis=axis, largest=largest, sorted=sorted, name=name)


def _ascending(x: Any, axis: int | None) -> Any:
    if axis is None:
        x, axis = ravel(x), 0
    return topk(x, x.shape[one_axis(axis, x.ndim)], axis, largest=False)


@define(expand=lambda x, axis: _ascending(x, axis)[0])
def sort(x: Any, axis: int | None = -1, *, name: str | None = None) -> Any:
    """As `numpy.sort`: ascending, with NaNs last."""
    return apply("sort", x, axis=axis, name=name)


@define(expand=lambda x, axis: _ascending(x, axis)[1])
def argsort(x: Any, axis: int | None = -1, *, name: str | None = None) -> Any:
    """As `numpy.argsort`, and stable."""
    return apply("argsort", x, axis=axis, name=name)


def _cumprod_shape(x: Shape, axis: int) -> Shape:
    one_axis(axis, len(x))
    return x


@define(shape=_cumprod_shape, dtype=lambda x, axis: np.cumprod(np.ones(1, x)).dtype, reference=np.cumprod)
def cumprod(x: Any, axis: int | None = None, *, out: Any = None, name: str | None = None) -> Any:
    """As `numpy.cumprod`."""
    result = apply("cumprod", ravel(x) if axis is None else x, axis=axis or 0, name=name)
    return into(out, result, broadcast=False)
