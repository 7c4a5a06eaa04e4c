"""`np.roll` as a term, so that a stencil on a periodic grid is one loop and copies nothing."""

import functools
import operator
from typing import Any

import numpy as np

from treadle.graph import Axes, Shape

from .. import compiled
from ..eager import KEPT
from ..fusion.deferral import store
from ..fusion.layouts import Selection, order_in
from ..fusion.leaves import Rolled
from ..fusion.terms import Term, term_of_memory
from ..memory.access import StaleError
from ..storage import Storage
from .recording import Recorded, result_of


def _integers(given: Any) -> tuple[int, ...] | None:
    try:
        return tuple(map(operator.index, given if type(given) in (tuple, list) else [given]))
    except TypeError:
        return None


@functools.lru_cache(KEPT)
def _along_each_axis(shape: Shape, shift: Axes, axis: Axes) -> np.ndarray | None:
    """Return the shifts as a leaf of this shape has them, or None if NumPy is to judge the arguments."""
    shifts, axes = _integers(shift), _integers(0 if axis is None and len(shape) == 1 else axis)
    if not (shifts and axes and all(shape)) or not all(-len(shape) <= n < len(shape) for n in axes):
        return None
    count, totals = max(len(shifts), len(axes)), [0] * len(shape)
    if {len(shifts), len(axes)} - {1, count}:
        return None
    for i in range(count):
        totals[axes[i % len(axes)]] += shifts[i % len(shifts)]
    return np.array([total % size for total, size in zip(totals, shape, strict=True)], np.int64)


def _shifted(leaf: Rolled | np.ndarray, shape: Shape, shifts: np.ndarray) -> Rolled | np.ndarray:
    """Roll a leaf of a term of some shape. It may be broadcast, or rolled already."""
    if type(leaf) is np.ndarray and leaf.shape in (shape, ()):
        return Rolled(leaf, shifts) if leaf.ndim else leaf
    memory, before = leaf if isinstance(leaf, Rolled) else (leaf, 0)
    own = (shifts[len(shifts) - memory.ndim :] + before) % memory.shape
    return Rolled(memory, own) if own.any() else memory


def _of_formula(x: Storage, shifts: np.ndarray) -> Recorded | None:
    """Roll a formula by rolling its leaves, unless it would then be computed twice."""
    own = x._term
    if own is None or x._is_used or own.form.is_reused or own.statements or isinstance(own.layout, Selection):
        return None
    x._is_used, pairs = True, zip(own.leaves, own.variables, strict=True)
    leaves = tuple([leaf if var is None else _shifted(leaf, own.shape, shifts) for leaf, var in pairs])
    return Recorded(Term(own.form, leaves, *own[2:]), [(x, own)])


def _of_memory(x: Storage, shifts: np.ndarray) -> Recorded:
    var, data = x._access
    layout = order_in(data)
    return Recorded(term_of_memory(data, var)._replace(leaves=(Rolled(data, shifts),), layout=layout), [])


def rolled(a: Storage, shift: Any, axis: Any = None) -> Any:
    """Return `np.roll(a, shift, axis)`, or raise NotImplementedError to leave that to NumPy."""
    if type(shift) is not int:
        shift = _integers(shift)
    if type(axis) is not int and axis is not None:
        axis = _integers(axis) or ()
    if not isinstance(a, Storage) or (shifts := _along_each_axis(a.shape, shift, axis)) is None:
        raise NotImplementedError
    while True:
        if (recorded := a._term and _of_formula(a, shifts)) is None:
            if a._term is not None:
                store(a)
            if (result := compiled.roll(a, shifts)) is not NotImplemented:
                return result
        try:
            return result_of(type(a), recorded or _of_memory(a, shifts))
        except StaleError:
            continue
