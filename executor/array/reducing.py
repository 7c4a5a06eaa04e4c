"""A small reduction of a layout that comes again, which the compiled methods replay without Python."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.graph import Op, Tensor, get

from . import compiled
from .eager import REFUSED, lower_op
from .numpy_tasks import Ordered

_KINDS, _LAYOUTS = 64, 32  # of reduction that are remembered, and for each of those


class _Probe(Tensor):
    """Finds out which attributes an op's function makes of its arguments."""

    _precedence = 1

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        return op, attrs


@functools.lru_cache(_KINDS, typed=True)
def _replays(name: str, keepdims: bool, *axis: int) -> dict[tuple[object, ...], Any]:
    """Return a reduction's table. An array's dtype, shape and strides give the words of a `Replay` and its
    frame, or None if there is none, or False if they have come only once.
    """
    return {}


def reduced(x: Ordered, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return a reduction with no more than an axis and `keepdims`, or NotImplemented for the general way."""
    axis, keepdims = args[0] if args else kwargs.get("axis"), kwargs.get("keepdims", False)
    if len(args) + len(kwargs) != (bool(args) or "axis" in kwargs) + ("keepdims" in kwargs):
        return NotImplemented
    try:
        table = _replays(name, keepdims, *(("tuple", *axis) if type(axis) is tuple else (axis,)))
    except TypeError:  # they have no hash
        return NotImplemented
    if (result := compiled.reduce(table, x)) is not None:
        return result
    data = x._data
    key = data.dtype, *data.shape, *data.strides
    if key not in table and len(table) >= _LAYOUTS:
        table.clear()
    table[key] = key in table and _replay(name, axis, keepdims, data)
    return NotImplemented


def _replay(name: str, axis: object, keepdims: bool, data: np.ndarray) -> object:
    try:
        op, attrs = get(name).function(_Probe(), axis=axis, keepdims=keepdims)  # type: ignore[misc, call-arg]
        return lower_op(op, attrs, [data]).as_replay()
    except REFUSED:
        return None
