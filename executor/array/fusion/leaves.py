"""The operands of a term, besides arrays and numbers."""

import itertools
import weakref
from typing import Any, NamedTuple

import numpy as np

from treadle.engine.lowlevel import MemoryVar

_serials = itertools.count()


class Rolled(NamedTuple):
    """An array as `np.roll` would give it. The shifts are int64, one for each axis and less than its size."""

    memory: np.ndarray
    shifts: np.ndarray


def memory_of(leaf: Rolled | np.ndarray) -> np.ndarray:
    """Return the array behind a leaf that has a variable."""
    return leaf.memory if isinstance(leaf, Rolled) else leaf


class Deferred:
    """What has either a term or memory. `Storage` describes the slots, which machine code reads too."""

    __slots__ = ("__weakref__", "_is_used", "_memory", "_term", "_updates", "_variable")
    _is_used: bool
    _memory: Any
    _term: Any
    _updates: int
    _variable: Any


class Statement(Deferred):
    """A large result that other formulas do not take in, but that is not stored yet either.

    Their terms have it as a leaf, and so does that of its own array, which may go before they do.

    Attributes:
        token: Stands for its variable in those terms, so that they can be found. No task names it.
        was_computed: Whether a window has done so without storing it.
        serial: Greater than that of any statement which it reads.
    """

    __slots__ = ("_owner", "serial", "token", "was_computed")

    def __init__(self, owner: Deferred) -> None:
        self._term, self._memory, self._variable, self._is_used = owner._term, None, None, True
        self.was_computed = False
        self._owner, self.token, self.serial = weakref.ref(owner), MemoryVar(0), next(_serials)

    @property
    def array(self) -> Deferred | None:
        """The one that is to have its memory, unless that has gone or been written."""
        array = self._owner()
        term = None if array is None else array._term
        return array if term is not None and term.form.is_copy and term.leaves[0] is self else None
