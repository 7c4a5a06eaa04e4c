"""Defining an op by its NumPy reference, which runs wherever the op has no kernel."""

from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from treadle.graph import Op, Shape, add_op
from treadle.graph.checks import floating
from treadle.graph.op import Rule

from ..composite import F


def in_numpy(
    shape: Rule[Shape],
    dtype: Callable[..., DTypeLike] = floating,
    outputs: int | None = None,
    lower: Callable[..., Any] | None = None,
    gradient: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Define an op from the decorated reference. Several `outputs` all have the one dtype."""

    def decorate(reference: F) -> F:
        op = Op(reference.__name__, shape, dtype, reference, lower, gradient=gradient)
        if outputs:
            op.dtype, op.outputs = lambda *dtypes, **_: [dtype(*dtypes)] * outputs, lambda **_: outputs
        add_op(op)
        return reference

    return decorate
