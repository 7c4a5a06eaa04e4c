"""Scaled dot-product attention.

A row of scores has no softmax if all its keys are hidden, or if it holds a NaN or +inf. The op gives zeros
for the first kind and NaN for the second. Where it replaces a written-out form, the attribute `undefined`
keeps what that form gave for both: "nan", or "zero" if a guard cleared the softmax's NaNs.
"""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict, Unpack

import numpy as np

from treadle.graph import Op, Plain, Shape, T, add_op, apply, define
from treadle.graph.checks import broadcast, expect_shape, floating, working
from treadle.kernels.arguments.attention import Undefined
from treadle.lowering import Lowering, View
from treadle.lowering.products.attention import Operands, attend, by_position, differentiate

from ..composite import counting
from ..elementwise import where
from ..linalg.products import converted
from .row_norms import softmax

__all__ = ["attention"]

_UNDEFINED = {
    None: Undefined(if_empty=0.0, clears_nan=0),
    "nan": Undefined(if_empty=math.nan, clears_nan=0),
    "zero": Undefined(if_empty=0.0, clears_nan=1),
}


class _Options(TypedDict):
    causal: bool
    scale: float | None
    undefined: NotRequired[str | None]


def _heads(x: Shape) -> int:
    return x[-3] if len(x) > 2 else 1


def _scores_shape(q: Shape, k: Shape, v: Shape) -> Shape:
    """Return the shape of the matrix of scores: (..., heads, queries, keys)."""
    if not 2 <= len(q) == len(k) == len(v):
        raise ValueError(f"expected q, k and v to have one rank, of at least 2, got shapes {q}, {k} and {v}")
    if q[-1] != k[-1]:
        raise ValueError(f"expected q and k to have heads of one size, got {q[-1]} and {k[-1]}")
    if k[-2] != v[-2]:
        raise ValueError(f"expected as many values as keys, got {v[-2]} and {k[-2]}")
    if _heads(k) != _heads(v):
        raise ValueError(f"expected k and v to have equally many heads, got {_heads(k)} and {_heads(v)}")
    if _heads(q) != 0 if _heads(k) == 0 else _heads(q) % _heads(k) != 0:
        raise ValueError(f"expected the {_heads(q)} heads of q to be a multiple of the {_heads(k)} of k")
    return (*broadcast(q[:-3], k[:-3], v[:-3]), *q[-3:-1], k[-2])


def attention_shape(
    q: Shape,
    k: Shape,
    v: Shape,
    mask: Shape = (),
    *,
    causal: bool,
    scale: float | None,
    undefined: str | None = None,
) -> Shape:
    """The shape rule, which raises ValueError for operands that do not fit."""
    scores = _scores_shape(q, k, v)
    if causal not in (False, True):
        raise TypeError(f"expected True or False for causal, got {causal!r}")
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"expected a number or None for the scale, got {scale!r}")
    if undefined not in _UNDEFINED:
        raise ValueError(f"expected undefined to be 'nan', 'zero' or None, got {undefined!r}")
    pairs = zip(reversed(mask), reversed(scores), strict=False)
    if len(mask) > len(scores) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"expected a mask that broadcasts to the scores' shape {scores}, got {mask}")
    return (*scores[:-1], v[-1])


def _attention_dtype(q: np.dtype, k: np.dtype, v: np.dtype, *mask: np.dtype, **_: object) -> np.dtype:
    if mask and mask[0].kind not in "bf":
        raise TypeError(f"expected a mask of bools, or of floats to add to the scores, got {mask[0]}")
    return floating(q, k, v)


def _factor(scale: float | None, depth: int) -> float:
    """Return what the products of queries and keys are multiplied by."""
    return 1 / math.sqrt(depth or 1) if scale is None else scale * 1.0


def _attention_reference(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, mask: np.ndarray | None = None, **attrs: Unpack[_Options]
) -> np.ndarray:
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // (x.shape[-3] or 1), -3) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * _factor(attrs["scale"], q.shape[-1])
    if mask is not None:
        bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        bias = bias.astype(working(np.result_type(q, k, v)))
        scores = np.where(bias <= np.finfo(bias.dtype).min, bias, scores + bias)
    if attrs["causal"]:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    peak, undefined = scores.max(-1, keepdims=True, initial=-np.inf), attrs.get("undefined")
    weights = np.exp(scores - peak)
    is_zero = ~np.isfinite(peak) if undefined == "zero" else (peak == -np.inf) & (undefined is None)
    return np.where(is_zero, 0, weights / weights.sum(-1, keepdims=True) @ v)


def _in_rows(lowering: Lowering, x: View, dtype: np.dtype) -> View:
    """Return an operand as the kernels read it: with a heads' axis, and adjacent elements along the last."""
    if x.dtype != dtype or not (x.shape[-1] == 1 or x.strides[-1] == 1):
        x = lowering.dense(x, dtype=dtype)
    return x.spread((1,) * (3 - x.ndim) + x.shape)


def _bias(lowering: Lowering, mask: View, keys: int, dtype: np.dtype) -> View:
    """Return what a mask adds to the scores. Axes that it only repeats stay so, but for the keys'."""
    distinct = [size if stride else 1 for size, stride in zip(mask.shape[:-1], mask.strides, strict=False)]
    mask = mask.restride((*distinct, *mask.shape[-1:]), mask.strides).spread((*distinct, keys))
    if mask.dtype == bool:
        mask = where(mask, lowering.constant(0, dtype), lowering.constant(-np.inf, dtype))
    return _in_rows(lowering, mask, dtype)


def _operands(lowering: Lowering, views: Sequence[View], attrs: _Options) -> Operands:
    q, k, v, *masks = views
    dtype, scale = working(lowering.types[0].dtype), _factor(attrs["scale"], q.shape[-1])
    if q.shape[-1] == 0:  # every product is 0
        q, k = (lowering.constant(0, dtype).spread((*x.shape[:-1], 1)) for x in (q, k))
    q, k, v = (_in_rows(lowering, x, dtype) for x in (q, k, v))
    bias = _bias(lowering, masks[0], k.shape[-2], dtype) if masks else None
    return Operands(
        q, k, v, bias, broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3]), attrs["causal"], scale
    )


def _zeros(lowering: Lowering, index: int = 0) -> View:
    return lowering.copy(lowering.constant(0, lowering.types[index].dtype), lowering.output(index))


def _lower_attention(lowering: Lowering, *views: View, **attrs: Unpack[_Options]) -> View:
    if views[1].shape[-2] == 0:
        return _zeros(lowering)
    x, (dtype, shape) = _operands(lowering, views, attrs), lowering.types[0]
    full = (1,) * (3 - len(shape)) + shape
    # Joining the heads then needs no copy. Of three axes, the first may as well be a batch.
    y = lowering.empty(
        full, x.q.dtype, by_position(len(full)) if len(full) > 3 or x.q.order == (1, 0, 2) else None
    )
    if lowering.natural_order(full, [y]) is None:
        y = lowering.empty(full, y.dtype)
    attend(lowering, x, y, _UNDEFINED[attrs.get("undefined")])
    return converted(y.reshaped(shape), dtype)


def _gradient_shapes(g: Shape, y: Shape, *operands: Shape, **attrs: Unpack[_Options]) -> list[Shape]:
    expect_shape("a result", y, attention_shape(*operands, **attrs))
    expect_shape("a gradient", g, y)
    return [(*y[:-3], *x[-3:]) for x in operands[:3]]


def _lower_gradient(
    lowering: Lowering, g: View, y: View, *views: View, **attrs: Unpack[_Options]
) -> list[View]:
    if 0 in y.shape or views[1].shape[-2] == 0:
        return [_zeros(lowering, index) for index in range(3)]
    x = _operands(lowering, views, attrs)
    y, g = (_in_rows(lowering, view, x.q.dtype) for view in (y, g))
    found = differentiate(lowering, x, y, g, _UNDEFINED[attrs.get("undefined")])
    return [
        converted(view.restride(shape, view.strides[-len(shape) :]), dtype)
        for view, (dtype, shape) in zip(found, lowering.types, strict=True)
    ]


# It takes the gradient of attention's result, that result and the operands. It gives those of q, k and v.
add_op(
    Op(
        "attention_gradient",
        shape=_gradient_shapes,
        dtype=lambda g, y, *operands, **_: [floating(g, y, _attention_dtype(*operands))] * 3,
        lower=_lower_gradient,
        outputs=lambda **_: 3,
    )
)


def _mask_gradient(g: T, y: T, q: T, k: T, v: T, mask: T, attrs: _Options) -> T:
    """Return the gradient of all the scores. It is computed only if the mask is learned."""
    if (group := _heads(q.shape) // (_heads(k.shape) or 1)) != 1:
        k, v = (apply("repeat", x, repeats=group, axis=-3) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * _factor(attrs["scale"], q.shape[-1]) + mask
    if attrs["causal"]:
        queries, keys = scores.shape[-2:]
        scores = where(counting(q, keys) - keys <= counting(q, queries, 1) - queries, scores, -np.inf)
    weights = where(scores == -np.inf, 0, softmax(scores))
    return weights * (g @ v.swapaxes(-1, -2) - (g * y).sum(-1, keepdims=True))


def _attention_gradient(
    g: T, y: T, q: T, k: T, v: T, mask: T | None = None, **attrs: Unpack[_Options]
) -> tuple[T | None, ...]:
    for_mask = None if mask is None or mask.dtype == bool else _mask_gradient(g, y, q, k, v, mask, attrs)
    return (*apply("attention_gradient", g, y, q, k, v, mask, **attrs), for_mask)


@define(
    shape=attention_shape,
    dtype=_attention_dtype,
    reference=_attention_reference,
    lower=_lower_attention,
    gradient=_attention_gradient,
)
def attention(
    q: T | Plain,
    k: T | Plain,
    v: T | Plain,
    mask: T | Plain | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    name: str | None = None,
) -> T:
    """Return `softmax(q @ k.mT * scale + mask) @ v` for operands of shape (..., heads, length, size).

    Where `k` and `v` have fewer heads, each serves a run of consecutive heads of `q`. The mask broadcasts to
    (..., heads, queries, keys): one of bools is True where a query sees a key, and one of floats is added to
    the scores. With `causal`, the last query sees all keys, and each earlier one sees a key fewer. A query
    that sees no key gives zeros. `scale` defaults to `1 / sqrt(size)`.
    """
    return apply("attention", q, k, v, mask, causal=causal, scale=scale, name=name)
