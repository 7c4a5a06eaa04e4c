"""ATen's recurrent layers, which export leaves whole."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from treadle.graph import Expression
from treadle.ops import functions as f

from .table import Unsupported, overload, translates

_LAYERS: dict[str, tuple[Callable[..., Sequence[Expression]], dict[str, str]]] = {
    "lstm.input": (f.lstm, {}),
    "gru.input": (f.gru, {}),
    "rnn_tanh.input": (f.rnn, {"nonlinearity": "tanh"}),
    "rnn_relu.input": (f.rnn, {"nonlinearity": "relu"}),
}


def _enter(name: str, layer: Callable[..., Sequence[Expression]], options: dict[str, str]) -> None:
    def translation(
        x: Expression, start: Expression | Sequence[Expression], weights: Sequence[Expression],
        has_biases: bool, layers: int, dropout: float, train: bool, both_ways: bool, batch_first: bool,
    ) -> list[Expression]:  # fmt: skip
        if dropout and train and layers > 1:
            raise Unsupported("dropout between the layers")
        count = len(weights) // (layers * (1 + both_ways))
        nested = [list(weights[i : i + count]) for i in range(0, len(weights), count)]
        states = [start] if isinstance(start, Expression) else start
        return list(layer(x, nested, *states, bidirectional=both_ways, batch_first=batch_first, **options))

    translates(name)(translation)


for _name, (_layer, _options) in _LAYERS.items():
    _enter(_name, _layer, _options)

# A tensor that has only a type. The table lacks this op, so a graph that came to hold one would be refused.
_LIBRARY = torch.library.Library("treadle", "FRAGMENT")
_LIBRARY.define("recurrent_result(Tensor x, SymInt[] size) -> Tensor")
_LIBRARY.impl("recurrent_result", lambda x, size: x.new_empty(size), "Meta")
_LIBRARY.impl("recurrent_result", torch.library.fallthrough_kernel, "Autograd")


def _result_types(x: torch.Tensor, start: Any, *arguments: object) -> tuple[torch.Tensor, ...]:
    states, both_ways = start if isinstance(start, list | tuple) else [start], bool(arguments[-2])
    shapes = [(*x.shape[:2], states[0].shape[-1] * (1 + both_ways)), *(state.shape for state in states)]
    return tuple(torch.ops.treadle.recurrent_result(x, shape) for shape in shapes)


@contextlib.contextmanager
def with_open_lengths() -> Iterator[None]:
    """Tell export the types of these ops' results, for which it would unroll a fixed number of steps."""
    key, ops = torch._C.DispatchKey.CompositeImplicitAutograd, [overload(name) for name in _LAYERS]

    def install(pairs: Sequence[tuple[object, object]]) -> None:
        for op, pair in zip(ops, pairs, strict=True):
            op.py_kernels[key], decomposition_table[op] = pair
            op._dispatch_cache.clear()

    usual = [(op.py_kernels[key], decomposition_table[op]) for op in ops]
    try:
        install([(_result_types, _result_types)] * len(ops))
        yield
    finally:
        install(usual)
