"""Integer products with the elementwise nodes that follow them: scales, a bias, a residual, rounding."""

from collections.abc import Sequence

from treadle.graph import Graph, Node, Value, in_program_order
from treadle.lowering import Formula, Lowering, View
from treadle.ops.quantized.integer_products import BYTES, PLANS
from treadle.ops.region import Lowered

from ..interface import Property, Selector
from .elementwise import MAX_NODES, emit_loop, is_elementwise

_DEQUANTISING = 3  # nodes from bytes to floats: the conversion, the zero point and the scale


class _ProductAndEpilogue(Selector):
    """Takes a product and the longest run of elementwise nodes after it of which one value is needed.

    Where those read a tensor that is dequantised for them alone, such as a residual, that joins too.
    """

    def select(self, node: Node) -> bool:
        if node.op not in PLANS:
            return False
        self._head = node
        followers = self._followers(node)
        self._nodes = {*followers}
        for value in {value for follower in followers[1:] for value in follower.inputs}:
            self._nodes.update(self._dequantising(value))
        return len(followers) > 1

    def _joins(self, node: Node) -> bool:
        return is_elementwise(node) and node.outputs[0].shape == self._head.outputs[0].shape

    def _followers(self, head: Node) -> list[Node]:
        """Go on in program order until some reader cannot join. End where one value was last live."""
        nodes, count = [head], 1
        waiting = {*self.graph.consumers(head.outputs[0])}
        while waiting and len(nodes) < MAX_NODES and all(map(self._joins, waiting)):
            nodes.append(node := in_program_order(waiting)[0])
            waiting = (waiting - {node}) | {*self.graph.consumers(node.outputs[0])}
            if self.graph.escaping(nodes) == [*node.outputs]:
                count = len(nodes)
        return nodes[:count]

    def _dequantising(self, value: Value) -> list[Node]:
        chain: list[Node] = []
        while len(chain) < _DEQUANTISING and (node := value.node) and node not in self._nodes:
            if not self._joins(node) or value in self.graph.escaping([*self._nodes, *chain, node]):
                break
            chain.append(node)
            value = node.inputs[0]
            if value.dtype is not None and value.dtype in BYTES:
                return chain
        return []

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer in self._nodes

    def select_output(self, node: Node, consumer: Node) -> bool:
        return consumer in self._nodes

    def filter(self, nodes: list[Node]) -> list[Node]:
        return nodes if self._head in nodes and len(nodes) > 1 else []


def _emit(lowering: Lowering, subgraph: Graph, inputs: Sequence[View]) -> list[View] | None:
    (head,) = [node for node in subgraph.nodes if node.op in PLANS]
    rest, result = [node for node in subgraph.nodes if node is not head], head.outputs[0]
    is_first = all(value.node is None for value in head.inputs)
    if not is_first or result in subgraph.outputs or any(n.outputs[0].shape != result.shape for n in rest):
        return None
    views = dict(zip(subgraph.inputs, inputs, strict=True))
    product = PLANS[head.op](lowering, *[lowering.view_of(v, views) for v in head.inputs], **head.attrs)
    views[result] = sums = lowering.empty(result.shape, result.dtype)  # a stand-in, which is never filled
    built = Formula.of_nodes(lowering, rest, views) if product else None
    if built and any(view is sums for view in built[0].inputs):
        return product.emit(lowering, built[0], sums, [built[1][value] for value in subgraph.outputs])
    lowering.nodes([head], views)
    if not emit_loop(lowering, rest, subgraph.outputs, views):
        lowering.nodes(rest, views)
    return [views[value] for value in subgraph.outputs]


class FuseIntegerProducts(Property):
    """Applies what follows an integer product while its sums are in the cache. No bit of a result changes."""

    name = "integer_product"

    def selector(self) -> Selector:
        return _ProductAndEpilogue()

    def _seeds(self, graph: Graph) -> Sequence[Node]:
        return [node for node in graph.nodes if node.op in PLANS]

    def replace(self, subgraph: Graph) -> Lowered:
        return Lowered(_emit)
