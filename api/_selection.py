"""Some of a graph's outputs and inner values, by name, and the types of its outputs."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.executor.arguments import check_names
from treadle.formats import file_names
from treadle.graph import Graph, TensorType, Value, infer, merge_shapes, state_names
from treadle.graph.names import with_names_of

from ._symbol import Symbol


def is_selection(outputs: object) -> bool:
    """Return whether this is a name or a list of names, which no input could be."""
    names = outputs if isinstance(outputs, list | tuple) else [outputs]
    return bool(names) and all(isinstance(name, str) for name in names)


def as_names(outputs: object) -> tuple[str, ...]:
    """Return what a user gave for `outputs` as a tuple."""
    if isinstance(outputs, str):
        return (outputs,)
    is_ordered = isinstance(outputs, Iterable) and not isinstance(outputs, set | frozenset)
    names: tuple[Any, ...] = tuple(outputs) if is_ordered else (outputs,)  # type: ignore[arg-type]
    if not names:
        raise ValueError("expected at least one name in outputs; leave it out to get them all")
    if not is_selection(names):
        raise TypeError(f"expected a list of names for outputs, got {outputs!r:.100}")
    return names


def _values_by_name(graph: Graph) -> dict[str, Value]:
    """Return all that can be asked for. Where a name has several meanings, the earlier kind has it."""
    results = [value for node in graph.nodes for value in node.outputs]
    values: dict[str, Value] = {}
    for name, value in (
        *zip(graph.list_outputs(), graph.outputs, strict=True),
        *file_names(graph).values.items(),
        *((value.name, value) for value in (*graph.inputs, *results)),
        *((node.name, node.outputs[0]) for node in graph.nodes if len(node.outputs) == 1),
    ):
        values.setdefault(name, value)
    return values


def selected(symbol: Symbol, names: tuple[str, ...]) -> Symbol:
    """Return the symbol whose outputs are the values of these names, over the variables that they need."""
    known = _values_by_name(symbol)
    check_names(names, known, "output")
    values = [known[name] for name in names]
    needed = {value.name for value in Graph(values).inputs}
    inputs = [value for value in symbol.inputs if value.name in needed]
    return Symbol(values, inputs, state_names(symbol) & needed, names)


def output_types(symbol: Symbol, types: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """Return what inference finds for the outputs, completed by what the model's file declares."""
    values, declared = file_names(symbol)
    stated = {values[name]: type for name, type in declared.items()}
    found: dict[str, TensorType] = {}
    for name, value, typed in zip(
        symbol.list_outputs(), symbol.outputs, infer(symbol, types).outputs, strict=True
    ):
        dtype, shape = typed.type
        claimed = (
            declared[name] if name in declared and values[name] is value else stated.get(value, TensorType())
        )
        if shape is not None:
            shape = with_names_of(tuple(shape), shape)
        with contextlib.suppress(ValueError):  # a file's declaration may be wrong, and nothing checks it
            shape = merge_shapes(claimed.shape, shape)
        dtype = next((each for each in (dtype, value.dtype, claimed.dtype) if each is not None), None)
        found.setdefault(name, TensorType(dtype, shape))
    return found
