"""Typing and partitioning one layer of a deep model, and copying the result for each layer that is alike."""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from treadle.graph import (
    Graph,
    Node,
    Rewriter,
    TensorType,
    Value,
    cached_property,
    constant,
    infer,
    is_deferred,
    is_number,
    op_of,
    variable,
)
from treadle.graph.ir import G, copy_node, follows_from_shape, with_outputs
from treadle.graph.simplification import stand_in

from .interface import Property
from .partitioner import optimize
from .periods import cuts_between_layers

_COMPARED = 4  # earlier layers whose inputs may be like those of the next
_LEAST_COPIES = 2  # that repay the cuts


class _Piece:
    """Some consecutive nodes.

    Attributes:
        ports: The variables, and the results of earlier nodes, that they read.
        results: Those of theirs that are used elsewhere.
        form: A number that pieces have in common if they differ only in their names and ports.
    """

    def __init__(self, graph: Graph, nodes: Sequence[Node], forms: dict[Hashable, int]) -> None:
        self.nodes, self.results = nodes, graph.escaping(nodes)
        places = {value: n for n, value in enumerate(value for node in nodes for value in node.outputs)}
        read = (value for node in nodes for value in node.inputs)
        self.ports = [*{value: None for value in read if value not in places and value.data is None}]
        places.update({value: ~n for n, value in enumerate(self.ports)})

        def place(value: Value) -> Hashable:
            return places[value] if value in places else stand_in(value)

        form = [
            (op_of(node), repr(node.attrs), *node.attrs.values(), *[place(value) for value in node.inputs])
            for node in nodes
        ]
        self.form = forms.setdefault((*form, *map(places.get, self.results)), len(forms))

    def optimised(self, kind: type[Graph], inputs: Sequence[Value], properties: Sequence[Property]) -> Graph:
        """Return the piece as a graph for these inputs, of which constants become part of it."""
        ports = [variable(f"port {number}", value.type) for number, value in enumerate(inputs)]
        pairs = zip(ports, inputs, strict=True)
        constants = {port.name: value for port, value in pairs if value.data is not None}
        rewriter = Rewriter()
        rewriter.replace(self.ports, ports)
        rewriter.visit(self.nodes)
        typed = infer(kind(rewriter.current(self.results), ports), constants=constants, fold_shapes=True)
        return optimize(typed, properties)

    @cached_property
    def places(self) -> dict[str, int]:
        """The nodes' numbers by name."""
        return {node.name: number for number, node in enumerate(self.nodes)}


def _reads_hoisted(graph: Graph, previous: _Piece, piece: _Piece) -> bool:
    """Return whether floats that only this piece reads are made far ahead, where no pattern would see how.

    Some files begin by dequantising the weights of every layer.
    """
    near, own = set(previous.nodes), set(piece.nodes)
    far = (x for x in piece.ports if x.node and x.node not in near and own.issuperset(graph.consumers(x)))
    return any(x.dtype is None or x.dtype.kind == "f" for x in far)


def _are_alike(first: Value, second: Value) -> bool:
    """Return whether typing and partitioning cannot tell two inputs apart. Sizes may leave a guard."""
    if first.data is None and second.data is None:
        return len(first.shape) == len(second.shape) and first.type == second.type
    return stand_in(first) == stand_in(second) and follows_from_shape(first) == follows_from_shape(second)


class _Template(NamedTuple):
    """The graph that a piece became for some inputs, and the results of its nodes on any others so far."""

    piece: _Piece
    inputs: Sequence[Value]
    graph: Graph
    copies: dict[Hashable, Sequence[Value]]

    def copied(self, piece: _Piece, inputs: Sequence[Value], number: int) -> list[Value]:
        """Return the results of a piece of the same form, with its own names."""

        def renamed(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            copy, prefix = copy_node(node, operands), "" if node.subgraph is None else f"{node.attrs['by']}_"
            if (place := self.piece.places.get(node.name.removeprefix(prefix))) is None:
                copy.name = f"{node.name}.{number}"
            else:
                copy.name, copy.origin = prefix + piece.nodes[place].name, piece.nodes[place].origin
            if prefix and isinstance(runner := node.attrs["runner"], Graph):  # whose nodes name the steps
                copy.attrs = {**node.attrs, "runner": Rewriter(renamed).rebuild(runner)}
            return copy.outputs

        def once(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
            """What every layer computes from the same values, such as a mask, is computed once."""
            if (key := (node, *operands)) not in self.copies:
                self.copies[key] = renamed(node, operands)
            return self.copies[key]

        rewriter = Rewriter(once)
        rewriter.replace(self.graph.inputs, inputs)
        rewriter.visit(self.graph.nodes)
        return rewriter.current(self.graph.outputs)


class Layers(Generic[G]):
    """A graph, cut into pieces if it repeats a long run of nodes.

    Attributes:
        pieces: Empty if nothing would be gained.
    """

    def __init__(self, graph: G) -> None:
        self._graph, self.pieces, nodes = graph, list[_Piece](), graph.nodes
        is_plain = all(node.pure and node.subgraph is None and not op_of(node).control for node in nodes)
        if not is_plain or not (cuts := cuts_between_layers(graph)):
            return
        forms: dict[Hashable, int] = {}
        edges = itertools.pairwise(sorted({0, *cuts, len(nodes)}))
        try:
            pieces = [_Piece(graph, nodes[start:end], forms) for start, end in edges]
        except TypeError:  # a user's op may take any attribute
            return
        is_worth = len(pieces) - len(forms) >= _LEAST_COPIES
        if is_worth and not any(_reads_hoisted(graph, *pair) for pair in itertools.pairwise(pieces[:-1])):
            self.pieces = pieces

    def optimised(self, types: Mapping[str, TensorType], properties: Sequence[Property]) -> G | None:
        """Return the graph typed and partitioned, or None if a node's form needs more than its piece."""
        graph, outer = self._graph, Rewriter()
        variables = {value.name: variable(value.name, types[value.name]) for value in graph.inputs}
        templates = collections.defaultdict[int, list[_Template]](list)  # by form

        def current(values: Sequence[Value]) -> list[Value]:
            return [variables[x.name] if x.is_variable else x for x in outer.current(values)]

        for number, piece in enumerate(self.pieces):
            inputs, latest = current(piece.ports), templates[piece.form][-_COMPARED:]
            template = next((each for each in latest if all(map(_are_alike, each.inputs, inputs))), None)
            if template is None:
                made = piece.optimised(type(graph), inputs, properties)
                if any(map(is_deferred, made.nodes)):
                    return None
                templates[piece.form].append(template := _Template(piece, inputs, made, {}))
            outer.replace(piece.results, template.copied(piece, inputs, number))
        outputs = [constant(np.asarray(x.data)) if is_number(x) else x for x in current(graph.outputs)]
        return with_outputs(graph, outputs, [*variables.values()])
