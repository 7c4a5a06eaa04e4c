"""Blocks of declared arguments, as traced code reads and writes them. See `kernels.arguments`."""

from typing import Any

from ..arguments.declaration import Declaration, Items, Opaque, Rest, width
from .memory import Memory
from .simd import Vec, constant


class Record:
    """The fields of a declaration, as attributes, at an address or in a Memory of int64.

    `origin` is the block that `words` is a copy of, since what follows the fields is not copied.
    """

    def __init__(self, declaration: Declaration, words: Memory | Vec, origin: Memory | None = None) -> None:
        words = words if isinstance(words, Memory) else Memory(words, "int64")
        vars(self).update(_declaration=declaration, _words=words, _origin=origin or words)

    def __getattr__(self, name: str) -> Any:
        if name not in self._declaration._fields:
            raise AttributeError(f"{self._declaration.__name__} has no field {name}")
        kind, of, start = self._declaration._fields[name]
        words = self._words.skip(start)
        origin = words if kind is int or self._origin is self._words else self._origin.skip(start)
        if kind is Rest:
            return Array(of, origin, None)
        if kind is Items:
            return Array(of, origin.skip(words[0]), words[1])
        return origin.skip(words[0]).address if kind is Opaque else _read(kind, words, origin)

    def __setattr__(self, name: str, value: "Vec | Record | float") -> None:
        kind, _, start = self._declaration._fields[name]
        _write(kind, self._words.skip(start), value, f"{self._declaration.__name__}.{name}")


class Array:
    """The items of an `Items` field, whose count is `length`, or of a `Rest`, where that is None."""

    def __init__(self, kind: type, words: Memory, length: Vec | None) -> None:
        self.kind, self.words, self.length = kind, words, length

    def __getitem__(self, index: Vec | int) -> Any:
        words = self.words.skip(index * width(self.kind))
        return _read(self.kind, words, words)

    def __setitem__(self, index: Vec | int, value: Vec | Record | float) -> None:
        _write(self.kind, self.words.skip(index * width(self.kind)), value, "an item")

    __iter__ = None  # or else Python would call __getitem__ without end


def _read(kind: type, words: Memory, origin: Memory) -> Vec | Record:
    if isinstance(kind, Declaration):
        return Record(kind, words, origin)
    return words[0].view("float64") if kind is float else words[0]


def _write(kind: type, words: Memory, value: Vec | Record | float, what: str) -> None:
    if isinstance(value, int | float):
        value = constant(value, type(value))
    if isinstance(value, Record) and value._declaration is kind and _is_flat(value._declaration):
        _copy(value, words)
    elif isinstance(value, tuple) and kind is Items:
        words[0], words[1] = (value[0] - words.address) >> 3, value[1]
    elif isinstance(value, Vec) and kind is float:
        words[0] = value.astype("float64").view("int64")
    elif isinstance(value, Vec) and value.dtype.kind != "f" and _is_word(kind):
        words[0] = value
    else:
        raise TypeError(f"a kernel cannot write this value to {what}, which is {kind.__name__}")


def _is_word(kind: type) -> bool:
    return kind not in (Items, Rest, Opaque) and not isinstance(kind, Declaration)


def _is_flat(kind: type) -> bool:
    """Return whether a field is all in its place, so that it can be copied."""
    nested = isinstance(kind, Declaration) and all(_is_flat(field.kind) for field in kind._fields.values())
    return nested or _is_word(kind)


def _copy(record: Record, goal: Memory) -> None:
    for index in range(width(record._declaration)):
        goal[index] = record._words[index]


def private_copy(record: Record) -> Record:
    """Load the fields now. No store can reach the copy, so the compiler keeps it in registers."""
    words = Memory.on_stack("int64", width(record._declaration))
    _copy(record, words)
    return Record(record._declaration, words, record._origin)


def build(declaration: Declaration, /, **values: Any) -> Record:
    """Return a new block on the stack."""
    declaration.check_names(values)
    rest = next((name for name, field in declaration._fields.items() if field.kind is Rest), "")
    items = values.pop(rest, ())
    record = Record(declaration, Memory.on_stack("int64", declaration.nbytes(len(items)) // 8))
    for name, value in values.items():
        setattr(record, name, value)
    for index, item in enumerate(items):
        getattr(record, rest)[index] = item
    return record


def address_of(record: Record) -> Vec:
    """Return the address of a block, or of the one that it is a private copy of."""
    return record._origin.address
