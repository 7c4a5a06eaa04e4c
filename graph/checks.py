"""Pieces that many type rules share. Sizes may be UNKNOWN, which compares false with everything."""

from collections.abc import Collection

import numpy as np

from .types import UNKNOWN, Shape, as_size


def integer(value: object, what: str, lowest: int | None = None) -> int:
    """Return an attribute as an int."""
    try:
        number = as_size(value)
    except TypeError:
        raise TypeError(f"expected an integer for {what}, got {value!r}") from None
    if lowest is not None and number < lowest:
        raise ValueError(f"expected {what} to be at least {lowest}, got {number}")
    if abs(number) > 2**62:
        raise ValueError(f"expected {what} to be at most 2**62 in size, got {number}")
    return number


def one_axis(axis: object, rank: int) -> int:
    """Return an axis counted from the front."""
    number = integer(axis, "the axis")
    if not -rank <= number < rank:
        raise np.exceptions.AxisError(number, rank)
    return number % rank


def some_axes(axis: object, rank: int) -> tuple[int, ...]:
    """Return distinct axes counted from the front, in the given order. None means all."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(one_axis(item, rank) for item in (axis if isinstance(axis, tuple) else (axis,)))
    if len(set(axes)) != len(axes):
        raise ValueError(f"expected distinct axes, got {axis}")
    return axes


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that NumPy's broadcasting gives."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1 or (result[axis] is UNKNOWN and size != 1):
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise ValueError(f"expected shapes that broadcast, got {' and '.join(map(str, shapes))}")
    return tuple(result)


def expect_shape(what: str, shape: Shape, expected: Shape) -> None:
    """Raise ValueError if `shape` is certainly not `expected`."""
    if len(shape) != len(expected) or any(a != b for a, b in zip(shape, expected, strict=True)):
        raise ValueError(f"expected {what} of shape {expected}, got {shape}")


def expect_rank(what: str, shape: Shape, rank: int) -> None:
    """Raise ValueError unless `shape` has `rank` dimensions."""
    if len(shape) != rank:
        raise ValueError(f"expected {what} with {rank} dimensions, got shape {shape}")


def expect_among(what: str, value: str, known: Collection[str]) -> None:
    """Raise ValueError unless an attribute has one of the `known` values."""
    if value not in known:
        raise ValueError(f"expected {what} to be one of {', '.join(known)}, got {value!r}")


def promoted(*dtypes: np.dtype, **_: object) -> np.dtype:
    """The dtype rule of an op that promotes its operands as NumPy does."""
    return np.result_type(*dtypes)


def floating(*dtypes: np.dtype, **_: object) -> np.dtype:
    """The dtype rule of an op on floats."""
    for dtype in dtypes:
        if dtype.kind != "f":
            raise TypeError(f"expected float16, float32 or float64 operands, got {dtype}")
    return np.result_type(*dtypes)


def working(dtype: np.dtype) -> np.dtype:
    """Return the dtype that kernels compute in: float32 for float16."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype
