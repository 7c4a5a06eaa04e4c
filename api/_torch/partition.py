"""Cutting an FX graph into stages that Treadle runs, between steps that torch runs."""

import operator
from collections import defaultdict
from collections.abc import Collection

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from treadle.formats.torch import is_supported

from .memory import is_plain

aten = torch.ops.aten
_UNFILLED = {aten.empty.memory_format, aten.empty_permuted.default, aten.empty_strided.default}
_SIZE_OF = {aten.sym_size.int, aten.sym_numel.default}
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default  # tagged as random, for its dropout


def value(node: Node) -> object:
    """Return what stood for a node's result while it was traced."""
    return node.meta.get("val")


def is_number(node: Node) -> bool:
    return isinstance(value(node), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem and node.all_input_nodes:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def is_random(node: Node) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and not (node.target is _ATTENTION and is_supported(node))


def _keeps_its_order(node: Node) -> bool:
    """Return whether a call may have an effect. Any op from outside ATen may draw random numbers."""
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims")
    return node.op == "call_function" and (is_foreign or is_random(node) or node.is_impure())


def can_run(node: Node) -> bool:
    """Return whether Treadle can run a node. torch draws all random numbers, so that they are eager's."""
    if node.op == "get_attr":
        return is_plain(operator.attrgetter(str(node.target))(node.graph.owning_module))
    if node.op != "call_function" or node.meta.get("unbacked_bindings") or is_random(node):
        return False
    operands = [x for x in node.all_input_nodes if not is_number(x)]
    if not is_supported(node):  # which also gives a constant among the operands its value
        return False
    if not isinstance(value(node), torch.Tensor | list | tuple):  # a number, or a check that has no result
        return is_number(node) and (node.target in _SIZE_OF or not operands)
    return all(is_plain(value(x)) for x in operands)


def supported_nodes(graph: Graph) -> set[Node]:
    """Return the nodes that Treadle can run."""
    ours: set[Node] = set()
    for node in graph.nodes:
        if node.args[0] in ours if node.target is operator.getitem else can_run(node):
            ours.add(node)
    return ours


class Partition:
    """Gives each node a number: even ones are stretches of torch's steps, and odd ones are Treadle's stages.

    Views, constants and arithmetic on sizes are *free*: they get no number, and are repeated wherever they
    are used. So only whole tensors cross, and a view that torch sees is one that torch has made.

    Attributes:
        symbols: The placeholder that holds each symbolic size.
        members: The nodes with each number, in order.
    """

    def __init__(self, graph: Graph, ours: Collection[Node]) -> None:
        nodes = [node for node in graph.nodes if node.op != "output"]
        self.symbols = {
            x.node.expr: node
            for node in graph.find_nodes(op="placeholder")
            if isinstance(x := value(node), torch.SymInt)
        }
        self.ours = ours
        self.free = {node for node in nodes if self._is_free(node)}
        self.number = self._earliest(nodes)
        self._delay(nodes)
        self.members: dict[int, list[Node]] = defaultdict(list)
        for node in nodes:
            if node not in self.free:
                self.members[self.number[node]].append(node)

    def follows_from_symbols(self, node: Node) -> bool:
        """Return whether a node is a size that can be computed from the placeholders, with no tensor."""
        return node.target in _SIZE_OF and free_symbols(value(node)) <= self.symbols.keys()

    def _is_free(self, node: Node) -> bool:
        if node.target in _SIZE_OF:
            return True
        is_cheap = node.op == "get_attr" or is_number(node) or is_view(node) or node.target in _UNFILLED
        return node in self.ours and is_cheap

    def _earliest(self, nodes: list[Node]) -> dict[Node, int]:
        number: dict[Node, int] = {}
        last_effect = 0
        for node in nodes:
            operands = [] if self.follows_from_symbols(node) else node.all_input_nodes
            at = max([number[x] for x in operands], default=0)
            if node not in self.free:
                at += at % 2 != (node in self.ours)
            if node not in self.ours and _keeps_its_order(node):
                last_effect = at = max(at, last_effect)
            number[node] = at
        return number

    def _delay(self, nodes: list[Node]) -> None:
        """Move our nodes to the last stage that can have them, so that weights are prepared where used."""
        end = max((at for at in self.number.values() if at % 2), default=1)
        latest: dict[Node, int] = {}
        for node in reversed(nodes):
            users = [user for user in node.users if not self.follows_from_symbols(user)]
            at = min([latest.get(user, end) for user in users], default=end)
            if node not in self.free:
                at = self.number[node] = at - (at + 1) % 2 if node in self.ours else self.number[node]
            latest[node] = at
        for node in nodes:
            if node.target is operator.getitem and node not in self.free:
                self.number[node] = self.number[node.all_input_nodes[0]]

    def is_in(self, node: Node, number: int) -> bool:
        """Return whether a node is one that has this number."""
        return node not in self.free and self.number[node] == number

    def root(self, node: Node) -> Node:
        """Return the tensor that a free view shows."""
        while node in self.free and is_view(node):
            node = node.args[0]  # type: ignore[assignment]
        return node

    def extract(self, number: int) -> tuple[Graph, dict[Node, Node], list[Node]]:
        """Return a stage's graph without its outputs, its copy of each node, and the nodes that it reads."""
        graph, copies, sources = Graph(), dict[Node, Node](), list[Node]()

        def is_repeated(node: Node) -> bool:
            if node.target in _SIZE_OF:
                return node in self.ours and self.is_in(self.root(node.all_input_nodes[0]), number)
            return node in self.free

        def copy_of(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_of) if is_repeated(node) else port(node)
            return copies[node]

        def port(node: Node) -> Node:
            with graph.inserting_after(copies[sources[-1]]) if sources else graph.inserting_before():
                made = graph.placeholder(node.name)
            made.meta["val"] = value(node)
            sources.append(node)
            return made

        for node in self.members[number]:
            copies[node] = graph.node_copy(node, copy_of)
        return graph, copies, sources
