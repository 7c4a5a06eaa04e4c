"""The kinds of fields, where each lies in a block of words, and the checks on what a caller gives.

Fields lie in the order of their declaration. The contents of `Items` and `Opaque` follow them all, and the
field holds the distance to there in words, so a block may lie at any address.
"""

import inspect
import numbers
import typing
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

X = TypeVar("X")
Given = TypeVar("Given")
Read = TypeVar("Read")

DECLARATIONS: dict[str, "Declaration"] = {}  # by the "module.factory" of each kernel


class Addressable(Protocol):
    """What a kernel can get the address of: the `View` of the layer above."""

    @property
    def buffer(self) -> object: ...


class At(NamedTuple):
    """Memory whose address is known already, for a kernel that Python calls by itself."""

    buffer: int


class Invocable(Protocol):
    """What a kernel can call: a `Kernel`."""

    @property
    def arguments(self) -> "Declaration | None": ...


class _Kind(Generic[Given, Read]):
    """Tells a type checker that callers give one type and kernels read another."""

    if TYPE_CHECKING:

        def __get__(self, block: object, owner: object) -> Read: ...
        def __set__(self, block: object, value: Given) -> None: ...


class Address(_Kind[Addressable | int, int]):
    """The address of a view's first element."""


class OptionalAddress(_Kind[Addressable | int | None, int]):
    """An address, or 0 for None."""


class KernelOf(_Kind[Invocable | int, int], Generic[X]):
    """The address of a kernel whose arguments are an X."""


class OptionalKernelOf(_Kind[Invocable | int | None, int], Generic[X]):
    """The address of a kernel whose arguments are an X, or 0 for None."""


class Items(_Kind[Iterable[X], list[X]]):
    """Any number of X, with their count."""


class Rest(_Kind[Iterable[X], list[X]]):
    """Any number of X, in place at the end of the block. The kernel knows their count by other means."""


class Opaque(_Kind["Arguments", int]):
    """The address of a block of any declaration, which only another kernel reads."""


class Field(NamedTuple):
    """A field's kind, the X of a kind that has one, and its first word in the block."""

    kind: Any
    of: Any
    start: int


def width(kind: type) -> int:
    """Return how many words a field of this kind has in its place."""
    return kind._width if isinstance(kind, Declaration) else 2 if kind is Items else 0 if kind is Rest else 1


class Declaration(type):
    """The type of the subclasses of `Arguments`."""

    _fields: dict[str, Field]
    _width: int

    def nbytes(cls, count: int = 0) -> int:
        """Return the size of a block that a kernel builds, with `count` items in its `Rest`."""
        return 8 * (cls._width + sum(count * width(f.of) for f in cls._fields.values() if f.kind is Rest))

    def position(cls, name: str) -> int:
        """Return the number of a field's first word."""
        return cls._fields[name].start

    def check_names(cls, names: Iterable[str]) -> None:
        """Raise TypeError unless these are the names of all the fields."""
        if wrong := cls._fields.keys() ^ names:
            found = (f"{'missing' if name in cls._fields else 'unknown'} {name}" for name in sorted(wrong))
            raise TypeError(f"{cls.__name__} got the wrong fields: {', '.join(found)}")


@typing.dataclass_transform(kw_only_default=True, eq_default=False)
class Arguments(metaclass=Declaration):
    """The base of declarations. An instance has its fields by name, and iterates over its words."""

    _fields: ClassVar[dict[str, Field]] = {}
    _width: ClassVar[int] = 0
    _layout: "_Layout"

    def __init_subclass__(cls, kernels: Iterable[str] = ()) -> None:
        """Lay out the fields. `kernels` names, as "module.factory", those that take these arguments."""
        cls._fields = dict(cls._fields)
        for name, annotation in inspect.get_annotations(cls).items():
            kind: Any = typing.get_origin(annotation) or annotation
            of = next(iter(typing.get_args(annotation)), None)
            if not (_is_item(of) if kind in (Items, Rest) else _is_item(kind) or _Kind in kind.__bases__):
                raise TypeError(f"{cls.__name__}.{name} cannot be a field of the kind {annotation}")
            if name in cls._fields or _has_rest(cls):
                raise TypeError(f"{cls.__name__}.{name} repeats a field, or follows a Rest")
            cls._fields[name] = Field(kind, of, cls._width)
            cls._width += width(kind)
        DECLARATIONS.update(dict.fromkeys(kernels, cls))

    def __init__(self, **values: object) -> None:
        if values.keys() != self._fields.keys():
            type(self).check_names(values)
        self.__dict__ = values
        layout = self._layout = _Layout()
        for name, (kind, of, _) in self._fields.items():
            value = values[name]
            if kind is int and value.__class__ is int:  # most words, at the least cost; a symbolic size too
                layout.words.append(value)
            elif not layout.add(kind, of, value):
                wanted = kind.__name__ + (f"[{of.__name__}]" if of else "")
                raise TypeError(f"expected {type(self).__name__}.{name} to be {wanted}, got {value!r}")

    def replace(self, **changes: object) -> Self:
        """Return a copy with other values in some fields."""
        return type(self)(**{name: vars(self)[name] for name in self._fields} | changes)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._layout.joined())


def _has_rest(declaration: Declaration) -> bool:
    return any(field.kind is Rest for field in declaration._fields.values())


def _is_item(kind: object) -> bool:
    return not _has_rest(kind) if isinstance(kind, Declaration) else kind in (int, float)


class _Layout:
    """Words that lie in place, and the blocks that follow them, each with the word that refers to it."""

    __slots__ = ("blocks", "words")

    def __init__(self) -> None:
        self.words: list[object] = []
        self.blocks: list[tuple[int, list[object]]] = []

    def add(self, kind: type, of: Any, value: Any) -> bool:
        """Append a value. Return whether it is of this kind."""
        words = self.words
        if value is None:
            words.append(0)
            return kind is OptionalAddress or kind is OptionalKernelOf
        if kind is Address or kind is OptionalAddress:
            words.append(value)
            return hasattr(value, "buffer")
        if kind is int or kind is float:
            fits = type(value) is kind or isinstance(value, numbers.Integral if kind is int else numbers.Real)
            if hasattr(value, "is_symbolic"):  # a number that follows from sizes, which converting would pin
                words.append(value * kind(1))
            else:
                words.append(kind(value) if fits else 0)
            return fits
        if kind is KernelOf or kind is OptionalKernelOf:
            words.append(value)
            return getattr(value, "arguments", None) is of
        if kind is Rest:
            return hasattr(value, "__iter__") and all(self.add(of, None, item) for item in value)
        if kind is Items:
            items = _Layout()
            if not items.add(Rest, of, value):
                return False
            self.blocks.append((len(words), items.joined()))
            words += 0, len(items.words) // width(of)
        elif kind is Opaque and isinstance(value, Arguments):
            self.blocks.append((len(words), value._layout.joined()))
            words.append(0)
        elif isinstance(value, Arguments) and type(value) is kind:
            self.blocks += [(len(words) + at, block) for at, block in value._layout.blocks]
            words += value._layout.words
        else:
            return False
        return True

    def joined(self) -> list[object]:
        """Return all the words, with the distances to the blocks filled in."""
        if not self.blocks:
            return self.words
        words = list(self.words)
        for at, block in self.blocks:
            words[at] = len(words) - at
            words += block
        return words
