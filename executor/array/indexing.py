"""Indexing an NDArray, and assigning to an index."""

import functools
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from treadle import engine as engines
from treadle.engine.lowlevel import BUSY, MemoryVar, Recovery, at_once, is_readable, submit
from treadle.graph import Op, get

from .checks import checked, snapshot
from .eager import check_fit, quiet, quietly
from .elementwise import Arithmetic
from .indices import frozen_index, is_basic, is_element, is_shuffling
from .results import REFUSED
from .sharing import same_elements
from .storage import Storage

_COPY = get("copy")
_UNNAMED = 3  # references to the right side of `a[i] = x + y`. It is only a hint, which saves a pass.
_AT_ONCE = 2**18  # elements of an array that the caller indexes itself, by masks or positions


class Indexing(Arithmetic):
    """The part of NDArray that answers square brackets."""

    __slots__ = ("_last_row",)
    _last_row: "tuple[int, weakref.ref[Indexing]]"  # unset until a row is taken

    def _write(self, op: Op, operands: Sequence[Any], is_unnamed: bool = False) -> None:
        raise NotImplementedError

    def _writable(self) -> np.ndarray:
        if self._data.flags.writeable:
            return self._data
        if self._is_scalar:
            raise TypeError(
                "a[i] with a full index is a value, as in NumPy; for a view to write to, use a[i, ...]"
            )
        raise ValueError("this array is read-only")

    def __getitem__(self, index: Any) -> Self:
        for item in index if type(index) is tuple else (index,):
            if (kind := type(item)) is not int and kind is not slice and item is not None:
                return self._picked(self._items(index))
        data = self._data if self._memory is None else self._memory
        var = self._variable
        is_ready = var is None or is_readable(var)  # asked first, since a write may end meanwhile
        if type(part := data[index]) is not np.ndarray:
            return self._of_number(part) if is_ready else self._picked(self._items(index))
        view = self._of_memory(part, var or self._var)
        if type(index) is int:
            self._last_row = index, weakref.ref(view)
        return view

    def _picked(self, items: tuple[Any, ...]) -> Self:
        data = self._data
        if all(map(is_basic, items)):
            if not is_element(items, data.ndim):
                return self._view(items)
            number = at_once(data.__getitem__, (items,), (self._var,), None)
            return self._view(items)._value() if number is BUSY else self._of_number(number)
        if (found := self._indexed_at_once(data.__getitem__, items, (), None)) is not BUSY:
            if type(found) is not np.ndarray:
                return self._of_number(found)
            return self._of_memory(np.asarray(found, order="C"), None)
        if len(items) == 1 and _kind(items[0]) in "iu":
            return self.take(items[0], axis=0)
        # A mask's result has a shape that depends on its values, so this waits for the index.
        key, kept = frozen_index(items)
        filled = np.empty(np.broadcast_to(False, self.shape)[key].shape, self.dtype)
        result = self._of_memory(filled, MemoryVar(filled.nbytes))
        result._is_scalar, engine = not filled.ndim, engines.get()
        submit(engine, lambda: np.copyto(filled, data[key]), (self._var, kept), (result._var,), "getitem")
        return result

    def _indexed_at_once(
        self, method: Any, items: tuple[Any, ...], value: tuple[Any, ...], write: MemoryVar | None
    ) -> Any:
        """Call NumPy with an index that holds arrays, or return BUSY to leave it to a task."""
        contents: list[Any] = []
        reads = [self._var]
        for x in (*items, *value):
            if isinstance(x, Storage):
                reads.append(x._var)
                x = x._data
            is_value = len(contents) == len(items)
            if type(x) is np.ndarray:
                suits = x.size <= _AT_ONCE and (x.dtype == self.dtype if is_value else x.ndim > 0)
            else:
                suits = type(x) in (int, float) if is_value else is_basic(x)
            if not suits:
                return BUSY
            contents.append(x)
        if self._data.size > _AT_ONCE or (write is not None and write in reads[1:]):
            return BUSY
        try:
            call = method, tuple(contents[: len(items)]), *contents[len(items) :]
            return at_once(quiet.copy().run, call, reads, write)
        except REFUSED:  # a task raises it where the result is read
            return BUSY

    def _items(self, index: object) -> tuple[Any, ...]:
        """Return an index's items. An integer scalar picks a view, as NumPy's does, so that waits for it."""
        items = index if isinstance(index, tuple) else (index,)
        if isinstance(index, Storage) and self._data.ndim == 1 and index._number is None:
            return items
        is_integer = [isinstance(x, Storage) and x._is_scalar and x.dtype.kind in "iu" for x in items]
        return tuple([x.item() if flag else x for x, flag in zip(items, is_integer, strict=True)])

    def _view(self, items: tuple[Any, ...]) -> Self:
        # The trailing ... makes even a single element a view, which is made without reading it.
        return self._of_memory(self._data[items if ... in items else (*items, ...)], self._var)

    def _value(self) -> Self:
        """Push a copy of this one element, which later writes to the array do not change."""
        filled = np.empty((), self.dtype)
        value = self._of_memory(filled.view(), MemoryVar(filled.nbytes))
        value._is_scalar, value._data.flags.writeable = True, False
        work = functools.partial(np.copyto, filled, self._data)
        submit(engines.get(), work, (self._var,), (value._var,), "getitem", (), None, True)
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        is_unnamed, data = sys.getrefcount(value) <= _UNNAMED, self._memory
        items = index if type(index) is tuple else (index,)
        is_plain = is_single = True
        for item in items:
            if (kind := type(item)) is not int:
                is_plain, is_single = is_plain and (kind is slice or item is None), False
        if is_single and data is not None and len(items) == data.ndim:
            # A number that needs no conversion goes straight into one element.
            number, dtype = value._number if type(value) is type(self) else value, data.dtype
            fits = type(number) is dtype.type or (type(number) is float and dtype.type is np.float64)
            var = self._variable or self._var
            if (
                fits
                and data.flags.writeable
                and at_once(data.__setitem__, (index, number), (), var) is not BUSY
            ):
                return
        data = self._writable()
        if not is_plain:
            is_plain = all(map(is_basic, items := self._items(index)))
        if not is_plain and self._indexed_at_once(data.__setitem__, items, (value,), self._var) is not BUSY:
            return
        if not isinstance(value, Indexing):
            given = snapshot(checked(value, None if isinstance(value, np.ndarray) else self.dtype))
            value = self._of_memory(given, MemoryVar(given.nbytes))
        elif value._variable is self._var and type(index) is int:
            self._keep_swapped_row(index)
        if is_plain:
            goal = self._view(items)
            # `a[i] += x` ends by assigning the updated view to itself.
            value = _without_leading_ones(value, goal._memory.ndim)
            if not (value._variable is goal._variable and same_elements(value._data, goal._memory)):
                goal._write(_COPY, [value], is_unnamed)
            return
        key, kept = frozen_index(items)
        chosen = np.broadcast_to(self.dtype.type(0), self.shape)[key]
        value = _without_leading_ones(value, chosen.ndim)
        check_fit(value, chosen, "unsafe")
        reads, own = (kept,) if value._var is self._var else (value._var, kept), (self._var,)
        work = functools.partial(quietly, operator.setitem, data, key, value._data)
        submit(engines.get(), work, reads, own, "setitem", (), Recovery(own))

    def _keep_swapped_row(self, index: int) -> None:
        """Turn the view of the row that a shuffle is about to overwrite into a copy."""
        taken, reference = getattr(self, "_last_row", (None, None))
        if taken == index and (row := reference()) is not None and is_shuffling():  # type: ignore[misc]
            copy = row.copy()
            row._memory, row._variable = copy._data, copy._var


def _without_leading_ones(value: Indexing, ndim: int) -> Indexing:
    while len(shape := value.shape) > ndim and shape[0] == 1:
        value = value._view((0,))
    return value


def _kind(item: ArrayLike) -> str:
    return (item if isinstance(item, Storage) else np.asarray(item)).dtype.kind
