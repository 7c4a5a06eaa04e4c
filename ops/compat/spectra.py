"""The Fourier transform, and the framing of signals for it."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from treadle.graph import Shape, T, apply
from treadle.graph.checks import expect_shape, integer, one_axis, promoted, working
from treadle.graph.sizes import pin, smaller
from treadle.lowering import Lowering, View
from treadle.lowering.fourier import transform

from ..composite import Number, counting, number
from ..indexing import pad, take, take_gradient
from ..linalg.products import converted
from ..shapes import index_along, moveaxis
from .numpy_ops import in_numpy

_LONGEST = 2**31  # the square of a position must fit in an int64


def _fourier_length(size: int, length: Number | None, inverse: bool, onesided: bool) -> int:
    if length is None:
        return 2 * (size - 1) if inverse and onesided else size
    return integer(number(length, "the length"), "the length", 1)


def _fourier_shape(x: Shape, axis: Number, length: Number | None, inverse: bool, onesided: bool) -> Shape:
    along = one_axis(number(axis, "the axis"), len(x))
    if along == len(x) - 1 or int(x[-1]) not in ((1,) if onesided and not inverse else (1, 2)):
        raise ValueError(f"expected a last axis of real, or of real and imaginary, parts, got shape {x}")
    count = _fourier_length(x[along], length, inverse, onesided)
    if count < 1:
        raise ValueError(f"expected a signal that is not empty, got shape {x}")
    if count > _LONGEST:
        raise ValueError(f"expected a length of at most {_LONGEST}, got {count}")
    count = count // 2 + 1 if onesided and not inverse else count
    return (*x[:along], count, *x[along + 1 : -1], 1 if inverse and onesided else 2)


def _lower_fourier(
    lowering: Lowering, x: View, axis: Number, length: Number | None, inverse: bool, onesided: bool
) -> View:
    type, along = lowering.types[0], one_axis(number(axis, "the axis"), x.ndim)
    zero, inverse, onesided = lowering.constant(0, working(type.dtype)), bool(inverse), bool(onesided)
    if not x.size:
        return lowering.copy(zero, lowering.output())
    size = pin(_fourier_length(x.shape[along], length, inverse, onesided))
    x = moveaxis(converted(x, zero.dtype), along, -2)
    (*others, given, parts), signals = x.shape, math.prod(x.shape[:-2])
    given, parts = min(given, size // 2 + 1 if inverse and onesided else size), pin(parts)
    outer = math.prod(others[:-1]) if x.ndim > 3 and not x.is_dense() else 1  # as frames that overlap need
    x = x.narrow(x.ndim - 2, 0, given).reshaped((outer, others[-1] if outer != 1 else signals, given, parts))
    y = lowering.empty((*x.shape[:2], *pin((type.shape[along], type.shape[-1]))), zero.dtype)
    own_mirrors = (0, size // 2) if size % 2 == 0 else (0,)  # of a real signal, these bins are real
    if inverse and onesided:  # every other bin also stands for its mirror, which doubles its real share
        shares = np.full((size // 2 + 1, 2), 2 / size)
        shares[own_mirrors, :] = 1 / size
        x = lowering.dense(x * lowering.constant(shares[: pin(given), :parts], zero.dtype))
        for place in [place for place in own_mirrors if place < given and parts == 2]:
            lowering.copy(zero, x[:, :, place, 1])
    transform(lowering, x, y, size, inverse)
    if inverse and not onesided:
        y = y / size
    if parts == 1 and y.shape[3] == 2:
        lowering.copy(zero, y[:, :, :: own_mirrors[-1] or size, 1])
    return converted(moveaxis(y.reshaped((*others, *y.shape[2:])), -2, along), type.dtype)


def _fourier_gradient(
    g: T, y: T, x: T, axis: Number, length: Number | None, inverse: bool, onesided: bool
) -> T:
    """The transform is linear, and its adjoint is the opposite transform but for a scale."""
    along = one_axis(number(axis, "the axis"), x.ndim)
    size, is_half = _fourier_length(x.shape[along], length, inverse, onesided), bool(inverse and onesided)
    back = apply("fourier", g, axis=along, length=size, inverse=not inverse, onesided=is_half)
    back = back / size if inverse else back * size
    if is_half:  # a bin that is not its own mirror was read twice
        is_own_mirror = 2 * counting(g, size // 2 + 1, x.ndim - along - 1) % size == 0
        back = apply("where", is_own_mirror, back, 2 * back)
    back = back[index_along(along, slice(x.shape[along]))][..., : x.shape[-1]]
    return pad(back, [(0, whole - read) for whole, read in zip(x.shape, back.shape, strict=True)])


@in_numpy(_fourier_shape, lower=_lower_fourier, gradient=_fourier_gradient)
def fourier(x: np.ndarray, axis: Number, length: Number | None, inverse: bool, onesided: bool) -> np.ndarray:
    """Return the discrete Fourier transform. Real and imaginary parts lie on the last axis."""
    along, wide = one_axis(number(axis, "the axis"), x.ndim), x.astype(working(x.dtype))
    signal = wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]
    transforms: Any = (np.fft.rfft, np.fft.irfft) if onesided else (np.fft.fft, np.fft.ifft)
    y = transforms[bool(inverse)](signal, _fourier_length(x.shape[along], length, inverse, onesided), along)
    return y[..., None] if inverse and onesided else np.stack([y.real, y.imag], axis=-1)


def _frames_shape(x: Shape, window: Shape | None = None, *, step: Number, length: Number | None) -> Shape:
    if len(x) not in (2, 3):
        raise ValueError(f"expected signals (batch, time, parts), got shape {x}")
    hop, size = (
        integer(number(step, "the step"), "the step", 1),
        x[1] if window is None else math.prod(window),
    )
    size = size if length is None else integer(number(length, "the length"), "the length")
    if size < 1 or size > x[1]:
        raise ValueError(f"expected frames of at least 1 and at most {x[1]} samples, got {size}")
    if window is not None:
        expect_shape("a window", window, (size,))
    return x[0], (x[1] - size) // hop + 1, size, x[2] if len(x) == 3 else 1


def _lower_frames(
    lowering: Lowering, x: View, window: View | None = None, *, step: Number, **_: object
) -> View:
    batch, time, part = (*x.strides, 0)[:3]
    shape, hop = lowering.types[0].shape, integer(number(step, "the step"), "the step")
    cut = x.restride(shape, (batch, smaller(hop, x.shape[1]) * time, time, part))  # no stride overflows
    return cut if window is None else cut * window[:, None]


def _frames_gradient(g: T, y: T, x: T, window: T | None = None, *, step: Number, **_: object) -> list[T]:
    places = counting(g, g.shape[1], 1) * int(number(step, "the step")) + counting(g, g.shape[2])
    shape = (*x.shape[:2], g.shape[3])
    for_x = take_gradient(g if window is None else g * window[:, None], places, shape, 1).reshape(x.shape)
    return [for_x] if window is None else [for_x, (g * take(x.reshape(shape), places, 1)).sum((0, 1, 3))]


@in_numpy(_frames_shape, promoted, lower=_lower_frames, gradient=_frames_gradient)
def frames(
    x: np.ndarray, window: np.ndarray | None = None, *, step: Number, length: Number | None
) -> np.ndarray:
    """Cut signals (batch, time, parts) into overlapping frames, each multiplied by `window`.

    Real signals may lack the last axis, as ONNX Runtime allows.
    """
    size = _frames_shape(x.shape, None if window is None else window.shape, step=step, length=length)[2]
    cut = sliding_window_view(np.atleast_3d(x), size, 1)[:, :: int(number(step, "the step"))].swapaxes(2, 3)
    return cut.copy() if window is None else cut * window[:, None]
