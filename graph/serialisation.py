"""A graph as a flat table, which is what files, pickles and the bodies of branches and loops hold.

Values are numbered: first the leaves, which are the variables and constants, then each node's results in
turn. A node is a row that names its inputs by number. A row can only name earlier values, so no table
describes a cycle, and neither writing nor reading one recurses. Files and bodies differ only in how they
spell a row.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .inference import make_node
from .ir import FromInput, Graph, Node, Origin, Value
from .op import Attrs, Op
from .registry import get
from .types import TensorType


class Row(NamedTuple):
    """One node. `types` are its results'; where they are None, the op's rules check it and find them."""

    op: Op
    inputs: Sequence[int]
    attrs: Attrs
    types: Sequence[TensorType] | None
    name: str
    origin: Origin = None


class Table(NamedTuple):
    """A graph's leaves, its nodes in program order, and the numbers of its outputs."""

    leaves: list[Value]
    rows: list[Row]
    outputs: list[int]


def to_table(graph: Graph, first: Sequence[Value]) -> Table:
    """Return a graph's table. Its leaves are `first`, then the others in the order of their first use."""
    nodes = graph.nodes
    read = [*first, *(value for node in nodes for value in node.inputs), *graph.outputs]
    leaves = [value for value in dict.fromkeys(read) if value.node is None]
    results = [value for node in nodes for value in node.outputs]
    number = {value: index for index, value in enumerate(leaves + results)}.__getitem__
    rows = [
        Row(n._definition, [*map(number, n.inputs)], n.attrs, [v.type for v in n.outputs], n.name, n.origin)
        for n in nodes
    ]
    return Table(leaves, rows, [*map(number, graph.outputs)])


def read_rows(values: list[Value], rows: Iterable[Row]) -> None:
    """Make the node of each row, and append its results to `values`, which has the values so far."""
    for op, numbers, attrs, types, name, origin in rows:
        inputs = [values[number] for number in numbers]
        if types is None:
            values += make_node(op, inputs, attrs, name, origin).outputs
        else:
            values += Node(op, inputs, attrs, types, name, origin).outputs


# A body is an attribute, so it is spelled in tuples: (rows, outputs). Its leaves are left out, because they
# are the operands of the node that has it. A row is (a built-in op's name, the node's name, its operands, its
# plain attributes as (key, value), its attributes that come from inputs as (key, number of the value)).
# Saved files hold this form.
Body = tuple[tuple[tuple[Any, ...], ...], tuple[int, ...]]


def encode_body(outputs: Sequence[Value], inputs: Sequence[Value]) -> Body:
    """Return the nodes behind `outputs` as an attribute. `inputs` has all their variables and constants."""
    table, spelled = to_table(Graph(outputs), inputs), []
    assert len(table.leaves) == len(inputs)
    for row in table.rows:
        plain = tuple((key, attr) for key, attr in row.attrs.items() if type(attr) is not FromInput)
        linked = tuple((key, row.inputs[a.index]) for key, a in row.attrs.items() if type(a) is FromInput)
        operands = tuple(row.inputs[: len(row.inputs) - len(linked)])
        spelled.append((row.op.name, row.name, operands, plain, linked))
    return tuple(spelled), tuple(table.outputs)


def decode_body(body: Body) -> tuple[list[Row], Sequence[int]]:
    """Return a body's rows, and the numbers of its outputs."""
    (spelled, outputs), rows = body, []
    for op, name, operands, plain, linked in spelled:
        if not isinstance(name, str):
            raise TypeError(f"{op}: expected a string for name, got {name!r}")
        sources = dict(linked)
        attrs = dict(plain) | {key: FromInput(index) for index, key in enumerate(sources, len(operands))}
        rows.append(Row(get(op), [*operands, *sources.values()], attrs, None, name))
    return rows, outputs
