"""Ops that go along one axis in order: cumsum, cumprod, topk and sorting."""

import functools
import itertools
import math

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Plain, Shape, T, apply, define, into
from treadle.graph.checks import integer, one_axis, working
from treadle.graph.sizes import smaller
from treadle.graph.sizes.values import savable
from treadle.kernels import CORES, Kernel
from treadle.kernels.arguments.reductions import Cumprod, CumsumOptions, TopkOptions
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.reductions.tiling import Elements, Reduction, Worker, scan

from ..elementwise import where
from ..indexing import scattered, tiles_beside_axis
from ..linalg.products import converted
from ..shapes import concatenate, dtype_attribute, flip, ravel
from .lowerings import for_totals
from .rules import accumulator_dtype, total_dtype

__all__ = ["argsort", "cumprod", "cumsum", "sort", "topk"]

_SHARED_SORT, _SORTERS = 2**16, min(CORES, 16)  # elements from which threads share a sort, and how many do


def _scan_shape(x: Shape, axis: int, **_: object) -> Shape:
    one_axis(axis, len(x))
    return x


def _cumsum_reference(x: np.ndarray, axis: int, dtype: str | None) -> np.ndarray:
    result = total_dtype(x.dtype, dtype)
    return np.cumsum(x.astype(result, copy=False), axis, accumulator_dtype(result))


def _lower_cumsum(lowering: Lowering, x: View | Formula, axis: int, dtype: str | None) -> View:
    wanted = lowering.types[0].dtype
    elements = for_totals(Elements(x), wanted)
    kept = wanted if wanted == np.uint64 else elements.dtype  # the kernel's int64 has the same bits
    shape = elements.shape
    result = lowering.empty(shape, kept, lowering.natural_order(shape, elements.views))
    kernel = Kernel("scan", "cumsum", elements.dtype.name)
    worker = Worker(kernel, 1, 0.3, CumsumOptions(result=result), writes=[result])
    scan(lowering, Reduction(elements, [axis % len(shape)], result.strides), worker)
    return converted(result, wanted)


def _suffix_sums(x: T, axis: int) -> T:
    return flip(cumsum(flip(x, axis), axis), axis)


@define(
    shape=_scan_shape,
    dtype=total_dtype,
    reference=_cumsum_reference,
    lower=_lower_cumsum,
    gradient=lambda g, y, x, axis, **_: _suffix_sums(g, axis),
)
def cumsum(
    x: T | Plain,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    *,
    out: T | np.ndarray | None = None,
    name: str | None = None,
) -> T:
    """As `numpy.cumsum`. Floats are carried in float64."""
    if axis is None:
        x, axis = ravel(x), 0
    return into(out, apply("cumsum", x, axis=axis, dtype=dtype_attribute(dtype), name=name), broadcast=False)


def _lower_cumprod(lowering: Lowering, x: View, axis: int) -> View:
    order = lowering.natural_order(x.shape, [x]) or range(x.ndim)
    y, place = lowering.output(order=order), list(order).index(axis % x.ndim)
    outer, inner = (math.prod(x.shape[i] for i in axes) for axes in (order[:place], order[place + 1 :]))
    tile_outer, tile_inner, tiles = tiles_beside_axis(outer, x.shape[axis], inner)
    args = Cumprod(
        x=lowering.dense(x, order, y.dtype), y=y, outer=outer, size=x.shape[axis], inner=inner,
        tile_outer=tile_outer, tile_inner=tile_inner,
    )  # fmt: skip
    lowering.step(Kernel("scan", "cumprod", y.dtype.name), args, [y], tiles=tiles, cost=1.0 * y.size)
    return y


def _cumprod_gradient(g: T, y: T, x: T, axis: int) -> T:
    """Before the first zero, divide `x` out of the products. At it, multiply without it. After it, zero."""
    zeros = cumsum(x == 0, axis)
    first = (x == 0) & (zeros == 1)
    without = cumprod(where(first, 1, x), axis)
    return where(zeros == 0, _suffix_sums(g * y, axis) / x, where(first, _suffix_sums(g * without, axis), 0))


@define(
    shape=_scan_shape,
    dtype=lambda x, axis: total_dtype(x, None),
    reference=np.cumprod,
    lower=_lower_cumprod,
    gradient=_cumprod_gradient,
)
def cumprod(
    x: T | Plain, axis: int | None = None, *, out: T | np.ndarray | None = None, name: str | None = None
) -> T:
    """Return the running products along `axis`, or of the flattened tensor."""
    result = apply("cumprod", ravel(x) if axis is None else x, axis=axis or 0, name=name)
    return into(out, result, broadcast=False)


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


def _lower_topk(
    lowering: Lowering, x: View | Formula, k: int, axis: int, largest: bool, sorted: bool
) -> list[View]:
    elements = Elements(x)
    given, axis, k = elements.dtype, axis % len(elements.shape), integer(k, "k")
    length = elements.shape[axis]
    dtype = working(given) if given.kind == "f" or given == np.uint64 else np.dtype("int64")
    indices = lowering.output(1)
    values = lowering.empty(indices.shape, dtype)
    capacity = smaller(2 * k, length + 1)
    options = TopkOptions(
        values=values, indices=indices, stride=indices.strides[axis],
        k=k, length=length, invert=-bool(largest), capacity=capacity,
    )  # fmt: skip
    kernel, cost = Kernel("scan", "topk", dtype.name), 0.15 + 100 * k / length
    room = 32 * (capacity + 2)  # a header and two buffers of pairs
    worker = Worker(kernel, 0, cost, options, writes=[values, indices], room=room, needs_rows=True)
    positions = tuple(0 if i == axis else stride for i, stride in enumerate(indices.strides))
    scan(lowering, Reduction(elements.astype(dtype), [axis], positions), worker)
    return [converted(values, given), indices]


@define(
    shape=_topk_shape,
    dtype=lambda x, **attrs: [x, np.int64],
    reference=_topk_reference,
    lower=_lower_topk,
    gradient=lambda g, y, x, axis, **_: scattered(g[0], y[1], x.shape[axis], axis),
    outputs=lambda **attrs: 2,
)
def topk(
    x: T | Plain,
    k: int,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    name: str | None = None,
) -> tuple[T, T]:
    """Return the `k` largest (or smallest) values along `axis`, best first, and their int64 indices.

    NaN counts as the largest value, and ties go to the lower index. `sorted=False` allows any order.
    """
    return apply("topk", x, k=k, axis=axis, largest=largest, sorted=sorted, name=name)


def _sort_shape(x: Shape, axis: int | None) -> Shape:
    return (math.prod(x),) if axis is None else _scan_shape(x, axis)


@savable
def _sort_into(axis: int, x: np.ndarray, y: np.ndarray) -> None:
    """NumPy's fastest sort is not stable. That shows in the signs of zeros, which are put back in order."""
    np.copyto(y, x)
    y.sort(axis)
    if x.dtype.kind == "f" and (x == 0).any():
        before, after = x.swapaxes(axis, -1), y.swapaxes(axis, -1)
        after[after == 0] = before[before == 0]


def _sort_reference(x: np.ndarray, axis: int | None) -> np.ndarray:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    _sort_into(axis, x, y := np.empty_like(x))
    return y


def _lower_sort(lowering: Lowering, x: View, axis: int | None) -> View:
    """Many rows are sorted in blocks, which are steps with buffers of their own and so run side by side."""
    x, axis = (ravel(x), 0) if axis is None else (x, one_axis(axis, x.ndim))
    across, parts = int(axis == 0), [x]
    if x.ndim > 1 and x.size >= _SHARED_SORT and (count := x.shape[across]) >= 4 * _SORTERS:
        edges = [count * number // _SORTERS for number in range(_SORTERS + 1)]
        parts = [x.narrow(across, first, end - first) for first, end in itertools.pairwise(edges)]
    blocks = [lowering.empty(part.shape, x.dtype) for part in parts]
    for part, block in zip(parts, blocks, strict=True):
        lowering.call(functools.partial(_sort_into, axis), [part, block], [block])
    return concatenate(blocks, across) if len(blocks) > 1 else blocks[0]


def _sort_gradient(g: T, y: T, x: T, axis: int | None) -> T:
    return scattered(g, argsort(x, axis), y.shape[axis or 0], axis or 0).reshape(x.shape)


@define(shape=_sort_shape, reference=_sort_reference, lower=_lower_sort, gradient=_sort_gradient)
def sort(x: T | Plain, axis: int | None = -1, *, name: str | None = None) -> T:
    """As `numpy.sort`: ascending, with NaNs last."""
    return apply("sort", x, axis=axis, name=name)


def _expand_argsort(x: T, axis: int | None) -> T:
    if axis is None:
        x, axis = ravel(x), 0
    return topk(x, x.shape[one_axis(axis, x.ndim)], axis, largest=False)[1]


@define(expand=_expand_argsort, dtype=lambda x, axis: np.int64)
def argsort(x: T | Plain, axis: int | None = -1, *, name: str | None = None) -> T:
    """As `numpy.argsort`, and stable."""
    return apply("argsort", x, axis=axis, name=name)
