"""What branches and loops share."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, Op, Value, value_of
from treadle.graph.evaluation import folded
from treadle.graph.expression import new_node
from treadle.graph.names import with_names_of
from treadle.graph.sizes import computed
from treadle.graph.types import PartialShape
from treadle.lowering import Lowering, View

MISFITS = ValueError, IndexError  # what typing raises for a body that does not fit the shapes


def check_one(what: str, value: Value) -> None:
    """Raise if a value surely does not have one element."""
    if value.shape is not None and any(size is not None and size != 1 for size in value.shape):
        raise ValueError(f"expected one element for {what}, got {value.type}")


def _is_true(array: np.ndarray) -> bool:
    return bool(array.item())


def truth_of(value: Value) -> bool | None:
    """Return whether a value of one element is not zero, if constants and sizes settle that."""
    data = folded(value).data
    if data is None or math.prod(value.shape) != 1:
        return None
    return bool(data) if isinstance(data, int | float) else computed(_is_true, data, low=0, high=1) == 1


def common_shape(first: PartialShape | None, second: PartialShape | None) -> PartialShape | None:
    """Return what is known of a shape that may be either of two."""
    if first is None or second is None or len(first) != len(second):
        return None
    sizes = tuple(None if a is None or b is None or a != b else a for a, b in zip(first, second, strict=True))
    has_same_names = getattr(first, "terms", ()) == getattr(second, "terms", None)
    return with_names_of(sizes, first) if has_same_names else sizes


def as_scalar(lowering: Lowering, view: View, dtype: DTypeLike) -> View:
    """Return a view of one element in a dtype."""
    return lowering.dense(view.restride((), ()), dtype=dtype)


def make(
    op: Op,
    leading: Sequence[Expression],
    captured: Sequence[Value],
    outside: Mapping[Value, Value] | None,
    attrs: Mapping[str, object],
    name: str | None,
) -> list[Expression]:
    """Make a node with bodies, and return its results."""
    inputs = [*map(value_of, leading), *[(outside or {}).get(value, value) for value in captured]]
    return [type(leading[0])([value]) for value in new_node(op, inputs, attrs, name).outputs]
