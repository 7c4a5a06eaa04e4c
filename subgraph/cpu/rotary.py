"""Rotary position embedding, recognised when it is written out."""

from collections.abc import Iterator

from treadle.graph import Expression, Value, is_deferred
from treadle.graph.patterns import Match, Pattern, anything, either, flagged, op
from treadle.graph.substitution import Anchor, Substitution
from treadle.ops import functions
from treadle.ops.shapes import slice_range

from ..interface import Rewrite

_x, _cos, _sin = map(anything, ("x", "cos", "sin"))


def _features_taken(value: Value) -> tuple[int, int, int] | None:
    """Return the start, count and step of a slice, or of a piece of a split, that cuts only the last axis."""
    node = value.node
    assert node is not None
    shape = node.inputs[0].shape
    if node.op == "split":
        sizes = [piece.shape[-1] for piece in node.outputs]
        is_plain = node.attrs["axis"] in (-1, len(shape) - 1) and sum(sizes) == shape[-1]
        return (sum(sizes[: value.index]), sizes[value.index], 1) if is_plain else None
    *others, last = node.attrs["index"] or [None]
    if not isinstance(last, tuple) or any(item not in ("...", (None, None, None)) for item in others):
        return None
    return slice_range(shape[-1], slice(*last)) if "..." in others or len(others) == len(shape) - 1 else None


def _member(second: bool, interleaved: bool) -> Pattern:
    """Match the features of x that are the first, or the second, of their pairs."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        node = value.node
        if node is None or node.op not in ("getitem", "split") or is_deferred(node):
            return
        if all(v.shape and v.shape[-1] is not None for v in (node.inputs[0], *node.outputs)):
            pairs, odd = divmod(node.inputs[0].shape[-1], 2)
            wanted = (int(second), pairs, 2) if interleaved else (pairs * second, pairs, 1)
            if odd == 0 and _features_taken(value) == wanted:
                yield from _x(node.inputs[0], match.taking(node))

    return search


def _joined(first: Pattern, second: Pattern) -> Pattern:
    """Match the concatenation of two values along the last axis."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        node = value.node
        if node is None or node.op != "concatenate" or len(node.inputs) != 2:
            return
        if value.shape and node.attrs["axis"] in (-1, len(value.shape) - 1):
            yield from op("concatenate", first, second)(value, match)

    return search


def _reshaped(inner: Pattern, adds_axis: bool) -> Pattern:
    """Match a reshape that adds a last axis of size 1, or else one that merges the last two axes."""

    def search(value: Value, match: Match) -> Iterator[Match]:
        node = value.node
        if node is None or node.op not in ("reshape", "expand_dims") or is_deferred(node):
            return
        for found in inner(node.inputs[0], match.taking(node)):
            old, new = node.inputs[0].shape, value.shape
            if not node.inputs[0].type.known or not value.type.known:
                return
            if new == ((*old, 1) if adds_axis else (*old[:-2], 2 * old[-2])):
                yield found

    return search


def _times(a: Pattern, b: Pattern) -> Pattern:
    return either(op("multiply", a, b), op("multiply", b, a))


def _spelling(interleaved: bool) -> Pattern:
    """Match either form. That with an entry of cos and sin for each feature sets the name "by_feature"."""

    def paired(first: Pattern, second: Pattern) -> Pattern:
        if interleaved:
            return _reshaped(_joined(_reshaped(first, True), _reshaped(second, True)), False)
        return _joined(first, second)

    a, b = _member(False, interleaved), _member(True, interleaved)
    by_feature = op("add", _times(paired(op("negative", b), a), _sin), _times(_x, _cos))
    by_pair = paired(
        op("subtract", _times(a, _cos), _times(b, _sin)), op("add", _times(b, _cos), _times(a, _sin))
    )
    both = either(flagged("by_feature", by_feature), by_pair)
    return flagged("interleaved", both) if interleaved else both


def _is_rotary(match: Match, result: Value) -> bool:
    """Whether all is of one float dtype, and the tables are broadcast along other axes than the last."""
    x, tables = match.names["x"], [match.names["cos"], match.names["sin"]]
    values = [*match.operands, *(value for node in match.nodes for value in node.outputs)]
    if not all(value.type.known and value.dtype == x.dtype and value.shape for value in values):
        return False
    entries = x.shape[-1] if "by_feature" in match.names else x.shape[-1] // 2
    return x.dtype.kind == "f" and all(t.shape[-1] == entries for t in tables) and result.shape == x.shape


def _rotary(
    x: Expression, cos: Expression, sin: Expression, name: str, interleaved: bool = False, **_: bool
) -> Expression:
    return functions.rotary(x, cos, sin, interleaved, name=name)


class RecogniseRotary(Rewrite):
    """Turns the slices, products and concatenation of a rotary embedding into a `rotary` node."""

    name = "rotary"
    substitutions = (
        Substitution(
            either(_spelling(False), _spelling(True)),
            _rotary,
            _is_rotary,
            Anchor(_joined(anything("first"), anything("second")), ["concatenate"]),
        ),
    )
