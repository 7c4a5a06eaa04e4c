"""ONNX's RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import Expression, apply
from treadle.ops import functions as f
from treadle.ops.nn.cells import CELLS, Activations
from treadle.ops.nn.recurrent import check_not_transposed

from ..expressions import Slot, constant
from ..loaded import ModelFileError
from .table import choice, translates

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # for each pass
# The defaults of alpha and beta, for the activations that take them.
_NUMBERS = {
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> Activations:
    """Pair each activation with its numbers, which those that take any consume in order."""
    supplies = iter(alphas), iter(betas)
    return [(name, *map(next, supplies, _NUMBERS.get(name, ()))) for name in map(str.lower, names)]


def _layer(
    cell: str,
    usual: tuple[str, ...],
    x: Expression,
    w: Expression,
    r: Expression,
    bias: Slot = None,
    lengths: Slot = None,
    h: Slot = None,
    c: Slot = None,
    peepholes: Slot = None,
    *,
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Expression]:
    ways = choice("direction", direction, _REVERSED)
    for name, weight in (("W", w), ("R", r)):
        if weight.shape is not None and len(weight.shape) != 3:
            axes = "(directions, gates * hidden_size, features)"
            raise ModelFileError(f"expected {name} of shape {axes}, got {weight.shape}")
    matrices = [weight.shape and weight.shape[1:] for weight in (w, r)]
    check_not_transposed(
        matrices[0], matrices[1], CELLS[cell][0], ("each direction's W", "each direction's R")
    )
    if r.shape and (
        r.shape[0] not in (None, len(ways)) or (hidden_size and r.shape[-1] not in (None, hidden_size))
    ):
        raise ModelFileError(
            f"expected weights for {direction} with a hidden_size of {hidden_size}, got {r.shape}"
        )
    functions = _activations(activations or usual * len(ways), activation_alpha, activation_beta)
    absent = constant(0, x.dtype)
    if layout:
        x = f.swapaxes(x, 0, 1)
        h, c = (None if state is None else f.swapaxes(state, 0, 1) for state in (h, c))
    results = []
    for way, reverse in enumerate(ways):
        w_bias, r_bias = (None, absent) if bias is None else f.split(bias[way], 2)
        results.append(
            apply(
                "recur",
                f.linear(x, w[way], w_bias),
                r[way],
                r_bias,
                absent if peepholes is None else peepholes[way],
                constant(0, np.int32) if lengths is None else lengths,
                *(absent if state is None else state[way] for state in (h, c)),
                cell=cell,
                activations=functions[way * len(usual) :][: len(usual)],
                clip=clip,
                reverse=reverse,
            )
        )
    y, last_h, last_c = map(list, zip(*results, strict=True))
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros, not in its first state
        last_h, last_c = ([f.where(lengths[:, None] > 0, s, 0) for s in last] for last in (last_h, last_c))
    if layout:
        return [f.transpose(f.stack(y), (2, 1, 0, 3)), f.stack(last_h, 1), f.stack(last_c, 1)]
    return [f.stack(y, 1), f.stack(last_h), f.stack(last_c)]


@translates("RNN", attributes_of=[_layer], widens=True)
def rnn(*inputs: Expression, **attrs: Any) -> list[Expression]:
    return _layer("plain", ("tanh",), *inputs, **attrs)[:2]


@translates("GRU", attributes_of=[_layer], widens=True)
def gru(*inputs: Expression, linear_before_reset: int, **attrs: Any) -> list[Expression]:
    cell = "gru_reset_after" if linear_before_reset else "gru"
    return _layer(cell, ("sigmoid", "tanh"), *inputs, **attrs)[:2]


@translates("LSTM", attributes_of=[_layer], widens=True)
def lstm(*inputs: Expression, input_forget: int, **attrs: Any) -> list[Expression]:
    return _layer("lstm_coupled" if input_forget else "lstm", ("sigmoid", "tanh", "tanh"), *inputs, **attrs)
