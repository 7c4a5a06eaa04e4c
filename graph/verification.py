"""A check of the invariants that every pass keeps."""

from .inference import make_node
from .ir import Graph, bodies_of, is_deferred


def verify(graph: Graph, typed: bool = True) -> None:
    """Raise ValueError unless every value is defined before its use and has the type that its rule gives."""
    names = [value.name for value in graph.inputs]
    if len(set(names)) != len(names):
        raise ValueError(f"inputs share a name: {names}")
    defined = set(graph.inputs)
    for node in graph.nodes:
        for value in node.inputs:
            if value.data is None and value not in defined:
                raise ValueError(f"{node} reads {value}, which is neither an input nor an earlier result")
        if node.subgraph is not None:
            verify(node.subgraph, typed)
        for body in bodies_of(node).values():
            verify(body, typed)
        if not is_deferred(node):
            again = make_node(node._definition, node.inputs, node.attrs, node.name)
            if [value.type for value in again.outputs] != [value.type for value in node.outputs]:
                raise ValueError(f"{node} has results {node.outputs}, but its rule gives {again.outputs}")
        defined.update(node.outputs)
    for value in graph.outputs:
        if value.data is None and value not in defined:
            raise ValueError(f"output {value} is not defined")
    if typed and (untyped := [value for value in defined if not value.type.known]):
        raise ValueError(f"{untyped[0]} is not fully typed")
