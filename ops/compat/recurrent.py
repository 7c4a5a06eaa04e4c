"""One direction of a recurrent layer: plain, GRU or LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import Shape
from treadle.graph.checks import expect_rank, expect_shape, floating, working
from treadle.graph.sizes import current, pin
from treadle.lowering import Lowering, View
from treadle.lowering.products.recurrent import Recurrence, Term

from ..linalg.products import converted
from .numpy_ops import in_numpy

# For each cell, the number of gates and of activation functions.
CELLS = {"plain": (1, 1), "gru": (3, 2), "gru_reset_after": (3, 2), "lstm": (4, 3), "lstm_coupled": (4, 3)}

Activations = Sequence[tuple[Any, ...]]  # each is a name, then the function's numbers
States = tuple[np.ndarray, np.ndarray]  # h and c

_ACTIVATIONS: dict[str, Callable[..., np.ndarray]] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "leakyrelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "thresholdedrelu": lambda x, alpha: np.where(x > alpha, x, 0),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
}
_EXPRESSIONS = {  # the same for the kernel, where b and c are the numbers
    "relu": "at_least(a, 0)",
    "tanh": "tanh(a)",
    "sigmoid": "sigmoid(a)",
    "softsign": "a / (1 + abs(a))",
    "softplus": "at_least(a, 0) + libm('log1p', exp(-abs(a)))",
    "affine": "b * a + c",
    "scaledtanh": "b * tanh(c * a)",
    "hardsigmoid": "at_most(at_least(b * a + c, 0), 1)",
    "leakyrelu": "where(a < 0, b * a, a)",
    "thresholdedrelu": "where(a > b, a, 0)",
    "elu": "where(a < 0, b * libm('expm1', a), a)",
}


def _activation(name: str, *numbers: float) -> Callable[[np.ndarray], np.ndarray]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"expected an activation among {', '.join(_ACTIVATIONS)}, got {name!r}")
    return lambda x: _ACTIVATIONS[name](x, *numbers)


def _shape(
    x: Shape,
    weight: Shape,
    *optional: Shape,
    cell: str,
    activations: Activations,
    clip: float | None,
    reverse: bool,
) -> list[Shape]:
    if cell not in CELLS:
        raise ValueError(f"expected a cell among {', '.join(CELLS)}, got {cell!r}")
    gates, functions = CELLS[cell]
    if len([_activation(*item)(np.zeros(())) for item in activations]) != functions:
        raise ValueError(f"expected {functions} activations for each direction, got {activations}")
    if clip is not None and not clip > 0:
        raise ValueError(f"expected a clip above 0, got {clip}")
    expect_rank("inputs (time, batch, gates)", x, 3)
    expect_rank("a recurrent weight", weight, 2)
    (steps, batch, _), hidden = x, weight[1]
    expect_shape("inputs", x, (steps, batch, gates * hidden))
    expect_shape("a recurrent weight", weight, (gates * hidden, hidden))
    # An empty shape stands for an operand that is absent.
    wanted = (gates * hidden,), (3 * hidden,), (batch,), (batch, hidden), (batch, hidden)
    names = "a bias", "peepholes", "lengths", "a first state", "a first cell state"
    for what, shape, expected in zip(names, optional, wanted, strict=True):
        if shape:
            expect_shape(what, shape, expected)
    return [(steps, batch, hidden), (batch, hidden), (batch, hidden)]


def _dtype(*dtypes: np.dtype) -> np.dtype:
    x, weight, bias, peepholes, lengths, *states = dtypes
    if lengths.kind not in "iu":
        raise TypeError(f"expected integer lengths, got {lengths}")
    return floating(x, weight, bias, peepholes, *states)


def _stepper(
    cell: str,
    weight: np.ndarray,
    bias: np.ndarray,
    peepholes: np.ndarray,
    activations: Activations,
    clip: float | None,
) -> Callable[..., States]:
    """Return the function from a step's input and the states h and c to the next states."""
    hidden = weight.shape[1]
    bias, peepholes = np.broadcast_to(bias, len(weight)), np.broadcast_to(peepholes, 3 * hidden)
    f, *others = [_activation(*item) for item in activations]

    def limited(x: np.ndarray) -> np.ndarray:
        return x if clip is None else np.clip(x, -clip, clip)

    def plain(x: np.ndarray, h: np.ndarray, c: np.ndarray) -> States:
        return f(limited(x + h @ weight.T + bias)), c

    def gru(x: np.ndarray, h: np.ndarray, c: np.ndarray) -> States:
        cut = 2 * hidden
        update, reset = np.split(f(limited(x[:, :cut] + h @ weight[:cut].T + bias[:cut])), 2, axis=1)
        if cell == "gru_reset_after":
            past = reset * (h @ weight[cut:].T + bias[cut:])
        else:
            past = (reset * h) @ weight[cut:].T + bias[cut:]
        return (1 - update) * others[0](limited(x[:, cut:] + past)) + update * h, c

    def lstm(x: np.ndarray, h: np.ndarray, c: np.ndarray) -> States:
        admit, show, keep, new = np.split(x + h @ weight.T + bias, 4, axis=1)
        admit = f(limited(admit + peepholes[:hidden] * c))
        keep = 1 - admit if cell == "lstm_coupled" else f(limited(keep + peepholes[2 * hidden :] * c))
        c = keep * c + admit * others[0](limited(new))
        return f(limited(show + peepholes[hidden : 2 * hidden] * c)) * others[1](c), c

    return {1: plain, 3: gru, 4: lstm}[CELLS[cell][0]]


def _check_lengths(steps: int, lengths: np.ndarray) -> None:
    steps = current(steps)
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"expected lengths from 0 to {steps}, got {lengths.min()} to {lengths.max()}")


def _lower(
    lowering: Lowering, x: View, weight: View, bias: View, peepholes: View, lengths: View, h: View, c: View,
    *, cell: str, activations: Activations, clip: float | None, reverse: bool,
) -> list[View] | None:  # fmt: skip
    given = lowering.types[0].dtype
    (steps, batch, _), hidden, dtype = x.shape, pin(weight.shape)[1], working(given)
    if not steps:
        return None
    x, weight, peepholes = (converted(view, dtype) for view in (x, weight, peepholes))
    bias = lowering.dense(bias.spread(weight.shape[:1]), dtype=dtype)
    h, c = (lowering.copy(state, lowering.empty((batch, hidden), dtype)) for state in (h, c))
    y, layer = (
        lowering.empty((steps, batch, hidden), dtype),
        Recurrence(lowering, steps, batch, hidden, dtype),
    )
    if lengths.ndim:
        lowering.copy(lowering.constant(0, dtype), y)

    def part(view: View, gate: int) -> View:
        return view.narrow(view.ndim - 1, gate * hidden, hidden) if view.ndim else view

    def activated(function: int, value: Term) -> Term:
        name, *numbers = activations[function]
        return Term(_EXPRESSIONS[name], value, *[lowering.constant(number, dtype) for number in numbers])

    def gate(function: int, number: int, past: Term | View) -> Term:
        total = Term("a + b", part(x, number), past)
        if clip is not None:
            total = Term("at_most(at_least(a, -b), b)", total, lowering.constant(clip, dtype))
        return activated(function, total)

    def product(state: View, first: int, end: int) -> list[View]:
        low, high = first * hidden, end * hidden
        sums = layer.product(state, weight[low:high], bias.narrow(0, low, high - low))
        return [part(sums, number) for number in range(end - first)]

    if cell == "plain":
        new_h = gate(0, 0, *product(h, 0, 1))
        layer.store((h, new_h), (y, new_h))
    elif cell.startswith("lstm"):
        sums = product(h, 0, 4)

        def peeping(number: int, state: Term | View) -> Term:
            return gate(0, number, Term("fma(a, b, c)", part(peepholes, number), state, sums[number]))

        admit = peeping(0, c)
        keep = Term("1 - a", admit) if cell == "lstm_coupled" else peeping(2, c)
        new_c = Term("a * b + c * d", keep, c, admit, gate(1, 3, sums[3]))
        new_h = Term("a * b", peeping(1, new_c), activated(2, new_c))
        layer.store((h, new_h), (y, new_h), (c, new_c))
    else:
        sums = product(h, 0, 2 if cell == "gru" else 3)
        update: Term | View = gate(0, 0, sums[0])
        past: Term | View = Term("a * b", gate(0, 1, sums[1]), h if cell == "gru" else sums[2])
        if cell == "gru":  # the reset state has a product of its own
            kept, reset = (lowering.empty(h.shape, dtype) for _ in range(2))
            layer.store((kept, update), (reset, past))
            update, (past,) = kept, product(reset, 2, 3)
        new_h = Term("(1 - a) * b + a * c", update, gate(1, 2, past), h)
        layer.store((h, new_h), (y, new_h))
    layer.emit(reverse, lengths if lengths.ndim else None, functools.partial(_check_lengths, steps))
    return [converted(view, given) for view in (y, h, c)]


@in_numpy(_shape, _dtype, outputs=3, lower=_lower)
def recur(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    peepholes: np.ndarray,
    lengths: np.ndarray,
    h: np.ndarray,
    c: np.ndarray,
    *,
    reverse: bool,
    **attrs: Any,
) -> list[np.ndarray]:
    """From inputs already multiplied by their weights, return every step's h, the last h and the last c."""
    steps, state = len(x), (x.shape[1], weight.shape[1])
    lengths = lengths if lengths.ndim else np.full(state[0], steps)
    _check_lengths(steps, lengths)
    floats = x, weight, bias, peepholes, h, c
    x, weight, bias, peepholes, h, c = (a.astype(working(a.dtype), copy=False) for a in floats)
    step = _stepper(weight=weight, bias=bias, peepholes=peepholes, **attrs)
    h, c, y = np.broadcast_to(h, state), np.broadcast_to(c, state), np.zeros((steps, *state), x.dtype)
    for time in reversed(range(steps)) if reverse else range(steps):
        live = (time < lengths)[:, None]
        new_h, new_c = step(x[time], h, c)
        y[time], h, c = np.where(live, new_h, 0), np.where(live, new_h, h), np.where(live, new_c, c)
    return [y, h, c]
