"""A graph's table as JSON: Treadle's own format, which docs/models.md describes."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from treadle.graph import (
    Expression,
    Graph,
    Op,
    TensorType,
    Value,
    about,
    as_shape,
    flatten,
    stored_name,
    stored_op,
)
from treadle.graph.bodies import MAX_NESTING
from treadle.graph.ir import FromInput, constant, declared_types, is_number, is_pinned, state_names, variable
from treadle.graph.names import NamedShape
from treadle.graph.serialisation import Row, read_rows, to_table
from treadle.ops.user import UserOp

from ..checked_json import brief, check_results, expect, field, listing, position
from ..file_names import FileNames, file_names, give_names

VERSION = 2  # which adds bodies. A graph without any is written as version 1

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


class _Encoder:
    """Spells tables, and gathers their constants under keys that no parameter has."""

    def __init__(self, params: Collection[str]) -> None:
        self._params = params
        self._keys: dict[Value, str] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.version = 1  # the lowest that holds what has been spelled

    def _constant(self, leaf: Value) -> Place:
        if is_number(leaf):
            return ["number", _encode_attribute(leaf.data)]
        if leaf not in self._keys:
            key = f"constant:{len(self.constants)}"
            while key in self._params:
                key += "_"
            self._keys[leaf], self.constants[key] = key, leaf.data
        return ["tensor", self._keys[leaf]]

    def _row(self, row: Row, places: Sequence[Place]) -> dict[str, object]:
        with about(f"{row.op.name} (node {row.name!r}) cannot be saved"):
            if isinstance(row.op, UserOp):
                row.op.check_current()
            attrs = {
                key: {"graph": self._body(attr)}
                if row.op.control and isinstance(attr, Graph)
                else _encode_attribute(attr)
                for key, attr in row.attrs.items()
            }
        inputs = [places[number] for number in row.inputs]
        return {"op": stored_name(row.op), "name": row.name, "inputs": inputs, "attrs": attrs}

    def _body(self, body: Graph) -> dict[str, object]:
        self.version = VERSION
        return self.graph(body, (), [])[0]

    def graph(
        self, graph: Graph, params: Collection[str], more: list[Value]
    ) -> tuple[dict[str, object], list[Place]]:
        """Return the JSON of a graph and of what `more` values need, and those values' places."""
        leaves, rows, numbers = to_table(flatten(Graph([*graph.outputs, *more], graph.inputs)), graph.inputs)
        positions = {value.name: index for index, value in enumerate(graph.inputs)}
        places = [["input", positions[v.name]] if v.is_variable else self._constant(v) for v in leaves]
        places += [["node", n, index] for n, row in enumerate(rows) for index in range(len(row.types or ()))]
        named = zip(graph.list_outputs(), numbers, strict=False)
        document: dict[str, object] = {
            "inputs": [_encode_input(graph, value, value.name in params) for value in graph.inputs],
            "nodes": [self._row(row, places) for row in rows],
            "outputs": [{"name": name, "value": places[number]} for name, number in named],
        }
        return document, [places[number] for number in numbers[len(graph.outputs) :]]


def encode(graph: Graph, params: Collection[str]) -> tuple[dict[str, object], dict[str, np.ndarray]]:
    """Return a graph's JSON, with regions opened, and its constants under keys that no parameter has."""
    (values, declared), encoder = file_names(graph), _Encoder(params)
    document, places = encoder.graph(graph, params, [*values.values()])
    if values:
        document["values"] = dict(zip(values, places, strict=True))
        document["declared"] = {name: _encode_type(type) for name, type in declared.items()}
    return {"version": encoder.version, **document}, encoder.constants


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
    for rule, leading in ((op.expand, 0), (op.shape, 0), (op.reference, 0), (op.lower, 1), (op.control, 1)):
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

    def __init__(self, inputs: Sequence[Value], tensor: Callable[[str], np.ndarray], depth: int) -> None:
        self.values = list(inputs)
        self._read, self._depth = tensor, depth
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

    def _attribute(self, op: Op, attr: object) -> object:
        if not op.control or type(attr) is not dict:
            return _decode_attribute(attr)
        if self._depth >= MAX_NESTING:
            raise ValueError(f"expected branches and loops that nest at most {MAX_NESTING} deep")
        return _decode_graph(field(attr, "graph", dict), self._read, Expression, self._depth + 1)[0]

    def add(self, op: Op, record: object) -> int:
        """Make a record's node, and return how many results it has."""
        name = field(record, "name", str)
        with about(f"{op.name} (node {brief(name)})"):
            inputs = [self.number(place) for place in field(record, "inputs", list)]
            attrs = {key: self._attribute(op, attr) for key, attr in field(record, "attrs", dict).items()}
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


def _marked(document: object, key: str) -> list[str]:
    return [record["name"] for record in field(document, "inputs", list) if field(record, key, bool, False)]


def _decode_graph(
    document: object, tensor: Callable[[str], np.ndarray], kind: type[Graph], depth: int
) -> tuple[Graph, _Decoder]:
    described, records, ends = (field(document, key, list) for key in ("inputs", "nodes", "outputs"))
    inputs = [_decode_input(record) for record in described]
    if len({value.name for value in inputs}) != len(inputs) or not ends:
        raise ValueError("expected inputs with distinct names, and at least one output")
    decoder, total = _Decoder(inputs, tensor, depth), 0
    for op, record in zip(_find_ops(records), records, strict=True):
        total += decoder.add(op, record)
        check_results(total, len(records))
    outputs = [decoder.values[decoder.number(field(end, "value", list))] for end in ends]
    return kind(
        outputs, inputs, _marked(document, "state"), [field(end, "name", str) for end in ends]
    ), decoder


def decode(document: object, tensor: Callable[[str], np.ndarray]) -> tuple[Graph, list[str]]:
    """Return a document's graph and the names of its parameters. `tensor` reads a constant."""
    if not 1 <= (version := field(document, "version", int)) <= VERSION:
        advice = "; upgrade Treadle to read it" if version > VERSION else ""
        raise ValueError(
            f"expected version 1 or {VERSION} of the format, got version {brief(version)}{advice}"
        )
    graph, decoder = _decode_graph(document, functools.cache(tensor), Graph, 0)
    give_names(graph, _decode_names(document, decoder))
    return graph, _marked(document, "parameter")
