"""The op that updates an auxiliary state in place."""

import numpy as np

from treadle.graph import Shape, T, apply, define
from treadle.graph.checks import expect_shape
from treadle.lowering import Lowering, View


def _assign_shape(state: Shape, value: Shape) -> Shape:
    expect_shape("a value", value, state)
    return value


def _assign(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    np.copyto(state, value)
    return value


def _lower_assign(lowering: Lowering, state: View, value: View) -> View:
    lowering.copy(value, state)
    return value


@define(
    shape=_assign_shape,
    dtype=lambda state, value: value,
    reference=_assign,
    lower=_lower_assign,
    mutates=(0,),
)
def assign(state: T, value: T) -> T:
    """Overwrite a variable with `value`, and return `value`."""
    return apply("assign", state, value)
