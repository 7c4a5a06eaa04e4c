"""MXNet's RNN operator."""

from typing import Literal

import numpy as np

from treadle.graph import Expression, apply, value_of
from treadle.ops.compat.mxnet_recurrent import MOST_LAYERS

from ..expressions import cast, constant, typed
from ..loaded import ModelFileError
from .table import operator


def _state(x: Expression) -> Expression:
    """Return a state of one number, as `symbol_json.py` makes of the default ones, as a scalar."""
    return x[0] if x.shape == (1,) else x


@operator("RNN", output="output state_output statecell_output")
def rnn(
    x: Expression,
    parameters: Expression,
    *others: Expression,
    mode: Literal["rnn_relu", "rnn_tanh", "lstm", "gru"],
    state_size: int,
    num_layers: int,
    bidirectional: bool = False,
    p: float = 0.0,
    state_outputs: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
) -> list[Expression]:
    """The `others` are the first state, an LSTM's first cell state, and the lengths if they are used."""
    count, bounds = 2 if mode == "lstm" else 1, (lstm_state_clip_min, lstm_state_clip_max)
    if len(others) != count + use_sequence_length:
        raise ModelFileError(f"expected {2 + count + use_sequence_length} inputs, got {2 + len(others)}")
    if min(state_size, num_layers, 1 if projection_size is None else projection_size) < 1:
        raise ModelFileError("expected a state_size, num_layers and projection_size of at least 1")
    if num_layers > MOST_LAYERS or not 0 <= p <= 1:
        raise ModelFileError(
            f"expected at most {MOST_LAYERS} layers and p from 0 to 1, got {num_layers} and {p}"
        )
    if mode != "lstm" and (projection_size is not None or bounds != (None, None)):
        raise ModelFileError(f"MXNet has projections and state clipping only for lstm, not for {mode}")
    if bounds.count(None) == 1:
        raise ModelFileError("expected both lstm_state_clip_min and lstm_state_clip_max, or neither")
    if lstm_state_clip_nan and None not in bounds:
        raise ModelFileError("lstm_state_clip_nan is not supported: it leaves open what a NaN becomes")
    lengths = cast(others[-1], np.int64) if use_sequence_length else constant(0, np.int64)
    states = [_state(others[0]), _state(others[1]) if mode == "lstm" else constant(0, x.dtype)]
    # Gluon keeps each weight as a parameter of its own, and joins them just for this operator.
    node = value_of(parameters).node
    is_joined = node and node.op == "concatenate" and node.attrs["axis"] == 0
    pieces = [Expression([value]) for value in node.inputs] if node and is_joined else [parameters]
    results = apply(
        "mx_rnn", x, lengths, *[cast(state, x.dtype) for state in states], *pieces, mode=mode, dropout=p,
        hidden=state_size, projected=projection_size, layers=num_layers, bidirectional=bidirectional,
        cell_clip=None if None in bounds else bounds,
    )  # fmt: skip
    dtype = np.result_type(x.dtype, parameters.dtype)
    return [typed(result, dtype) for result in results][: None if state_outputs else 1]
