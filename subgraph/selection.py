"""Asking a property's selectors which nodes belong together."""

import collections
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from treadle.graph import Graph, Node, bodies_of, in_program_order, is_deferred

from .interface import Property, Selector

Answer = TypeVar("Answer")

# A node that filters dropped is offered again from later seeds. To keep the total linear, a region takes
# in only so many nodes that were dropped often.
_OFTEN = 4
_RETRIED = 64


class PropertyError(RuntimeError):
    """A property or its selector raised an error or broke the contract."""


class Candidate(NamedTuple):
    """Nodes, in order, that a selector wants in one region."""

    nodes: list[Node]
    selector: Selector


def ask(owner: Property, method: Callable[..., Answer], *args: object) -> Answer:
    """Call a property's or a selector's method, and name the property if it fails."""
    try:
        return method(*args)
    except Exception as error:
        about = f" at node {args[0].name!r}" if args and isinstance(args[0], Node) else ""
        what = getattr(method, "__name__", "a call")
        raise PropertyError(f"property {owner.name} failed in {what}(){about}: {error!r}") from error


def filtered(owner: Property, candidate: Candidate, strict: bool = True) -> list[Node]:
    """Return the nodes that the selector's filter keeps, in order."""
    answer = ask(owner, candidate.selector.filter, list(candidate.nodes))
    try:
        kept = set(answer)
    except TypeError:
        raise PropertyError(f"property {owner.name}: filter() must return nodes, got {answer!r}") from None
    if strict and (strangers := kept.difference(candidate.nodes)):
        raise PropertyError(
            f"property {owner.name}: filter() returned {strangers.pop()!r}, which it was not given"
        )
    return [node for node in candidate.nodes if node in kept]


def candidates(graph: Graph, owner: Property) -> list[Candidate]:
    """Grow and filter a region from each seed in turn. No node is in two, but they may form cycles."""
    if not (seeds := owner._seeds(graph)):
        return []
    # Regions do not nest, a body is partitioned on its own, and a deferred node has yet to take its form.
    taken = {n for n in graph.nodes if n.subgraph is not None or bodies_of(n) or is_deferred(n)}
    drops: collections.Counter[Node] = collections.Counter()

    def grow(selector: Selector, seed: Node) -> list[Node]:
        """Return the seed and the neighbours that the selector takes in, breadth first."""
        members, queue, retried = {seed}, [seed], 0
        for node in queue:
            questions: list[tuple[Callable[[Node, Node], bool], Node]]
            questions = [(selector.select_input, value.node) for value in node.inputs if value.node]
            questions += [(selector.select_output, user) for v in node.outputs for user in graph.consumers(v)]
            for question, other in dict.fromkeys(questions):
                if other in members or other in taken:
                    continue
                is_retry = drops[other] >= _OFTEN
                if not (is_retry and retried >= _RETRIED) and ask(owner, question, node, other):
                    members.add(other)
                    queue.append(other)
                    retried += is_retry
        return in_program_order(members)

    found = []
    for seed in seeds:
        if seed in taken:
            continue
        selector = ask(owner, owner.selector)
        if not isinstance(selector, Selector):
            raise PropertyError(f"property {owner.name}: selector() must return a Selector, got {selector!r}")
        selector.graph = graph
        if ask(owner, selector.select, seed):
            grown = grow(selector, seed)
            kept = filtered(owner, Candidate(grown, selector))
            taken.update(kept)
            drops.update(node for node in grown if node not in taken)
            if kept:
                found.append(Candidate(kept, selector))
    return found
