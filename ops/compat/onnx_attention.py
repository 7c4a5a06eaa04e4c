"""ONNX's Attention, in terms of `attention`."""

import functools

import numpy as np

from treadle.graph import T
from treadle.graph.checks import expect_rank, floating, integer, promoted

from ..composite import composite, counting
from ..elementwise import logical_and, where
from ..indexing import pad
from ..nn.attention import attention
from ..shapes import concatenate
from .onnx_positions import as_heads, joined_heads


def _with_heads(x: T, heads: int | None, what: str) -> T:
    if x.ndim != 3:
        expect_rank(what, x.shape, 4)
        return x
    count = integer(heads, f"the number of heads of {what}, which has three axes", 1)
    return as_heads(x, count, what)


def _dtypes(
    q: np.dtype, k: np.dtype, v: np.dtype, *others: np.dtype, has_past: bool, **_: object
) -> list[np.dtype]:
    if has_past:
        k, v = promoted(k, others[0]), promoted(v, others[1])
    floating(q, k, v)
    return [q, k, v]


@composite(dtype=_dtypes, outputs=lambda **_: 3)
def onnx_attention(
    q: T,
    k: T,
    v: T,
    *others: T,
    has_past: bool,
    has_lengths: bool,
    heads: tuple[int | None, int | None],
    causal: bool,
    scale: float | None,
    window: tuple[int, int],
    pads_mask: bool,
) -> tuple[T, T, T]:
    """Return the result, and all the keys and values.

    Args:
        others: The past keys and values if it `has_past`, each item's number of keys if it `has_lengths`, and
            then any mask.
        heads: How many q has, and k and v, which matters if they come joined.
        window: How many keys before and after its own position a query sees, or -1 for all.
        pads_mask: Whether the keys that lie past the mask's end are hidden.
    """
    is_joined, rest = q.ndim == 3, list(others)
    q, k, v = _with_heads(q, heads[0], "Q"), _with_heads(k, heads[1], "K"), _with_heads(v, heads[1], "V")
    start: T | int = 0  # the position of the first query among the keys
    if has_past:
        expect_rank("past_key", rest[0].shape, 4)
        start = rest[0].shape[2]
        k, v = concatenate([rest.pop(0), k], 2), concatenate([rest.pop(0), v], 2)
    queries, keys, conditions = q.shape[2], k.shape[2], list[T]()
    if has_lengths:
        lengths = rest.pop(0).reshape(-1, 1, 1, 1)
        start = lengths - queries
        conditions.append(counting(q, keys) < lengths)
    ends_at_last_key = causal and not has_lengths and keys - queries == start
    before, after = window[0], 0 if causal else window[1]
    if before >= 0:
        conditions.append(counting(q, keys) >= counting(q, queries, 1) + start - before)
    if after >= 0 and not ends_at_last_key:
        conditions.append(counting(q, keys) <= counting(q, queries, 1) + start + after)

    mask = rest.pop() if rest else None
    if mask is not None and mask.dtype.kind not in "bf":
        mask = mask.astype(q.dtype)
    if mask is not None and pads_mask and mask.ndim and mask.shape[-1] < keys:
        widths = (*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1]))
        mask = pad(mask, widths, constant_values=False if mask.dtype == bool else -np.inf)
    if conditions:
        seen = functools.reduce(logical_and, conditions)
        mask = seen if mask is None else seen & mask if mask.dtype == bool else where(seen, mask, -np.inf)

    y = attention(q, k, v, mask, bool(ends_at_last_key), scale).astype(q.dtype, copy=False)
    return joined_heads(y) if is_joined else y, k, v
