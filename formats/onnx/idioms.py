"""Recognising layers that exporters spell out in arithmetic, so that each runs as one op.

The translations of Add, Sub and Mul pass their results through these. So the layers are there under every
backend and in training, but shapes, and even ranks, may still be unknown.
"""

from collections.abc import Iterator

import numpy as np

from treadle.graph import Expression, Value, apply
from treadle.graph.patterns import Match, Pattern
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


as_gelu = Substitution(ERF_GELU.usual, f.gelu, _has_scalar_numbers)
as_layer_norm = Substitution(layer_norm_spellings(_reduction).usual, _layer_norm, _is_layer_norm)
as_log_softmax = Substitution(
    softmax_spellings(_reduction)[1].usual,
    lambda x, axes, name: precise_log_softmax(x, axes),
    _has_scalar_numbers,
)
