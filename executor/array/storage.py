"""What an NDArray holds: memory and a variable, or something that stands for them until they are needed."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from treadle.engine.lowlevel import MemoryVar, written_var
from treadle.host.fork import ProcessLock

from .deferred import Term
from .numpy_dispatch import NumPyDispatch

_new = object.__new__
_settling = ProcessLock()


class Storage(NumPyDispatch):
    """Everything reaches an array's contents through `_data` and `_var`, which make them if need be.

    Attributes:
        _memory: None while there is a `_term` or a `_number`.
        _variable: None while nothing has asked for it. Then no task has ever named the array.
        _term: The elementwise ops that will give the contents.
        _number: The contents of a scalar.
        _is_scalar: Whether it stands for one of NumPy's scalars, and so behaves as a value.
    """

    __slots__ = ("__weakref__", "_is_scalar", "_memory", "_number", "_term", "_variable")
    _memory: Any
    _variable: Any
    _term: Term | None
    _number: Any
    _is_scalar: bool

    @classmethod
    def _of_memory(cls, memory: np.ndarray | None, variable: MemoryVar | None) -> Self:
        array = _new(cls)
        array._memory, array._variable, array._is_scalar = memory, variable, False
        array._term = array._number = None
        return array

    @classmethod
    def _of_number(cls, number: np.generic) -> Self:
        array = _new(cls)
        array._memory = array._variable = array._term = None
        array._number, array._is_scalar = number, True
        return array

    @property
    def _data(self) -> np.ndarray:  # type: ignore[override]
        if self._memory is None:
            self._settle()
        return self._memory

    @property
    def _var(self) -> MemoryVar:  # type: ignore[override]
        if self._variable is None:
            self._settle()
            with _settling():
                self._variable = self._variable or written_var(self._memory.nbytes)
        return self._variable

    def _settle(self) -> None:
        """Give the array its memory. Threads that do so together agree on one."""
        if (term := self._term) is not None:
            memory, self._variable, _ = term.stored()
            self._memory, self._term = memory, None
        elif self._memory is None:
            with _settling():
                if (number := self._number) is not None:
                    memory = np.array(number)
                    memory.flags.writeable = False
                    self._memory, self._number = memory, None

    @property
    def _described(self) -> Any:
        """Something that has the array's shape and dtype."""
        term, number = self._term, self._number  # before the memory, which is set before they are cleared
        return self._memory if self._memory is not None else number if term is None else term

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """The sizes."""
        return self._described.shape if self._memory is None else self._memory.shape

    @shape.setter
    def shape(self, shape: int | Sequence[int]) -> None:
        self._memory = self._data.reshape(shape, copy=False)  # pending tasks keep the old one

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        """The type of the elements."""
        return self._described.dtype if self._memory is None else self._memory.dtype

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements."""
        return self.size * self.itemsize

    @property
    def version(self) -> int:
        """The number of writes to this memory that have ended."""
        return self._var.version
