"""Finding a write along an inner axis, which PyTorch exports as a scatter into a transposed array."""

from collections.abc import Iterator
from typing import Any

from treadle.graph import Expression, Shape, Value, apply
from treadle.graph.patterns import Match, anything, op
from treadle.graph.substitution import Anchor, Substitution
from treadle.ops import functions as f

from ..interface import Rewrite

_SCATTER = op("scatter_tuples", op("transpose", anything("x")), anything("indices"), anything("updates"))


def _search(value: Value, match: Match) -> Iterator[Match]:
    for found in _SCATTER(value, match):
        scatter: Any = value.node
        transpose, rank = scatter.inputs[0].node, len(value.shape)
        axes = tuple(axis % rank for axis in transpose.attrs["axes"] or range(rank)[::-1])
        yield from found.naming("how", (axes, scatter.attrs["reduction"]))


def _names_whole_slices(match: Match, result: Value) -> bool:
    shape = match.names["indices"].shape
    return len(shape) == 2 and shape[1] == 1 and len(result.shape) > 1


def _along_axis(
    x: Expression, indices: Expression, updates: Expression, how: tuple[Shape, str], name: str | None
) -> Expression:
    axes, reduction = how
    updates = f.transpose(updates, [axes.index(axis) for axis in range(len(axes))])
    places = indices.reshape([indices.shape[0] if axis == axes[0] else 1 for axis in range(len(axes))])
    places = f.broadcast_to(places, updates.shape)
    result = apply("scatter_along_axis", x, places, updates, axis=axes[0], reduction=reduction, name=name)
    return f.transpose(result, axes)


class RecogniseScatters(Rewrite):
    """Scatters into the array itself. That saves rearranging it, and lets a stream update it in place."""

    name = "scatter"
    substitutions = (
        Substitution(_search, _along_axis, _names_whole_slices, Anchor(_SCATTER, ["scatter_tuples"])),
    )
