"""What an NDArray holds: memory and a variable, or something that stands for them until they are needed."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from treadle.engine import Var
from treadle.engine.lowlevel import LOCK, MemoryVar, behind_gate, written_var
from treadle.host.imports import LateModule

from .fusion.leaves import Deferred
from .memory.access import Access, variable_for
from .numpy_dispatch import NumPyDispatch

if TYPE_CHECKING:
    from .fusion import deferral
    from .fusion.terms import Term
else:
    deferral = LateModule(".fusion.deferral", __package__)

_new = object.__new__


class Storage(NumPyDispatch, Deferred):
    """Everything reaches an array's contents through `_data` and `_block`, which make them if need be.

    Attributes:
        _memory: None while there is a `_term` or a `_number`.
        _variable: None while nothing has asked for it. Then no task has ever named the array.
        _term: The elementwise ops that will give the contents.
        _number: The contents of a scalar.
        _is_scalar: Whether it stands for one of NumPy's scalars, and so behaves as a value.
        _updates: The writes that have only changed its term. Unset while there are none.
        _is_used: Whether its term has become part of another, or is likely to be used more than once.
    """

    __slots__ = ("_is_scalar", "_number")
    _term: "Term | None"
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

    @classmethod
    def _of_term(cls, term: "Term") -> Self:
        array = cls._of_memory(None, None)
        array._term, array._is_used = term, False
        return array

    @classmethod
    def _of_pending(cls, memory: np.ndarray) -> Self:
        """Return the array for the new result of an op that is about to be pushed."""
        array = cls._of_memory(memory, var := MemoryVar(memory.nbytes))
        array._is_scalar, var.owner = not memory.shape, weakref.ref(array)
        return array

    @property
    def _data(self) -> np.ndarray:  # type: ignore[override]
        if self._memory is None:
            self._settle()
        return self._memory

    @property
    def _block(self) -> MemoryVar:  # type: ignore[override]
        """The variable of the whole block of memory, which all its views share."""
        if self._variable is None:
            var = written_var(self._data.nbytes)
            var.owner = weakref.ref(self)
            var.count_writes(getattr(self, "_updates", 0))
            with LOCK:
                behind_gate(self._adopt, var)
        return self._variable

    def _note_name(self) -> None:
        self._is_used = True

    def _adopt(self, var: MemoryVar) -> None:
        self._variable = self._variable or var

    @property
    def _access(self) -> Access:  # type: ignore[override]
        return self._block, self._data

    @property
    def _var(self) -> Var:  # type: ignore[override]
        """The variable of just this array's memory, as a task lists it."""
        if (whole := self._variable) and (memory := self._memory) is not None and memory.base is None:
            return whole  # as it is for most arrays, and a training step asks this of every weight
        return variable_for(self._block, self._data)

    def _settle(self) -> None:
        """Give the array its memory. Threads that do so together agree on one."""
        if self._term is not None:
            deferral.store(self)
        elif (number := self._number) is not None:
            memory = np.array(number)
            memory.flags.writeable = False
            with LOCK:
                if self._memory is None:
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
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis."""
        return self._data.strides

    @strides.setter
    def strides(self, strides: tuple[int, ...]) -> None:
        view = self._data.view()
        view.strides = strides  # type: ignore[misc]  # NumPy checks that they stay within the memory
        self._block  # noqa: B018  # which is to be that of all the memory
        self._memory = view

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
        return self._block.version
