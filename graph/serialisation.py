"""A graph as a flat table, which is what files and pickles hold.

Values are numbered: first the leaves, which are the variables and constants, then each node's results in
turn. A node is a row that names its inputs by number. A row can only name earlier values, so no table
describes a cycle, and neither writing nor reading one recurses, but into the body of a branch or a loop.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .expression import Expression, value_of
from .inference import make_node
from .ir import FromInput, Graph, Node, Origin, Value
from .op import Attrs, Op
from .registry import retired_ops
from .rules import blame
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
        if retired_ops.get(op.name) is op:
            values += _migrated(Row(op, numbers, attrs, types, name, origin), inputs)
        elif types is None:
            values += make_node(op, inputs, attrs, name, origin).outputs
        else:
            values += Node(op, inputs, attrs, types, name, origin).outputs


def _migrated(row: Row, inputs: Sequence[Value]) -> list[Value]:
    """Return the results of the nodes that now stand for a retired op."""
    symbols = [Expression([value]) for value in inputs]
    linked = {key: symbols[attr.index] for key, attr in row.attrs.items() if type(attr) is FromInput}
    try:
        assert row.op.expand
        results = row.op.expand(*symbols[: len(symbols) - len(linked)], **{**row.attrs, **linked})
    except Exception as error:
        raise blame(error, row.op.name, row.name, [value.type for value in inputs], row.origin) from None
    values = [value_of(result) for result in row.op.results(results)]
    if (last := values[0].node) is not None:
        last.name = row.name
    return values
