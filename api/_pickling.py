"""Graphs as flat tables, for pickle, which would otherwise recurse once for each node of a chain."""

import copyreg
import os
from collections.abc import Sequence
from typing import Any

from treadle.graph import (
    Graph,
    Node,
    Op,
    Value,
    constant,
    is_pinned,
    op_of,
    state_names,
    stored_name,
    stored_op,
    variable,
)
from treadle.ops.region import REGION
from treadle.ops.user import UserOp


def as_tables(graph: Graph) -> tuple[Any, ...]:
    """Return the arguments of `from_tables`. Values are numbered: variables and constants, then results."""
    nodes = graph.nodes
    read = [*graph.inputs, *(value for node in nodes for value in node.inputs), *graph.outputs]
    leaves = [value for value in dict.fromkeys(read) if value.node is None]
    results = [value for node in nodes for value in node.outputs]
    numbers = {value: number for number, value in enumerate(leaves + results)}

    def numbered(values: Sequence[Value]) -> list[int]:
        return [numbers[value] for value in values]

    return (
        type(graph),
        [(value.data, value.name, value.type, is_pinned(value)) for value in leaves],
        [
            (op_of(n), numbered(n.inputs), dict(n.attrs), [v.type for v in n.outputs], n.name, n.origin)
            for n in nodes
        ],
        numbered(graph.outputs),
        numbered(graph.inputs),
        state_names(graph),
        graph.list_outputs(),
    )


def from_tables(
    kind: type[Graph],
    leaves: Sequence[Any],
    nodes: Sequence[Any],
    outputs: Sequence[int],
    inputs: Sequence[int],
    states: frozenset[str],
    names: Sequence[str],
) -> Graph:
    """Make a graph again, with its nodes in the same order."""
    values = [variable(*declared) if data is None else constant(data) for data, *declared in leaves]
    for op, operands, *rest in nodes:
        values += Node(op, [values[number] for number in operands], *rest).outputs
    return kind([values[number] for number in outputs], [values[number] for number in inputs], states, names)


def _op_named(name: str) -> Op:
    op = REGION if name == REGION.name else stored_op(name)
    if op is None:
        raise ValueError(f"unknown op {name!r}. Register your own with td.ops.register before unpickling")
    return op


# The users' ops that were pickled here. A pickle that comes back gets the very op that it left with.
_tokens: dict[Op, str] = {}


def _users_op(name: str, token: str) -> Op:
    return next((op for op, known in _tokens.copy().items() if known == token), None) or _op_named(name)


def _reduce_users_op(op: UserOp) -> tuple[Any, ...]:
    op.check_current()
    return _users_op, (op.name, _tokens.setdefault(op, os.urandom(16).hex()))


# An op travels by name, as a function does: its rules are closures.
copyreg.pickle(Op, lambda op: (_op_named, (stored_name(op),)))
copyreg.pickle(UserOp, _reduce_users_op)
