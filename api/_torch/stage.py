"""A stretch of an FX graph that Treadle runs, as a function of tensors."""

from collections.abc import Mapping, Sequence
from operator import attrgetter, mod
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

from treadle.executor.cutting import needs_cutting, unique_name
from treadle.executor.foreign.function import Call, Function, Order
from treadle.executor.foreign.team import threads_of
from treadle.executor.layouts import Layout, Names
from treadle.executor.recent import Recent
from treadle.formats.expressions import constant
from treadle.formats.torch import DTYPES, translate, type_of
from treadle.formats.torch.values import size_of
from treadle.graph import Expression, TensorType, value_of, variable
from treadle.lowering.layout import canonical_strides

from .memory import borrowed, starting_at
from .weights import Bindings

_KEPT = 64  # input shapes for which a call needs no look at the plans
_LIBRARY = torch._C.__file__
_CPU = torch.device("cpu")
_address, _strides, _is_neg = torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.is_neg
_type = attrgetter("shape", "dtype", "is_cpu")


class SizesFromValues(Exception):
    """The translation of a stage has a size that follows from a tensor's contents."""


def _expression(size: Any) -> Any:
    """Return the formula of a symbolic number, and None for a fixed one."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if is_symbolic and size.node.expr.free_symbols else None


def _fixed(number: Any) -> Any:
    return number if isinstance(number, int | float) else number.node.pytype(number.node.expr)


def _layout(traced: torch.Tensor) -> Layout | None:
    """Return a traced tensor's layout, if that is fixed."""
    if any(_expression(size) is not None for size in (*traced.shape, *traced.stride())):
        return None
    shape, strides = (tuple(map(_fixed, sizes)) for sizes in (traced.shape, traced.stride()))
    return Layout(TensorType(DTYPES[traced.dtype], shape), canonical_strides(shape, strides))


class Stage:
    """A translated graph. `run` takes the values of `arguments`, and returns a list of new tensors.

    Args:
        weights: A name for each placeholder that is a module's weight. Graphs that give a tensor the same
            name share what they derive from it.
        orders: How each output must lie in memory, or None if any order of its axes will do.

    Attributes:
        arguments: The placeholders that a run reads: weights, then other tensors, then numbers.
    """

    def __init__(self, graph: Graph, weights: Mapping[Node, str], orders: Sequence[Order | None]) -> None:
        ports = graph.find_nodes(op="placeholder")
        names: dict[Node, str] = {}
        for port in ports:
            names[port] = unique_name(weights.get(port, port.name), names.values())
        inputs = _inputs(names)
        outputs = translate(graph, [inputs[port] for port in ports])
        whole = Expression([value_of(x if isinstance(x, Expression) else constant(x)) for x in outputs])
        used = {value.name for value in whole.inputs}
        traced = {port: port.meta["val"] for port in ports if names[port] in used}
        tensors = [port for port, x in traced.items() if isinstance(x, torch.Tensor)]
        layouts = {port: layout for port in tensors if port in weights and (layout := _layout(traced[port]))}
        fed = [port for port in tensors if port not in layouts]
        numbers = [port for port, x in traced.items() if not isinstance(x, torch.Tensor)]
        self.arguments = [*layouts, *fed, *numbers]

        settings = frozenset(names[port] for port in numbers)
        if needs_cutting(whole, settings):
            raise SizesFromValues
        sizes = {names[port]: _size_names(traced[port]) for port in fed}
        self.function = Function(whole, {names[p]: x for p, x in layouts.items()}, sizes, settings, orders)
        self._bindings = Bindings(self.function, [names[port] for port in layouts])
        self._without_weights = None if layouts else self._bindings.of(())
        self._fed_names, self._number_names = ([names[port] for port in each] for each in (fed, numbers))
        self._first_fed, self._first_number = len(layouts), len(layouts) + len(fed)
        self._fed_dtypes = [traced[port].dtype for port in fed]
        self._item_bytes = [dtype.itemsize for dtype in self._fed_dtypes]
        results: Any = graph.output_node().args[0]
        self._dtypes = [node.meta["val"].dtype for node in results]
        self._calls: Recent[Call] = Recent(_KEPT)

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        tensors, numbers = arguments[self._first_fed : self._first_number], arguments[self._first_number :]
        addresses = [*map(_address, tensors)]
        key = (*map(_type, tensors), *map(_strides, tensors), *map(repr, numbers))  # -0.0 is not 0.0
        is_in_place = all(addresses) and not any(
            (*map(mod, addresses, self._item_bytes), *map(_is_neg, tensors))
        )
        fed = dict(zip(self._number_names, map(np.array, numbers), strict=True)) if numbers else {}
        if is_in_place and (call := self._calls.get(key)):
            fed.update(zip(self._fed_names, starting_at(addresses), strict=True))
        else:
            self._check(tensors)
            fed.update(zip(self._fed_names, map(borrowed, tensors), strict=True))
            call = self.function.call_for((key, *[x.strides for x in fed.values()]), fed)
            if is_in_place:
                self._calls.put(key, call)
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
            for (shape, strides), dtype in zip(call.outputs, self._dtypes, strict=True)
        ]
        bound = self._without_weights or self._bindings.of(arguments[: self._first_fed])
        bound.run(
            threads_of(_LIBRARY, torch.get_num_threads()), call, fed, starting_at(map(_address, outputs))
        )
        return outputs

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        """TorchDynamo guards inputs, but not what a hook makes of a saved tensor or a custom op returns."""
        for name, tensor, dtype in zip(self._fed_names, tensors, self._fed_dtypes, strict=True):
            if tensor.dtype != dtype or not tensor.is_cpu:
                raise TypeError(
                    f"expected {name} to be {dtype} on the CPU, as it was traced, "
                    f"got {tensor.dtype} on {tensor.device}"
                )


def _size_names(traced: torch.Tensor) -> Names:
    return [None if (formula := _expression(size)) is None else str(formula) for size in traced.shape]


def _inputs(names: Mapping[Node, str]) -> dict[Node, Any]:
    """Return what stands for each placeholder. A number is read from a tensor's shape, if any has it."""
    inputs: dict[Node, Any] = {}
    places: dict[object, tuple[Expression, int]] = {}
    for port, name in names.items():
        inputs[port] = x = Expression([variable(name, type_of(traced := port.meta["val"]))])
        for axis, size in enumerate(traced.shape if isinstance(traced, torch.Tensor) else ()):
            places.setdefault(_expression(size), (x, axis))
    for port in names:
        if not isinstance(traced := port.meta["val"], torch.Tensor):
            if (formula := _expression(traced)) is None:
                inputs[port] = _fixed(traced)
            elif formula in places:
                inputs[port] = size_of(*places[formula])
    return inputs
