"""Parameters that another library owns and writes, and the arrays that are derived from them."""

import weakref
from collections.abc import Hashable, Mapping

import numpy as np

from treadle.engine import NaiveEngine
from treadle.engine.lowlevel import call, share

from ..array.ndarray import NDArray
from ..derived import Derived, Parameter

_engine = NaiveEngine()
# All graphs share these, as a decoder's for the prompt and for one token do.
_derived: weakref.WeakValueDictionary[Hashable, Derived] = weakref.WeakValueDictionary()


class Weight(Parameter):
    """A parameter whose owner reports each write."""

    def __init__(self, memory: np.ndarray) -> None:
        super().__init__(NDArray(memory))

    def note_write(self) -> None:
        """Have what is derived from the weight made again before its next use."""
        call(_engine, lambda: None, (), (self.array._var,), "write")

    def compare_contents(self) -> None:
        """Compare the contents in each run from now on, since some writes will not be reported."""
        share(self.array._block)


class DerivedFrom:
    """Finds derived arrays by the weights behind their parameters' names. It serves as `Shared.derived`."""

    def __init__(self, weights: Mapping[str, Weight]) -> None:
        self._weights = weights

    def setdefault(self, key: Hashable, new: Derived) -> Derived:
        """Return the array that some plan already derives in this way from these weights, or else `new`."""
        return _derived.setdefault((key, *[self._weights[name] for name in sorted(new.names)]), new)
