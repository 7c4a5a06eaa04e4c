"""As much of NDArray as the modules below it need."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from treadle.engine import Var
from treadle.engine.lowlevel import MemoryVar
from treadle.graph import Tensor

from .access import Access

BRIEF_ELEMENTS = 2**17  # that NumPy takes a millisecond or two over
variable_in = operator.attrgetter("_variable")  # for `at_once`, which has to read it under the engine's lock


class Ordered(Tensor):
    """Memory that a variable orders."""

    __slots__ = ()
    _data: np.ndarray
    _memory: Any
    _term: Any
    _variable: Any
    _block: MemoryVar
    _access: Access
    _var: Var
    _is_scalar: bool

    def __init__(self, data: np.ndarray, var: MemoryVar | None = None) -> None:
        raise NotImplementedError

    @classmethod
    def _of_memory(cls, memory: np.ndarray | None, variable: MemoryVar | None) -> Self:
        raise NotImplementedError

    def _note_name(self) -> None:
        """Take note that the array has a name. If it is a long term, that is better stored than fused."""
        raise NotImplementedError

    @staticmethod
    def _of_result(result: np.ndarray | np.generic) -> "Ordered":
        """Return an array that takes over what NumPy has just computed."""
        raise NotImplementedError

    @staticmethod
    def _formula(function: object) -> Callable[..., Any] | None:
        """Return the one of `numpy_formulas` that stands for a function of NumPy's, if any does."""
        raise NotImplementedError
