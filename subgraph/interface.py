"""What a backend's author subclasses."""

from collections.abc import Iterable, Sequence
from typing import Any

from treadle.graph import Graph, Node
from treadle.graph.substitution import Substitution


class Selector:
    """Grows one region from a seed. A fresh selector is made for each seed, so it may keep state.

    A node shows `.op`, `.name`, `.attrs`, `.inputs` and `.outputs`; each value has `.shape`, `.dtype` and
    `.node`. The attribute `graph` is the one being partitioned, with `consumers` and `escaping`.
    """

    graph: Graph

    def select(self, node: Node) -> bool:
        """Whether to start a region at `node`."""
        return False

    def select_input(self, node: Node, producer: Node) -> bool:
        """Whether `producer`, which feeds `node` of the region, joins it."""
        return False

    def select_output(self, node: Node, consumer: Node) -> bool:
        """Whether `consumer`, which reads `node` of the region, joins it."""
        return False

    def filter(self, nodes: list[Node]) -> Iterable[Node]:
        """Return those of the grown region's nodes, given in order, that stay in it.

        If the region then has to be split to keep the graph acyclic, each piece is filtered again.
        """
        return nodes


class Property:
    """One kind of region: how to find it and what runs it."""

    options: dict[str, Any]
    """The keywords that the property was made with."""
    inference_only = False
    """True keeps the property out of training graphs."""

    def __init__(self, **options: object) -> None:
        self.options = options

    @property
    def name(self) -> str:
        """The name in errors, printed graphs and profiles: the class's, unless overridden."""
        return type(self).__name__

    def selector(self) -> Selector:
        """Return a new selector."""
        raise NotImplementedError("a property must define selector()")

    def replace(self, subgraph: Any) -> Any:
        """Return what runs a region, whose inner Symbol is `subgraph`. That may be:

        - `subgraph` itself, to run it as it is;
        - another Symbol with the same output types, over variables named as `subgraph`'s inputs;
        - a function of NumPy arrays, one for each of `subgraph.inputs`, that returns the outputs;
        - a `Lowered`, which emits kernel steps;
        - None, to leave the nodes where they were.
        """
        return subgraph

    def _seeds(self, graph: Graph) -> Sequence[Node]:
        """Return the nodes that selectors are asked about. A built-in property leaves out most."""
        return graph.nodes


class Rewrite(Property):
    """Replaces nodes by others and makes no region, so later properties see the new ones. Not public."""

    substitutions: Sequence[Substitution]


class _ByName(Selector):
    def __init__(self, names: frozenset[str]) -> None:
        self._names = names

    def select(self, node: Node) -> bool:
        return node.op in self._names

    def select_input(self, node: Node, producer: Node) -> bool:
        return producer.op in self._names

    def select_output(self, node: Node, consumer: Node) -> bool:
        return consumer.op in self._names


class OpNames(Property):
    """Regions of connected nodes whose ops are among `names`."""

    def __init__(self, names: Iterable[str], **options: object) -> None:
        super().__init__(**options)
        self.names = frozenset([names] if isinstance(names, str) else names)
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"expected the names of ops as strings, got {name!r}")

    def selector(self) -> Selector:
        return _ByName(self.names)


Backend = str | Property | Sequence[Property | str]
