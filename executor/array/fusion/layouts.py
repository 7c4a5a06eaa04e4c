"""The shape and the layout of an elementwise op's result, as NumPy would make them."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from treadle.graph import Shape
from treadle.kernels.arguments.eager import MOST_AXES

from ..eager import KEPT
from ..memory.recycling import new_array

Order = tuple[int, ...]  # a result's axes, from the outermost in memory to the innermost
FORTRAN = tuple(tuple(range(rank))[::-1] for rank in range(MOST_AXES + 1))  # machine code knows these objects


class Selection:
    """Stands for the layout of a result that has only the elements which a mask picks from its leaves."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask  # which nobody changes

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Selection and np.array_equal(self.mask, other.mask))


@functools.lru_cache(KEPT)
def broadcast(first: Shape, second: Shape) -> Shape:
    """As `np.broadcast_shapes`, at a fraction of its cost."""
    sizes = []
    for a, b in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        if a != b and a != 1 and b != 1:
            raise ValueError(f"shapes {first} and {second} do not broadcast")
        sizes.append(b if a == 1 else a)
    return tuple(sizes[::-1])


def allocate(shape: Shape, dtype: np.dtype, order: Order | None) -> np.ndarray:
    """Return a new array with its axes in this order, where None is C's."""
    return new_array(shape, dtype, None if order is None else _strides(shape, dtype.itemsize, order))


def allocate_like(array: np.ndarray) -> np.ndarray:
    """Return a new array of this one's shape and dtype, with its axes in the same order."""
    return allocate(array.shape, array.dtype, order_in(array))


def order_in(array: np.ndarray) -> Order | None:
    """Return the order of an array's axes in memory, where None is C's."""
    return None if array.flags.c_contiguous else order_of([steps_of(array.shape, array.strides, False)])


def _strides(shape: Shape, item: int, order: Order) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], item = item, item * max(shape[axis], 1)
    return tuple(strides)


def steps_of(shape: Shape, layout: Shape | None, is_order: bool) -> Shape:
    """Return an operand's strides, or numbers that rank as they do, with 0 where it does not move."""
    strides = _strides(shape, 1, layout or tuple(range(len(shape)))) if is_order else layout or ()
    return tuple([abs(step) if size > 1 else 0 for size, step in zip(shape, strides, strict=True)])


@functools.lru_cache(KEPT)
def _is_in_order(steps: Shape) -> bool:
    moving = [step for step in steps if step]
    return moving == sorted(moving, reverse=True)


def order_of(operands: Sequence[Shape]) -> Order | None:
    """Return the order of the result of operands with these `steps_of`."""
    return None if all(map(_is_in_order, operands)) else _order_of(tuple(operands))


@functools.lru_cache(KEPT)
def _order_of(operands: tuple[Shape, ...]) -> Order | None:
    """Ask NumPy's iterator, with tiny arrays whose strides rank in the same way."""
    stand_ins: list[np.ndarray | None] = []
    for steps in operands:
        ranks = sorted({0, *steps})
        strides = [ranks.index(step) for step in steps]
        room = np.empty(1 + sum(strides), np.uint8)
        stand_ins.append(np.ndarray([2 if step else 1 for step in steps], np.uint8, room, 0, strides))
    result = np.nditer([*stand_ins, None]).operands[-1]  # type: ignore[list-item]
    if _is_in_order(steps_of(result.shape, result.strides, False)):
        return None
    order = tuple(sorted(range(result.ndim), key=lambda axis: -result.strides[axis]))
    return FORTRAN[len(order)] if order == FORTRAN[len(order)] else order
