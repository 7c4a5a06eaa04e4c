"""Recurrent layers with PyTorch's conventions: stacked, in either direction or both."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle.graph import UNKNOWN, Plain, Shape, T, apply, constant_like
from treadle.graph.checks import expect_among, expect_rank, expect_shape, floating, integer

from ..composite import partial_composite
from ..linalg.products import converted, linear
from ..shapes import concatenate, stack
from . import recur  # noqa: F401 (it defines the op)
from .cells import CELLS
from .dropout import dropout as with_dropout

__all__ = ["gru", "lstm", "rnn"]

_MODES = {
    "rnn_relu": ("plain", "relu"),
    "rnn_tanh": ("plain", "tanh"),
    "gru": ("gru_reset_after", "sigmoid", "tanh"),
    "lstm": ("lstm", "sigmoid", "tanh", "tanh"),
}
_REVERSED = {"forward": [False], "reverse": [True], "both": [False, True]}
_GROUPS = {  # what one direction of one layer has, by the number of its weights
    2: ("weight_ih", "weight_hh"),
    3: ("weight_ih", "weight_hh", "weight_hr"),
    4: ("weight_ih", "weight_hh", "bias_ih", "bias_hh"),
    5: ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"),
}
_ABSENT = np.zeros((), bool)  # as a float, it would have a say in the dtypes of variables and results


class Sizes(NamedTuple):
    """The sizes of a stack of layers."""

    count: int  # type: ignore[assignment]  # layers times directions
    directions: int
    hidden: int
    width: int  # of h, which differs from `hidden` under a projection

    def weights(self, mode: str, group: int, features: int) -> list[Shape]:
        """Return the shapes of all the weights, in order, for inputs of so many features."""
        rows, found = gates_of(mode) * self.hidden, list[Shape]()
        for index in range(self.count):
            shapes = {
                "weight_ih": (rows, features if index < self.directions else self.directions * self.width),
                "weight_hh": (rows, self.width),
                "weight_hr": (self.width, self.hidden),
            }
            found += [shapes.get(name, (rows,)) for name in _GROUPS[group]]
        return found


def gates_of(mode: str) -> int:
    """Return how many gates a kind of layer has."""
    expect_among("the mode", mode, _MODES)
    return CELLS[_MODES[mode][0]][0]


def check_not_transposed(first: Any, second: Any, gates: int, names: tuple[str, str]) -> None:
    """Refuse the shapes of an input weight and a recurrent one if either has the gates on its last axis."""
    if not all(x and len(x) == 2 and all(isinstance(size, int) for size in x) for x in (first, second)):
        return
    rows = gates * min(second)
    for name, shape in zip(names, (first, second), strict=True):
        if shape[0] != rows == shape[1] == max(second):
            layout = f"its rows are the {gates} * {min(second)} units of the gates"
            raise ValueError(
                f"expected {name} of shape {shape[::-1]}, got {shape}: transpose it, as {layout}"
            )


def layer_sizes(
    weights: Sequence[Any], *, mode: str, group: int, direction: str, hidden_size: int | None, **_: object
) -> Sizes:
    """Return the sizes that follow from `hidden_size` or from the weights' shapes, which may be None."""
    expect_among("the direction", direction, _REVERSED)
    gates, directions = gates_of(mode), len(_REVERSED[direction])
    if group not in _GROUPS or (group % 2 and mode != "lstm"):
        more = ", and then perhaps weight_hr" if mode == "lstm" else ""
        raise ValueError(
            f"expected weight_ih and weight_hh, with both biases or none{more}, got {group} weights"
        )
    if not weights or len(weights) % (group * directions):
        raise ValueError(
            f"expected weights for {directions} directions in each layer, got {len(weights) // group}"
        )
    if group % 2 == 0:  # the sizes that would follow from a transposed weight explain nothing
        check_not_transposed(weights[0], weights[1], gates, ("a weight_ih", "a weight_hh"))
    hiddens, widths = [] if hidden_size is None else [integer(hidden_size, "hidden_size", 1)], []
    for index, shape in enumerate(weights):
        name = _GROUPS[group][index % group]
        first, second = (*(shape or ()), UNKNOWN, UNKNOWN)[:2]
        hiddens.append(second if name == "weight_hr" else first // gates)
        widths.append(first if name == "weight_hr" else second if name == "weight_hh" else UNKNOWN)

    def known(sizes: Sequence[int]) -> int:
        return next((size for size in sizes if size is not UNKNOWN), UNKNOWN)

    hidden = known(hiddens if group % 2 else hiddens + widths)
    return Sizes(len(weights) // group, directions, hidden, known(widths) if group % 2 else hidden)


def _parameters(x: Shape, *others: Shape | None, **attrs: Any) -> dict[int, Shape]:
    sizes, batch = layer_sizes(others[3:], **attrs), x[0 if attrs["batch_first"] else 1]
    states = [(sizes.count, batch, size) for size in (sizes.width, sizes.hidden)]
    shapes = [(batch,), *states, *sizes.weights(attrs["mode"], attrs["group"], x[2])]
    return {index + 1: shape for index, shape in enumerate(shapes) if others[index] != ()}


def _count_results(mode: str, **_: object) -> int:
    return 3 if mode == "lstm" else 2


def _dtypes(*dtypes: np.dtype, mode: str, **_: object) -> list[np.dtype]:
    x, _lengths, h, c, *weights = dtypes
    return [np.result_type(floating(x, *weights), h, c)] * _count_results(mode)


@partial_composite(
    dtype=_dtypes, outputs=_count_results, parameters=_parameters, expects={1: "int64"}, hidden=(1, 2, 3)
)
def recurrent_layers(
    x: T, lengths: T, h: T, c: T, *weights: T, mode: str, group: int, direction: str, hidden_size: int | None,
    batch_first: bool, dropout: float, cell_clip: tuple[float, float] | None = None,
) -> list[T]:  # fmt: skip
    """Run a stack of layers, with `group` weights for each direction of each.

    Scalar `lengths` are absent, and a scalar state is that number everywhere.
    """
    shapes = [weight.shape for weight in weights]
    sizes = layer_sizes(shapes, mode=mode, group=group, direction=direction, hidden_size=hidden_size)
    expect_rank(
        "inputs (batch, time, features)" if batch_first else "inputs (time, batch, features)", x.shape, 3
    )
    x, names = x.swapaxes(0, 1) if batch_first else x, _GROUPS[group]
    for index, expected in enumerate(sizes.weights(mode, group, x.shape[2])):
        expect_shape(f"a {names[index % group]}", shapes[index], expected)
    for what, state, size in (("h0", h, sizes.width), ("c0", c, sizes.hidden)):
        if state.ndim:
            expect_shape(what, state.shape, (sizes.count, x.shape[1], size))

    dtype = _dtypes(*[each.dtype for each in (x, lengths, h, c, *weights)], mode=mode)[0]
    (cell, *functions), h, c = _MODES[mode], converted(h, dtype), converted(c, dtype)
    attrs: dict[str, Any] = {
        "cell": cell,
        "activations": [(name,) for name in functions],
        "clip": None,
        "cell_clip": cell_clip,
    }
    zero, results = constant_like(x, np.zeros((), dtype)), list[Sequence[T]]()
    for first in range(0, sizes.count, sizes.directions):
        x = with_dropout(x, dropout) if first and dropout else x
        for index, reverse in enumerate(_REVERSED[direction], first):
            own = dict(zip(names, weights[index * group :], strict=False))
            operands = [
                linear(x, own["weight_ih"], own.get("bias_ih")),
                own["weight_hh"],
                own.get("bias_hh", zero),
            ]
            operands += [zero, lengths, *(state[index] if state.ndim else state for state in (h, c))]
            layer = apply("recur", *operands, own.get("weight_hr"), reverse=reverse, order="torch", **attrs)
            results.append(list(layer))
        x = concatenate([y for y, _, _ in results[first:]], 2) if sizes.directions > 1 else results[-1][0]
    states = [stack([result[index] for result in results]) for index in range(1, _count_results(mode))]
    return [x.swapaxes(0, 1) if batch_first else x, *states]


def _layers(
    mode: str, x: object, weights: Sequence[Any], h0: object, c0: object, lengths: object,
    bidirectional: bool, reverse: bool, dropout: float, **attrs: Any,
) -> Any:  # fmt: skip
    if not isinstance(weights, list | tuple) or not weights:
        raise TypeError(f"{mode}: expected a list of weights, or a list of such lists, got {weights!r}")
    groups = weights if isinstance(weights[0], list | tuple) else [weights]
    if not all(isinstance(group, list | tuple) and len(group) == len(groups[0]) for group in groups):
        raise ValueError(f"{mode}: expected a list of as many weights for each layer and direction")
    if bidirectional and reverse:
        raise ValueError(f"{mode}: expected bidirectional or reverse, got both")
    if not 0 <= dropout <= 1:
        raise ValueError(f"{mode}: expected a dropout from 0 to 1, got {dropout}")
    attrs |= {"mode": mode, "group": len(groups[0]), "dropout": dropout}
    attrs["direction"] = "both" if bidirectional else "reverse" if reverse else "forward"
    states = [_ABSENT if state is None else state for state in (h0, c0)]
    flat = [weight for group in groups for weight in group]
    return apply("recurrent_layers", x, np.int64(0) if lengths is None else lengths, *states, *flat, **attrs)


def lstm(
    x: T | Plain, weights: Sequence[T | Plain], h0: T | Plain | None = None, c0: T | Plain | None = None,
    lengths: T | Plain | None = None, *, hidden_size: int | None = None, bidirectional: bool = False,
    reverse: bool = False, batch_first: bool = False, dropout: float = 0.0, name: str | None = None,
) -> Sequence[T]:  # fmt: skip
    """Run LSTM layers over `x` (time, batch, features), as PyTorch does. Return `y`, `h_n` and `c_n`.

    Args:
        weights: `[weight_ih, weight_hh]`, then `bias_ih, bias_hh` or neither, then `weight_hr` for a
            projection. With several layers or both directions, a list of such lists, as in `all_weights` of
            PyTorch's module. The gates are in the order input, forget, cell, output.
        h0: The first state, (layers * directions, batch, size), as is `c0`. By default it is zeros.
        lengths: Each sequence's number of steps. Past it, `y` is zero and the states stay as they are.
        hidden_size: Lets the weights' shapes be inferred where none of them tells it.
        reverse: Walk from each sequence's last step to its first.
        batch_first: `x` and `y` are (batch, time, features).
        dropout: The share of each layer's outputs, but for the last layer's, that training drops.
    """
    attrs = {"hidden_size": hidden_size, "batch_first": batch_first, "name": name}
    return _layers("lstm", x, weights, h0, c0, lengths, bidirectional, reverse, dropout, **attrs)


def gru(
    x: T | Plain, weights: Sequence[T | Plain], h0: T | Plain | None = None, lengths: T | Plain | None = None,
    *, hidden_size: int | None = None, bidirectional: bool = False, reverse: bool = False,
    batch_first: bool = False, dropout: float = 0.0, name: str | None = None,
) -> Sequence[T]:  # fmt: skip
    """Run GRU layers over `x` (time, batch, features), as PyTorch does. Return `y` and `h_n`.

    The gates are in the order reset, update, new. The arguments are those of `lstm`.
    """
    attrs = {"hidden_size": hidden_size, "batch_first": batch_first, "name": name}
    return _layers("gru", x, weights, h0, None, lengths, bidirectional, reverse, dropout, **attrs)


def rnn(
    x: T | Plain, weights: Sequence[T | Plain], h0: T | Plain | None = None, lengths: T | Plain | None = None,
    *, hidden_size: int | None = None, nonlinearity: Literal["tanh", "relu"] = "tanh",
    bidirectional: bool = False, reverse: bool = False, batch_first: bool = False, dropout: float = 0.0,
    name: str | None = None,
) -> Sequence[T]:  # fmt: skip
    """Run plain recurrent layers over `x` (time, batch, features), as PyTorch does. Return `y` and `h_n`.

    The arguments are those of `lstm`.
    """
    expect_among("the nonlinearity", nonlinearity, ("tanh", "relu"))
    attrs = {"hidden_size": hidden_size, "batch_first": batch_first, "name": name}
    return _layers(
        f"rnn_{nonlinearity}", x, weights, h0, None, lengths, bidirectional, reverse, dropout, **attrs
    )
