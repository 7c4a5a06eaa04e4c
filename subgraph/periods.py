"""Finding where a deep model's layers start, from the order of its nodes alone.

So the cuts are the same for all shapes. They lie where a residual stream forks, which no built-in property
fuses across.
"""

import collections
import itertools
import re
from collections.abc import Mapping, Sequence

from treadle.graph import Graph, Node

_SHORTEST, _FEWEST = 24, 3  # nodes in a layer, and layers in a run
_FORKS = frozenset(["add", "broadcast_layer_norm", "layer_norm", "rms_norm", "trailing_norm"])


def cuts_between_layers(graph: Graph) -> list[int]:
    """Return the numbers of the nodes with which the layers start, and those that follow a run of them.

    A layer's length is the commonest distance between two stretches of the same ops.
    """
    nodes, letters = graph.nodes, collections.defaultdict[str, int](itertools.count().__next__)
    text, seen = "".join([chr(letters[node.op]) for node in nodes]), dict[str, int]()
    distances = collections.Counter[int]()
    for place in range(len(text) - _SHORTEST):
        stretch = text[place : place + _SHORTEST]
        distances[place - seen.get(stretch, place)] += 1
        seen[stretch] = place
    del distances[0]
    if (period := max(distances, key=distances.__getitem__, default=0)) < _SHORTEST:
        return []
    numbers, cuts = {node: number for number, node in enumerate(nodes)}, list[int]()
    for run in re.finditer(b"\1+", bytes(map(str.__eq__, text, text[period:]))):
        start, end = run.start(), run.end() + period
        if end - start >= _FEWEST * period and (fork := _narrowest(graph, numbers, nodes[start:end], period)):
            cuts += range(start + fork % period, end + 1, period)
    return sorted(set(cuts))


def _narrowest(graph: Graph, numbers: Mapping[Node, int], run: Sequence[Node], period: int) -> int | None:
    """Return the place in a run's second layer that follows a fork and that the fewest values cross."""
    first, changes, live, forks = numbers[run[0]], collections.Counter[int](), 0, []
    for place, node in enumerate(run[: 2 * period]):
        for readers in filter(None, map(graph.consumers, node.outputs)):
            changes[place] += 1
            changes[numbers[readers[-1]] - first] -= 1
        live += changes[place]
        if place >= period and node.op in _FORKS and (ways := len(graph.consumers(node.outputs[0]))) > 1:
            forks.append((live, -ways, place + 1))
    return min(forks)[-1] if forks else None
