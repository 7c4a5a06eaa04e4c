"""Recognising layers that exporters spell out in arithmetic, so that each runs as one op.

The translations of Add, Sub, Mul and Where pass their results through these. So the layers are there under
every backend and in training, but shapes, and even ranks, may still be unknown.
"""

from collections.abc import Iterator

import numpy as np

from treadle.graph import Expression, Value, apply, op_of
from treadle.graph.patterns import Match, Pattern, anything, number, op
from treadle.graph.substitution import Substitution
from treadle.ops import functions as f
from treadle.ops.nn.spellings import ERF_GELU, layer_norm_spellings, softmax_spellings

from ..expressions import cast, typed


def _reduction(name: str, operand: Pattern, **_: object) -> Pattern:
    """Match a reduction as the reader makes it, if it keeps its axes and the file fixes them.

    All the reductions of a match must list the same axes, which get the name "axes".
    """
    op, key, attrs = name, "axis", dict[str, object](dtype=None)
    if name == "max":
        op, key, attrs = "reduce_axes", "axes", {"op": "max", "none_is_all": True}

    def search(value: Value, match: Match) -> Iterator[Match]:
        if (node := value.node) is None or node.op != op:
            return
        axes = node.attrs.get(key)
        if axes and isinstance(axes, tuple) and node.attrs == {key: axes, "keepdims": True, **attrs}:
            for found in match.taking(node).naming("axes", axes):
                yield from operand(node.inputs[0], found)

    return search


def _has_scalar_numbers(match: Match, result: Value) -> bool:
    """Whether the match is of floats, and none of its constants of one element adds axes to the result."""
    constants = [value for node in match.nodes for value in node.inputs if value.data is not None]
    return result.dtype.kind == "f" and all(v.shape == () or v.data.size != 1 for v in constants)


def _is_layer_norm(match: Match, result: Value) -> bool:
    """Whether the last axis is normalised, and gamma and beta are vectors that are not broadcast along it."""
    x, gamma, beta = (match.names[key].shape for key in ("x", "gamma", "beta"))
    vectors = gamma == beta and gamma is not None and len(gamma) == 1 and (gamma[0] or 0) > 1
    last_axis = match.names["axes"] == (-1,) and not (x and x[-1] == 1)
    return vectors and last_axis and match.names.get("eps", -1) >= 0 and _has_scalar_numbers(match, result)


def _layer_norm(x: Expression, gamma: Expression, beta: Expression, eps: float, **_: object) -> Expression:
    op = "layer_norm" if x.shape and x.shape[-1] is not None else "broadcast_layer_norm"
    return typed(apply(op, x, gamma, beta, eps=eps), x.dtype)


def precise_log_softmax(x: Expression, axis: int | tuple[int, ...]) -> Expression:
    """ONNX asks for the likeliest class's value to full relative precision, however close to 0 it is."""
    wide = cast(x, np.promote_types(x.dtype, np.float32))
    shifted = wide - apply("reduce_axes", wide, op="max", axes=axis, keepdims=True, none_is_all=True)
    # The sum of exponentials, less the 1 of a maximum, is taken without ever adding that 1.
    others = f.where(shifted < 0, f.exp(shifted), 0).sum(axis=axis, keepdims=True)
    ties = (shifted == 0).astype(wide.dtype).sum(axis=axis, keepdims=True) - 1
    return cast(typed(shifted - f.log1p(others + ties), wide.dtype), x.dtype)


def _angle_spelling() -> Pattern:
    """Match `arctan2(y, x)` as PyTorch exports it."""
    x, y = anything("x"), anything("y")
    slope = op("arctan", op("divide", y, x))
    turned = op(
        "where",
        op("greater", y, number(0)),
        op("add", slope, number(np.pi)),
        op("subtract", slope, number(np.pi)),
    )
    return op("where", op("less", x, number(0)), turned, slope)


def _is_phase(match: Match, result: Value) -> bool:
    """Whether the angle is of a Fourier transform.

    The spelling gives NaN at the origin, and -pi on the negative axis. Elsewhere that must stay. Here only
    rounding decides whether a part is exactly zero, and ours is where other runtimes' are merely tiny.
    """

    def is_transformed(value: Value) -> bool:
        while value.node is not None and (op_of(value.node).view or value.node.op == "take"):
            value = value.node.inputs[0]
        return value.node is not None and value.node.op == "fourier"

    return all(map(is_transformed, match.operands)) and _has_scalar_numbers(match, result)


as_phase = Substitution(_angle_spelling(), lambda y, x, name: f.arctan2(y, x), _is_phase)
as_gelu = Substitution(ERF_GELU.usual, f.gelu, _has_scalar_numbers)
as_layer_norm = Substitution(layer_norm_spellings(_reduction).usual, _layer_norm, _is_layer_norm)
as_log_softmax = Substitution(
    softmax_spellings(_reduction)[1].usual,
    lambda x, axes, name: precise_log_softmax(x, axes),
    _has_scalar_numbers,
)
