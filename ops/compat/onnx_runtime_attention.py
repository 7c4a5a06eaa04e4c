"""ONNX Runtime's attention operators, with their masks and caches. At bind they become `attention`.

Each takes its optional operands last, in the order in which its attribute `given` names them.
"""

import math
from collections.abc import Sequence

import numpy as np

from treadle.graph import T, apply, constant_like
from treadle.graph.checks import expect_rank, expect_shape, integer, working

from ..composite import composite, full
from ..elementwise import tanh, where
from ..nn.attention import attention
from ..nn.row_norms import softmax
from ..shapes import broadcast_to, concatenate, repeat, stack
from .onnx_positions import as_heads, joined_heads, positions_from, rotary_at
from .scatter import write_runs


def _named(operands: Sequence[T], given: tuple[str, ...], known: str) -> dict[str, T]:
    if len(operands) != len(given) or not set(given) <= set(known.split()):
        raise ValueError(f"expected names among {known} for {len(operands)} optional operands, got {given}")
    return dict(zip(given, operands, strict=True))


def _check_floats(q: T, operands: dict[str, T]) -> None:
    for name, x in {"query": q, **operands}.items():
        if name not in ("mask", "positions") and (x.dtype != q.dtype or x.dtype.kind != "f"):
            raise TypeError(
                f"expected floats of one dtype, got {q.dtype} for the query and {x.dtype} for {name}"
            )


def _pair(optional: dict[str, T], first: str, second: str) -> list[T]:
    """Return two operands that belong together, or none."""
    if (first in optional) != (second in optional):
        raise ValueError(f"expected both {first} and {second} or neither")
    return [optional[first], optional[second]] if first in optional else []


def _as_bias(is_seen: T, hidden: float, like: T) -> T:
    """Return what a mask adds to the scores. All layers then share it, where each would convert bools."""
    zero, other = (constant_like(like, np.asarray(number, working(like.dtype))) for number in (0, hidden))
    return where(is_seen, zero, other)


def _seen_keys(mask: T, batch: int, count: int) -> T:
    """Return which of `count` keys a padding mask lets through, on the four axes of the scores."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch):
        raise ValueError(
            f"expected a mask of 2 or 3 axes, or the ends and perhaps the starts of {batch} sequences; "
            f"got shape {mask.shape}"
        )
    keys, bounds = positions_from(mask, 0, count), mask[:, None, None, None]
    return keys < bounds if mask.shape[0] == batch else (keys < bounds[:batch]) & (keys >= bounds[batch:])


@composite(dtype=lambda q, *_, **attrs: [q] * 4, outputs=lambda **_: 4)
def multi_head_attention(
    q: T, k: T, v: T, *more: T, given: tuple[str, ...], heads: int, causal: bool, scale: float | None,
    hidden: float,
) -> list[T]:  # fmt: skip
    """Return the result, the keys and the values with the past in front, and those two stacked.

    `k` and `v` may come cut into heads, and then get no `bias`. The `mask` adds `hidden` to what it hides.
    """
    optional = _named(more, given, "bias mask attention_bias past past_key past_value")
    _check_floats(q, {"key": k, "value": v, **optional})
    if (bias := optional.get("bias")) is not None:
        expect_rank("the query", q.shape, 3)
        size = q.shape[2]
        expect_shape("a bias", bias.shape, (2 * size + (v.shape[2] if v.ndim == 3 else size),))
        q = q + bias[:size]
        if k.ndim == 3:
            k, v = k + bias[size : 2 * size], v + bias[2 * size :]
    q = as_heads(q, heads, "the query")
    if k.ndim != 4:
        k, v = as_heads(k, heads, "the key"), as_heads(v, heads, "the value")
    expect_shape("keys", k.shape, (*q.shape[:2], k.shape[2], q.shape[3]))
    if causal and k.shape[2] != q.shape[2] and q.shape[2] > 1:
        raise ValueError(f"expected a new key for each of {q.shape[2]} causal queries, got {k.shape[2]}")
    if pasts := _pair(optional, "past_key", "past_value"):
        k, v = concatenate([pasts[0], k], 2), concatenate([pasts[1], v], 2)
    # Values of another size than the keys have no stacked form.
    both = stack([k, v]) if k.shape[-1] == v.shape[-1] or "past" in optional else full(k, (0,), 0)
    if "past" in optional:
        both = concatenate([optional["past"], both], 3)
        k, v = both[0], both[1]
    terms = [optional["attention_bias"]] if "attention_bias" in optional else []
    if "mask" in optional:
        terms.append(_as_bias(_seen_keys(optional["mask"], q.shape[0], k.shape[2]), hidden, q))
    mask = sum(terms[1:], terms[0]) if terms else None
    return [joined_heads(attention(q, k, v, mask, causal, scale)), k, v, both]


def _written_out(q: T, k: T, v: T, mask: T, sinks: T | None, scale: float | None, softcap: float) -> T:
    """Attention whose scores are capped, or share their softmax with a sink for each head."""
    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    q, k, v = (x.astype(working(dtype), copy=False) for x in (q, repeat(k, group, 1), repeat(v, group, 1)))
    scores = q @ k.swapaxes(2, 3) * (1 / math.sqrt(q.shape[3] or 1) if scale is None else scale)
    scores = (tanh(scores / softcap) * softcap if softcap > 0 else scores) + mask
    if sinks is None:
        return (softmax(scores) @ v).astype(dtype, copy=False)
    expect_shape("head_sink", sinks.shape, q.shape[1:2])
    scores = concatenate([scores, broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], 3)
    return (softmax(scores)[..., :-1] @ v).astype(dtype, copy=False)


def _stored(past: T, new: T, starts: T, total: int) -> T:
    """Return a cache with room for `total` positions, and `new` written into it from each item's start."""
    batch, heads, room, size = past.shape
    if room < total:
        past = concatenate([past, full(past, (batch, heads, total - room, size), 0)], 2)
    return write_runs(past, new, starts, axis=2, wrap=False)


@composite(dtype=lambda q, *_, **attrs: [q] * 3, outputs=lambda **_: 3)
def group_query_attention(
    q: T, lasts: T, *more: T, given: tuple[str, ...], total: int | tuple[int], heads: int, shared_heads: int,
    causal: bool, scale: float | None, softcap: float, window: int, interleaved: bool,
) -> list[T]:  # fmt: skip
    """Return the result and the two caches. Without a `key` and a `value`, `q` holds all three.

    `lasts` has the position of each sequence's last token, and `total` is the length of the longest. If all
    those tokens are new, shorter sequences are padded at the end. Otherwise each has a past of its own
    length. A query sees the last `window` keys up to its own, if that is positive.
    """
    optional = _named(more, given, "key value past_key past_value cos sin positions attention_bias sinks")
    _check_floats(q, optional)
    if integer(heads, "num_heads", 1) % integer(shared_heads, "kv_num_heads", 1):
        raise ValueError(
            f"expected num_heads to be a multiple of kv_num_heads, got {heads} and {shared_heads}"
        )
    if _pair(optional, "key", "value"):
        k, v = (as_heads(optional[name], shared_heads, f"the {name}") for name in ("key", "value"))
        q = as_heads(q, heads, "the query")
    else:
        packed = as_heads(q, heads + 2 * shared_heads, "the packed query, key and value")
        q, k, v = packed[:, :heads], packed[:, heads:-shared_heads], packed[:, -shared_heads:]
    batch, _, length, size = q.shape
    pasts = _pair(optional, "past_key", "past_value")
    for past in pasts:
        expect_rank("a cache", past.shape, 4)
    # The model builder leaves the size of a head open, so a stream cannot know it for the empty cache.
    if all(past.shape[2] == 0 for past in pasts):
        pasts = []
    for past in pasts:
        expect_shape("a cache", past.shape, (batch, shared_heads, pasts[0].shape[2], size))
    for x in (k, v):
        expect_shape("the new keys and values", x.shape, (batch, shared_heads, length, size))
    room = pasts[0].shape[2] if pasts else 0
    total = integer(total[0] if isinstance(total, tuple) and len(total) == 1 else total, "the total length")
    if not length <= total <= room + length:
        raise ValueError(f"expected a total length from {length} to {room + length}, got {total}")

    # The one sequence of a batch is the longest, so its new tokens go right after a full cache. That makes
    # the next cache a concatenation, which a stream appends in place.
    is_prompt = total == length
    appends = room + length == total and (is_prompt or batch == 1)
    low = 0 if is_prompt else total - 1 if appends else length - 1
    lasts = apply("bounded", lasts.reshape(batch, 1), low=low, high=total - 1, what="seqlens_k")
    places = (
        positions_from(q, 0, length)[None] if is_prompt else lasts + positions_from(q, 1 - length, length)
    )
    if tables := _pair(optional, "cos", "sin"):
        positions = optional.get("positions", places)
        if is_prompt and "positions" in optional:
            positions = positions.ravel()[:1]
        options = {"heads": 0, "features": 2 * tables[0].shape[-1], "interleaved": interleaved}
        q, k = (rotary_at(x, tables[0], tables[1], positions, **options) for x in (q, k))
    if pasts:
        starts = broadcast_to(places[:, 0], (batch,))
        k, v = (
            concatenate([past, new], 2) if appends else _stored(past, new, starts, total)
            for past, new in zip(pasts, (k, v), strict=True)
        )

    is_fused = softcap <= 0 and "sinks" not in optional
    is_aligned = causal and is_fused and (is_prompt or appends)  # as `attention` aligns its causal mask
    keys, own = positions_from(q, 0, total), places[:, None, :, None]
    is_seen = keys <= lasts[:, None, None]
    if causal and not is_aligned:
        is_seen = is_seen & (keys <= own)
    if window > 0:
        is_seen = is_seen & (keys > own - window)
    mask = _as_bias(is_seen, -math.inf, q)
    if "attention_bias" in optional:
        mask = mask + optional["attention_bias"]
    filled = [x if appends else x[:, :, :total] for x in (k, v)]
    if is_fused:
        y = attention(q, filled[0], filled[1], mask, is_aligned, scale)
    else:
        y = _written_out(q, filled[0], filled[1], mask, optional.get("sinks"), scale, softcap)
    return [joined_heads(y), k, v]
