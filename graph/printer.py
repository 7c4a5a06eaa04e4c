"""Graphs as typed text."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from .bodies import ENDLESS
from .ir import FromInput, Graph, Node, Value, bodies_of
from .names import quote


def describe_constant(value: Value, reader: Node | None = None) -> str:
    """Return a scalar's digits, or a larger constant's type."""
    if (
        reader
        and reader.op == "loop"
        and value is reader.inputs[0]
        and value.shape == ()
        and value.data >= ENDLESS
    ):
        return "unlimited"
    return str(value.data) if value.shape == () else f"constant({value.type})"


def describe_attrs(node: Node, label: Callable[[Value], str]) -> list[str]:
    """Return `name=value` for each attribute that differs from its default."""
    shown = []
    for name, attr in node.attrs.items():
        if isinstance(attr, FromInput):
            shown.append(f"{name}={label(node.inputs[attr.index])}")
        elif not isinstance(attr, Graph) and node._definition.defaults.get(name, ...) != attr:
            shown.append(f"{name}={attr if isinstance(attr, np.dtype) else repr(attr)}")
    return shown


def render(graph: Graph) -> str:
    """Return the text of a graph: one line for each node with its results' types, inner graphs indented."""
    names = {value.name: "%" + quote(value.name) for value in graph.inputs}
    header = [f"{names[value.name]}: {value.type}" for value in graph.inputs]
    signature = ", ".join(header) if len(header) <= 3 else "".join(f"\n    {item}," for item in header) + "\n"
    return "\n".join([f"graph({signature}):", *_body(graph, names, itertools.count(), "  ")])


def _body(graph: Graph, ports: dict[str, str], numbers: Iterator[int], indent: str) -> Iterator[str]:
    results: dict[Value, str] = {}

    def label(value: Value, reader: Node | None = None) -> str:
        if value.node is not None:
            return results[value]
        return ports[value.name] if value.is_variable else describe_constant(value, reader)

    for node in graph.nodes:
        results.update({value: f"%{next(numbers)}" for value in node.outputs})
        left = ", ".join(f"{results[value]}: {value.type}" for value in node.outputs)
        deferred = sum(isinstance(attr, FromInput) for attr in node.attrs.values())
        operands = [label(value, node) for value in node.inputs[: len(node.inputs) - deferred]]
        if (inner := node.subgraph) is None:
            call = f"{quote(node.op)}({', '.join(operands + describe_attrs(node, label))})"
            yield f"{indent}{left} = {call}{':' * bool(bodies_of(node))}"
            for key, body in bodies_of(node).items():
                own = {port.name: f"%{next(numbers)}" for port in body.inputs}
                header = ", ".join(f"{own[port.name]}: {port.type}" for port in body.inputs)
                yield f"{indent}  {key}({header}):"
                yield from _body(body, own, numbers, indent + "    ")
        else:
            yield f"{indent}{left} = region[{quote(node.attrs['by'])}]({', '.join(operands)}):"
            inner_ports = {port.name: text for port, text in zip(inner.inputs, operands, strict=True)}
            yield from _body(inner, inner_ports, numbers, indent + "  ")
    yield f"{indent}return {', '.join(map(label, graph.outputs))}"
