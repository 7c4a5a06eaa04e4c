"""The bodies of branches and loops: closed graphs, with an input for each operand of their node."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .ir import G, Graph, Value, is_made_since, moment, nodes_between, variable
from .rewriting import Rewriter
from .types import TensorType

ENDLESS = 2**62  # rounds, for a loop that has no limit
MAX_NESTING = 32  # bodies inside each other
_FORMAL = (
    "a value inside a loop's body, which must be carried or returned to be used outside"  # as errors show it
)


class Port(NamedTuple):
    """One input of a body. It is the operand `source` itself, or it only has that operand's dtype."""

    type: TensorType
    source: Value
    is_source: bool = False

    @staticmethod
    def of(source: Value) -> "Port":
        """Return the port that is this operand."""
        return Port(source.type, source, True)


BodyTyper = Callable[[Graph, Sequence[Port]], Graph]


class Typed(NamedTuple):
    """What an op's `control` rule finds.

    Attributes:
        bodies: By attribute, those whose types hold every time that they run.
        taken: The typed body that the node comes to, if a constant settles that.
    """

    types: Sequence[TensorType]
    bodies: dict[str, Graph]
    taken: Graph | None = None


def check_body(body: Graph, count: int) -> None:
    """Raise unless this can be the body of a node with `count` operands."""
    if len(body.inputs) != count:
        raise ValueError(f"expected a body with {count} inputs, got {len(body.inputs)}")
    if body._depth >= MAX_NESTING:
        raise ValueError(f"expected branches and loops that nest at most {MAX_NESTING} deep")
    if body.mutated:
        raise ValueError("expected a body that updates no state; carry the value instead")


class Trace:
    """Nodes that are being made for a body. What they read from before it began stays outside.

    Attributes:
        formals: The variables that stand for what changes each time that the body runs.
        outputs: For whoever makes the nodes to fill in.
    """

    def __init__(self, types: Sequence[TensorType] = ()) -> None:
        self._start = moment()
        self.formals = [variable(f"{_FORMAL} ({self._start}.{n})", type) for n, type in enumerate(types)]
        self.outputs: list[Value] = []

    def captured(self) -> list[Value]:
        """Return the values outside that the body reads, but for constants."""
        found: dict[Value, None] = {}
        seen, stack = set(self.formals), self.outputs[::-1]
        while stack:
            if (value := stack.pop()) in seen or value.data is not None:
                continue
            seen.add(value)
            if value.node is not None and is_made_since(value.node, self._start):
                stack += value.node.inputs[::-1]
            else:
                found[value] = None
        return list(found)

    def applied(self, operands: Sequence[Value]) -> list[Value]:
        """Make the nodes again on other values in the place of the formals, and return their outputs."""
        return self._copied([*self.formals, *(captured := self.captured())], [*operands, *captured])

    def closed(self, kind: type[G], inputs: Sequence[Value]) -> G:
        """Return the body as a graph with an input for each of these, which hold all that it reads."""
        names = ("carried" if value.name.startswith(_FORMAL) else value.name for value in inputs)
        ports = [variable(f"{n}:{name}", inputs[n].type) for n, name in enumerate(names)]
        return kind(self._copied(inputs, ports), ports)

    def _copied(self, old: Sequence[Value], new: Sequence[Value]) -> list[Value]:
        rewriter = Rewriter()
        rewriter.replace(old, new)
        rewriter.visit(nodes_between(old, self.outputs))
        return rewriter.current(self.outputs)
