"""The reductions: totals, extremes, variances and norms. Each op's rules are just above it.

This module's `sum`, `min`, `max`, `any` and `all` are the ops, and hide Python's own.
"""

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Axes, Plain, Shape, T, apply, as_dtype, define, into
from treadle.graph.checks import some_axes, working
from treadle.graph.sizes import larger
from treadle.graph.tensor import reduced_at_once
from treadle.lowering import Formula, Lowering, View
from treadle.lowering.reductions.tiling import Elements

from ..elementwise import sign, where
from ..shapes import broadcast_to, dtype_attribute, number_like
from .lowerings import DOUBLE, as_floats, for_totals, reduced
from .rules import accumulator_dtype, count, deviations, real_dtype, reduced_shape, total_dtype, wide_mean

__all__ = [
    "all", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "norm", "prod", "std", "sum", "var",
    "var_mean",
]  # fmt: skip

Out: TypeAlias = T | np.ndarray | None  # where NumPy's `out=` stores a result
_Operand = View | Formula  # a lowering gets a formula when elementwise ops were fused into the reduction
_NO_CORRECTION = 0
_ABSENT: Any = object()  # in the place of an attribute that the op does not have


def _reduce(
    op: str, x: T | Plain, out: Out[T], name: str | None, axis: Axes, keepdims: bool,
    dtype: DTypeLike | None = _ABSENT, correction: float = _ABSENT,
) -> T:  # fmt: skip
    """Apply a reduction. Passing its arguments by keyword would take a tenth of a small one's time."""
    is_default = (dtype is None or dtype is _ABSENT) and (
        correction is _ABSENT or correction is _NO_CORRECTION
    )
    if is_default and out is None and name is None:
        result = reduced_at_once(x, op, axis, keepdims)
        if result is not NotImplemented:
            return result
    attrs: dict[str, Any] = (
        {"axis": axis} if correction is _ABSENT else {"axis": axis, "correction": correction}
    )
    attrs |= {} if dtype is _ABSENT else {"dtype": dtype_attribute(dtype)}
    return into(out, apply(op, x, name=name, **attrs, keepdims=keepdims), broadcast=False)


def _kept(result: T, x: T, axis: Axes) -> T:
    """Return a reduction's result, or its gradient, with the reduced axes as size 1."""
    return result.reshape(reduced_shape(x.shape, axis, True))


# Totals


def _total_reference(
    ufunc: np.ufunc, x: np.ndarray, axis: Axes, dtype: str | None, keepdims: bool
) -> np.ndarray:
    result = total_dtype(x.dtype, dtype)
    return ufunc.reduce(x.astype(result, copy=False), axis, accumulator_dtype(result), keepdims=keepdims)


def _lower_total(
    reducer: str, lowering: Lowering, x: _Operand, axis: Axes, keepdims: bool, **_: object
) -> View:
    elements = for_totals(Elements(x), lowering.types[0].dtype)
    return reduced(lowering, reducer, elements, axis, keepdims, empty=[reducer == "prod"])[0]


def _total_rules(reducer: str, ufunc: np.ufunc) -> dict[str, object]:
    reference, lower = partial(_total_reference, ufunc), partial(_lower_total, reducer)
    return {"shape": reduced_shape, "dtype": total_dtype, "reference": reference, "lower": lower}


def _sum_gradient(g: T, y: T, x: T, axis: Axes, **_: object) -> T:
    return broadcast_to(_kept(g, x, axis), x.shape)


@define(**_total_rules("sum", np.add), gradient=_sum_gradient)
def sum(
    x: T | Plain,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    *,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """Return the sum over `axis`, or of all elements, as `numpy.sum` does."""
    return _reduce("sum", x, out, name, axis, keepdims, dtype)


def _prod_gradient(g: T, y: T, x: T, axis: Axes, **_: object) -> T:
    """The product of the others, found without dividing by a zero."""
    zero = x == 0
    safe = where(zero, 1, x)
    others_zero = zero.sum(axis=axis, keepdims=True) > zero
    return where(others_zero, 0, _kept(g, x, axis) * safe.prod(axis=axis, keepdims=True) / safe)


@define(**_total_rules("prod", np.multiply), gradient=_prod_gradient)
def prod(
    x: T | Plain,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    *,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """Return the product over `axis`, or of all elements, as `numpy.prod` does."""
    return _reduce("prod", x, out, name, axis, keepdims, dtype)


def _mean_dtype(x: np.dtype, dtype: str | None, **_: object) -> np.dtype:
    return real_dtype(x) if dtype is None else as_dtype(dtype)


def _mean_reference(x: np.ndarray, axis: Axes, dtype: str | None, keepdims: bool) -> np.ndarray:
    result = _mean_dtype(x.dtype, dtype)
    total = _total_reference(np.add, x, axis, result.name, keepdims)
    return (total / np.float64(count(x.shape, axis))).astype(result)


def _lower_mean(lowering: Lowering, x: _Operand, axis: Axes, keepdims: bool, **_: object) -> View:
    result = lowering.types[0].dtype
    elements = for_totals(Elements(x), result)
    divisor = count(elements.shape, axis)
    if result.kind != "f":
        return (reduced(lowering, "sum", elements, axis, keepdims, empty=[0])[0] / divisor).astype(result)
    return reduced(lowering, "sum", elements, axis, keepdims, empty=[math.nan], divisor=divisor)[0]


def _mean_gradient(g: T, y: T, x: T, axis: Axes, **_: object) -> T:
    return _sum_gradient(g / number_like(g, count(x.shape, axis)), y, x, axis)


@define(
    shape=reduced_shape,
    dtype=_mean_dtype,
    reference=_mean_reference,
    lower=_lower_mean,
    gradient=_mean_gradient,
)
def mean(
    x: T | Plain,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    *,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """Return the mean over `axis`, or of all elements, as `numpy.mean` does."""
    return _reduce("mean", x, out, name, axis, keepdims, dtype)


# Extremes


def _extreme_shape(x: Shape, axis: Axes, keepdims: bool) -> Shape:
    if 0 in [x[i] for i in some_axes(axis, len(x))]:
        raise ValueError(f"expected at least one element to choose from along axis {axis}, got shape {x}")
    return reduced_shape(x, axis, keepdims)


def _lower_extreme(reducer: str, lowering: Lowering, x: _Operand, axis: Axes, keepdims: bool) -> View:
    elements = Elements(x)
    return reduced(lowering, reducer, elements.astype(working(elements.dtype)), axis, keepdims)[0]


def _extreme_gradient(g: T, y: T, x: T, axis: Axes, **_: object) -> T:
    """Ties share the gradient equally."""
    wins = (x == _kept(y, x, axis)).astype(g.dtype)
    return wins * (_kept(g, x, axis) / wins.sum(axis=axis, keepdims=True))


_extreme = partial(define, shape=_extreme_shape, gradient=_extreme_gradient)


@_extreme(reference=np.min, lower=partial(_lower_extreme, "min"))
def min(
    x: T | Plain, axis: Axes = None, keepdims: bool = False, *, out: Out[T] = None, name: str | None = None
) -> T:
    """Return the smallest element along `axis`, or of all, as `numpy.min` does. NaN spreads."""
    return _reduce("min", x, out, name, axis, keepdims)


@_extreme(reference=np.max, lower=partial(_lower_extreme, "max"))
def max(
    x: T | Plain, axis: Axes = None, keepdims: bool = False, *, out: Out[T] = None, name: str | None = None
) -> T:
    """Return the largest element along `axis`, or of all, as `numpy.max` does. NaN spreads."""
    return _reduce("max", x, out, name, axis, keepdims)


def _position_shape(x: Shape, axis: Axes, keepdims: bool) -> Shape:
    if isinstance(axis, tuple):
        raise TypeError(f"expected one axis or None, got {axis}")
    return _extreme_shape(x, axis, keepdims)


_position = partial(define, shape=_position_shape, dtype=lambda x, **_: np.int64)


@_position(reference=np.argmin, lower=partial(_lower_extreme, "argmin"))
def argmin(
    x: T | Plain,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """As `numpy.argmin`: the first NaN, or else the first of the smallest."""
    return _reduce("argmin", x, out, name, axis, keepdims)


@_position(reference=np.argmax, lower=partial(_lower_extreme, "argmax"))
def argmax(
    x: T | Plain,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """As `numpy.argmax`: the first NaN, or else the first of the largest."""
    return _reduce("argmax", x, out, name, axis, keepdims)


def _lower_truth(reducer: str, lowering: Lowering, x: _Operand, axis: Axes, keepdims: bool) -> View:
    """Lower any as the max of booleans, or all as their min."""
    return reduced(lowering, reducer, Elements(x).astype(bool), axis, keepdims, empty=[reducer == "min"])[0]


@define(shape=reduced_shape, dtype=lambda x, **_: bool, reference=np.any, lower=partial(_lower_truth, "max"))
def any(
    x: T | Plain, axis: Axes = None, keepdims: bool = False, *, out: Out[T] = None, name: str | None = None
) -> T:
    """Return whether any element along `axis`, or of all, is not zero."""
    return _reduce("any", x, out, name, axis, keepdims)


@define(shape=reduced_shape, dtype=lambda x, **_: bool, reference=np.all, lower=partial(_lower_truth, "min"))
def all(
    x: T | Plain, axis: Axes = None, keepdims: bool = False, *, out: Out[T] = None, name: str | None = None
) -> T:
    """Return whether no element along `axis`, or of all, is zero."""
    return _reduce("all", x, out, name, axis, keepdims)


# Variances


def _correction(x: object, correction: float, ddof: float | None) -> float:
    if isinstance(x, str):  # MXNet's `var` makes a variable
        raise TypeError(f"var is the variance; to make an input, call td.sym.Variable({x!r})")
    if ddof and correction:
        raise ValueError(f"expected either correction or ddof, got both: {correction} and {ddof}")
    return ddof or correction


def _var_shape(x: Shape, axis: Axes, keepdims: bool, correction: object, **_: object) -> Shape:
    if not isinstance(correction, numbers.Real):
        raise TypeError(f"expected a number for correction, got {correction!r}")
    return reduced_shape(x, axis, keepdims)


def _degrees_of_freedom(x: Shape, axis: Axes, correction: float) -> float:
    return larger(count(x, axis) - correction, 0) * 1.0


def _var_reference(x: np.ndarray, axis: Axes, correction: float, keepdims: bool, **_: object) -> np.ndarray:
    squares = np.sum(deviations(x, axis) ** 2, axis, keepdims=keepdims)
    return squares / np.float64(_degrees_of_freedom(x.shape, axis, correction))


def _lower_var(
    root: bool, lowering: Lowering, x: _Operand, axis: Axes, correction: float, keepdims: bool, **_: object
) -> View | list[View]:
    """Lower var, var_mean, or with `root` std."""
    elements = as_floats(Elements(x), lowering.types[0].dtype)
    degrees = _degrees_of_freedom(elements.shape, axis, correction)
    empty = [0 if degrees else math.nan, math.nan]
    views = reduced(lowering, "moments", elements, axis, keepdims, empty=empty, divisor=degrees, root=root)
    return views if len(views) > 1 else views[0]


def _var_gradient(g: T, y: object, x: T, axis: Axes, correction: float, **_: object) -> T:
    degrees = _degrees_of_freedom(x.shape, axis, correction)
    return (x - x.mean(axis=axis, keepdims=True)) * (2 * _kept(g, x, axis) / number_like(g, degrees))


_variance = partial(define, shape=_var_shape, dtype=real_dtype)


@_variance(reference=_var_reference, lower=partial(_lower_var, False), gradient=_var_gradient)
def var(
    x: T | Plain,
    axis: Axes = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: DTypeLike | None = None,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """Return the sum of squared deviations over `count - correction`. `ddof` is `correction`'s other name."""
    return _reduce("var", x, out, name, axis, keepdims, dtype, _correction(x, correction, ddof))


@_variance(
    reference=lambda x, **attrs: np.sqrt(_var_reference(x, **attrs)),
    lower=partial(_lower_var, True),
    gradient=lambda g, y, x, **attrs: _var_gradient(where(y == 0, 0, g / (2 * y)), y, x, **attrs),
)
def std(
    x: T | Plain,
    axis: Axes = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: DTypeLike | None = None,
    out: Out[T] = None,
    name: str | None = None,
) -> T:
    """Return the square root of `var`, even where `var` itself would leave the dtype's range."""
    return _reduce("std", x, out, name, axis, keepdims, dtype, _correction(x, correction, ddof))


@define(
    shape=lambda x, **attrs: [_var_shape(x, **attrs)] * 2,
    dtype=lambda x, **attrs: [real_dtype(x, **attrs)] * 2,
    reference=lambda x, **attrs: (_var_reference(x, **attrs), wide_mean(x, attrs["axis"], attrs["keepdims"])),
    outputs=lambda **_: 2,
    lower=partial(_lower_var, False),
    gradient=lambda g, y, x, **attrs: (
        _var_gradient(g[0], y, x, **attrs) + _mean_gradient(g[1], y, x, **attrs)
    ),
)
def var_mean(
    x: T | Plain,
    axis: Axes = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> tuple[T, T]:
    """Return the variance and the mean, from one pass over `x`."""
    correction, kind = _correction(x, correction, ddof), dtype_attribute(dtype)
    return apply("var_mean", x, name=name, axis=axis, correction=correction, keepdims=keepdims, dtype=kind)


# Norms

Order = float | str | None  # of a norm
_MATRIX_ORDERS = (None, "fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _is_matrix_norm(rank: int, ord: Order, axis: Axes) -> bool:
    """Whether `ord` names a matrix norm here, as it does in NumPy over two axes."""
    return ord is not None and len(some_axes(axis, rank)) == 2


def _norm_shape(x: Shape, ord: Order, axis: Axes, keepdims: bool) -> Shape:
    if _is_matrix_norm(len(x), ord, axis):
        if ord not in _MATRIX_ORDERS:
            raise ValueError(f"expected ord over two axes to be one of {_MATRIX_ORDERS}, got {ord!r}")
    elif ord is not None and (not isinstance(ord, numbers.Real) or ord != ord):
        raise ValueError(f"expected a number or None for the ord of a vector norm, got {ord!r}")
    picks = ord == -math.inf or (_is_matrix_norm(len(x), ord, axis) and ord in (-1, -2))
    return (_extreme_shape if picks else reduced_shape)(x, axis, keepdims)


def _norm_reference(x: np.ndarray, ord: Any, axis: Axes, keepdims: bool) -> np.ndarray:
    axes = some_axes(axis, x.ndim)
    if _is_matrix_norm(x.ndim, ord, axis):
        return np.linalg.norm(x.astype(np.float64), ord, (axes[0], axes[1]), keepdims)
    order = 2 if ord is None else ord
    return np.linalg.vector_norm(x.astype(np.float64), axis=axes, keepdims=keepdims, ord=order)


def _lower_norm(lowering: Lowering, x: _Operand, ord: Order, axis: Axes, keepdims: bool) -> View | None:
    """The matrix norms that take singular values are left to the reference."""
    result = lowering.types[0].dtype
    elements = as_floats(Elements(x), result)
    magnitudes = elements.then("absolute", elements.dtype)
    reduce = partial(reduced, lowering, axis=axis, keepdims=keepdims, empty=[0])
    is_matrix = _is_matrix_norm(len(elements.shape), ord, axis)
    if is_matrix and ord in (2, -2, "nuc"):
        return None
    if ord is None or isinstance(ord, str) or ord == 2:  # "fro" is the only name left
        return reduce("length", elements)[0]
    if is_matrix:
        axes = some_axes(axis, len(elements.shape))
        summed = axes[0] if abs(ord) == 1 else axes[1]
        (sums,) = reduce("sum", magnitudes, axis=summed, keepdims=True, dtypes=[elements.dtype])
        return reduce("max" if ord > 0 else "min", Elements(sums))[0]
    if ord in (0, 1):
        return reduce("sum", magnitudes if ord else elements.astype(bool).astype(elements.dtype))[0]
    if math.isinf(ord):
        return reduce("max" if ord > 0 else "min", magnitudes)[0]
    powers = magnitudes.astype(DOUBLE).then("power", DOUBLE, lowering.constant(float(ord)))
    return (reduce("sum", powers, dtypes=[DOUBLE])[0] ** (1 / ord)).astype(result)


def _singular_reference(x: np.ndarray, ord: Order, axes: Sequence[int]) -> np.ndarray:
    left, _, right = np.linalg.svd(np.moveaxis(x.astype(np.float64), axes, (-2, -1)), full_matrices=False)
    chosen = slice(None) if ord == "nuc" else slice(1) if ord == 2 else slice(-1, None)
    return np.moveaxis(left[..., chosen] @ right[..., chosen, :], (-2, -1), axes)


@define(reference=_singular_reference)
def singular_norm_gradient(x: T, ord: Order, axes: Sequence[int]) -> T:
    """Return the gradient of the largest (2), smallest (-2) or summed ("nuc") singular values."""
    return apply("singular_norm_gradient", x, ord=ord, axes=axes)


def _norm_gradient(g: T, y: T, x: T, ord: Order, axis: Axes, keepdims: bool) -> T | None:
    axes, g, y = some_axes(axis, x.ndim), _kept(g, x, axis), _kept(y, x, axis)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        return g * singular_norm_gradient(x, ord, axes)
    if ord is None or isinstance(ord, str) or ord == 2:  # "fro" is the only name left
        return x * where(y == 0, 0, g / y)
    if len(axes) == 2:  # the largest or smallest sum of a column (1) or of a row (inf)
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        sums = abs(x).sum(axis=summed, keepdims=True)
        best = (max if ord > 0 else min)(sums, axis=compared, keepdims=True)
        return sign(x) * _extreme_gradient(g, best, sums, compared)
    if math.isinf(ord):
        return sign(x) * _extreme_gradient(g, y, abs(x), axes)
    return None if ord == 0 else where(x == 0, 0, g * sign(x) * (abs(x) / y) ** float(ord - 1))


@define(
    shape=_norm_shape, dtype=real_dtype, reference=_norm_reference, lower=_lower_norm, gradient=_norm_gradient
)
def norm(
    x: T | Plain, ord: Order = None, axis: Axes = None, keepdims: bool = False, *, name: str | None = None
) -> T:
    """As `numpy.linalg.norm`. Over more than two axes it is the vector norm of their elements."""
    return apply("norm", x, ord=ord, axis=axis, keepdims=keepdims, name=name)


def _logsumexp_reference(x: np.ndarray, axis: Axes, keepdims: bool) -> np.ndarray:
    wide = x.astype(np.float64)
    peak = np.max(wide, axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(np.sum(np.exp(wide - peak), axis, keepdims=True)) + peak
    return result.reshape(reduced_shape(x.shape, axis, keepdims))


def _lower_logsumexp(lowering: Lowering, x: _Operand, axis: Axes, keepdims: bool) -> View:
    elements = as_floats(Elements(x), lowering.types[0].dtype)
    return reduced(lowering, "exponentials", elements, axis, keepdims, empty=[-math.inf])[0]


@define(
    shape=reduced_shape,
    dtype=real_dtype,
    reference=_logsumexp_reference,
    lower=_lower_logsumexp,
    gradient=lambda g, y, x, axis, **_: _kept(g, x, axis) * apply("softmax", x, axis=axis),
)
def logsumexp(x: T | Plain, axis: Axes = None, keepdims: bool = False, *, name: str | None = None) -> T:
    """Return `log(sum(exp(x)))` without overflow."""
    return apply("logsumexp", x, axis=axis, keepdims=keepdims, name=name)
