"""Values and nodes. Neither changes once a graph holds it: passes build new ones."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .op import Op
from .types import TensorType, as_dtype

Origin = tuple[str, int] | None  # the file and line of the user's code that made a node

_serials = itertools.count()


@dataclass(frozen=True)
class FromInput:
    """An attribute whose value is that of the node's input at `index`, worked out at bind."""

    index: int


class Value:
    """A node's result, a constant, or a variable.

    `node` is the producer and `data` a constant's contents; a variable has neither. A constant that holds
    a Python number has no dtype of its own yet: as in NumPy, it adapts to the other operands.
    """

    __slots__ = ("_name", "_pinned", "data", "index", "node", "type")

    def __init__(self, type: TensorType, node: "Node | None" = None, index: int = 0) -> None:
        self.type = type
        self.node = node
        self.index = index
        self.data: Any = None
        self._pinned = False  # the graph was specialised for exactly this variable's shape
        self._name = "constant"

    @property
    def name(self) -> str:
        """A variable's name, or the producer's name with `_output` and, among several, the index."""
        if self.node is None:
            return self._name
        return f"{self.node.name}_output{self.index if len(self.node.outputs) > 1 else ''}"

    @property
    def shape(self) -> Any:
        """The sizes, with None for what is not known."""
        return self.type.shape

    @property
    def dtype(self) -> Any:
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


def constant(data: Any) -> Value:
    """Make a constant that holds `data` itself, which nobody may change afterwards."""
    if type(data) in (int, float):
        value = Value(TensorType(np.dtype(type(data)), ()))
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
    """

    __slots__ = ("_definition", "_serial", "attrs", "inputs", "name", "origin", "outputs")

    def __init__(
        self,
        definition: Op,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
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
        self.outputs = tuple([Value(type, self, index) for index, type in enumerate(types)])

    @property
    def op(self) -> str:
        """The op's name."""
        return self._definition.name

    @property
    def subgraph(self) -> Any:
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
        return self._definition.pure and not self._definition.mutates

    def __repr__(self) -> str:
        return f"<node {self.name}: {self.op}>"


# Users see nodes and values. What only the other layers need of them is read through these functions.


def op_of(node: Node) -> Op:
    """Return the record of a node's op."""
    return node._definition


def is_deferred(node: Node) -> bool:
    """Return whether a node takes its final form only at bind."""
    op = node._definition
    return op.expand is not None or op.by_values or any(type(a) is FromInput for a in node.attrs.values())


def is_number(value: Value) -> bool:
    """Return whether a value is a Python number, which has no dtype of its own yet."""
    return type(value.data) in (int, float)


def is_pinned(value: Value) -> bool:
    """Return whether the graph was specialised for exactly this variable's shape."""
    return value._pinned
