"""A graph as JSON: version 1 of Treadle's own format, which docs/models.md describes."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.graph import (
    FromInput,
    Graph,
    Node,
    Op,
    TensorType,
    Value,
    about,
    as_shape,
    constant,
    declared_types,
    is_number,
    is_pinned,
    make_node,
    op_of,
    state_names,
    stored_name,
    stored_op,
    variable,
)
from treadle.ops.user import UserOp

from ..checked_json import brief, check_results, expect, field, listing, position

VERSION = 1

_DEEPEST = 100  # levels of tuples in an attribute
_DTYPES = {name: np.dtype(name) for name in (np.dtype(code).name for code in "?bhiqBHIQefd")}


def _encode_attribute(attr: Any, depth: int = 0) -> Any:
    if type(attr) is tuple and depth < _DEEPEST:
        return [_encode_attribute(item, depth + 1) for item in attr]
    if type(attr) is FromInput:
        return {"input": attr.index}
    if attr is not None and type(attr) not in (bool, int, float, str):
        raise TypeError(
            f"expected attributes of numbers, strings, None and tuples of those, got {brief(attr)}"
        )
    return {"float": repr(attr)} if type(attr) is float and not math.isfinite(attr) else attr


def _decode_attribute(attr: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ValueError(f"expected attributes nested at most {_DEEPEST} deep")
    if type(attr) is list:
        return tuple([_decode_attribute(item, depth + 1) for item in attr])
    if type(attr) is not dict:
        return attr
    return (
        FromInput(field(attr, "input", int))
        if "input" in attr and not depth
        else float(field(attr, "float", str))
    )


class _Encoder:
    def __init__(self, taken: Collection[str]) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._taken = taken
        self._places: dict[Value, Any] = {}

    def _place(self, value: Value, ports: Mapping[str, Any], results: Mapping[Value, Any]) -> Any:
        if value.data is None:
            return ports[value.name] if value.is_variable else results[value]
        if is_number(value):
            return ["number", _encode_attribute(value.data)]
        if value not in self._places:
            key = f"constant:{len(self.constants)}"
            while key in self._taken:
                key += "_"
            self.constants[key], self._places[value] = value.data, ["tensor", key]
        return self._places[value]

    def inline(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Add a graph's nodes, with each region's in its place, and return where the outputs are."""
        ports = {value.name: place for value, place in zip(graph.inputs, inputs, strict=True)}
        results: dict[Value, Any] = {}
        for node in graph.nodes:
            operands = [self._place(value, ports, results) for value in node.inputs]
            places = (
                self._add(node, operands) if node.subgraph is None else self.inline(node.subgraph, operands)
            )
            results.update(zip(node.outputs, places, strict=True))
        return [self._place(value, ports, results) for value in graph.outputs]

    def _add(self, node: Node, operands: list[Any]) -> list[Any]:
        with about(f"{node.op} (node {node.name!r}) cannot be saved"):
            if isinstance(record := op_of(node), UserOp):
                record.check_current()
            attrs = {key: _encode_attribute(attr) for key, attr in node.attrs.items()}
        op = stored_name(op_of(node))
        self.nodes.append({"op": op, "name": node.name, "inputs": operands, "attrs": attrs})
        return [["node", len(self.nodes) - 1, index] for index in range(len(node.outputs))]


def encode(graph: Graph, params: Collection[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the JSON of a graph, and its constants under keys that no parameter has."""
    encoder, inputs = _Encoder(params), []
    for value in graph.inputs:
        dtype, shape = declared_types(graph)[value.name]
        marks = {
            "parameter": value.name in params,
            "state": value.name in state_names(graph),
            "pinned": is_pinned(value),
        }
        stated = {
            "dtype": None if dtype is None else dtype.name,
            "shape": None if shape is None else list(shape),
        }
        inputs.append({"name": value.name, **stated, **{key: True for key, mark in marks.items() if mark}})
    places = encoder.inline(graph, [["input", index] for index in range(len(inputs))])
    outputs = [{"name": n, "value": place} for n, place in zip(graph.list_outputs(), places, strict=True)]
    return {
        "version": VERSION,
        "inputs": inputs,
        "nodes": encoder.nodes,
        "outputs": outputs,
    }, encoder.constants


def _decode_input(record: Any) -> Value:
    name, dtype, shape = field(record, "name", str), record.get("dtype"), record.get("shape")
    with about(f"input {brief(name)}"):
        if dtype is not None and expect(dtype, str, "its dtype") not in _DTYPES:
            raise ValueError(f"expected a dtype among {', '.join(sorted(_DTYPES))}, got {brief(dtype)}")
        sizes = None if shape is None else as_shape(expect(shape, list, "its shape"))
        return variable(name, TensorType(_DTYPES.get(dtype), sizes), field(record, "pinned", bool, False))


def _rules(op: Op) -> Iterator[tuple[Callable[..., Any], int]]:
    """Yield the functions that get a node's operands and attributes, and how many arguments come first."""
    for rule, leading in ((op.expand, 0), (op.shape, 0), (op.reference, 0), (op.lower, 1)):
        if rule is not None:
            yield rule, leading


@functools.lru_cache(maxsize=1024)
def _check_call(op: Op, count: int, keys: tuple[str, ...]) -> None:
    """Refuse operands and attributes that the op does not have, even while no shape is known."""
    if "subgraph" in keys:
        raise ValueError("'subgraph' is not an attribute that a file may hold")
    if isinstance(op.reference, np.ufunc) and (keys or count != op.reference.nin):
        raise TypeError(f"expected {op.reference.nin} operands and no attributes")
    if op.function and op.scalar and set(keys) - set(inspect.signature(op.function).parameters):
        raise TypeError(f"got unexpected attributes among {listing(keys)}")
    for rule, leading in _rules(op):
        if inspect.isfunction(rule) or isinstance(rule, functools.partial):
            inspect.signature(rule, follow_wrapped=False).bind(
                *[None] * (leading + count), **dict.fromkeys(keys)
            )


class _Decoder:
    def __init__(self, inputs: Sequence[Value], tensor: Callable[[str], np.ndarray]) -> None:
        self.nodes: list[Node] = []
        self._inputs = inputs
        self._constant = functools.cache(lambda key: constant(tensor(key)))

    def value(self, place: Any) -> Value:
        match place:
            case ["input", index]:
                return self._inputs[position(index, len(self._inputs), "input")]
            case ["node", number, index]:  # only earlier nodes are there, so there can be no cycle
                results = self.nodes[
                    position(number, len(self.nodes), "among the earlier nodes, node")
                ].outputs
                return results[position(index, len(results), "result")]
            case ["tensor", str(key)]:
                return self._constant(key)
            case ["number", number] if type(_decode_attribute(number)) in (int, float):
                return constant(_decode_attribute(number))
        raise ValueError("expected a value as an input, a node's result, a tensor or a number")

    def add(self, op: Op, record: Any) -> Node:
        name = record["name"]
        with about(f"{op.name} (node {brief(name)})"):
            inputs = [self.value(place) for place in field(record, "inputs", list)]
            attrs = {key: _decode_attribute(attr) for key, attr in field(record, "attrs", dict).items()}
            linked = sorted(attr.index for attr in attrs.values() if type(attr) is FromInput)
            count = len(inputs) - len(linked)
            if count < 0 or linked != list(range(count, len(inputs))):
                raise ValueError("expected the inputs that are attributes to come last, once each")
            _check_call(op, count, tuple(attrs))
        self.nodes.append(make_node(op, inputs, attrs, name))
        return self.nodes[-1]


def _find_ops(records: Sequence[Any]) -> list[Op]:
    ops, unknown = [], dict[str, list[str]]()
    for record in records:
        op, name = field(record, "op", str), field(record, "name", str)
        if known := stored_op(op):
            ops.append(known)
        else:
            unknown.setdefault(op, []).append(name)
    if unknown:
        found = "; ".join(f"{brief(op)} at {listing(names)}" for op, names in unknown.items())
        raise ValueError(f"unknown ops: {found}. Register your own with td.ops.register before loading")
    return ops


def decode(document: Any, tensor: Callable[[str], np.ndarray]) -> tuple[Graph, list[str]]:
    """Return a document's graph and the names of its parameters. `tensor` reads a constant."""
    if (version := field(document, "version", int)) != VERSION:
        advice = "; upgrade Treadle to read it" if version > VERSION else ""
        raise ValueError(f"expected version {VERSION} of the format, got version {brief(version)}{advice}")
    described, records, ends = (field(document, key, list) for key in ("inputs", "nodes", "outputs"))
    inputs = [_decode_input(record) for record in described]
    if len({value.name for value in inputs}) != len(inputs) or not ends:
        raise ValueError("expected inputs with distinct names, and at least one output")
    decoder, total = _Decoder(inputs, tensor), 0
    for op, record in zip(_find_ops(records), records, strict=True):
        total += len(decoder.add(op, record).outputs)
        check_results(total, len(records))

    def marked(key: str) -> list[str]:
        return [record["name"] for record in described if field(record, key, bool, False)]

    outputs = [decoder.value(field(end, "value", list)) for end in ends]
    return Graph(outputs, inputs, marked("state"), [field(end, "name", str) for end in ends]), marked(
        "parameter"
    )
