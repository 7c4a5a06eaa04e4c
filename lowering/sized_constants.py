"""Making the constants that follow from sizes by steps, so that a new shape needs no NumPy for them."""

from typing import Protocol

from treadle.graph import Shape
from treadle.graph.evaluation import unfolded
from treadle.graph.sizes import SizedArray, is_surely

from .layout import memory_order
from .view import OpLowerer, View

# Ops whose kernels give the very bits of their references, so that nobody can tell which made a constant
_EXACT = """
    add astype concatenate equal greater greater_equal less less_equal logical_and logical_not logical_or
    multiply negative not_equal progression subtract where
"""
_EXACT_OPS = frozenset(_EXACT.split())


class Copier(OpLowerer, Protocol):
    """What this needs of a `Lowering`."""

    def dense(self, view: View, order: Shape | None = None) -> View: ...


def by_steps(lowering: Copier, array: SizedArray, strides: Shape) -> View | None:
    """Return a view with these strides that steps fill with a constant, or None if they cannot."""
    if 0 in array.shape or (view := _computed(lowering, array, {})) is None:
        return None
    if not all(
        is_surely(a, b) or is_surely(n, 1) for a, b, n in zip(view.strides, strides, array.shape, strict=True)
    ):
        distinct = [
            1 if is_surely(step, 0) else size for size, step in zip(array.shape, strides, strict=True)
        ]
        view = lowering.dense(view.restride(distinct, view.strides), memory_order(array.shape, strides))
    return view.restride(array.shape, strides)


def _computed(lowering: Copier, array: SizedArray, made: dict[object, View]) -> View | None:
    if (found := unfolded(array)) is None or not (found[0].view or found[0].name in _EXACT_OPS):
        return None
    op, operands, attrs = found
    for operand in operands:
        if type(operand) is SizedArray and operand.token not in made:
            view = _computed(lowering, operand, made)
            made[operand.token] = lowering.constant(operand) if view is None else view
    return lowering.apply(op, [made[x.token] if type(x) is SizedArray else x for x in operands], attrs)
