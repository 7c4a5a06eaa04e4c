"""Replacing what a pattern matches."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from .expression import Expression
from .ir import G, Graph, Node, Value
from .patterns import EMPTY, Match, Pattern
from .rewriting import Rewriter

_REACH = 8  # the most nodes from an anchor to the end of its pattern


class Anchor(NamedTuple):
    """A part of every spelling that is rare elsewhere, and the ops that it can end with."""

    pattern: Pattern
    ops: Collection[str]

    def is_at(self, node: Node) -> bool:
        return node.op in self.ops and any(self.pattern(node.outputs[0], EMPTY))


class Substitution(NamedTuple):
    """A pattern and its replacement.

    Attributes:
        build: Makes the replacement. It gets the pattern's names as keywords, with symbols for values, and
            `name` for the node that it makes.
        accepts: Whether the replacement is right for a match that ends at the given value.
        anchor: In a whole graph, the pattern is only tried shortly after a node that matches this.
    """

    pattern: Pattern
    build: Callable[..., Expression]
    accepts: Callable[[Match, Value], bool]
    anchor: Anchor | None = None

    def replacement(self, match: Match, name: str | None, rewriter: Rewriter) -> Expression:
        """Build the replacement for a match, on what its operands have become in `rewriter`."""
        names = {
            key: Expression(rewriter.current([meaning])) if isinstance(meaning, Value) else meaning
            for key, meaning in match.names.items()
        }
        return self.build(**names, name=name)

    def __call__(self, symbol: Expression) -> Expression:
        """Return the replacement if a match ends at `symbol`, and otherwise `symbol`.

        This is for a graph that is still being built. Whatever reads the matched nodes later still can.
        """
        (result,) = symbol.outputs
        for match in self.pattern(result, EMPTY):
            if self.accepts(match, result):
                return self.replacement(match, None, Rewriter())
        return symbol


class Found(NamedTuple):
    """A match in a graph. Only the result of its `last` node is used outside it."""

    substitution: Substitution
    match: Match
    last: Node


def possible_anchors(graph: Graph, substitutions: Sequence[Substitution]) -> list[Node]:
    """Return the nodes that have the op of an anchor. In most graphs there are none."""
    if not all(s.anchor for s in substitutions):
        return graph.nodes
    ops = {name for s in substitutions if s.anchor for name in s.anchor.ops}
    return [node for node in graph.nodes if node._definition.name in ops]


def find(graph: Graph, anchor: Node, substitutions: Sequence[Substitution]) -> Found | None:
    """Return the longest accepted match through `anchor` that leaves its nodes unused once it is replaced."""
    possible = [s for s in substitutions if s.anchor is None or s.anchor.is_at(anchor)]
    if not possible:
        return None
    # Whatever reads a node inside a match is inside too, so any path from the anchor meets the last node.
    path = [anchor]
    while len(path) <= _REACH and (readers := graph.consumers(path[-1].outputs[0])):
        path.append(readers[0])
    for last in reversed(path):
        result = last.outputs[0]
        for substitution in possible:
            for match in substitution.pattern(result, EMPTY):
                if (
                    anchor in match.nodes
                    and not any(value.node in match.nodes for value in match.operands)
                    and graph.escaping(list(match.nodes)) == [result]
                    and substitution.accepts(match, result)
                ):
                    return Found(substitution, match, last)
    return None


def substitute(graph: G, substitutions: Sequence[Substitution]) -> G:
    """Return `graph` with each match replaced, or `graph` itself if it has none."""
    ends: dict[Node, Found] = {}
    inside: set[Node] = set()
    for node in possible_anchors(graph, substitutions):
        found = None if node in inside else find(graph, node, substitutions)
        # The replacement reads its operands where the last node stood, by when a state may have changed.
        if found and not any(v.is_variable and v.name in graph.mutated for v in found.match.operands):
            ends[found.last] = found
            inside |= found.match.nodes

    def at_the_end_of_a_match(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node not in ends:
            return None
        return ends[node].substitution.replacement(ends[node].match, node.name, rewriter).outputs

    rewriter = Rewriter(at_the_end_of_a_match)
    return rewriter.rebuild(graph) if ends else graph
