"""Replacing each region by one node that carries its inner graph."""

from collections.abc import Sequence

from treadle.graph import (
    Graph,
    Node,
    Rewriter,
    Value,
    bodies_of,
    in_bodies,
    infer,
    make_node,
    merge_shapes,
    rewrite,
    simplify,
    variable,
)
from treadle.graph.ir import G, declared_types, with_outputs
from treadle.graph.rewriting import inline
from treadle.graph.substitution import substitute
from treadle.ops.region import REGION, Lowered

from .interface import Property, Rewrite
from .ordering import order_groups
from .selection import Candidate, PropertyError, ask, candidates, filtered

_ROUNDS = 4  # of splitting and filtering again; after them, a piece that its filter would shrink is dropped


def optimize(graph: G, properties: Sequence[Property]) -> G:
    """Simplify a typed graph, then apply each property in turn. With none, leave it as it is."""
    if properties:
        graph = simplify(graph)
        if any(map(bodies_of, graph.nodes)):
            graph = rewrite(graph, in_bodies(lambda body: optimize(body, properties)))
    for owner in properties:
        graph = (
            substitute(graph, owner.substitutions) if isinstance(owner, Rewrite) else partition(graph, owner)
        )
    return graph


def partition(graph: G, owner: Property) -> G:
    """Return `graph` with the regions that a property selects and does not decline."""
    found = candidates(graph, owner)
    if not found:
        return graph
    rewriter, changed = Rewriter(), False
    for nodes, is_region in _settle(graph, owner, found):
        if is_region:
            subgraph, ports, results = _extract(graph, nodes)
            runner = ask(owner, owner.replace, subgraph)
            if runner is not None:
                attrs = {"subgraph": subgraph, "by": owner.name, "runner": _checked(owner, subgraph, runner)}
                name = f"{owner.name}_{nodes[-1].name}"
                region = make_node(REGION, rewriter.current(ports), attrs, name, nodes[0].origin)
                rewriter.replace(results, region.outputs)
                changed = True
                continue
        rewriter.visit(nodes)
    return with_outputs(graph, rewriter.current(graph.outputs)) if changed else graph


def splice(graph: G, owner: Property) -> G:
    """Return `graph` with the nodes of each region's replacement in its place, and so with no new region.

    A replacement is a graph, or None. Unlike that of a region, it may have variables of its own.
    """
    rewriter = Rewriter()
    for nodes, is_region in _settle(graph, owner, candidates(graph, owner)):
        if is_region:
            subgraph, ports, results = _extract(graph, nodes)
            if (replacement := ask(owner, owner.replace, subgraph)) is not None:
                body = Graph(replacement.outputs, subgraph.inputs)
                rewriter.replace(results, inline(body, rewriter.current(ports)))
                continue
        rewriter.visit(nodes)
    return type(graph)(rewriter.current(graph.outputs))


def _settle(graph: Graph, owner: Property, found: list[Candidate]) -> list[tuple[list[Node], bool]]:
    """Return all nodes as pieces in a valid order, each marked if it is a region that its filter accepts."""
    for attempt in range(_ROUNDS):
        pieces, survivors, settled = [], [], True
        for number, nodes in order_groups(graph, [candidate.nodes for candidate in found]):
            kept = []
            if number is not None:
                whole, selector = found[number]
                kept = nodes if nodes == whole else filtered(owner, Candidate(nodes, selector), strict=False)
                survivors += [Candidate(kept, selector)] if kept else []
                settled &= len(kept) in (0, len(nodes))
            pieces.append((nodes, len(kept) == len(nodes)))
        if settled or attempt == _ROUNDS - 1:
            break
        found = survivors
    return pieces


def _extract(graph: G, nodes: Sequence[Node]) -> tuple[G, list[Value], list[Value]]:
    """Return a region's inner graph, and the outer values of its inputs and outputs: one port for each."""
    used = dict.fromkeys(v for node in nodes for v in node.inputs + node.outputs if v.data is None)
    inside, results = set(nodes), graph.escaping(nodes)
    outer: dict[str, Value] = {}
    for number, value in enumerate(used):
        if value.node not in inside:
            name = value.name
            while name in outer:  # users may give several nodes one name
                name = f"{value.name}_{number}" if name == value.name else name + "_"
            outer[name] = value
    ports = [variable(name, value.type) for name, value in outer.items()]
    rewriter = Rewriter()
    rewriter.replace(outer.values(), ports)
    rewriter.visit(nodes)
    return type(graph)(rewriter.current(results), ports), list(outer.values()), results


def _checked(owner: Property, subgraph: Graph, runner: object) -> object:
    """Return the region's `runner` attribute for what `replace` answered."""
    if runner is subgraph:
        return None
    if isinstance(runner, Graph):
        try:
            return _as_body(subgraph, runner)
        except (TypeError, ValueError) as error:
            raise PropertyError(
                f"property {owner.name}: replace() gave a symbol that does not fit: {error}"
            ) from None
    if not (isinstance(runner, Lowered) or callable(runner)):
        raise PropertyError(
            f"property {owner.name}: replace() must return a Symbol, a function, a Lowered or None, "
            f"got {runner!r}"
        )
    return runner


def _as_body(subgraph: Graph, replacement: Graph) -> Graph:
    """Type a replacement over exactly the region's inputs, and hold it to the region's outputs."""
    if strangers := [name for name in declared_types(replacement) if name not in declared_types(subgraph)]:
        raise ValueError(f"expected inputs among {list(declared_types(subgraph))}, got {strangers[0]!r}")
    body = infer(
        type(subgraph)(replacement.outputs, subgraph.inputs), declared_types(subgraph), complete=False
    )
    if len(body.outputs) != len(subgraph.outputs):
        raise ValueError(f"expected {len(subgraph.outputs)} outputs, got {len(body.outputs)}")
    if body.mutated != subgraph.mutated:
        raise ValueError(f"expected updates of {sorted(subgraph.mutated)}, got {sorted(body.mutated)}")
    for wanted, value in zip(subgraph.outputs, body.outputs, strict=True):
        merge_shapes(wanted.shape, value.shape)
        if len({wanted.dtype, value.dtype} - {None}) > 1:
            raise TypeError(f"expected {wanted.type}, got {value.type}")
    return body
