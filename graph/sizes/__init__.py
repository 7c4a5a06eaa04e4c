"""Sizes as expressions, so that one lowering serves many shapes. docs/design.md has the overview."""

from .arithmetic import computed, if_less, is_surely, larger, remembered, smaller
from .arrays import SizedArray, array_of_sizes, elements_of, from_sizes
from .cases import Case
from .regime import LARGEST, Guard, Regime
from .size import Real, Size, Symbolic
from .values import Values, current, identity, peek, pin, running, symbolic_parts

__all__ = [
    "LARGEST", "Case", "Guard", "Real", "Regime", "Size", "SizedArray", "Symbolic", "Values",
    "array_of_sizes", "computed", "current", "elements_of", "from_sizes", "identity", "if_less", "is_surely",
    "larger", "peek", "pin", "remembered", "running", "smaller", "symbolic_parts",
]  # fmt: skip
