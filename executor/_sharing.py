"""One variable for each block of memory, however many arrays view it."""

import os
import threading
import weakref
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle.engine import Var


class _Block(NamedTuple):
    array: weakref.ref[np.ndarray]
    low: int
    high: int
    var: Var


# By the id of the outermost array. Two arrays that own their memory never overlap, so only borrowed
# memory (from a buffer, a file or another library) has to be compared by address.
_owned: dict[int, _Block] = {}
_borrowed: dict[int, _Block] = {}
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def outermost(array: np.ndarray) -> np.ndarray:
    """Return the array that `array` is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def variable_of(array: np.ndarray, var: Var | None = None) -> Var:
    """Return the variable that orders the memory behind `array`. If there is none yet, `var` becomes it."""
    root = outermost(array)
    blocks, key = _owned if root.flags.owndata else _borrowed, id(root)
    with _lock:
        if key in blocks:
            return blocks[key].var
        low, high = byte_bounds(root)
        rivals = [*_borrowed.values()] if root.flags.owndata else [*_borrowed.values(), *_owned.values()]
        found = {block.var for block in rivals if block.low < high and low < block.high}
        if len(found) > 1:
            raise ValueError("this memory spans several arrays that are ordered apart; wrap the whole first")
        var = found.pop() if found else var or Var()
        blocks[key] = _Block(weakref.ref(root, lambda _: blocks.pop(key, None)), low, high, var)
        return var


def is_all_of(array: np.ndarray) -> bool:
    """Whether writing every element of `array` leaves nothing old under its variable."""
    root = outermost(array)
    if array.nbytes != root.nbytes:
        return False
    block = _borrowed.get(id(root))
    if block is None:
        return True
    others = [*_owned.values(), *_borrowed.values()]
    return all(block.low <= b.low and b.high <= block.high for b in others if b.var is block.var)
