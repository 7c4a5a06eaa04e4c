"""Masks in formulas. What one picks and is assigned back by the same mask is never picked at all."""

import math
from typing import Any

import numpy as np

from treadle.graph import get

from ..fusion.forms import form_of
from ..fusion.layouts import Selection
from ..fusion.methods import method_of
from ..fusion.terms import term_of_memory
from ..memory.access import StaleError
from ..storage import Storage
from . import recording
from .assignment import assign
from .recording import Recorded, result_of

LARGE = 2**20  # elements, up to which an array is picked from at once
_PICKING = 1.0  # nanoseconds for each element that is picked from a leaf, or put back


def _is_mask(array: Storage, index: object, least: int) -> bool:
    return (
        isinstance(index, Storage)
        and index.dtype == bool
        and index.shape == array.shape
        and array.size >= least
    )


def is_filled(array: Storage, index: object, value: object) -> bool:
    """Return whether an assignment is a `where`: it sets what a mask picks to a number of its dtype."""
    if not _is_mask(array, index, recording.DEFERRED):
        return False
    number = value._number if isinstance(value, Storage) else value
    kind: Any = number.dtype if isinstance(number, np.generic) else type(number)
    if not isinstance(number, np.generic) and kind not in (int, float, complex):
        return False
    typing = method_of(get("where")).typing(np.dtype(bool), kind, array.dtype)
    return typing is not None and typing.dtype == array.dtype


def is_large_mask(array: Storage, index: object) -> bool:
    """Return whether an index is a mask for each element of a large array."""
    return _is_mask(array, index, LARGE + 1)


def picked(array: Storage, mask: Any) -> Storage:
    """Return `array[mask]`. Its size depends on the mask's values, so this waits for those."""
    selection, (var, data) = Selection(np.array(mask, order="C")), array._access
    term = term_of_memory(data, var)._replace(
        shape=(int(np.count_nonzero(selection.mask)),), layout=selection
    )
    return result_of(type(array), Recorded(term, []))


def put_back(goal: Storage, mask: Any, value: object, is_unnamed: bool) -> bool:
    """Push `goal[mask] = value` as one pass over all elements, if that can be and pays. Return whether."""
    term = value._term if isinstance(value, Storage) else None
    if term is None or type(term.layout) is not Selection or term.dtype != goal.dtype:
        return False
    assert isinstance(value, Storage)
    selection, (var, data) = term.layout, goal._access
    picking = math.prod(term.shape) * (term.form.cost + _PICKING * (len(term.reads) + 1))
    if picking < data.size * term.form.cost:
        return False
    form = form_of(method_of(get("where")), (selection.mask.dtype, term.form, data.dtype))
    if form is None or not form.fits or selection != Selection(np.asarray(mask)):
        return False
    leaves, variables = (selection.mask, *term.leaves, data), (None, *term.variables, var)
    whole = term._replace(form=form, leaves=leaves, variables=variables, shape=data.shape, layout=None)
    try:
        return assign(goal, [value], is_unnamed, lambda: Recorded(whole, [(value, term)]))
    except StaleError:  # it had to be stored
        return False
