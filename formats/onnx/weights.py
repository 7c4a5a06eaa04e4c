"""The arrays that an ONNX file holds, as parameters and constants."""

import numpy as np

from treadle.graph import Expression, Value, placeholder, value_of

from ..expressions import constant
from ..loaded import ModelFileError
from .narrow import Typed, held, held_array, holder_of, tagged

_SMALL = 64  # elements of a tensor that is taken for a shape or the like, not for a weight


def as_text(name: str | bytes) -> str:
    """Refuse a name that is not UTF-8, for which protobuf hands over bytes."""
    if not isinstance(name, str):
        raise ModelFileError(f"expected names in UTF-8, got {name!r}")
    return name


def unused(name: str, taken: set[str]) -> str:
    """Return `name`, numbered if need be, and note it as taken."""
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


class Weights:
    """The parameters of a model that is being translated.

    The model keeps only those that its graph reads in the end. So a translation replaces a weight by getting
    its `array`, making new parameters of it with `derived`, and leaving the original unused.
    """

    def __init__(self, names: set[str]) -> None:
        self.names = names  # of all variables
        self.params: dict[str, np.ndarray] = {}
        self._fixed: dict[Value, np.ndarray] = {}  # parameters that no input may replace
        self._derived: dict[tuple[Value, str], Expression] = {}

    def replaceable(self, name: str, array: np.ndarray) -> Typed:
        """Return a variable that has `array` as its parameter, unless the caller gives another."""
        self.params[as_text(name)] = held_array(array)
        self.names.add(name)
        return tagged(placeholder(name, array.shape, holder_of(array.dtype)), array.dtype)

    def stored(self, name: str, array: np.ndarray, is_weight: bool) -> Typed:
        """Return a tensor that the file fixes: a parameter, or a constant, which can fold and fuse."""
        if array.size <= _SMALL and not is_weight:
            return tagged(constant(held_array(array)), array.dtype)
        symbol = self.replaceable(name := unused(name, self.names), array)
        self._fixed[value_of(held(symbol))] = self.params[name]
        return symbol

    def array(self, x: Expression | None) -> np.ndarray | None:
        """Return the elements of `x`, of any size, if the file fixes them. They must not be written to.

        The answer is None for what is computed (so for a float16 input of a translation that `widens`), for
        an initializer that is also an input of the model, and for a parameter from outside a subgraph.
        """
        return None if x is None else self._fixed.get(value_of(x), value_of(x).data)

    def derived(self, source: Expression, suffix: str, array: np.ndarray) -> Expression:
        """Return a new parameter that holds `array`, and is named as `source` with `suffix` after it.

        Nodes that derive the same array from a weight that they share get one parameter.
        """
        known = self._derived.get(key := (value_of(source), suffix))
        if known is not None:
            other = self._fixed[value_of(known)]
            if other.dtype == array.dtype and np.array_equal(other, array):
                return known
        name = source.name if value_of(source) in self._fixed else "constant"
        self._derived[key] = made = held(self.stored(f"{name}{suffix}", array, is_weight=True))
        return made
