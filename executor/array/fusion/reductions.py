"""Reducing a result that has been put off, a block at a time, so that it is never stored.

Whether a term has been stored by then is no part of the program. So the reduction is planned as for the
stored array, and adds in the same order.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.graph import Axes, Op, Shape, TensorType, get, result_types
from treadle.graph.checks import broadcast, some_axes
from treadle.kernels import target
from treadle.kernels.arguments.eager import MOST_STEPS
from treadle.lowering import Formula, Lowering, View

from ..eager import REFUSED, SizedOp, lower_work
from .layouts import Order, Selection
from .leaves import Rolled
from .routines import Routine
from .terms import Term

REDUCTIONS = frozenset(["all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"])
LEAST = 2**20  # elements: a smaller term stays in the cache if it is stored, and needs no Python then


def _is_in_step(term: Term, axis: Axes) -> bool:
    """Return whether every leaf walks as one the reduced axes that the stored array would."""
    rank = len(term.shape)
    reduced = some_axes(axis, rank)
    order = term.layout if isinstance(term.layout, tuple) else range(rank)
    moving = [axis for axis in order if term.shape[axis] > 1]
    for _, leaf in term.reads:
        steps = [0] * (rank - leaf.ndim) + [
            step * (size > 1) for size, step in zip(leaf.shape, leaf.strides, strict=True)
        ]
        for outer, inner in itertools.pairwise(moving):
            if outer in reduced and inner in reduced and steps[outer] != steps[inner] * term.shape[inner]:
                return False
    return True


def _is_repeated_vector(view: View, shape: Shape) -> bool:
    """Return whether a leaf is a vector that is read again and again, and so better has no gaps."""
    steps = [step for size, step in zip(view.shape, view.strides, strict=True) if size != 1]
    return len(steps) == 1 and steps[0] != 0 and sum(size != 1 for size in shape) > 1


def _emit(
    op: Op, attrs: Mapping[str, Any], form: Routine, layout: Order | None, is_hot: bool, lowering: Lowering,
    views: Sequence[View],
) -> list[View]:  # fmt: skip
    shape = broadcast(*[view.shape for view in views])
    formula = Formula([lowering.dense(x) if _is_repeated_vector(x, shape) else x for x in views])
    formula.instructions += form.instructions
    formula.dtypes += [np.dtype(dtype) for _, _, dtype in formula.instructions]
    formula.stands_for, formula.is_cold = lowering.empty(shape, form.dtype, layout), not is_hot
    types = result_types(op, [TensorType(form.dtype, shape)], attrs)
    return lowering.lower(op, [formula], attrs, types)  # type: ignore[list-item]


def is_fused(op: Op, term: Term) -> bool:
    """Return whether an op is one that may take in such a term."""
    is_reduction = op.name in REDUCTIONS and op is get(op.name)
    return is_reduction and math.prod(term.shape) >= LEAST and not isinstance(term.layout, Selection)


def lower_reduction(op: Op, attrs: Mapping[str, Any], term: Term) -> tuple[SizedOp, list[np.ndarray]] | None:
    """Return an op of a term, lowered for its leaves, and those as arrays. Return None to store it first."""
    size, form = math.prod(term.shape), term.form
    if (
        form.has_complex
        or form.record is not None
        or form.steps > MOST_STEPS
        or Rolled in map(type, term.leaves)
    ):
        return None
    arrays = list(map(np.asarray, term.leaves))
    try:
        if not _is_in_step(term, attrs["axis"]):
            return None
        assert not isinstance(term.layout, Selection)
        call = op, attrs, term.form, term.layout, term.form.is_hot_in_reductions(size)
        return lower_work(
            (op, target(), *attrs.items(), *call[2:]), functools.partial(_emit, *call), arrays
        ), arrays
    except REFUSED:  # for the op on the stored array to raise
        return None
