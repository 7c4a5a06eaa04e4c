"""The reductions. The ops that keep the shape of what they reduce over are re-exported from here."""

from functools import partial
from typing import Any

import numpy as np

from treadle.graph import apply, define, into

from . import lowerings as lower
from . import rules as rules

__all__ = [
    "all", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "norm", "prod", "std", "sum", "var",
    "var_mean",
]  # fmt: skip


def _named(dtype: Any) -> str | None:
    return None if dtype is None else np.dtype(dtype).name


def _reduce(op: str, x: Any, out: Any, name: str | None, **attrs: Any) -> Any:
    return into(out, apply(op, x, name=name, **attrs), broadcast=False)


def _spread(x: Any, axis: Any, correction: float, ddof: float | None, keepdims: bool, dtype: Any) -> Any:
    """Return the attributes of a variance."""
    if isinstance(x, str):  # MXNet's `var` makes a variable
        raise TypeError(f"var is the variance; to make an input, call td.sym.Variable({x!r})")
    if ddof and correction:
        raise ValueError(f"expected either correction or ddof, got both: {correction} and {ddof}")
    return {"axis": axis, "correction": ddof or correction, "keepdims": keepdims, "dtype": _named(dtype)}


@define(
    shape=rules.reduced_shape,
    dtype=rules.total_dtype,
    reference=partial(rules.total, np.add),
    lower=partial(lower.total, "sum"),
)
def sum(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    out: Any = None,
    name: str | None = None,
) -> Any:
    """As `numpy.sum`."""
    return _reduce("sum", x, out, name, axis=axis, dtype=_named(dtype), keepdims=keepdims)


@define(
    shape=rules.reduced_shape,
    dtype=rules.total_dtype,
    reference=partial(rules.total, np.multiply),
    lower=partial(lower.total, "prod"),
)
def prod(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    out: Any = None,
    name: str | None = None,
) -> Any:
    """As `numpy.prod`."""
    return _reduce("prod", x, out, name, axis=axis, dtype=_named(dtype), keepdims=keepdims)


@define(shape=rules.reduced_shape, dtype=rules.mean_dtype, reference=rules.mean, lower=lower.mean)
def mean(
    x: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    *,
    out: Any = None,
    name: str | None = None,
) -> Any:
    """As `numpy.mean`."""
    return _reduce("mean", x, out, name, axis=axis, dtype=_named(dtype), keepdims=keepdims)


@define(shape=rules.extreme_shape, reference=np.min, lower=partial(lower.extreme, "min"))
def min(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None, name: str | None = None) -> Any:
    """As `numpy.min`."""
    return _reduce("min", x, out, name, axis=axis, keepdims=keepdims)


@define(shape=rules.extreme_shape, reference=np.max, lower=partial(lower.extreme, "max"))
def max(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None, name: str | None = None) -> Any:
    """As `numpy.max`."""
    return _reduce("max", x, out, name, axis=axis, keepdims=keepdims)


@define(
    shape=rules.position_shape,
    dtype=lambda x, **attrs: np.int64,
    reference=np.argmin,
    lower=partial(lower.extreme, "argmin"),
)
def argmin(
    x: Any, axis: int | None = None, keepdims: bool = False, *, out: Any = None, name: str | None = None
) -> Any:
    """As `numpy.argmin`: the first NaN, or else the first of the smallest."""
    return _reduce("argmin", x, out, name, axis=axis, keepdims=keepdims)


@define(
    shape=rules.position_shape,
    dtype=lambda x, **attrs: np.int64,
    reference=np.argmax,
    lower=partial(lower.extreme, "argmax"),
)
def argmax(
    x: Any, axis: int | None = None, keepdims: bool = False, *, out: Any = None, name: str | None = None
) -> Any:
    """As `numpy.argmax`: the first NaN, or else the first of the largest."""
    return _reduce("argmax", x, out, name, axis=axis, keepdims=keepdims)


@define(
    shape=rules.reduced_shape,
    dtype=lambda x, **attrs: np.bool_,
    reference=np.any,
    lower=partial(lower.truth, "max"),
)
def any(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None, name: str | None = None) -> Any:
    """As `numpy.any`."""
    return _reduce("any", x, out, name, axis=axis, keepdims=keepdims)


@define(
    shape=rules.reduced_shape,
    dtype=lambda x, **attrs: np.bool_,
    reference=np.all,
    lower=partial(lower.truth, "min"),
)
def all(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None, name: str | None = None) -> Any:
    """As `numpy.all`."""
    return _reduce("all", x, out, name, axis=axis, keepdims=keepdims)


@define(
    shape=rules.spread_shape, dtype=rules.real_dtype, reference=rules.var, lower=partial(lower.spread, False)
)
def var(
    x: Any,
    axis: Any = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: Any = None,
    out: Any = None,
    name: str | None = None,
) -> Any:
    """Return the sum of squared deviations over `count - correction`. `ddof` is `correction`'s other name."""
    return _reduce("var", x, out, name, **_spread(x, axis, correction, ddof, keepdims, dtype))


@define(
    shape=rules.spread_shape,
    dtype=rules.real_dtype,
    reference=lambda x, **attrs: np.sqrt(rules.var(x, **attrs)),
    lower=partial(lower.spread, True),
)
def std(
    x: Any,
    axis: Any = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: Any = None,
    out: Any = None,
    name: str | None = None,
) -> Any:
    """Return the square root of `var`, even where `var` itself would leave the dtype's range."""
    return _reduce("std", x, out, name, **_spread(x, axis, correction, ddof, keepdims, dtype))


@define(
    shape=lambda x, **attrs: [rules.spread_shape(x, **attrs)] * 2,
    dtype=lambda x, **attrs: [rules.real_dtype(x, **attrs)] * 2,
    reference=lambda x, **attrs: (
        rules.var(x, **attrs),
        rules.mean(x, attrs["axis"], "float64", attrs["keepdims"]),
    ),
    outputs=lambda **attrs: 2,
    lower=partial(lower.spread, False),
)
def var_mean(
    x: Any,
    axis: Any = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Any:
    """Return the variance and the mean, from one pass over `x`."""
    return apply("var_mean", x, name=name, **_spread(x, axis, correction, ddof, keepdims, dtype))


@define(shape=rules.norm_shape, dtype=rules.real_dtype, reference=rules.norm, lower=lower.norm)
def norm(
    x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, *, name: str | None = None
) -> Any:
    """As `numpy.linalg.norm`. Over more than two axes it is the vector norm of their elements."""
    return apply("norm", x, ord=ord, axis=axis, keepdims=keepdims, name=name)


@define(shape=rules.reduced_shape, dtype=rules.real_dtype, reference=rules.logsumexp, lower=lower.logsumexp)
def logsumexp(x: Any, axis: Any = None, keepdims: bool = False, *, name: str | None = None) -> Any:
    """Return `log(sum(exp(x)))` without overflow."""
    return apply("logsumexp", x, axis=axis, keepdims=keepdims, name=name)
