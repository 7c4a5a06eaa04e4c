"""The elementwise arithmetic of recurrent cells, written once in plain ops.

The reference evaluates it, the kernel's loops are compiled from it, and the backward pass differentiates it.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.graph import Expression
from treadle.graph.checks import expect_among

from ..elementwise import clip, expm1, tanh, where
from .activations import leaky_relu, relu, sigmoid, softplus

# For each cell, the number of gates and of activation functions.
CELLS = {"plain": (1, 1), "gru": (3, 2), "gru_reset_after": (3, 2), "lstm": (4, 3), "lstm_coupled": (4, 3)}

Activations = Sequence[tuple[Any, ...]]  # each is a name, then the function's numbers
Parts = Sequence[Expression]  # one for each gate, in the order of the weights' rows

# The gates in the order of the rows, by their count. A GRU has (z) update, reset and new; an LSTM has input,
# output, forget and (g) new.
_ORDERS = {"onnx": {1: "n", 3: "zrn", 4: "iofg"}, "torch": {1: "n", 3: "rzn", 4: "ifgo"}}

_ACTIVATIONS: dict[str, Callable[..., Expression]] = {
    "relu": lambda x: relu(x),
    "tanh": lambda x: tanh(x),
    "sigmoid": lambda x: sigmoid(x),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: softplus(x),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "scaledtanh": lambda x, alpha, beta: alpha * tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: clip(alpha * x + beta, 0, 1),
    "leakyrelu": lambda x, alpha: leaky_relu(x, alpha),
    "thresholdedrelu": lambda x, alpha: where(x > alpha, x, 0),
    # An exponential that overflowed on the side not taken would still make the gradient NaN.
    "elu": lambda x, alpha: where(x > 0, x, alpha * expm1(where(x > 0, 0, x))),
}


def _expect_numbers(what: str, numbers: Sequence[object], count: int) -> None:
    if len(numbers) != count or not all(type(number) in (int, float) for number in numbers):
        raise ValueError(f"expected {count} numbers for {what}, got {numbers}")


@dataclass(frozen=True)
class Cell:
    """A cell, from the attributes of `recur`. Making one checks them.

    Its methods take each gate's share of the input `x`, and of the `sums`: a state's product with the
    recurrent weight, plus the bias.
    """

    cell: str
    activations: Activations
    clip: float | None  # limits the size of each gate before its activation
    order: str = "onnx"
    cell_clip: tuple[float, float] | None = None  # the bounds of an LSTM's cell state

    def __post_init__(self) -> None:
        expect_among("the cell", self.cell, CELLS)
        expect_among("the order of the gates", self.order, _ORDERS)
        if len(self.activations) != (count := CELLS[self.cell][1]):
            raise ValueError(f"expected {count} activations for each direction, got {self.activations}")
        for name, *numbers in self.activations:
            if name not in _ACTIVATIONS:
                raise ValueError(f"expected an activation among {', '.join(_ACTIVATIONS)}, got {name!r}")
            _expect_numbers(name, numbers, len(inspect.getfullargspec(_ACTIVATIONS[name]).args) - 1)
        if self.clip is not None and not self.clip > 0:
            raise ValueError(f"expected a clip above 0, got {self.clip}")
        if self.cell_clip is not None:
            _expect_numbers("the bounds of the cell state", self.cell_clip, 2)

    @property
    def gates(self) -> int:
        """The number of gates."""
        return CELLS[self.cell][0]

    @property
    def is_lstm(self) -> bool:
        """Whether it has a cell state."""
        return self.gates == 4

    @property
    def resets_first(self) -> bool:
        """Whether the last gate's sum is a product with the result of `reset`, and not with h."""
        return self.cell == "gru"

    def _activated(self, function: int, x: Expression) -> Expression:
        name, *numbers = self.activations[function]
        return _ACTIVATIONS[name](x, *numbers)

    def _gate(self, function: int, total: Expression) -> Expression:
        return self._activated(function, total if self.clip is None else clip(total, -self.clip, self.clip))

    def _by_name(self, parts: Parts) -> dict[str, Expression]:
        return dict(zip(_ORDERS[self.order][self.gates], parts, strict=False))

    def reset(self, x: Parts, sums: Parts, h: Expression) -> Expression:
        """Return `h` times a GRU's reset gate. The last gate's sum is not needed."""
        return self._gate(0, self._by_name(x)["r"] + self._by_name(sums)["r"]) * h

    def step(
        self, x: Parts, sums: Parts, peepholes: Parts, h: Expression, c: Expression
    ) -> tuple[Expression, Expression]:
        """Return the next h and c. An LSTM does not read `h`; the others do not read `c`, and return it."""
        given, past = self._by_name(x), self._by_name(sums)
        if self.cell == "plain":
            return self._gate(0, given["n"] + past["n"]), c
        if not self.is_lstm:
            update = self._gate(0, given["z"] + past["z"])
            recalled = past["n"] if self.resets_first else self.reset(x, sums, past["n"])
            return (1 - update) * self._gate(1, given["n"] + recalled) + update * h, c

        def peeping(gate: str, state: Expression) -> Expression:
            return self._gate(0, given[gate] + (past[gate] + peepholes["iof".index(gate)] * state))

        admit = peeping("i", c)
        keep = 1 - admit if self.cell == "lstm_coupled" else peeping("f", c)
        c = keep * c + admit * self._gate(1, given["g"] + past["g"])
        c = c if self.cell_clip is None else clip(c, *self.cell_clip)
        return peeping("o", c) * self._activated(2, c), c
