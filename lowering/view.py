"""A tensor as lowering sees it: a shape and strides over a buffer that has no address yet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from treadle.graph import Op, Shape, Tensor, TensorType
from treadle.graph.sizes import is_surely, pin, remembered

from .buffers import Buffer, Derivation
from .layout import dense_strides, memory_order, reshaped_strides


@remembered
def _extent(shape: Shape, strides: Shape, offset: int, item: int) -> tuple[int, int]:
    low = high = offset
    for size, stride in zip(shape, strides, strict=True):
        if size == 0:
            return 0, 0
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low * item, (high + 1) * item


class KnownType(NamedTuple):
    """A TensorType of which nothing is unknown, as at lowering."""

    dtype: np.dtype
    shape: Shape


class OpLowerer(Protocol):
    """What a view needs of its `Lowering`, so that operators and op functions work on it."""

    def apply(self, op: Op, operands: Sequence[object], attrs: Mapping[str, Any]) -> Any: ...

    def constant(self, data: ArrayLike) -> "View": ...


@dataclass(eq=False, repr=False, slots=True)
class View(Tensor):
    """Strides and the offset count elements. Any op applies to views, and emits its steps."""

    lowering: OpLowerer
    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    derivation: Derivation | None = None  # set if the contents follow from parameters alone

    _extent: tuple[int, int] | None = None
    _precedence = 3

    def _apply(self, op: Op, operands: Sequence[object], attrs: Mapping[str, Any], name: str | None) -> Any:
        return self.lowering.apply(op, operands, attrs)

    def _constant(self, data: ArrayLike) -> "View":
        return self.lowering.constant(data)

    @property
    def type(self) -> TensorType:
        """The dtype and shape."""
        return TensorType(self.dtype, self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they lie in memory, outermost first."""
        return memory_order(self.shape, self.strides)

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte that the view touches and the one past the last, from the buffer's address."""
        if self._extent is None:
            self._extent = _extent(self.shape, self.strides, self.offset, self.dtype.itemsize)
        return self._extent

    @property
    def fills_buffer(self) -> bool:
        """Whether the view shows each element of its buffer once, in some order of axes."""
        whole = math.prod(self.shape) * self.dtype.itemsize == self.buffer.high
        return whole and self.offset == self.buffer.low == 0 and self.is_dense(self.order)

    def literal(self) -> np.ndarray | None:
        """Return the contents, if they follow from constants alone."""
        if self.derivation is None or self.derivation.parameters:
            return None
        pin(self.derivation.sizes)
        return self.derivation.materialise({}.__getitem__)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether the elements lie without gaps, with the axes in `order` (C order by default)."""
        triples = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in triples)

    def same_elements(self, other: "View") -> bool:
        """Whether both show the same memory in the same way."""
        return self.buffer is other.buffer and self.same_layout(other)

    def same_layout(self, other: "View") -> bool:
        """Whether both have each element at the same place of their buffers, and that at all sizes."""
        if len(self.shape) != len(other.shape) or self.dtype.itemsize != other.dtype.itemsize:
            return False
        axes = zip(self.shape, other.shape, self.strides, other.strides, strict=True)
        return is_surely(self.offset, other.offset) and all(
            is_surely(size, same) and (is_surely(a, b) or is_surely(size, 1)) for size, same, a, b in axes
        )

    def restride(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        """Return another view of the same buffer, starting `skip` elements further on."""
        return View(self.lowering, self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def reshaped(self, shape: Shape) -> "View":
        """As `reshape`, for a full shape that is known to fit, but quicker where it needs no copy."""
        if len(shape) == len(self.shape) and all(map(is_surely, shape, self.shape)):
            return self
        strides = None if self.derivation or 0 in shape else reshaped_strides(self.shape, self.strides, shape)
        return self.reshape(shape) if strides is None else self.restride(shape, strides)

    def spread(self, shape: Shape) -> "View":
        """Return the view broadcast to `shape`."""
        if len(shape) == len(self.shape) and shape == self.shape:  # tuples compare items before lengths
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.restride(shape, [0] * (len(shape) - len(strides)) + strides)

    def narrow(self, axis: int, start: int, size: int) -> "View":
        """Return `size` positions of one axis from `start` on."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.restride(shape, self.strides, start * self.strides[axis])

    def __repr__(self) -> str:
        return f"<view {self.type} strides {self.strides}>"


def one_for_each_slice(indices: View, shape: Shape, axis: int) -> View | None:
    """Return indices into `shape` along an axis as a vector, if all other axes are whole and repeat them."""
    for other, (count, size, stride) in enumerate(zip(indices.shape, shape, indices.strides, strict=True)):
        if other != axis and not (is_surely(count, size) and (is_surely(count, 1) or is_surely(stride, 0))):
            return None
    return indices.restride(indices.shape[axis : axis + 1], indices.strides[axis : axis + 1])
