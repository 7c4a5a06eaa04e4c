"""Ordering a graph with groups of nodes contracted, splitting the groups that would close a cycle.

This is a topological sort that emits a group whole once nothing outside holds it back. If it stalls, some
group is part of a cycle: the one with the earliest waiting node gives up the part that can run now. So the
result is acyclic by construction, with all groups considered together, in near-linear time.
"""

import heapq
from collections.abc import Sequence

from treadle.graph import Graph, Node, op_of


def _is_impure(node: Node) -> bool:
    inner = node.subgraph
    return not op_of(node).pure if inner is None else any(map(_is_impure, inner.nodes))


def _predecessors(graph: Graph) -> list[set[int]]:
    """Return what each node must follow: its producers, and earlier uses of a state that either updates."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    writer: dict[str, int] = {}
    readers: dict[str, list[int]] = {}
    impure: list[int] = []
    result = []
    for node, index in position.items():
        needed = {position[value.node] for value in node.inputs if value.node is not None}
        if _is_impure(node):  # random nodes keep their order, which gives each its stream of numbers
            needed.update(impure)
            impure = [index]
        if graph.mutated:
            for name in graph.mutated.intersection(v.name for v in node.inputs if v.is_variable):
                needed.update([writer[name]] if name in writer else [])
                readers.setdefault(name, []).append(index)
            for value in node.mutated:
                needed.update(readers.pop(value.name, ()))
                writer[value.name] = index
        result.append(needed - {index})
    return result


def order_groups(graph: Graph, groups: Sequence[Sequence[Node]]) -> list[tuple[int | None, list[Node]]]:
    """Return all nodes as pieces in a valid order, each with the number of its group, or None."""
    nodes = graph.nodes
    numbered = {node: number for number, group in enumerate(groups) for node in group}
    group_of = [numbered.get(node, len(groups) + index) for index, node in enumerate(nodes)]
    successors: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)  # by node: predecessors that are neither emitted nor runnable in its group
    held = [0] * (len(groups) + len(nodes))  # by group: edges from outside that are not emitted
    last = [0] * len(held)
    for index, needed in enumerate(_predecessors(graph)):
        waiting[index], last[group_of[index]] = len(needed), index
        for earlier in needed:
            successors[earlier].append(index)
            held[group_of[index]] += group_of[earlier] != group_of[index]

    runnable: dict[int, list[int]] = {}

    def admit(index: int) -> None:
        stack = [index]
        while stack:
            index = stack.pop()
            runnable.setdefault(group_of[index], []).append(index)
            for later in successors[index]:
                if group_of[later] == group_of[index]:
                    waiting[later] -= 1
                    stack += [later] if not waiting[later] else []

    for index in [index for index, count in enumerate(waiting) if not count]:
        admit(index)
    ready = sorted((last[group], group) for group in runnable if not held[group])
    emitted, earliest = [False] * len(nodes), 0
    pieces: list[tuple[int | None, list[Node]]] = []
    while runnable:
        while emitted[earliest]:
            earliest += 1
        group = heapq.heappop(ready)[1] if ready else group_of[earliest]
        members = sorted(runnable.pop(group))
        pieces.append((group if group < len(groups) else None, [nodes[index] for index in members]))
        for index in members:
            emitted[index] = True
            for later in successors[index]:
                if (other := group_of[later]) != group:
                    waiting[later] -= 1
                    held[other] -= 1
                    if not waiting[later]:
                        admit(later)
                    if not held[other]:
                        heapq.heappush(ready, (last[other], other))
    return pieces
