"""Finding the nodes that can run side by side, such as the two directions of a recurrent layer."""

import collections

from treadle.graph import Graph, Node


class Peers(dict[Node, int]):
    """For each node, how many of its op have equally many of that op before them on their longest paths."""

    def count(self, graph: Graph, node: Node) -> int:
        """Return the number for a node of a graph."""
        if node not in self:
            depths: dict[Node | None, int] = {}
            for each in graph.nodes:
                before = max((depths.get(value.node, 0) for value in each.inputs), default=0)
                depths[each] = before + (each.op == node.op)
            alike = {each: depths[each] for each in graph.nodes if each.op == node.op}
            counts = collections.Counter(alike.values())
            self.update({each: counts[depth] for each, depth in alike.items()})
        return self.get(node, 1)
