"""A reduction together with the elementwise nodes that only it reads."""

from collections.abc import Collection, Sequence

from treadle.graph import Graph, Node, op_of
from treadle.lowering import Formula, Lowering, View
from treadle.ops.region import Lowered

from ..interface import Property, Selector
from .elementwise import MAX_NODES, is_elementwise

# The lowerings of these ops take a Formula for their operand, and compute it a block at a time.
_NAMES = "sum prod mean min max argmin argmax any all var std var_mean norm logsumexp cumsum topk"
REDUCTIONS = frozenset(_NAMES.split())


def needs_whole_operand(node: Node) -> bool:
    """Whether this may be a matrix norm that takes singular values."""
    axis = node.attrs.get("axis")
    axes = node.inputs[0].shape if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return node.attrs.get("ord") in (2, -2, "nuc") and (axes is None or len(axes) == 2)


class _Producers(Selector):
    """Grows from a reduction towards the inputs, over nodes whose results have its operand's shape."""

    def __init__(self, room: int, ops: Collection[str]) -> None:
        self._room, self._ops = room, ops

    def select(self, node: Node) -> bool:
        self._reduction = node
        return node.op in self._ops and not needs_whole_operand(node)

    def select_input(self, node: Node, producer: Node) -> bool:
        same_shape = producer.outputs[0].shape == self._reduction.inputs[0].shape
        joins = self._room > 0 and same_shape and is_elementwise(producer)
        self._room -= joins
        return joins

    def filter(self, nodes: list[Node]) -> list[Node]:
        """Drop the producers whose results must be stored anyway, and so those that they read too."""
        if self._reduction not in nodes:
            return []
        kept = [self._reduction]
        for node in reversed(nodes[:-1]):
            if node.outputs[0] not in set(self.graph.escaping([node, *kept])):
                kept.append(node)
        return kept if len(kept) > 1 else []


def _emit(lowering: Lowering, subgraph: Graph, inputs: Sequence[View]) -> list[View] | None:
    *producers, reduction = subgraph.nodes
    shape = reduction.inputs[0].shape
    if any(node.outputs[0].shape != shape for node in producers):  # sizes that were unknown may broadcast
        return None
    built = Formula.of_nodes(lowering, producers, dict(zip(subgraph.inputs, inputs, strict=True)))
    if built is None:
        return None
    types = [value.type for value in reduction.outputs]
    views = lowering.lower(op_of(reduction), [built[0]], reduction.attrs, types)  # type: ignore[list-item]
    results = dict(zip(reduction.outputs, views, strict=True))
    return [results[value] for value in subgraph.outputs]


class FuseReductions(Property):
    """Computes a reduction's elementwise producers inside it, so that their results are never stored.

    The option `max_nodes` caps the producers of one region, and `ops` names the reductions to take.
    """

    name = "reduction"

    def selector(self) -> Selector:
        return _Producers(self.options.get("max_nodes", MAX_NODES), self.options.get("ops", REDUCTIONS))

    def replace(self, subgraph: Graph) -> Lowered:
        return Lowered(_emit)
