"""Attention, recognised when it is written out as two products with a softmax between them.

Each pattern here yields its longest match first. A shorter one serves where an inner value is also read
elsewhere, or where the op would not take the operands that the longer one finds.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.graph import Expression, Node, Shape, Value, apply, constant, is_number
from treadle.graph.patterns import Match, Pattern, anything, either, flagged, number, op
from treadle.graph.sizes import SizedArray, elements_of
from treadle.graph.substitution import Anchor, Substitution
from treadle.ops import functions
from treadle.ops.nn.attention import attention_shape

from ..interface import Rewrite

_LARGEST_HEAD = 256  # beyond which two whole products are quicker
_LARGEST_FACTOR = 2.0**12  # that may move from one operand to another, and the inverse of the smallest
_MOST_FACTORS = 6
_MASKS = ("first_mask", "second_mask")


def _number(value: Value) -> float | None:
    """Return a constant of one element. One that follows from sizes stays symbolic."""
    if value.data is None or is_number(value):
        return value.data
    if value.data.size != 1:
        return None
    return elements_of(value.data).flat[0] if type(value.data) is SizedArray else value.data.item()


def _with(match: Match, *nodes: Node, **names: object) -> Match:
    return Match(match.nodes.union(nodes), {**match.names, **names})


def _has_type_of(value: Value, other: Value) -> bool:
    return (
        value.type.known
        and other.type.known
        and len(value.shape) == len(other.shape)
        and value.type == other.type
    )


def _scaled(inner: Pattern) -> Pattern:
    """Match `inner` times any constants, which join those that have the name "factors"."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        node, factors = value.node, match.names.get("factors", ())
        if node and node.op in ("multiply", "divide") and len(factors) < _MOST_FACTORS:
            for x, other in [node.inputs, node.inputs[::-1]][: 2 if node.op == "multiply" else 1]:
                found = _number(other) if _has_type_of(value, x) else None
                if found is not None and 1 / _LARGEST_FACTOR <= abs(found) <= _LARGEST_FACTOR:
                    factor = found if node.op == "multiply" else 1 / found
                    yield from search(x, _with(match, node, factors=(*factors, factor)))
        yield from inner(value, match)

    return search


def _source(value: Value, *ops: str) -> Value | None:
    """Return the first operand of a value's node, if that has one of these ops and known types."""
    node = value.node
    return (
        node.inputs[0] if node and node.op in ops and value.type.known and node.inputs[0].type.known else None
    )


def _nodes(*values: Value) -> list[Node]:
    return [value.node for value in values if value.node]


def _same(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and first == second  # tuples compare items before lengths


def _heads(name: str) -> Pattern:
    """Match keys or values. If each head is repeated for a group, `name` stands for them before that."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        if (x := _source(value, "repeat")) and _repeats_heads(value):
            yield from match.taking(*_nodes(value)).naming(name, x)
        spread = _source(value, "reshape")
        if (
            spread
            and (x := _source(spread, "broadcast_to", "tile"))
            and len(x.shape) == len(value.shape) + 1 > 3
        ):
            *batch, heads, one, length, size = x.shape
            group = spread.shape[-3]
            is_repeated = one == 1 and _same(spread.shape, (*batch, heads, group, length, size))
            if is_repeated and _same(value.shape, (*batch, heads * group, length, size)):
                yield from _with(match, *_nodes(value, spread), **{f"{name}_has_groups": True}).naming(
                    name, x
                )
        yield from match.naming(name, value)

    return search


def _repeats_heads(value: Value) -> bool:
    (node,), rank = _nodes(value), len(value.shape)
    return node.attrs["axis"] in (-3, rank - 3) and rank > 2


def _order(node: Node) -> list[int]:
    """Return the operand's axes as a transposition leaves them."""
    order = list(range(rank := len(node.outputs[0].shape)))
    if node.op == "swapaxes":
        first, second = node.attrs["axis1"], node.attrs["axis2"]
        order[first], order[second] = order[second], order[first]
        return order
    return order[::-1] if (axes := node.attrs["axes"]) is None else [axis % rank for axis in axes]


def _swapped(value: Value) -> Value | None:
    """Return what a value is the transposed matrices of."""
    x, rank = _source(value, "transpose", "swapaxes"), len(value.shape or ())
    return x if x and _order(*_nodes(value)) == [*range(rank - 2), rank - 1, rank - 2] else None


def _transposed(inner: Pattern) -> Pattern:
    """Match the keys' transposition. If it moves other axes too, its result gets the name "columns".

    Keys that no node transposes are left to the products, which read them without a copy.
    """

    def search(value: Value, match: Match) -> Iterator[Match]:
        if x := _swapped(value):
            yield from inner(x, match.taking(*_nodes(value)))
        turned = _source(value, "reshape")  # PyTorch's exporter joins the batch and the heads meanwhile
        if turned and (flat := _swapped(turned)) and (x := _source(flat, "reshape")):
            matrix = flat.shape[-2:]
            if _same(x.shape[-2:], matrix) and _same(value.shape, (*x.shape[:-2], *matrix[::-1])):
                yield from inner(x, match.taking(*_nodes(value, turned, flat)))
        if _source(value, "transpose", "swapaxes", "moveaxis"):
            yield from match.naming("columns", value)

    return search


def _masked(inner: Pattern) -> Pattern:
    """Match `inner` after up to two masks. The first in `_MASKS` is the last to be applied.

    For a `where`, the mask's name with "_fill" has the hidden scores' value, and whether True hides.
    """

    def search(value: Value, match: Match) -> Iterator[Match]:
        node, name = value.node, next((name for name in _MASKS if name not in match.names), None)
        if node and name and node.op == "add":
            for x, mask in (node.inputs, node.inputs[::-1]):
                if _has_type_of(value, x) and mask.type.known and mask.dtype == x.dtype:
                    yield from search(x, _with(match, node, **{name: mask}))
        if node and name and node.op == "where":
            condition, *choices = node.inputs
            for hides, (x, other) in enumerate((choices, choices[::-1])):
                if _has_type_of(value, x) and condition.dtype == bool and (fill := _hiding(other, x.dtype)):
                    yield from search(
                        x, _with(match, node, **{name: condition, f"{name}_fill": (fill, hides)})
                    )
        yield from inner(value, match)

    return search


def _hiding(fill: Value, dtype: np.dtype) -> float | None:
    """Return a constant that has the same effect in a mask as in the place of a score."""
    found = _number(fill)
    lowest = -math.inf if dtype == np.float16 else float(np.finfo(dtype).min)
    return found if found is not None and found <= lowest else None


def _unflattened(inner: Pattern) -> Pattern:
    """Match scores whose first axis is cut in two for the masks. Those sizes get the name "batch"."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        if (x := _source(value, "reshape")) and len(x.shape) == 4 and _same(value.shape[1:], x.shape[2:]):
            yield from masked(x, _with(match, *_nodes(value), batch=x.shape[:2]))

    def flat(value: Value, match: Match) -> Iterator[Match]:
        if (x := _source(value, "reshape")) and _same(x.shape[1:], value.shape[2:]):
            yield from inner(x, match.taking(*_nodes(value)))

    masked = _masked(flat)
    return search


def _converted(inner: Pattern) -> Pattern:
    """Match `inner`, perhaps between float dtypes, as round a softmax that is computed in float32."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        if (x := _source(value, "astype")) and x.dtype.kind == value.dtype.kind == "f":
            yield from inner(x, match.taking(*_nodes(value)))
        yield from inner(value, match)

    return search


def _is_softmax(value: Value, match: Match) -> Iterator[Match]:
    if _source(value, "softmax") and (last := len(value.shape) - 1) > 0:
        (node,) = _nodes(value)
        if node.attrs["axis"] in (-1, last, (-1,), (last,)) and not node.attrs.get("unshifted"):
            yield match


def _spelling() -> Pattern:
    keys = _scaled(_transposed(_scaled(_heads("k"))))
    products = _scaled(op("matmul", _scaled(anything("q")), keys))
    softmax = op("softmax", _converted(either(_unflattened(products), _masked(products))))

    def weights(value: Value, match: Match) -> Iterator[Match]:
        for found in _is_softmax(value, match):
            yield from softmax(value, found)

    def guarded(value: Value, match: Match) -> Iterator[Match]:
        if (node := value.node) and node.op == "where":
            test, zero, x = node.inputs
            if _source(test, "isnan") is x and _has_type_of(value, x) and any(number(0)(zero, match)):
                yield from _converted(weights)(x, match.taking(node, *_nodes(test)))

    return op("matmul", _converted(either(flagged("is_guarded", guarded), weights)), _heads("v"))


def _shapes(names: dict[str, Any]) -> list[Shape]:
    """Return the shapes that q, k and v have as operands of the op."""
    shapes = []
    for name in "qkv":
        shape = names[name if name in names else "columns"].shape
        if name not in names:
            shape = (*shape[:-2], *shape[-2:][::-1])
        shapes.append((*shape[:-3], *shape[-2:]) if f"{name}_has_groups" in names else shape)
    return shapes


def _is_attention(match: Match, result: Value) -> bool:
    """Whether the op takes the operands, gives the result's type, and is worth it."""
    names, dtype = dict(match.names), result.dtype
    if not all(value.type.known for value in (result, *match.operands)) or dtype.kind != "f":
        return False
    if any(names[name].dtype != dtype for name in ("q", "k", "columns", "v") if name in names):
        return False
    if any(value.dtype.kind == "f" and value.dtype < dtype for node in match.nodes for value in node.outputs):
        return False
    shapes = _shapes(names)
    if "batch" in names and not all(len(shape) == 3 and shape[0] == result.shape[0] for shape in shapes):
        return False
    with contextlib.suppress(ValueError):
        found = attention_shape(*shapes, causal=False, scale=None)
        return _same(found, result.shape) and all(shape[-1] <= _LARGEST_HEAD for shape in shapes)
    return False


def _one_mask(names: dict[str, Any], dtype: np.dtype) -> Expression | None:
    """Return what the masks together add to the scores."""
    total = None
    for name in reversed([name for name in _MASKS if name in names]):
        if f"{name}_fill" not in names:
            total = names[name] if total is None else total + names[name]
            continue
        fill, hides = names[f"{name}_fill"]
        zero, low = (Expression([constant(np.array(x, dtype))]) for x in (0, fill))
        kept = zero if total is None else total
        total = functions.where(names[name], *((low, kept) if hides else (kept, low)))
    return total


def _attention(name: str, factors: tuple[float, ...] = (), **names: Any) -> Expression:
    shapes = _shapes(names)
    if "batch" in names:
        shapes = [(*names["batch"], *shape[1:]) for shape in shapes]
    found = names["q"], names["k"] if "k" in names else names["columns"].swapaxes(-1, -2), names["v"]
    q, k, v = (
        x if x.ndim == len(shape) else x.reshape(shape) for x, shape in zip(found, shapes, strict=True)
    )
    attrs = {"scale": math.prod(factors, start=1.0), "undefined": "zero" if "is_guarded" in names else "nan"}
    y = apply("attention", q, k, v, _one_mask(names, q.dtype), causal=False, **attrs, name=name)
    return y.reshape(names["q"].shape[0], *y.shape[2:]) if "batch" in names else y


class RecogniseAttention(Rewrite):
    """Turns `softmax(q @ k.mT * scale + mask) @ v` into an `attention` node."""

    name = "attention"
    substitutions = (Substitution(_spelling(), _attention, _is_attention, Anchor(_is_softmax, ["softmax"])),)
