"""Where a kernel's paths meet: the types of its values, and the phi nodes that merge them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from .memory import Memory
from .record import Array, Record
from .scalars import dtype_of, scalar
from .simd import Vec, builders

Names = dict[str, Any]  # the variables that have a value


class Type(NamedTuple):
    """A value's class, and the rest of its type: a dtype and lanes, a declaration, or its items' types."""

    kind: type
    details: Any = None


def type_of(value: Any) -> Type:
    """Return a value's type. Raise TypeError for one that exists only while the kernel compiles."""
    if isinstance(value, Vec):
        return Type(Vec, (value.dtype, value.lanes))
    if isinstance(value, tuple | list):
        return Type(tuple, tuple(map(type_of, value)))
    if isinstance(value, Memory):
        return Type(Memory, value.dtype)
    if isinstance(value, Record):
        return Type(Record, value._declaration)
    if isinstance(value, Array):
        return Type(Array, (value.kind, value.length is not None))
    return Type(tuple, ()) if value is None else Type(Vec, (dtype_of(value), 0))


def common_type(first: Type, second: Type) -> Type:
    """Return the type that holds values of both, or raise TypeError. Only scalars can widen."""
    if first == second:
        return first
    if first.kind is second.kind is tuple and len(first.details) == len(second.details):
        return Type(tuple, tuple(map(common_type, first.details, second.details)))
    if first.kind is second.kind is Vec and first.details[1] == second.details[1] == 0:
        dtypes = first.details[0], second.details[0]
        if (wide := np.result_type(*dtypes)).kind != "f" or any(dtype.kind == "f" for dtype in dtypes):
            return Type(Vec, (wide, 0))
    raise TypeError(f"no type holds both {first} and {second}")


def parts_of(value: Any, type: Type) -> list[ir.Value]:
    """Return LLVM's values for a value, widened to a type."""
    if type.kind is Vec:
        return [(value if type.details[1] else scalar(value, type.details[0])).value]
    if type.kind is tuple:
        return [part for pair in zip(value or (), type.details, strict=True) for part in parts_of(*pair)]
    if type.kind is Record:
        return [value._words.value, value._origin.value]
    if type.kind is Array:
        return [part.value for part in (value.words, value.length) if part is not None]
    return [value.value]


def assembled(type: Type, parts: Iterator[ir.Value]) -> Any:
    """Return the value that has the next of these parts."""
    if type.kind is Vec:
        return Vec(next(parts), *type.details)
    if type.kind is tuple:
        return tuple([assembled(item, parts) for item in type.details])
    if type.kind is Record:
        return Record(type.details, Memory(next(parts), "int64"), Memory(next(parts), "int64"))
    if type.kind is Array:
        kind, is_counted = type.details
        return Array(kind, Memory(next(parts), "int64"), Vec(next(parts), "int64") if is_counted else None)
    return Memory(next(parts), type.details)


def traced_form(value: Any) -> Any:
    """Return a value as traced code takes it, with every number a Vec."""
    if isinstance(value, tuple | list):
        return tuple(map(traced_form, value))
    return scalar(value) if isinstance(value, int | float | np.generic) else value


class Merge:
    """A block whose phi nodes hold some variables. The builder is left there.

    Attributes:
        names: Their values in the block.
    """

    def __init__(self, names: Mapping[str, Any], types: Mapping[str, Type]) -> None:
        """Make the block, and go to it from the present one."""
        builder, self._types = builders[-1], types
        parts, origin = self._parts(names), builder.block
        self._block = builder.append_basic_block()
        builder.branch(self._block)
        builder.position_at_end(self._block)
        self._phis = [builder.phi(part.type) for part in parts]
        self._add(parts, origin)
        phis = iter(self._phis)
        self.names = {name: assembled(type, phis) for name, type in types.items()}

    def _parts(self, names: Mapping[str, Any]) -> list[ir.Value]:
        return [part for name, type in self._types.items() for part in parts_of(names[name], type)]

    def _add(self, parts: list[ir.Value], origin: ir.Block) -> None:
        for phi, part in zip(self._phis, parts, strict=True):
            phi.add_incoming(part, origin)

    def enter(self, names: Mapping[str, Any]) -> None:
        """End the present block by going to this one."""
        self._add(self._parts(names), builders[-1].block)
        builders[-1].branch(self._block)


def common_types(names: Iterable[str], *paths: Mapping[str, Any]) -> dict[str, Type]:
    """Return the types of those variables that have a value on all paths, and one type that holds them."""
    types = {}
    for name in names:
        with contextlib.suppress(KeyError, TypeError):
            types[name] = functools.reduce(common_type, [type_of(path[name]) for path in paths])
    return types


class Join:
    """Paths that go on together. Their last blocks stay open until the types of all are known."""

    def __init__(self) -> None:
        self.paths: list[tuple[ir.Block, Names]] = []

    def arrive(self, names: Names | None) -> None:
        """End the present path here. With no names, it has ended already."""
        if names is not None:
            self.paths.append((builders[-1].block, dict(names)))

    def close(self) -> Names | None:
        """Go on after all the paths, and return the variables that they all have. With none, return None."""
        if not self.paths:
            return None
        builder, ((block, first), *others) = builders[-1], self.paths
        builder.position_at_end(block)
        if not others:
            return first
        same = {key: x for key, x in first.items() if all(names.get(key, self) is x for _, names in others)}
        differing = (name for name in first if name not in same)
        merge = Merge(first, common_types(differing, *[names for _, names in self.paths]))
        here = builder.block
        for block, names in others:
            builder.position_at_end(block)
            merge.enter(names)
        builder.position_at_end(here)
        return same | merge.names
