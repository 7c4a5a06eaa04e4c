"""A small reduction that has been made before, without the several layers that found its program."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import BUSY, at_once
from treadle.graph import Op, Shape, Tensor, get
from treadle.kernels import Target, target

from .eager import KEPT, REFUSED, SizedOp, lower_op
from .fusion.reductions import LEAST
from .numpy_tasks import Ordered

_AXES = frozenset([int, type(None), tuple])


class _Probe(Tensor):
    """Finds out which attributes an op's function makes of its arguments."""

    _precedence = 1

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        return op, attrs


@functools.lru_cache(KEPT)
def _lowered(
    name: str, axis: Any, keepdims: bool, dtype: np.dtype, shape: Shape, strides: Shape, unit: Target
) -> list[SizedOp | None]:
    """Return the place for the program of a reduction."""
    return []


def reduced(x: Ordered, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return a reduction with no more than an axis and `keepdims`, or NotImplemented for the general way."""
    axis, keepdims = args[0] if args else kwargs.get("axis"), kwargs.get("keepdims", False)
    if len(args) + len(kwargs) != (bool(args) or "axis" in kwargs) + ("keepdims" in kwargs):
        return NotImplemented
    if type(axis) not in _AXES or type(keepdims) is not bool or (x._memory is None and x.size >= LEAST):
        return NotImplemented
    data = x._data
    if (
        (type(axis) is tuple and {*map(type, axis)} != {int})
        or data.dtype.kind == "c"
        or not data.flags.aligned
    ):
        return NotImplemented
    if not (place := _lowered(name, axis, keepdims, data.dtype, data.shape, data.strides, target())):
        try:
            lowered = lower_op(*get(name).function(_Probe(), axis=axis, keepdims=keepdims), [data])  # type: ignore[misc, call-arg]
        except REFUSED:
            return NotImplemented
        place.append(lowered if lowered.is_tiny else None)
    if (sized := place[0]) is None:
        return NotImplemented
    result = at_once(sized.run, (engines.get(), data), (x._variable,), None)
    if result is BUSY:
        return NotImplemented
    array = x._of_memory(result, None)
    array._is_scalar = not result.shape
    return array
