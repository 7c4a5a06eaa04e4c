"""The dtype, shape and layout of an elementwise op's result, found without lowering it for each shape."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle.graph import Op, Shape, scalar_dtypes
from treadle.lowering import expression

from .eager import EXACT_UFUNCS, KEPT, lower_op

REFUSED = TypeError, ValueError, OverflowError, IndexError  # the general path raises these in its own words
Attributes = tuple[tuple[str, Any, str], ...]  # names, values, and the reprs that tell 1 from 1.0


@dataclass(eq=False, slots=True)
class Typing:
    """An op on some dtypes. `ufunc` gives the same bits, if there is one."""

    op: Op
    attrs: Attributes
    dtype: np.dtype
    operands: tuple[np.dtype, ...]  # what each Python number becomes
    ufunc: np.ufunc | None

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value, _ in self.attrs}


@functools.lru_cache(KEPT, typed=True)  # a dtype equals the Python type that it stands for
def typing_of(op: Op, attrs: Attributes, *kinds: Any) -> Typing | None:
    """Return an op's typing for operands that are dtypes, `int` or `float`, if it has a kernel for them."""
    keywords = {name: value for name, value, _ in attrs}
    try:
        taken = scalar_dtypes(op, [x(1) if isinstance(x, type) else x for x in kinds])
        dtypes = tuple(dtype if isinstance(x, type) else x for x, dtype in zip(kinds, taken, strict=True))
        if any(dtype.kind not in "biuf" for dtype in dtypes) or expression(op, dtypes, keywords) is None:
            return None
        ((_, dtype, _),) = lower_op(op, keywords, [np.empty(2, dtype) for dtype in dtypes]).results
    except REFUSED:
        return None
    return Typing(op, attrs, dtype, dtypes, EXACT_UFUNCS.get(op.name))


@functools.lru_cache(KEPT)
def broadcast(first: Shape, second: Shape) -> Shape:
    """As `np.broadcast_shapes`, at a fraction of its cost."""
    sizes = []
    for a, b in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        if a != b and a != 1 and b != 1:
            raise ValueError(f"shapes {first} and {second} do not broadcast")
        sizes.append(b if a == 1 else a)
    return tuple(sizes[::-1])


@functools.lru_cache(KEPT)
def is_in_order(strides: Shape) -> bool:
    """Return whether strides fall from the first axis to the last, so that a result takes C order."""
    steps = [abs(step) for step in strides if step]
    return steps == sorted(steps, reverse=True)


@functools.lru_cache(KEPT)
def strides_like(shape: Shape, item: int, *operands: tuple[Shape, Shape]) -> Shape:
    """Return a result's strides: in the order of the largest operand (shape, strides) of its rank."""
    alike = [x for x in operands if len(x[0]) == len(shape)]
    sizes, steps = max(alike, key=lambda x: np.prod([n for n, step in zip(*x, strict=True) if step]))
    moving = [axis for axis in range(len(shape)) if steps[axis] and sizes[axis] > 1]
    ranked = iter(sorted(moving, key=lambda axis: -abs(steps[axis])))
    strides = [0] * len(shape)
    for axis in [next(ranked) if axis in moving else axis for axis in range(len(shape))][::-1]:
        strides[axis], item = item, item * max(shape[axis], 1)
    return tuple(strides)
