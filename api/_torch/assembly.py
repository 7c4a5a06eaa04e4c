"""Turning one of AOTAutograd's graphs into a Python function that calls our stages and torch's steps."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from treadle.formats.torch import refusal

from .memory import in_order, is_plain, order_of
from .partition import Partition, is_number, is_random, value
from .stage import Stage


class Assembly:
    """Writes the new graph. torch's steps and the caller get tensors with the strides that were traced.

    Saved tensors are the exception. They go between stages of ours, so they lie as suits the first.

    Args:
        ours: The nodes for Treadle to run.
        weights: A name for each placeholder that is a module's weight.
        saved: The placeholders that are saved tensors.
        first_saved: The position of the first output that only the backward pass gets, if any does.

    Attributes:
        module: The result.
        fallbacks: The op of each node that torch runs, with the reason if the table has the op.
    """

    def __init__(
        self,
        source: GraphModule,
        ours: Collection[Node],
        weights: Mapping[Node, str],
        saved: Collection[Node] = (),
        first_saved: int | None = None,
    ) -> None:
        self._source, self._weights, self._saved = source, weights, saved
        self._partition = partition = Partition(source.graph, ours)
        self._graph = graph = Graph()
        self._made: dict[Node, Any] = {}
        self._arranged: dict[Node, Node] = {}
        self.stages: list[Stage] = []
        self.fallbacks: list[str] = []

        outputs: Any = source.graph.output_node().args[0]
        parts = {number: partition.extract(number) for number in partition.members if number % 2}
        # What leaves a stage: for torch or the caller, which rely on strides, and for stages of ours.
        self._strided: set[Node] = set()
        self._loose: set[Node] = set()
        for position, node in enumerate(outputs):
            if isinstance(node, Node):
                self._note_use(node, first_saved is not None and position >= first_saved)
        for number, nodes in partition.members.items():
            for node in parts[number][2] if number % 2 else [x for n in nodes for x in n.all_input_nodes]:
                self._note_use(node, bool(number % 2))

        for node in source.graph.find_nodes(op="placeholder"):
            self._made[node] = graph.placeholder(node.name)
        for number, nodes in sorted(partition.members.items()):
            if number % 2:
                self._add_stage(nodes, *parts[number])
            else:
                for node in nodes:
                    self._add_step(node)
        graph.output(map_arg(outputs, self._for_torch))
        self.module = GraphModule(source, graph)

    def _note_use(self, node: Node, takes_any_order: bool) -> None:
        if node not in self._partition.free:
            (self._loose if takes_any_order else self._strided).add(node)
        elif not self._partition.follows_from_symbols(node):
            for operand in node.all_input_nodes:
                self._note_use(operand, False)

    def _for_stage(self, node: Node) -> Any:
        """Return a node's result in the new graph, with whichever strides it has."""
        if node not in self._made:
            if self._partition.follows_from_symbols(node):
                self._made[node] = self._computed(value(node))
            else:
                self._made[node] = self._graph.node_copy(node, self._for_torch)
        return self._made[node]

    def _for_torch(self, node: Node) -> Any:
        """Return a node's result in the new graph, with its axes in the order that was traced."""
        traced: Any = value(node)
        if node not in self._saved or not is_plain(traced) or traced.ndim < 3:
            return self._for_stage(node)
        if node not in self._arranged:
            self._arranged[node] = self._graph.call_function(in_order, (self._made[node], order_of(traced)))
        return self._arranged[node]

    def _computed(self, size: Any) -> Any:
        if isinstance(size, int):
            return size
        tracer = GraphAppendingTracer(self._graph)
        symbols = {
            symbol: Proxy(self._made[node], tracer) for symbol, node in self._partition.symbols.items()
        }
        result = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr)
        return result.node if isinstance(result, Proxy) else result

    def _add_step(self, node: Node) -> None:
        self._for_stage(node)
        has_tensors = any(not is_number(x) for x in (node, *node.all_input_nodes) if value(x) is not None)
        if node.op == "call_function" and node.target is not operator.getitem and has_tensors:
            name = str(node.target) if hasattr(node.target, "namespace") else node.name
            reason = f"{name} (random numbers from torch's generator)" if is_random(node) else refusal(node)
            self.fallbacks.append(reason or name)

    def _add_stage(
        self, nodes: list[Node], graph: Graph, copies: dict[Node, Node], sources: list[Node]
    ) -> None:
        results = [node for node in nodes if node in self._strided or node in self._loose]
        if not results:
            return
        graph.output([copies[node] for node in results])
        graph.owning_module = self._source  # which holds the constants
        weights = {copies[node]: self._weights[node] for node in sources if node in self._weights}
        # A matrix always crosses as traced: a product may leave it by columns, which loops then read slowly.
        orders = [
            order_of(x) if (x := node.meta["val"]).ndim < 3 or node in self._strided else None
            for node in results
        ]
        self.stages.append(stage := Stage(graph, weights, orders))
        source_of = {copies[node]: node for node in sources}
        arguments = [self._for_stage(source_of[port]) for port in stage.arguments]

        def treadle_stage(*values: Any) -> list[torch.Tensor]:  # FX calls only functions that have a name
            return stage.run(*values)

        call = self._graph.call_function(treadle_stage, tuple(arguments))
        for position, node in enumerate(results):
            self._made[node] = self._graph.call_function(operator.getitem, (call, position))
