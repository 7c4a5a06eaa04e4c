"""The one loop that rebuilds a graph. A pass is a list of rules for it.

A rule is called as `rule(node, inputs)`, with a node of the old graph and the values that its inputs have
become. It returns the values that replace the node's results, or None to leave the node to the next rule.
A node that no rule takes is copied, even if its inputs are unchanged, because the order in which nodes are
made is the order in which they run.
"""

from collections.abc import Callable, Iterable, Sequence

from .ir import G, Graph, Node, Value, bodies_of, constant, copy_node, variable, with_outputs
from .sizes import SizedArray, peek

Rule = Callable[[Node, Sequence[Value]], Sequence[Value] | None]


class Rewriter:
    """Rebuilds nodes by rules, and remembers what each old value has become."""

    def __init__(self, *rules: Rule) -> None:
        self._rules = rules
        self._replaced: dict[Value, Value] = {}

    def replace(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        """Have the nodes that are visited from now on read `new` in place of `old`."""
        self._replaced.update(zip(old, new, strict=True))

    def current(self, values: Iterable[Value]) -> list[Value]:
        """Return what each value has become, which is itself unless it was replaced."""
        replaced = self._replaced
        return [replaced.get(value, value) for value in values]

    def visit(self, nodes: Iterable[Node]) -> None:
        """Rebuild `nodes`, which come each after those that it reads."""
        replaced = self._replaced
        for node in nodes:
            inputs = [*map(replaced.get, node.inputs, node.inputs)]
            for rule in self._rules:
                if (results := rule(node, inputs)) is not None:
                    break
            else:
                results = copy_node(node, inputs).outputs
            if len(results) == 1 == len(node.outputs):
                replaced[node.outputs[0]] = results[0]
            else:
                replaced.update(zip(node.outputs, results, strict=True))

    def rebuild(self, graph: G) -> G:
        """Visit all of `graph`, and return it with its new outputs."""
        self.visit(graph.nodes)
        return with_outputs(graph, self.current(graph.outputs))


def rewrite(graph: G, *rules: Rule) -> G:
    """Return `graph` with each node replaced by the first rule that takes it."""
    return Rewriter(*rules).rebuild(graph)


def inline(graph: Graph, inputs: Sequence[Value], *rules: Rule) -> list[Value]:
    """Rebuild a graph's nodes on other inputs of the same types, and return its outputs."""
    rewriter = Rewriter(*rules)
    rewriter.replace(graph.inputs, inputs)
    rewriter.visit(graph.nodes)
    return rewriter.current(graph.outputs)


def in_bodies(change: Callable[[Graph], Graph]) -> Rule:
    """Return the rule that applies a pass, which keeps all types, to the bodies of branches and loops."""

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if not (bodies := bodies_of(node)):
            return None
        copy = copy_node(node, inputs)
        copy.attrs = {**node.attrs, **{key: change(body) for key, body in bodies.items()}}
        return copy.outputs

    return rule


def _open_region(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    return None if node.subgraph is None else inline(node.subgraph, inputs, _open_region)


def flatten(graph: G) -> G:
    """Return `graph` with each region replaced by the nodes that it was made from."""
    return rewrite(graph, _open_region, in_bodies(flatten))


def with_plain_sizes(graph: G) -> G:
    """Return a typed graph with the present values in the place of all that is symbolic in it."""

    def plain(values: Iterable[Value]) -> list[Value]:
        return [constant(value.data.value) if type(value.data) is SizedArray else value for value in values]

    def remake(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        attrs = {
            key: with_plain_sizes(a) if isinstance(a, Graph) else peek(a) for key, a in node.attrs.items()
        }
        types = peek([value.type for value in node.outputs])
        return Node(node._definition, plain(inputs), attrs, types, node.name, node.origin).outputs

    rewriter = Rewriter(remake)
    inputs = [variable(value.name, peek(value.type), value._pinned) for value in graph.inputs]
    rewriter.replace(graph.inputs, inputs)
    rewriter.visit(graph.nodes)
    return with_outputs(graph, plain(rewriter.current(graph.outputs)), inputs)
