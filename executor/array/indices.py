"""What kind of index an NDArray was given."""

import dis
import sys
from typing import Any

import numpy as np

from treadle.engine.lowlevel import MemoryVar

from .memory.access import Access

_INTEGERS = (int, np.integer)


def is_basic(item: object) -> bool:
    """Whether one item of an index is among those that give a view."""
    return item is None or item is ... or type(item) is slice or _is_integer(item)


def _is_integer(item: object) -> bool:
    return isinstance(item, _INTEGERS) and type(item) is not bool


def is_element(items: tuple[Any, ...], ndim: int) -> bool:
    """Whether a basic index picks one element, for which NumPy gives a scalar."""
    return len(items) == ndim and all(map(_is_integer, items))


def frozen_index(items: tuple[Any, ...]) -> tuple[tuple[Any, ...], Access]:
    """Return an index in a form that its owner cannot change, and a variable that stands for its memory."""
    key = tuple([item if is_basic(item) else _copied(item) for item in items])
    return key, (MemoryVar(sum(item.nbytes for item in key if isinstance(item, np.ndarray))), np.empty(0))


def _copied(item: object) -> np.ndarray:
    index = np.array(item)
    is_empty_list = isinstance(item, list | tuple) and not index.size  # which NumPy would make floats
    return index.astype(np.intp) if is_empty_list else index


def is_shuffling() -> bool:
    """Whether the assignment to a row that is under way comes from compiled code, not from a statement.

    `numpy.random.shuffle` has no protocol. On all but NumPy's own arrays it does `a[i], a[j] = a[j], a[i]`,
    which loses a row, because rows are views. In Python that statement must lose it, as it does in NumPy.
    """
    caller = sys._getframe(3)
    return dis.opname[caller.f_code.co_code[caller.f_lasti]] != "STORE_SUBSCR"
