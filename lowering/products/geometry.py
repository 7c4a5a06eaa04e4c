"""The geometry of a sliding window, which convolution and pooling share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from treadle.graph import Shape
from treadle.graph.checks import integer
from treadle.graph.sizes import if_less, remembered
from treadle.kernels.arguments.products import Slide, Window

from ..layout import ceil_div, channels_last, reshaped_strides
from ..lowering import Lowering
from ..view import View

PerAxis = int | Sequence[int]  # one number for all the spatial axes, or one for each
Padding = int | Sequence[PerAxis]  # the same, where an axis may have a (before, after) pair

_LARGEST = 2**24  # the most that a stride, a dilation, a padding or the taps of a window may be


def per_axis(value: object, rank: int, what: str, lowest: int = 1) -> Shape:
    """Return an attribute that is one integer, or one for each spatial axis, as the latter."""
    items = value if isinstance(value, tuple) else (value,) * rank
    if len(items) != rank:
        raise ValueError(f"expected one {what} or {rank}, got {value}")
    numbers = tuple(integer(item, what, lowest) for item in items)
    if any(number > _LARGEST for number in numbers):
        raise ValueError(f"expected {what} to be at most {_LARGEST}, got {value}")
    return numbers


class Sliding(TypedDict):
    """The attributes that say how a window moves."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis


class Grouped(Sliding):
    """The attributes of a convolution."""

    groups: int


class Geometry(NamedTuple):
    """A window's size, step, spacing and (before, after) padding on each spatial axis."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: tuple[Shape, ...]
    ceil_mode: bool = False

    @classmethod
    def of(
        cls, kernel: Shape, stride: object, padding: object, dilation: object, ceil_mode: object = False
    ) -> "Geometry":
        """Check the attributes as users give them. Padding may hold a (before, after) pair for an axis."""
        rank = len(kernel)
        if any(size < 1 for size in kernel) or math.prod(kernel) > _LARGEST:
            raise ValueError(f"expected a window of 1 to {_LARGEST} positions, got {kernel}")
        sides = padding if isinstance(padding, tuple) else (padding,) * rank
        if len(sides) != rank:
            raise ValueError(f"expected one padding or {rank}, got {padding}")
        pairs = tuple(per_axis(side, 2, "padding", 0) for side in sides)
        steps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
        return cls(kernel, *steps, pairs, bool(ceil_mode))

    @classmethod
    def sliding(cls, kernel: Shape, attrs: Sliding) -> "Geometry":
        """As `of`, for an op that has further attributes."""
        return cls.of(kernel, attrs["stride"], attrs["padding"], attrs["dilation"])

    @property
    def spans(self) -> Shape:
        """The distance that a window covers on each axis."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilation, strict=True))

    def output(self, sizes: Shape) -> Shape:
        """Return the number of window positions on each axis."""
        result = []
        axes = zip(sizes, self.spans, self.stride, self.padding, strict=True)
        for size, span, stride, (before, after) in axes:
            count = (size + before + after - span + (stride - 1 if self.ceil_mode else 0)) // stride + 1
            if self.ceil_mode:  # a window may not start in the trailing padding
                count = if_less((count - 1) * stride, size + before, count, count - 1)
            if count < 1 or size == 0:
                raise ValueError(
                    f"expected an input that, padded, holds a window of {self.spans}, got {sizes}"
                )
            result.append(count)
        return tuple(result)

    def positions(self, axis: int, count: int) -> np.ndarray:
        """Return the input position of each tap, as [output position, tap]."""
        starts = np.arange(count) * self.stride[axis] - self.padding[axis][0]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilation[axis]

    def taps(self, counts: Shape) -> Iterator[tuple[Any, Any]]:
        """Yield each tap, with the slices of the padded input that it sees at `counts` window positions."""
        for tap in itertools.product(*map(range, self.kernel)):
            axes = zip(tap, self.dilation, self.stride, counts, strict=True)
            yield tap, tuple(slice(i * gap, i * gap + (n - 1) * step + 1, step) for i, gap, step, n in axes)

    def padded(self, x: np.ndarray, fill: float) -> np.ndarray:
        """Return a batch of images with padding enough for every window."""
        extra = [(pair[0], pair[1] + step) for pair, step in zip(self.padding, self.stride, strict=True)]
        return np.pad(x, [(0, 0), (0, 0), *extra], constant_values=fill)

    def window(self, x: View) -> Window:
        """Describe the windows over a view whose strides are not negative."""
        axes = zip(
            self.output(x.shape[2:]), self.kernel, self.stride, self.dilation, self.padding, x.shape[2:],
            x.strides[2:], strict=True,
        )  # fmt: skip
        item = x.dtype.itemsize
        slides = [
            Slide(count=n, taps=k, stride=stride, dilation=gap, padding=pair[0], size=size, step=step * item)
            for n, k, stride, gap, pair, size, step in axes
        ]
        return window_of([one_by_one(x.shape[0], x.strides[0] * item), *slides])


def one_by_one(count: int, step: int) -> Slide:
    """Return an axis along which each position sees one element of its own."""
    return Slide(count=count, taps=1, stride=1, dilation=1, padding=0, size=count, step=step)


def window_of(axes: Sequence[Slide]) -> Window:
    """Return the window that moves along these axes, outermost first."""
    *outer, last = axes
    line_taps = math.prod(axis.taps for axis in outer)
    return Window(
        outer=outer[::-1],
        list_bytes=64 * ceil_div(line_taps, 8),
        line_taps=line_taps,
        across=last.count,
        column_taps=last.taps,
        stride=last.stride,
        dilation=last.dilation,
        padding=last.padding,
        size=last.size,
        pixel_step=last.step,
    )


def pixel_step(image: View) -> int:
    """Return the bytes between pixels, or 0 unless each is a row of channels and all are evenly spaced."""
    return _pixel_stride(image.shape, image.strides) * image.dtype.itemsize


@remembered
def _pixel_stride(shape: Shape, strides: Shape) -> int:
    order, channels, size = channels_last(len(shape)), shape[1], math.prod(shape)
    shape, strides = (tuple(items[axis] for axis in order) for items in (shape, strides))
    steps = reshaped_strides(shape, strides, (size // channels, channels))
    if steps is None or (channels > 1 and steps[1] != 1):
        return 0
    return channels if size == channels else max(steps[0], 0)


def in_pixels(lowering: Lowering, image: View) -> View:
    """Return `image` if it has a `pixel_step`, or else a copy that has."""
    return image if pixel_step(image) else lowering.dense(image, channels_last(image.ndim))
