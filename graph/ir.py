"""Values, nodes and graphs. Passes never change them: they build new ones.

Only whoever has just made a node may still touch it, as a reader does to name it or to state its dtype.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np

from .cached import cached_property
from .names import is_promised, names_of
from .op import Attrs, Op
from .sizes import SizedArray
from .types import Shape, TensorType, as_dtype, merge_shapes

Origin = tuple[str, int] | None  # the file and line of the user's code that made a node

_serials = itertools.count()


@dataclass(frozen=True)
class FromInput:
    """An attribute whose value is that of the node's input at `index`, which is then called a setting."""

    index: int


class Value:
    """A node's result, a constant, or a variable.

    `node` is the producer, `index` the value's place among its outputs, and `data` a constant's contents; a
    variable has neither node nor data. A constant that holds a Python number has no dtype of its own yet: as
    in NumPy, it adapts to the other operands.

    `shape` and `dtype` are typed `X | Any`, as typeshed does for what is seldom None: code that runs after
    inference need not test for None, and is still checked against X. `type` has the exact types.
    """

    _note: object  # unset, but for the variables of a graph that was read from a file
    _from_shape: bool  # unset, but for a constant that was computed from the result of `shape`
    __slots__ = ("_from_shape", "_name", "_note", "_pinned", "data", "index", "node", "type")

    def __init__(self, type: TensorType, node: "Node | None" = None, index: int = 0) -> None:
        self.type = type
        self.node = node
        self.index = index
        self.data: Any = None  # an array, a Python number or None
        self._pinned = False  # the graph was specialised for exactly this variable's shape
        self._name = "constant"

    @property
    def name(self) -> str:
        """A variable's name, or the producer's name with `_output` and, among several, the index."""
        if self.node is None:
            return self._name
        return f"{self.node.name}_output{self.index if len(self.node.outputs) > 1 else ''}"

    @property
    def shape(self) -> Shape | Any:
        """The sizes, with None for what is not known."""
        return self.type.shape

    @property
    def dtype(self) -> np.dtype | Any:
        """The dtype, or None if it is not known."""
        return self.type.dtype

    @property
    def is_variable(self) -> bool:
        """Whether the value is an argument or auxiliary state."""
        return self.node is None and self.data is None

    def __repr__(self) -> str:
        return f"<value {self.name}: {self.type}>"


def variable(name: str, type: TensorType, pinned: bool = False) -> Value:
    """Make a variable."""
    value = Value(type)
    value._name = name
    value._pinned = pinned
    return value


def constant(data: object) -> Value:
    """Make a constant that holds `data` itself, which nobody may change afterwards."""
    if type(data) in (int, float):
        value = Value(TensorType(np.dtype(type(data)), ()))
    elif type(data) is SizedArray:
        value = Value(TensorType(data.dtype, data.shape))
    else:
        data = np.asarray(data)
        data = np.require(data, as_dtype(data.dtype), "A")
        value = Value(TensorType(data.dtype, data.shape))
    value.data = data
    return value


class Node:
    """One application of an op.

    A node is made after its inputs, so the order of making is topological. It is also the program's order,
    in which updates of a state and reads of it take effect.

    Attributes:
        name: Its name in printed graphs, errors and profiles.
        inputs: The values that it reads.
        outputs: The values that it makes.
        attrs: The op's other arguments, by name.
        origin: The file and line that made it.
    """

    __slots__ = ("_definition", "_serial", "attrs", "inputs", "name", "origin", "outputs")

    def __init__(
        self,
        definition: Op,
        inputs: Sequence[Value],
        attrs: Attrs,
        types: Sequence[TensorType],
        name: str,
        origin: Origin,
    ) -> None:
        self._definition = definition
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.name = name
        self.origin = origin
        self._serial = next(_serials)
        if len(types) == 1:  # as nearly always, and every pass makes every node again
            self.outputs: tuple[Value, ...] = (Value(types[0], self),)
        else:
            self.outputs = tuple([Value(type, self, index) for index, type in enumerate(types)])

    @property
    def op(self) -> str:
        """The op's name."""
        return self._definition.name

    @property
    def subgraph(self) -> "Graph | Any":
        """A region's inner graph, whose inputs match the node's in order. None for other nodes."""
        return self.attrs.get("subgraph")

    @property
    def mutated(self) -> list[Value]:
        """The variables that the node updates in place."""
        if (inner := self.subgraph) is None:
            return [self.inputs[index] for index in self._definition.mutates]
        pairs = zip(inner.inputs, self.inputs, strict=True)
        return [value for port, value in pairs if port.name in inner.mutated] if inner.mutated else []

    @property
    def pure(self) -> bool:
        """Whether equal inputs always give equal results, with nothing else changed."""
        if (inner := self.subgraph) is not None:
            return self.attrs["runner"] is None and all(node.pure for node in inner.nodes)
        if self._definition.control:
            return all(node.pure for body in bodies_of(self).values() for node in body.nodes)
        return self._definition.pure and not self._definition.mutates

    def __repr__(self) -> str:
        return f"<node {self.name}: {self.op}>"


class Graph:
    """Some values, its `outputs`, and all that they depend on. Nodes and variables are found on first use.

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
        return in_program_order(nodes), list(variables)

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
            if first is not value.type and (first != value.type or any(names_of(value.shape))):
                clash = f"two variables named {value.name!r} are declared as {first} and {value.type}"
                if len({first.dtype, value.dtype} - {None}) > 1:
                    raise TypeError(clash)
                try:
                    shape = merge_shapes(first.shape, value.shape)
                except ValueError:
                    raise ValueError(clash) from None
                if is_promised(first.shape) and is_promised(value.shape):
                    pairs = zip(names_of(first.shape), names_of(value.shape), strict=True)
                    if any(a and b and a != b for a, b in pairs):
                        raise ValueError(clash)
                types[value.name] = TensorType(value.dtype if first.dtype is None else first.dtype, shape)
        return types

    @cached_property
    def mutated(self) -> frozenset[str]:
        """The names of the variables that some node updates in place."""
        able = [node for node in self._walk[0] if node._definition.mutates or "subgraph" in node.attrs]
        return frozenset(value.name for node in able for value in node.mutated)

    @cached_property
    def _states(self) -> frozenset[str]:
        """The names of the auxiliary states."""
        names = set(self._stated | self.mutated)
        for node in self._walk[0]:
            if not (node._definition.aux or node._definition.control or "subgraph" in node.attrs):
                continue
            positions = list(node._definition.aux)
            for inner in bodies_of(node).values() if node.subgraph is None else [node.subgraph]:
                positions += [i for i, port in enumerate(inner.inputs) if port.name in inner._states]
            names.update(node.inputs[i].name for i in positions if node.inputs[i].is_variable)
        return frozenset(names)

    @cached_property
    def _is_final(self) -> bool:
        """Whether the graph can be lowered as it is."""
        return not any(map(is_deferred, self._walk[0])) and all(value.type.known for value in self.outputs)

    @cached_property
    def _depth(self) -> int:
        """How deeply bodies are nested in the graph."""
        return max((1 + body._depth for n in self._walk[0] for body in bodies_of(n).values()), default=0)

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


G = TypeVar("G", bound=Graph)  # a pass gives a graph of the class that it is given

# Users see graphs, nodes and values, so what only the other layers need of them is in functions, not methods.


def with_outputs(graph: G, outputs: Iterable[Value], inputs: Sequence[Value] | None = None) -> G:
    """Return a rewritten form of `graph`, with its class, states, output names and, by default, inputs."""
    kept = graph.inputs if inputs is None else inputs
    return type(graph)(outputs, kept, graph._states, graph.list_outputs())


def copy_node(node: Node, inputs: Sequence[Value]) -> Node:
    """Make `node` again on inputs of the same types."""
    types = [value.type for value in node.outputs]
    return Node(node._definition, inputs, node.attrs, types, node.name, node.origin)


def in_program_order(nodes: Iterable[Node]) -> list[Node]:
    """Return nodes in the order in which they were made."""
    return sorted(nodes, key=attrgetter("_serial"))


def nodes_between(inputs: Iterable[Value], results: Iterable[Value]) -> list[Node]:
    """Return the nodes that lead from `inputs` to `results`, in order."""
    stop, stack = set(inputs), list(results)
    nodes: set[Node] = set()
    while stack:
        value = stack.pop()
        if value not in stop and value.node is not None and value.node not in nodes:
            nodes.add(value.node)
            stack += value.node.inputs
    return in_program_order(nodes)


def declared_types(graph: Graph) -> dict[str, TensorType]:
    """Return each input's type by name."""
    return graph._declared


def state_names(graph: Graph) -> frozenset[str]:
    """Return the names of the auxiliary states."""
    return graph._states


def note_on(variable: Value, note: object) -> None:
    """Attach what a reader knows of a graph to one of its variables. No pass copies it."""
    variable._note = note


def notes_of(graph: Graph) -> list[object]:
    """Return the distinct notes on a graph's variables."""
    notes = (getattr(value, "_note", None) for value in (*graph.inputs, *graph._walk[1]))
    return list({id(note): note for note in notes if note is not None}.values())


def op_of(node: Node) -> Op:
    """Return the record of a node's op."""
    return node._definition


def bodies_of(node: Node) -> dict[str, Graph]:
    """Return the bodies of a branch or a loop, by attribute. Each has an input for each of the node's."""
    if not node._definition.control:
        return {}
    return {key: attr for key, attr in node.attrs.items() if isinstance(attr, Graph)}


def settings_of(node: Node) -> list[int]:
    """Return the positions of the inputs that are attributes. They come after the operands."""
    return [attr.index for attr in node.attrs.values() if type(attr) is FromInput]


def is_deferred(node: Node) -> bool:
    """Return whether a node has yet to take its final form, which needs more of the types or the values."""
    op = node._definition
    if op.control:
        is_typed = all(value.type.known for value in node.inputs + node.outputs)
        return not (is_typed and all(body._is_final for body in bodies_of(node).values()))
    return op.expand is not None or FromInput in map(type, node.attrs.values())


def moment() -> int:
    """Return a number that tells the nodes made so far from later ones: see `is_made_since`."""
    return next(_serials)


def is_made_since(node: Node, moment: int) -> bool:
    """Return whether a node was made after a moment."""
    return node._serial > moment


def is_number(value: Value) -> bool:
    """Return whether a value is a Python number, which has no dtype of its own yet."""
    return type(value.data) in (int, float)


def follows_from_shape(value: Value) -> bool:
    """Return whether a constant was computed from a tensor's shape, be that symbolic or plain."""
    return hasattr(value, "_from_shape")


def from_shape(value: Value) -> Value:
    """Mark a new constant as computed from a tensor's shape, and return it."""
    value._from_shape = True
    return value


def is_pinned(value: Value) -> bool:
    """Return whether the graph was specialised for exactly this variable's shape."""
    return value._pinned
