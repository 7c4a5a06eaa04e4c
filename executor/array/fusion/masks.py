"""What a mask picks from a large array, as a term. Assigned back by the same mask, it is never picked at all."""

import math
from typing import Any

import numpy as np

from treadle.graph import get

from ..access import StaleError
from ..storage import Storage
from .assignment import assign
from .forms import form_of
from .layouts import Selection
from .methods import method_of
from .recording import Recorded, result_of
from .terms import term_of_memory

LARGE = 2**20  # elements, up to which an array is picked from at once
_PICKING = 1.0  # nanoseconds for each element that is picked from a leaf, or put back


def is_large_mask(array: Storage, index: object) -> bool:
    """Return whether an index is a mask for each element of a large array."""
    is_mask = isinstance(index, Storage) and index.dtype == bool and index.shape == array.shape
    return is_mask and array.size > LARGE


def picked(array: Storage, mask: Any) -> Storage:
    """Return `array[mask]`. Its size depends on the mask's values, so this waits for those."""
    selection, (var, data) = Selection(np.array(mask, order="C")), array._access
    term = term_of_memory(data, var)._replace(shape=(np.count_nonzero(selection.mask),), layout=selection)
    return result_of(type(array), Recorded(term, []))


def put_back(goal: Storage, mask: Any, value: object, is_unnamed: bool) -> bool:
    """Push `goal[mask] = value` as one pass over all the elements, if it can be and that pays. Return whether."""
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
