"""Constant folding and common subexpressions. No node is dead: a graph is what its outputs reach."""

import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Sequence

from .evaluation import fold
from .ir import G, Node, Value, constant, copy_node, follows_from_shape, from_shape, is_number
from .rewriting import rewrite
from .sizes import SizedArray, identity, larger, symbolic_parts

_MAX_FOLDED = 2**16  # folding makes no constant larger than this, unless its operands are as large
_MAX_COMPARED = 64  # constants up to this size are compared by their contents


def simplify(graph: G, only: Callable[[Node], bool] | None = None) -> G:
    """Return `graph` with constant nodes computed and equal nodes merged, or `only` some of them."""
    seen: dict[Hashable, Sequence[Value]] = {}
    siblings: dict[Hashable, _Siblings] = collections.defaultdict(_Siblings)

    def merge(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if only and not only(node):
            return None
        reads_state = graph.mutated and any(v.is_variable and v.name in graph.mutated for v in inputs)
        if not node.pure or reads_state or node.subgraph is not None or node._definition.control:
            return None
        # repr tells 1 from 1.0 and 0.0 from -0.0, which equality does not.
        applied, attrs = (node._definition, *map(stand_in, inputs)), identity(node.attrs)
        key = (applied, repr(attrs), *attrs.values())
        try:
            hash(key)
        except TypeError:  # a user's op may take any attribute; then the node is merged with no other
            return _fold(node, inputs)
        if key not in seen:
            seen[key] = _fold(node, inputs) or siblings[applied].results(node, inputs)
        return seen[key]

    return rewrite(graph, merge)


class _Siblings:
    """The nodes that apply one op to the same operands.

    Attributes that hold sizes may be equal at some sizes only. Comparing them leaves a guard, so that the
    nodes are merged exactly where a graph of plain sizes would have them merged.
    """

    def __init__(self) -> None:
        self._all: list[Node] = []
        self._symbolic: list[Node] = []

    def results(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        is_symbolic = bool(symbolic_parts(node.attrs))
        for other in self._all if is_symbolic else self._symbolic:
            if other.attrs == node.attrs:
                return other.outputs
        self._all.append(copy := copy_node(node, inputs))
        self._symbolic += [copy] * is_symbolic
        return copy.outputs


def stand_in(value: Value) -> Hashable:
    """Return what two operands have in common exactly if they may stand for each other."""
    if is_number(value):
        return repr(value.data)
    if type(value.data) is SizedArray:
        elements = value.data.elements
        return value.data if elements is None else (value.type, identity(tuple(elements.flat)))
    if value.data is not None and value.data.size <= _MAX_COMPARED:
        return value.type, value.data.tobytes()
    return value


def _fold(node: Node, inputs: Sequence[Value]) -> list[Value] | None:
    types = [value.type for value in node.outputs]
    if any(v.data is None or is_number(v) for v in inputs) or not all(type.known for type in types):
        return None
    # This view costs nothing, and comparing its size with the limit would split a regime. Integers must fold,
    # since `ShapeArithmetic` has already folded those of plain sizes.
    if node.op == "broadcast_to" and node.outputs[0].dtype.kind == "f" and node.outputs[0].shape:
        return None
    # Tables of positions change with each token, and kernels make them in far less time than NumPy would.
    from_sizes = node.op == "progression" or any(map(follows_from_shape, inputs))
    if from_sizes and node.op in ("sin", "cos") and len(node.outputs[0].shape) > 1:
        return None
    limit = larger(_MAX_FOLDED, sum(value.data.size for value in inputs))
    if node._definition.reference and sum(math.prod(value.shape) for value in node.outputs) <= limit:
        with contextlib.suppress(ValueError, IndexError):  # bad values are reported when the graph runs
            results = fold(node._definition, [value.data for value in inputs], node.attrs, types)
            made = [*map(constant, results)]
            return [*map(from_shape, made)] if from_sizes else made
    return None
