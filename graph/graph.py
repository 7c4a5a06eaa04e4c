"""A graph: some output values and everything that they depend on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Self

from .cached import cached_property
from .ir import Node, Value
from .printer import render
from .types import TensorType, merge_shapes


class Graph:
    """Outputs, with the nodes and variables behind them found on first use.

    A pass states the `inputs` and `states` that the original graph had, so that no rewrite reorders,
    drops or reclassifies an argument.
    """

    def __init__(
        self,
        outputs: Iterable[Value],
        inputs: Sequence[Value] | None = None,
        states: Iterable[str] = (),
        names: Sequence[str] | None = None,
    ) -> None:
        self.outputs = tuple(outputs)
        self._inputs = inputs
        self._stated = frozenset(states)
        self._names = names

    def _derive(self, outputs: Iterable[Value], inputs: Sequence[Value]) -> Self:
        """Return a rewritten form of this graph, of the same class and with the same interface."""
        return type(self)(outputs, inputs, self._states, self.list_outputs())

    @cached_property
    def _walk(self) -> tuple[list[Node], list[Value]]:
        nodes: set[Node] = set()
        variables: dict[Value, None] = {}
        stack = list(reversed(self.outputs))
        while stack:
            value = stack.pop()
            if value.node is None:
                if value.data is None:
                    variables[value] = None
            elif value.node not in nodes:
                nodes.add(value.node)
                stack += value.node.inputs[::-1]
        return sorted(nodes, key=attrgetter("_serial")), list(variables)

    @property
    def nodes(self) -> list[Node]:
        """The op nodes, each after those that it reads."""
        return list(self._walk[0])

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        """The variables, one for each name, in the order that a depth-first walk meets them."""
        if self._inputs is not None:
            return tuple(self._inputs)
        named: dict[str, Value] = {}
        for value in self._walk[1]:
            if value._pinned or value.name not in named:  # one pinned use pins the name
                named[value.name] = value
        return tuple(named.values())

    @cached_property
    def _declared(self) -> dict[str, TensorType]:
        """Each input's type, combining all the variables of its name."""
        types = {value.name: value.type for value in self.inputs}
        for value in self._walk[1]:
            first = types[value.name]
            if first != value.type:
                clash = f"two variables named {value.name!r} are declared as {first} and {value.type}"
                if len({first.dtype, value.dtype} - {None}) > 1:
                    raise TypeError(clash)
                try:
                    shape = merge_shapes(first.shape, value.shape)
                except ValueError:
                    raise ValueError(clash) from None
                types[value.name] = TensorType(value.dtype if first.dtype is None else first.dtype, shape)
        return types

    @cached_property
    def mutated(self) -> frozenset[str]:
        """The names of the variables that some node updates in place."""
        return frozenset(value.name for node in self._walk[0] for value in node.mutated)

    @cached_property
    def _states(self) -> frozenset[str]:
        """The names of the auxiliary states."""
        names = set(self._stated | self.mutated)
        for node in self._walk[0]:
            positions: Iterable[int] = node._definition.aux
            if (inner := node.subgraph) is not None:
                positions = [i for i, port in enumerate(inner.inputs) if port.name in inner._states]
            names.update(node.inputs[i].name for i in positions if node.inputs[i].is_variable)
        return frozenset(names)

    @cached_property
    def _uses(self) -> dict[Value, list[Node]]:
        uses = defaultdict(list)
        for node in self._walk[0]:
            for value in dict.fromkeys(node.inputs):
                uses[value].append(node)
        return dict(uses)

    @cached_property
    def _returned(self) -> frozenset[Value]:
        return frozenset(self.outputs)

    def consumers(self, value: Value) -> Sequence[Node]:
        """Return the nodes of this graph that read `value`, in order."""
        return self._uses.get(value, ())

    def escaping(self, nodes: Sequence[Node]) -> list[Value]:
        """Return the results of `nodes` that are outputs of this graph or are read by other nodes."""
        inside = set(nodes)
        return [
            value
            for node in nodes
            for value in node.outputs
            if value in self._returned or not inside.issuperset(self.consumers(value))
        ]

    def list_arguments(self) -> list[str]:
        """Return the names of the inputs that are not auxiliary states."""
        return [value.name for value in self.inputs if value.name not in self._states]

    def list_auxiliary_states(self) -> list[str]:
        """Return the names of the auxiliary states, such as batch norm's running mean and variance."""
        return [value.name for value in self.inputs if value.name in self._states]

    def list_outputs(self) -> list[str]:
        """Return the names of the outputs."""
        return list(self._names or [value.name for value in self.outputs])

    def __str__(self) -> str:
        return render(self)


def nodes_between(inputs: Iterable[Value], results: Iterable[Value]) -> list[Node]:
    """Return the nodes that lead from `inputs` to `results`, in order."""
    stop, stack = set(inputs), list(results)
    nodes: set[Node] = set()
    while stack:
        value = stack.pop()
        if value not in stop and value.node is not None and value.node not in nodes:
            nodes.add(value.node)
            stack += value.node.inputs
    return sorted(nodes, key=attrgetter("_serial"))


def declared_types(graph: Graph) -> dict[str, TensorType]:
    """Return each input's type by name."""
    return graph._declared


def state_names(graph: Graph) -> frozenset[str]:
    """Return the names of the auxiliary states."""
    return graph._states
