"""Scaled dot-product attention."""

import math

import numpy as np

from treadle.graph import Plain, Shape, T, apply, define
from treadle.graph.checks import broadcast, floating

from ..composite import counting
from ..elementwise import where
from .row_norms import softmax

__all__ = ["attention"]


def _heads(x: Shape) -> int:
    return x[-3] if len(x) > 2 else 1


def scores_shape(q: Shape, k: Shape, v: Shape) -> Shape:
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


def _attention_shape(
    q: Shape, k: Shape, v: Shape, mask: Shape = (), *, causal: bool, scale: float | None
) -> Shape:
    scores = scores_shape(q, k, v)
    if causal not in (False, True):
        raise TypeError(f"expected True or False for causal, got {causal!r}")
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"expected a number or None for the scale, got {scale!r}")
    pairs = zip(reversed(mask), reversed(scores), strict=False)
    if len(mask) > len(scores) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(f"expected a mask that broadcasts to the scores' shape {scores}, got {mask}")
    return (*scores[:-1], v[-1])


def _attention_dtype(q: np.dtype, k: np.dtype, v: np.dtype, *mask: np.dtype, **_: object) -> np.dtype:
    if mask and mask[0].kind not in "bf":
        raise TypeError(f"expected a mask of bools, or of floats to add to the scores, got {mask[0]}")
    return floating(q, k, v)


def factor_of(scale: float | None, depth: int) -> float:
    """Return what the products of queries and keys are multiplied by."""
    return 1 / math.sqrt(depth or 1) if scale is None else float(scale)


def _attention_reference(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    causal: bool,
    scale: float | None,
) -> np.ndarray:
    if q.ndim > 2:
        k, v = (np.repeat(x, q.shape[-3] // (x.shape[-3] or 1), -3) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * factor_of(scale, q.shape[-1])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, bool), scores, -np.inf)
    peak = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    return weights / np.where(peak == -np.inf, 1, weights.sum(-1, keepdims=True)) @ v


def _attention_gradient(
    g: T, y: T, q: T, k: T, v: T, mask: T | None = None, *, causal: bool, scale: float | None
) -> tuple[T, T, T, T]:
    group, factor = _heads(q.shape) // (_heads(k.shape) or 1), factor_of(scale, q.shape[-1])
    keys, values = (apply("repeat", x, repeats=group, axis=-3) if group != 1 else x for x in (k, v))
    scores = q @ keys.swapaxes(-1, -2) * factor
    if mask is not None:
        scores = where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        rows, columns = scores.shape[-2:]
        scores = where(counting(q, columns) - columns <= counting(q, rows, 1) - rows, scores, -np.inf)
    weights = where(scores == -np.inf, 0, softmax(scores))
    for_scores = weights * (g @ values.swapaxes(-1, -2) - (g * y).sum(-1, keepdims=True))
    for_k, for_v = for_scores.swapaxes(-1, -2) @ q * factor, weights.swapaxes(-1, -2) @ g
    if group != 1:
        shape = (*g.shape[:-3], k.shape[-3], group)
        for_k, for_v = (x.reshape(*shape, *x.shape[-2:]).sum(-3) for x in (for_k, for_v))
    return for_scores @ keys * factor, for_k, for_v, for_scores


@define(
    shape=_attention_shape,
    dtype=_attention_dtype,
    reference=_attention_reference,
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
