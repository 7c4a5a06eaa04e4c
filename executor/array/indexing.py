"""Indexing an NDArray, and assigning to an index."""

import functools
import operator
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from treadle.engine.lowlevel import BUSY, at_once
from treadle.graph import Op, get
from treadle.host.imports import LateModule

from . import compiled
from .checks import checked, snapshot
from .memory.access import push
from .memory.sharing import same_elements
from .storage import Storage

if TYPE_CHECKING:
    from . import eager, indices
    from .elementwise import assignment, masks
else:
    eager = LateModule(".eager", __package__)
    assignment = LateModule(".elementwise.assignment", __package__)
    masks = LateModule(".elementwise.masks", __package__)
    indices = LateModule(".indices", __package__)

_COPY, _WHERE = get("copy"), get("where")
# From Python 3.14 on, reading a local variable takes no reference.
_BORROWS = sys.version_info >= (3, 14)
_UNNAMED = 3 - _BORROWS  # references to the right side of `a[i] = x + y`, which can then save a pass
_PLAIN = frozenset([int, slice])
_BRIEF = 2**16  # elements that a task picks or puts
_AT_ONCE = 2**20  # elements of an array that the caller indexes itself, by masks or positions


class Indexing(Storage):
    """The part of NDArray that answers square brackets."""

    __slots__ = ("_last_row",)
    _last_row: "weakref.ref[Indexing]"  # unset until a row is taken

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
        compiled.count()
        items, data = self._items(index), self._data
        if not all(map(indices.is_basic, items)):
            return self._picked(items)
        if indices.is_element(items, data.ndim):
            number = at_once(data.__getitem__, (items,), (self._block,), None)
            return self._view(items)._value() if number is BUSY else self._of_number(number)
        view = self._view(items)
        if type(index) is int:
            self._last_row = weakref.ref(view)
        return view

    def _picked(self, items: tuple[Any, ...]) -> Self:
        """Return what an index with masks or positions picks."""
        if len(items) == 1 and masks.is_large_mask(self, items[0]):
            return masks.picked(self, items[0])  # type: ignore[return-value]
        if (direct := self._for_numpy(items, ())) is not None:
            (key, arrays), data = direct, self._data
            arrays.append(self)
            try:
                found: Any = at_once(data.__getitem__, (key,), (x._variable for x in arrays), None)
            except eager.REFUSED:  # a task raises it where the result is read
                found = BUSY
            if isinstance(found, np.generic):
                return self._of_number(found)
            if found is not BUSY:
                return self._of_memory(np.asarray(found, order="C"), None)
        if len(items) == 1 and _kind(items[0]) in "iu":
            return self.take(items[0], axis=0)
        # A mask's result has a shape that depends on its values, so this waits for the index.
        (key, kept), data = indices.frozen_index(items), self._data
        result = self._of_pending(
            filled := np.empty(np.broadcast_to(False, self.shape)[key].shape, self.dtype)
        )
        push(
            lambda: np.copyto(filled, data[key]),
            "getitem",
            [self._access, kept],
            [result._access],
            filled.size <= _BRIEF,
        )
        return result

    def _for_numpy(self, items: tuple[Any, ...], value: tuple[Any, ...]) -> tuple[Any, list[Storage]] | None:
        """Return an index and any value as NumPy takes them, and their NDArrays, if the call is brief."""
        contents: list[Any] = []
        arrays = [x for x in (*items, *value) if isinstance(x, Storage)]
        for x in (*items, *value):
            x, is_value = x._data if isinstance(x, Storage) else x, len(contents) == len(items)
            if type(x) is np.ndarray:
                suits = x.size <= _AT_ONCE and (x.dtype == self.dtype if is_value else x.ndim > 0)
            else:
                suits = type(x) in (int, float) if is_value else indices.is_basic(x)
            if not suits:
                return None
            contents.append(x)
        return (tuple(contents), arrays) if self._data.size <= _AT_ONCE else None

    def _items(self, index: object) -> tuple[Any, ...]:
        """Return an index's items. An integer scalar picks a view, as NumPy's does, so that waits for it."""
        items = index if isinstance(index, tuple) else (index,)
        if _PLAIN.issuperset(map(type, items)):
            return items
        if isinstance(index, Storage) and self._data.ndim == 1 and index._number is None:
            return items
        is_integer = [isinstance(x, Storage) and x._is_scalar and x.dtype.kind in "iu" for x in items]
        return tuple([x.item() if flag else x for x, flag in zip(items, is_integer, strict=True)])

    def _view(self, items: tuple[Any, ...]) -> Self:
        # The trailing ... makes even a single element a view, which is made without reading it.
        return self._of_memory(self._data[items if ... in items else (*items, ...)], self._block)

    def _value(self) -> Self:
        """Push a copy of this one element, which later writes to the array do not change."""
        filled = np.empty((), self.dtype)
        value = self._of_pending(filled.view())
        value._data.flags.writeable = False
        push(
            functools.partial(np.copyto, filled, self._data), "getitem", [self._access], [value._access], True
        )
        return value

    def __setitem__(self, index: Any, value: Any) -> None:
        is_unnamed = sys.getrefcount(value) <= _UNNAMED
        if is_unnamed and _BORROWS and isinstance(value, Storage) and value._term is not None:
            caller = sys._getframe().f_back
            is_unnamed = caller is None or id(value) not in map(id, list(caller.f_locals.values()))
        data, items = self._writable(), self._items(index)
        if masks.is_filled(self, index, value):
            return self._write(_WHERE, (index, value, self))
        if masks.is_large_mask(self, index) and masks.put_back(self, index, value, is_unnamed):
            return
        is_plain = all(map(indices.is_basic, items))
        if not is_plain and self._put_at_once(items, value):
            return
        if not isinstance(value, Indexing):
            given = snapshot(checked(value, None if isinstance(value, np.ndarray) else self.dtype))
            value = self._of_pending(given) if given.shape else self._of_number(given.flat[0])
        elif value._variable is self._block and type(index) is int:
            self._keep_swapped_row(index)
        if is_plain:
            goal = self._view(items)
            # `a[i] += x` ends by assigning the updated view to itself.
            value = _without_leading_ones(value, goal._memory.ndim)
            if not (value._variable is goal._variable and same_elements(value._data, goal._memory)):
                goal._write(_COPY, [value], is_unnamed)
            return
        key, kept = indices.frozen_index(items)
        chosen = np.broadcast_to(self.dtype.type(0), self.shape)[key]
        value = _without_leading_ones(value, chosen.ndim)
        eager.check_fit(value, chosen, "unsafe")
        work = functools.partial(eager.quietly, operator.setitem, data, key, value._data)
        push(work, "setitem", [value._access, kept], [], chosen.size <= _BRIEF, updates=[self._access])

    def _put_at_once(self, items: tuple[Any, ...], value: Any) -> bool:
        """Have NumPy assign to an index with masks or positions, if it may at once. Return whether."""
        direct = self._for_numpy(items, (value,))
        if direct is None or any(x._block is self._block for x in direct[1]):
            return False
        (*key, given), arrays = direct
        try:
            return assignment.write_at_once((self._data.__setitem__, tuple(key), given), arrays, self)
        except eager.REFUSED:  # a task raises it where the array is read
            return False

    def _keep_swapped_row(self, index: int) -> None:
        """Turn the view of the row that a shuffle is about to overwrite into a copy."""
        row = self._last_row() if hasattr(self, "_last_row") else None
        if row is not None and indices.is_shuffling() and same_elements(row._data, self._data[index, ...]):
            copy = row.copy()
            row._memory, row._variable = copy._data, copy._block


def _without_leading_ones(value: Indexing, ndim: int) -> Indexing:
    while len(shape := value.shape) > ndim and shape[0] == 1:
        value = value._view((0,))
    return value


def _kind(item: ArrayLike) -> str:
    return (item if isinstance(item, Storage) else np.asarray(item)).dtype.kind
