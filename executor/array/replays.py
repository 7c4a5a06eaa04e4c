"""Tiny ops on layouts that come again, whose programs the compiled methods replay without Python."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.graph import Op, Tensor, get

from . import compiled
from .eager import REFUSED, lower_op
from .numpy_tasks import Ordered

_KINDS, _LAYOUTS = 128, 16  # of op that are remembered, and for each of those

# Each operand's dtype, rank, shape and strides give the words of a `Replay` and what those point into; or
# None if there is no such, or False if they have come only once.
Table = dict[tuple[object, ...], Any]


@functools.lru_cache(_KINDS)
def _table(op: Op, attrs: str) -> Table:
    return {}


def replayed(
    op: Op, operands: Sequence[Ordered], attrs: Mapping[str, Any], table: Table | None = None
) -> Any:
    """Return the result of a pure op, or NotImplemented for the general way. With no axes, it is a scalar."""
    table = _table(op, repr(attrs)) if table is None else table
    if (result := compiled.replay(table, tuple(operands))) is not None:
        return result
    arrays = [x._data for x in operands]
    key = tuple([part for x in arrays for part in (x.dtype, x.ndim, *x.shape, *x.strides)])
    if key not in table and len(table) >= _LAYOUTS:
        table.clear()
    try:
        table[key] = key in table and lower_op(op, attrs, arrays).as_replay()
    except REFUSED:
        table[key] = None
    return NotImplemented


class _Probe(Tensor):
    """Finds out which attributes an op's function makes of its arguments."""

    _precedence = 1

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        return op, attrs, _table(op, repr(attrs))


@functools.lru_cache(_KINDS, typed=True)
def _reduction(name: str, keepdims: bool, is_tuple: bool, *axes: int) -> tuple[Op, Mapping[str, Any], Table]:
    return get(name).function(_Probe(), axis=axes if is_tuple else axes[0], keepdims=keepdims)  # type: ignore[misc, call-arg]


def reduced(x: Ordered, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """As `replayed`, for a call of a reduction that has no more than an axis and `keepdims`."""
    axis, keepdims = args[0] if args else kwargs.get("axis"), kwargs.get("keepdims", False)
    if len(args) + len(kwargs) != (bool(args) or "axis" in kwargs) + ("keepdims" in kwargs):
        return NotImplemented
    axes = axis if type(axis) is tuple else (axis,)
    if type(keepdims) is not bool or not (axis is None or {int}.issuperset(map(type, axes))):
        return NotImplemented
    op, attrs, table = _reduction(name, keepdims, axes is axis, *axes)
    return replayed(op, (x,), attrs, table)
