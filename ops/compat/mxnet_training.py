"""MXNet's operators whose backward pass is not the derivative of what they predict.

In prediction each is a view or an ordinary elementwise op. It is a node of its own so that a saved model
still trains as it does in MXNet.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from treadle.graph import Expression, LossGradient, Op, Shape, T, add_op, apply, constant_like, get, value_of
from treadle.graph.checks import expect_among, floating, some_axes, working
from treadle.graph.sizes import from_sizes

from .. import functions as f
from ..elementwise import lower_elementwise
from ..nn.dropout import draws


def _add_view(name: str, check: Callable[..., object], **rules: Any) -> None:
    """Define an op that passes its operand on. `check` takes the attributes, and raises on wrong ones."""

    def shape(x: Shape, **attrs: object) -> Shape:
        check(**attrs)
        return x

    add_op(Op(name, shape, reference=lambda x, **_: x, lower=lambda lowering, x, **_: x, view=True, **rules))


def _add_variant(name: str, of: str, **rules: Any) -> None:
    """Define an op that computes and fuses as the elementwise op `of` does, but for the given rules."""
    lower = functools.partial(lower_elementwise, name)
    rules.setdefault("reference", lambda a, b, *rest: get(of).reference(a, b, *rest))  # type: ignore[misc]
    add_op(dataclasses.replace(get(of), name=name, lower=lower, function=None, **rules))


# Losses. Each starts a gradient of its own, and ignores the one that reaches it.


def _check_loss(scale: float, normalization: str, threshold: float) -> None:
    expect_among("the normalization", normalization, ("null", "batch", "valid"))


def _loss(g: T, y: T, x: T, scale: float, normalization: str, threshold: float) -> T:
    """The same for every element: `scale`, over the batch's size or the number of those above `threshold`."""
    dtype = working(x.dtype)
    batch = math.prod(x.shape[:1]) if normalization == "batch" else 1
    count = constant_like(x, from_sizes(np.asarray, (), batch, dtype))
    if normalization == "valid":
        count = (x > float(threshold)).sum().astype(dtype)
    return f.broadcast_to(float(scale) / f.maximum(count, 1), x.shape)


def _needs_dropped(g: T, y: T, x: T, operator: str, needs: str) -> NoReturn:
    raise ValueError(
        f"MXNet's {operator} takes its gradient from its {needs}, which loading drops. To train, put a loss "
        "on the result before it, which is among symbol.get_internals()"
    )


_add_view("mx_make_loss", _check_loss, gradient=LossGradient(_loss))
_add_view("mx_prediction_only", lambda operator, needs: None, gradient=LossGradient(_needs_dropped))


# Gradients that are scaled, or that pass through a step.

_add_view(
    "mx_scale_gradient", lambda factor: float(factor), gradient=lambda g, y, x, factor: g * float(factor)
)

# The value of the second operand, with its gradient sent to the first.
_add_variant(
    "mx_straight_through",
    "add",
    reference=lambda x, value: np.broadcast_arrays(x, value)[1].astype(np.result_type(x, value)),
    scalar=lambda dtype: "b",
    gradient=lambda g, y, x, value: (g, None),
)


# Ties in a maximum or minimum. Treadle's own ops share the gradient among them, and MXNet's do not.


def _first_where(wins: T, g: T) -> tuple[T, T]:
    return f.where(wins, g, 0), f.where(wins, 0, g)


_add_variant("mx_maximum", "maximum", gradient=lambda g, y, a, b: _first_where(a >= b, g))
_add_variant("mx_minimum", "minimum", gradient=lambda g, y, a, b: _first_where(a <= b, g))
_add_variant(
    "mx_open_clip",  # at a bound, no gradient passes
    "clip",
    gradient=lambda g, y, x, low, high: (f.where((x > low) & (x < high), g, 0), None, None),
)


def _with_ties(y: Expression, winners: str, name: str) -> list[Expression]:
    """Give the whole gradient of the `max` or `min` that made `y` to "all" that tie, or to the "first"."""
    node = value_of(y).node
    if node is None or node.op not in ("max", "min") or y.dtype.kind != "f":
        return [y]
    x = type(y)([node.inputs[0]])
    axes = some_axes(node.attrs["axis"], x.ndim)
    moved = x.transpose([*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    rows = moved.reshape((*y.shape, math.prod(x.shape[axis] for axis in axes)))
    wins = rows == y[..., None]
    if winners == "first":
        wins = wins & (f.cumsum(wins, -1) == 1)
    return [apply("mx_straight_through", f.where(wins, rows, 0).sum(axis=-1), y, name=name)]


_add_view(
    "mx_ties", lambda winners: expect_among("the winners", winners, ("all", "first")), training=_with_ties
)


# The slopes of rrelu, one for each element of the first operand: `mean` in prediction, and drawn in training.


def _drawn_slopes(x: T, mean: T, low: float, high: float, name: str) -> list[T]:
    return [(draws(x, x.shape) * float(high - low) + float(low)).astype(x.dtype)]


_add_variant(
    "mx_random_slopes",
    "add",
    dtype=floating,
    reference=lambda x, mean, low, high: np.broadcast_arrays(x, mean)[1],
    scalar=lambda dtype, low, high: "b",
    gradient=None,
    training=_drawn_slopes,
)
