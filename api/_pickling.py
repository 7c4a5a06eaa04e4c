"""Graphs as flat tables, for pickle, which would otherwise recurse once for each node of a chain."""

import copyreg
import os
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.formats import FileNames, file_names, give_names
from treadle.graph import (
    Expression,
    Graph,
    Op,
    TensorType,
    constant,
    is_pinned,
    state_names,
    stored_name,
    stored_op,
    variable,
)
from treadle.graph.serialisation import Row, read_rows, to_table
from treadle.ops.region import REGION
from treadle.ops.user import UserOp


def as_tables(graph: Graph) -> tuple[object, ...]:
    """Return the arguments of `from_tables`. An inner graph is an attribute, and pickles itself."""
    values, declared = file_names(graph)
    whole = Graph([*graph.outputs, *values.values()]) if values else graph
    leaves, rows, numbers = to_table(whole, graph.inputs)
    outputs, named = (
        numbers[: len(graph.outputs)],
        dict(zip(values, numbers[len(graph.outputs) :], strict=True)),
    )
    described = [(value.data, value.name, value.type, is_pinned(value)) for value in leaves]
    plain, inputs = [tuple(row) for row in rows], range(len(graph.inputs))
    return (
        type(graph),
        described,
        plain,
        outputs,
        inputs,
        state_names(graph),
        graph.list_outputs(),
        named,
        declared,
    )


def from_tables(
    kind: type[Graph],
    leaves: Sequence[tuple[Any, ...]],
    rows: Sequence[Row],
    outputs: Sequence[int],
    inputs: Sequence[int],
    states: frozenset[str],
    names: Sequence[str],
    named: Mapping[str, int] | None = None,
    declared: Mapping[str, TensorType] | None = None,
) -> Graph:
    """Make a graph again, with its nodes in the same order."""
    values = [variable(*rest) if data is None else constant(data) for data, *rest in leaves]
    read_rows(values, rows)
    graph = kind([values[number] for number in outputs], [values[number] for number in inputs], states, names)
    give_names(
        graph, FileNames({name: values[number] for name, number in (named or {}).items()}, declared or {})
    )
    return graph


def _op_named(name: str) -> Op:
    op = REGION if name == REGION.name else stored_op(name)
    if op is None:
        raise ValueError(f"unknown op {name!r}. Register your own with td.ops.register before unpickling")
    return op


def _reduce_body(body: Expression) -> tuple[Any, ...]:
    return from_tables, as_tables(body)


copyreg.pickle(Expression, _reduce_body)  # a reader's bodies are not Symbols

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
