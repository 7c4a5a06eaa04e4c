"""Connected elementwise nodes as one loop."""

import math
from collections.abc import Sequence

from treadle.graph import Graph, Node, Shape, Value, op_of
from treadle.lowering import Formula, Lowering, Source, View, expression
from treadle.ops.region import Lowered

from ..interface import Property, Selector

MAX_NODES = 32  # in one loop, which bounds the time to compile it


def is_elementwise(node: Node) -> bool:
    """Whether a node can be part of a generated loop, as far as its types are known."""
    if op_of(node).scalar is None:  # first, since a wide node is asked about once for each input
        return False
    dtypes = [value.dtype for value in node.inputs]
    if any(dtype is None for dtype in dtypes):
        return True
    return expression(op_of(node), dtypes, node.attrs) is not None


class _SameShape(Selector):
    """Grows over nodes with one shape of result, so that nothing is computed twice by broadcasting."""

    def __init__(self, room: int) -> None:
        self._room = room

    def select(self, node: Node) -> bool:
        self._shape = node.outputs[0].shape
        return self._joins(node)

    def _joins(self, node: Node) -> bool:
        joins = self._room > 0 and is_elementwise(node) and node.outputs[0].shape == self._shape
        self._room -= joins
        return joins

    def select_input(self, node: Node, producer: Node) -> bool:
        return self._joins(producer)

    def select_output(self, node: Node, consumer: Node) -> bool:
        return self._joins(consumer)

    def filter(self, nodes: list[Node]) -> list[Node]:
        return nodes if len(nodes) > 1 else []


def _turned(lowering: Lowering, view: View, shape: Shape, order: Sequence[int] | None) -> View:
    """Return an intermediate matrix in `order`. A transposing copy is quicker than a loop that gathers."""
    is_crosswise = view.buffer.source is Source.TEMPORARY and view.order != tuple(order or (0, 1))
    if not is_crosswise or lowering.overrides or view.ndim != 2 or view.shape != shape:
        return view
    return lowering.dense(view, order) if view.is_dense(view.order) else view


def emit_loop(
    lowering: Lowering, nodes: Sequence[Node], outputs: Sequence[Value], views: dict[Value, View]
) -> bool:
    """Emit `nodes` as one loop and add `outputs` to `views`. Return False if they do not make one."""
    shape = outputs[0].shape
    built = (
        Formula.of_nodes(lowering, nodes, views) if all(value.shape == shape for value in outputs) else None
    )
    if built is None:
        return False
    formula, numbers = built
    order = lowering.natural_order(shape, formula.inputs)
    if len(shape) == 2:
        formula.inputs = [_turned(lowering, view, shape, order) for view in formula.inputs]
    views.update({value: lowering.empty(shape, value.dtype, order) for value in outputs})
    if math.prod(shape):
        formula.run(lowering, [(numbers[value], views[value]) for value in outputs])
    return True


def _emit(lowering: Lowering, subgraph: Graph, inputs: Sequence[View]) -> list[View] | None:
    views = dict(zip(subgraph.inputs, inputs, strict=True))
    if not emit_loop(lowering, subgraph.nodes, subgraph.outputs, views):
        return None
    if all(view.derivation for view in inputs):
        # Node by node, the results also get derivations, which a product can use for its weights. That emits
        # no steps, since nothing reads the buffers of the single nodes.
        for value, view in zip(subgraph.outputs, lowering.inline(subgraph, inputs), strict=True):
            views[value].derivation = view.derivation
    return [views[value] for value in subgraph.outputs]


class FuseElementwise(Property):
    """Runs chains and DAGs of elementwise ops as one SIMD loop. The option `max_nodes` caps a region."""

    name = "elementwise"

    def selector(self) -> Selector:
        return _SameShape(self.options.get("max_nodes", MAX_NODES))

    def replace(self, subgraph: Graph) -> Lowered:
        return Lowered(_emit)
