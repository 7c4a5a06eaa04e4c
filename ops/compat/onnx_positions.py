"""Positions in a sequence, as ONNX and ONNX Runtime give them: checking them, and rotating by them."""

import functools

import numpy as np

from treadle.graph import Op, T, add_op
from treadle.graph.checks import expect_rank, floating, integer
from treadle.graph.sizes import current
from treadle.kernels import Kernel
from treadle.kernels.arguments.selection import Bounded
from treadle.lowering import Lowering, View

from ..composite import composite, full
from ..indexing import as_int64, take
from ..nn.rotary import rotary
from .onnx_tensors import range_like


def _bounded_dtype(x: np.dtype, **_: object) -> np.dtype:
    if x.kind not in "iu":
        raise TypeError(f"expected integers, got {x}")
    return np.dtype(np.int64)


def _bounded_reference(x: np.ndarray, low: int, high: int, what: str) -> np.ndarray:
    low, high = current((low, high))
    wrong = x[(x < low) | (x > high)]
    if wrong.size:
        expected = low if low == high else f"from {low} to {high}"
        raise ValueError(f"expected {what} to be {expected}, got {wrong.flat[0]}")
    return x.astype(np.int64)


def _lower_bounded(lowering: Lowering, x: View, low: int, high: int, what: str) -> View:
    low, high, y = integer(low, "low"), integer(high, "high"), lowering.output()
    args = Bounded(x=as_int64(lowering, x), y=y, count=x.size, low=low, high=high)
    explain = functools.partial(_bounded_reference, low=low, high=high, what=what)
    lowering.step(Kernel("selection", "bounded"), args, [y], cost=x.size, explain=explain, about=[x])
    return y


# Integers as int64. If one is below `low` or above `high`, the run fails with an error that calls it `what`.
add_op(Op("bounded", dtype=_bounded_dtype, reference=_bounded_reference, lower=_lower_bounded))


def positions_from(like: T, start: int, count: int) -> T:
    """Return `count` consecutive int64. A step makes them, so a new length costs no call of NumPy."""
    return range_like(full(like, (), 0, np.int64), start, start + count, 1)


def as_heads(x: T, heads: int, what: str) -> T:
    """View (batch, length, features) as (batch, heads, length, size)."""
    expect_rank(what, x.shape, 3)
    size, left = divmod(x.shape[2], integer(heads, "the number of heads", 1))
    if left != 0:
        raise ValueError(f"expected the {x.shape[2]} features of {what} to divide into {heads} heads")
    return x.reshape(*x.shape[:2], heads, size).swapaxes(1, 2)


def joined_heads(x: T) -> T:
    """The inverse of `as_heads`."""
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


@composite(dtype=lambda x, cos, sin, *positions, **_: floating(x, cos, sin), expects={3: "int64"})
def rotary_at(
    x: T, cos: T, sin: T, positions: T | None = None, *, heads: int, features: int, interleaved: bool
) -> T:
    """Turn the first `features` of each head, or all if that is 0.

    `x` is (batch, heads, length, size) or (batch, length, features); of the latter, 0 `heads` means heads
    that the tables just cover. The tables have a row for each position, and `positions` is (batch, length)
    or just the first. Without any, the tables are (batch, length, pairs).
    """
    for name, table in (("the cosines", cos), ("the sines", sin)):
        expect_rank(name, table.shape, 3 if positions is None else 2)
    turned = 2 * cos.shape[-1]
    if x.ndim == 3 and heads == 0 and features == 0 and turned != 0:
        heads = x.shape[2] // turned
    split = x if x.ndim == 4 else as_heads(x, heads, "the input")
    if turned != (features or split.shape[3]):
        raise ValueError(
            f"expected angles for {features or split.shape[3]} features, got {turned // 2} pairs"
        )
    if turned > split.shape[3]:
        raise ValueError(f"expected to turn at most the {split.shape[3]} features of a head, got {turned}")
    if positions is not None:
        if positions.ndim < 2:
            positions = positions.reshape(1, 1) + positions_from(x, 0, split.shape[2])
        expect_rank("positions", positions.shape, 2)
        cos, sin = take(cos, positions, 0), take(sin, positions, 0)
    y = rotary(split, cos[:, None], sin[:, None], interleaved)
    return y if x.ndim == 4 else joined_heads(y)
