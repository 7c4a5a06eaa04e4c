"""A graph's table as JSON: version 1 of Treadle's own format, which docs/models.md describes."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from treadle.graph import Graph, Op, TensorType, Value, about, as_shape, flatten, stored_name, stored_op
from treadle.graph.ir import FromInput, constant, declared_types, is_number, is_pinned, state_names, variable
from treadle.graph.names import NamedShape
from treadle.graph.serialisation import Row, read_rows, to_table
from treadle.ops.user import UserOp

from ..checked_json import brief, check_results, expect, field, listing, position
from ..file_names import FileNames, file_names, give_names

VERSION = 1

Place = list[object]  # where a value is, such as ["input", 0] or ["node", 3, 0]

_DEEPEST = 100  # levels of tuples in an attribute
_DTYPES = {name: np.dtype(name) for name in (np.dtype(code).name for code in "?bhiqBHIQefd")}


def _encode_attribute(attr: object, depth: int = 0) -> object:
    if type(attr) is tuple and depth < _DEEPEST:
        return [_encode_attribute(item, depth + 1) for item in attr]
    if type(attr) is FromInput:
        return {"input": attr.index}
    if attr is not None and type(attr) not in (bool, int, float, str):
        raise TypeError(
            f"expected attributes of numbers, strings, None and tuples of those, got {brief(attr)}"
        )
    return {"float": repr(attr)} if type(attr) is float and not math.isfinite(attr) else attr


def _decode_attribute(attr: object, depth: int = 0) -> object:
    if depth > _DEEPEST:
        raise ValueError(f"expected attributes nested at most {_DEEPEST} deep")
    if type(attr) is list:
        return tuple([_decode_attribute(item, depth + 1) for item in attr])
    if type(attr) is dict and "input" in attr and not depth:
        return FromInput(field(attr, "input", int))
    return float(field(attr, "float", str)) if type(attr) is dict else attr


def _encode_type(type: TensorType) -> dict[str, object]:
    dtype, shape = type
    record = {"dtype": None if dtype is None else dtype.name, "shape": None if shape is None else list(shape)}
    if isinstance(shape, NamedShape):
        return {**record, "names" if shape.promised else "labels": list(shape.names)}
    return {**record}


def _encode_input(graph: Graph, value: Value, is_parameter: bool) -> dict[str, object]:
    flags = {"parameter": is_parameter, "state": value.name in state_names(graph), "pinned": is_pinned(value)}
    return {
        "name": value.name,
        **_encode_type(declared_types(graph)[value.name]),
        **{key: True for key, is_set in flags.items() if is_set},
    }


def _encode_row(row: Row, places: Sequence[Place]) -> dict[str, object]:
    with about(f"{row.op.name} (node {row.name!r}) cannot be saved"):
        if isinstance(row.op, UserOp):
            row.op.check_current()
        attrs = {key: _encode_attribute(attr) for key, attr in row.attrs.items()}
    inputs = [places[number] for number in row.inputs]
    return {"op": stored_name(row.op), "name": row.name, "inputs": inputs, "attrs": attrs}


def encode(graph: Graph, params: Collection[str]) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """Return a graph's JSON, with regions opened, and its constants under keys that no parameter has."""
    values, declared = file_names(graph)
    whole = Graph([*graph.outputs, *values.values()], graph.inputs)
    leaves, rows, numbers = to_table(flatten(whole), graph.inputs)
    outputs, inner = numbers[: len(graph.outputs)], numbers[len(graph.outputs) :]
    positions = {value.name: index for index, value in enumerate(graph.inputs)}
    constants: dict[str, np.ndarray] = {}

    def place_of(leaf: Value) -> Place:
        if leaf.is_variable:
            return ["input", positions[leaf.name]]
        if is_number(leaf):
            return ["number", _encode_attribute(leaf.data)]
        key = f"constant:{len(constants)}"
        while key in params:
            key += "_"
        constants[key] = leaf.data
        return ["tensor", key]

    places = [place_of(leaf) for leaf in leaves]
    places += [["node", n, index] for n, row in enumerate(rows) for index in range(len(row.types or ()))]
    named = zip(graph.list_outputs(), outputs, strict=True)
    document: dict[str, object] = {
        "version": VERSION,
        "inputs": [_encode_input(graph, value, value.name in params) for value in graph.inputs],
        "nodes": [_encode_row(row, places) for row in rows],
        "outputs": [{"name": name, "value": places[number]} for name, number in named],
    }
    if values:
        document["values"] = {name: places[number] for name, number in zip(values, inner, strict=True)}
        document["declared"] = {name: _encode_type(type) for name, type in declared.items()}
    return document, constants


def _decode_type(record: object) -> TensorType:
    members = expect(record, dict, "a type")
    dtype, shape = members.get("dtype"), members.get("shape")
    if dtype is not None and expect(dtype, str, "its dtype") not in _DTYPES:
        raise ValueError(f"expected a dtype among {', '.join(sorted(_DTYPES))}, got {brief(dtype)}")
    sizes = None if shape is None else as_shape(expect(shape, list, "its shape"))
    if key := next((key for key in ("names", "labels") if key in members), None):
        names = [n if n is None else expect(n, str, "a size's name") for n in field(members, key, list)]
        if sizes is None or len(names) != len(sizes):
            raise ValueError(f"expected {key} for the axes of shape {sizes}, got {len(names)}")
        pairs = zip(names, sizes, strict=True)
        sizes = NamedShape([(name or None) if size is None else size for name, size in pairs], key == "names")
    return TensorType(None if dtype is None else _DTYPES[dtype], sizes)


def _decode_input(record: object) -> Value:
    name = field(record, "name", str)
    with about(f"input {brief(name)}"):
        return variable(name, _decode_type(record), field(record, "pinned", bool, False))


def _decode_names(document: object, decoder: "_Decoder") -> FileNames:
    values, declared = {}, {}
    for name, place in field(document, "values", dict, {}).items():
        with about(f"value {brief(name)}"):
            values[name] = decoder.values[decoder.number(place)]
    for name, record in field(document, "declared", dict, {}).items():
        with about(f"output {brief(name)}"):
            declared[name] = _decode_type(record)
    return FileNames(values, declared)


def _rules(op: Op) -> Iterator[tuple[Callable[..., object], int]]:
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
            signature = inspect.signature(rule, follow_wrapped=False)
            signature.bind(*[None] * (leading + count), **dict.fromkeys(keys))


class _Decoder:
    """Turns places into the numbers of a table, checking each. A constant is numbered at its first use."""

    def __init__(self, inputs: Sequence[Value], tensor: Callable[[str], np.ndarray]) -> None:
        self.values = list(inputs)
        self._input_count = len(inputs)
        self._results: list[range] = []  # by node
        self._tensor = functools.cache(lambda key: self._new_constant(tensor(key)))

    def _new_constant(self, data: object) -> int:
        self.values.append(constant(data))
        return len(self.values) - 1

    def number(self, place: object) -> int:
        """Return where in `values` a place is."""
        match place:
            case ["input", index]:
                return position(index, self._input_count, "input")
            case ["node", node, index]:  # only earlier nodes are there, so there can be no cycle
                results = self._results[position(node, len(self._results), "among the earlier nodes, node")]
                return results[position(index, len(results), "result")]
            case ["tensor", str(key)]:
                return self._tensor(key)
            case ["number", number] if type(_decode_attribute(number)) in (int, float):
                return self._new_constant(_decode_attribute(number))
        raise ValueError("expected a value as an input, a node's result, a tensor or a number")

    def add(self, op: Op, record: object) -> int:
        """Make a record's node, and return how many results it has."""
        name = field(record, "name", str)
        with about(f"{op.name} (node {brief(name)})"):
            inputs = [self.number(place) for place in field(record, "inputs", list)]
            attrs = {key: _decode_attribute(attr) for key, attr in field(record, "attrs", dict).items()}
            linked = sorted(attr.index for attr in attrs.values() if type(attr) is FromInput)
            count = len(inputs) - len(linked)
            if count < 0 or linked != list(range(count, len(inputs))):
                raise ValueError("expected the inputs that are attributes to come last, once each")
            _check_call(op, count, tuple(attrs))
        first = len(self.values)
        read_rows(self.values, [Row(op, inputs, attrs, None, name)])
        self._results.append(range(first, len(self.values)))
        return len(self.values) - first


def _find_ops(records: Sequence[object]) -> list[Op]:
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


def decode(document: object, tensor: Callable[[str], np.ndarray]) -> tuple[Graph, list[str]]:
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
        total += decoder.add(op, record)
        check_results(total, len(records))

    def marked(key: str) -> list[str]:
        return [record["name"] for record in described if field(record, key, bool, False)]

    outputs = [decoder.values[decoder.number(field(end, "value", list))] for end in ends]
    names = [field(end, "name", str) for end in ends]
    graph = Graph(outputs, inputs, marked("state"), names)
    give_names(graph, _decode_names(document, decoder))
    return graph, marked("parameter")
