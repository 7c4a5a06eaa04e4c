"""The ops that let a size stand where Python would have a number. Both become plain ops at bind."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import T, Tensor, get, scalar_dtypes
from treadle.graph.checks import integer

from ..composite import composite, partial_composite
from ..indexing import Index, decode_index

SIZE = "size"  # in an encoded index, the place of a number that comes at bind


def filled_index(index: Index, sizes: Sequence[object]) -> tuple[Any, ...]:
    """Return an encoded index with `sizes` in its open places, in order."""
    if not isinstance(index, tuple) or not isinstance(sizes, tuple):
        raise TypeError(f"expected lists for an index and its sizes, got {index!r} and {sizes!r}")
    places: list[object] = [part for item in index for part in (item if isinstance(item, tuple) else (item,))]
    if places.count(SIZE) != len(sizes):
        raise ValueError(f"expected {places.count(SIZE)} sizes for the index, got {len(sizes)}")
    left = iter(sizes)

    def fill(part: object) -> object:
        return next(left) if part == SIZE else part

    return tuple(tuple(map(fill, item)) if isinstance(item, tuple) else fill(item) for item in index)


@composite()
def getitem_at(x: T, index: Index, sizes: tuple[int, ...]) -> T:
    """Return `x` at a basic index, some of whose numbers are in `sizes`."""
    return x[decode_index(filled_index(index, sizes))]


def number_dtype(number: np.dtype, *others: np.dtype, op: str, position: int) -> np.dtype:
    """Return the dtype that a Python number of this kind gets as an operand of `op`, among `others`."""
    if number.kind == "b":
        return number
    operands: list[np.dtype | float] = list(others)
    operands.insert(integer(position, "the position", 0), 1.0 if number.kind == "f" else 1)
    dtypes = scalar_dtypes(get(op), operands)
    # A comparison with a number has an answer even if the other operand's dtype cannot hold the number.
    is_exact = dtypes[position].kind in "iu" and get(op).dtype(*dtypes) == np.bool_
    return number if is_exact else np.dtype(dtypes[position])


# A variable with no dtype is float32 beside a Python number, whatever the dtype that sizes are computed in.
@partial_composite(dtype=number_dtype, expects={1: "float32", 2: "float32"})
def as_number(number: T, *others: Tensor, op: str, position: int) -> T:
    """Convert a scalar as `op` would a Python number at `position`. Only the dtypes of `others` are read."""
    dtype = number_dtype(number.dtype, *[x.dtype for x in others], op=op, position=position)
    return number.astype(dtype, copy=False)
