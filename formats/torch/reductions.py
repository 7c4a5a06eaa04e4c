"""ATen's reductions, scans and sorts."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from treadle.graph import Expression
from treadle.ops import functions as f

from .elementwise import compared_as
from .table import Call, Unsupported, translates
from .values import Int, Scalar, along, cast, counting, fixed, size_of, stated, wide, with_an_axis

Dims = int | Sequence[int] | None


def _axes(dims: Dims) -> int | tuple[int, ...] | None:
    """To most reductions, an empty list means all the axes."""
    return dims if isinstance(dims, int) else tuple(dims) if dims else None


def _reducing(names: str, function: Callable[..., Expression], converts: bool = True) -> None:
    """Enter a reduction. If it `converts`, the elements first take the result's dtype."""

    def translation(x: Expression, dims: Dims = None, keep: bool = False, *, call: Call) -> Expression:
        x = cast(x, call.dtype) if converts else x
        return function(with_an_axis(x), axis=_axes(dims), keepdims=keep)

    translates(names)(translation)


def _of_numbers(x: Expression) -> Expression:
    return cast(x, np.uint8) if x.dtype.kind == "b" else x


_reducing("sum sum.dim_IntList", f.sum)
_reducing("prod prod.dim_int", f.prod)
_reducing("mean mean.dim", f.mean)
_reducing("amax max", f.max)
_reducing("amin min", f.min)
_reducing("logsumexp", f.logsumexp)
_reducing("argmax", lambda x, **how: f.argmax(_of_numbers(x), **how), converts=False)
_reducing("argmin", lambda x, **how: f.argmin(_of_numbers(x), **how), converts=False)


def _testing(name: str, function: Callable[..., Expression]) -> None:
    def translation(x: Expression, dims: Dims = None, keep: bool = False) -> Expression:
        axes = dims if dims is None or isinstance(dims, int) else tuple(dims)
        return cast(x, bool) if axes == () or not x.ndim else function(x, axis=axes, keepdims=keep)

    translates(f"{name} {name}.dim {name}.dims")(translation)


_testing("any", f.any)
_testing("all", f.all)


@translates("max.dim")
def _largest(x: Expression, dim: int, keep: bool) -> list[Expression]:
    x = with_an_axis(x)
    return [f.max(x, dim, keepdims=keep), f.argmax(_of_numbers(x), dim, keepdims=keep)]


@translates("min.dim")
def _smallest(x: Expression, dim: int, keep: bool) -> list[Expression]:
    x = with_an_axis(x)
    return [f.min(x, dim, keepdims=keep), f.argmin(_of_numbers(x), dim, keepdims=keep)]


def _spreading(name: str, function: Callable[..., Expression | Sequence[Expression]]) -> None:
    def translation(
        x: Expression, dims: Dims, *, correction: Scalar | None, keepdim: bool
    ) -> Expression | Sequence[Expression]:
        (lost,) = fixed([1 if correction is None else correction], "a correction")  # type: ignore[list-item]
        return function(with_an_axis(x), _axes(dims), lost, keepdim)

    translates(f"{name}.correction")(translation)


_spreading("var", f.var)
_spreading("std", f.std)
_spreading("var_mean", lambda *arguments: list(f.var_mean(*arguments)))


@translates("linalg_vector_norm")
def _vector_norm(x: Expression, order: float, dims: Dims, keep: bool, *, call: Call) -> Expression:
    x, axes = with_an_axis(cast(x, wide(call.dtype))), _axes(dims)
    if order == 0:
        return f.sum(x != 0, axes, keepdims=keep)
    if math.isinf(order):
        return (f.max if order > 0 else f.min)(abs(x), axes, keepdims=keep)
    if order == 2:
        return f.sqrt(f.sum(f.square(x), axes, keepdims=keep))
    total = f.sum(abs(x) if order == 1 else abs(x) ** order, axes, keepdims=keep)
    return total if order == 1 else total ** (1 / order)


@translates("cumsum")
def _cumulative_sum(x: Expression, dim: int, *, call: Call) -> Expression:
    return f.cumsum(with_an_axis(cast(x, call.dtype)), dim)


@translates("cumprod")
def _cumulative_product(x: Expression, dim: int, *, call: Call) -> Expression:
    return f.cumprod(with_an_axis(cast(x, call.dtype)), dim)


@translates("_softmax")
def _softmax(x: Expression, dim: int, half_to_float: bool, *, call: Call) -> Expression:
    return f.softmax(with_an_axis(cast(x, call.dtype)), dim)


@translates("_log_softmax")
def _log_softmax(x: Expression, dim: int, half_to_float: bool, *, call: Call) -> Expression:
    return f.log_softmax(with_an_axis(cast(x, call.dtype)), dim)


@translates("_safe_softmax")
def _safe_softmax(x: Expression, dim: int, dtype: object, *, call: Call) -> Expression:
    """A row of nothing but -inf gives zeros."""
    x = with_an_axis(cast(x, call.dtype))
    return f.where(f.all(x == -np.inf, dim, keepdims=True), 0, f.softmax(x, dim))


@translates("topk")
def _best(x: Expression, k: Int, dim: int, largest: bool, ordered: bool) -> list[Expression]:
    if not x.ndim and k != 1:
        raise Unsupported("none of a scalar")
    return list(f.topk(with_an_axis(x), k, dim, largest))  # type: ignore[arg-type]


@translates("sort")
def _sort(x: Expression, dim: int, descending: bool) -> list[Expression]:
    """Equal elements keep their order, in either direction."""
    x = with_an_axis(x)
    values, places = f.topk(_of_numbers(x), size_of(x, dim), dim, descending)  # type: ignore[arg-type]
    return [stated(values, x.shape), places]


@translates("sort.stable")
def _stable_sort(x: Expression, *, dim: int, descending: bool) -> list[Expression]:
    return _sort(x, dim, descending)


@translates("kthvalue")
def _kth_smallest(x: Expression, k: Int, dim: int, keep: bool) -> list[Expression]:
    x = with_an_axis(x)
    found = [stated(each, [None] * x.ndim) for each in _best(x, k, dim, False, True)]
    return [along(each, dim, (-1, None, None) if keep else -1) for each in found]


def _distances(a: Expression, b: Expression, order: float, call: Call) -> Expression:
    return _vector_norm(cast(a, wide(call.dtype)) - b, order, -1, False, call=call)


@translates("_cdist_forward")
def _cross_distances(a: Expression, b: Expression, order: float, method: object, *, call: Call) -> Expression:
    return _distances(a[..., :, None, :], b[..., None, :, :], order, call)


@translates("_pdist_forward")
def _pair_distances(x: Expression, order: float, *, call: Call) -> Expression:
    """The pairs `i < j` are in C order. Pair `n` is in the last row that starts at or before it."""
    count = size_of(x, 0)
    rows, pairs = counting(count), counting(count * (count - 1) // 2)
    starts = rows * (2 * count - 1 - rows) // 2
    first = f.sum(starts <= pairs[:, None], 1) - 1
    second = pairs - f.take(starts, first, 0) + first + 1
    return _distances(f.take(x, first, 0), f.take(x, second, 0), order, call)


@translates("bucketize.Tensor")
def _bucketize(x: Expression, edges: Expression, *, right: bool, call: Call) -> Expression:
    """Count the edges below each element. All are below a NaN."""
    x, edges = cast(x, compared_as(call))[..., None], cast(edges, compared_as(call))
    return f.sum(~(edges > x if right else edges >= x), -1)
