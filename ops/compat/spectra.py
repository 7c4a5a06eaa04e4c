"""The Fourier transform, which runs in NumPy, and the framing of signals for it."""

from typing import Any

import numpy as np

from treadle.graph import Shape, T
from treadle.graph.checks import expect_shape, integer, one_axis, promoted, working

from ..composite import Number, composite, counting, number
from ..indexing import take
from .numpy_ops import in_numpy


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
    count = count // 2 + 1 if onesided and not inverse else count
    return (*x[:along], count, *x[along + 1 : -1], 1 if inverse and onesided else 2)


@in_numpy(_fourier_shape)
def fourier(x: np.ndarray, axis: Number, length: Number | None, inverse: bool, onesided: bool) -> np.ndarray:
    """Return the discrete Fourier transform. Real and imaginary parts lie on the last axis."""
    along, wide = one_axis(number(axis, "the axis"), x.ndim), x.astype(working(x.dtype))
    signal = wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]
    transforms: Any = (np.fft.rfft, np.fft.irfft) if onesided else (np.fft.fft, np.fft.ifft)
    y = transforms[bool(inverse)](signal, _fourier_length(x.shape[along], length, inverse, onesided), along)
    return y[..., None] if inverse and onesided else np.stack([y.real, y.imag], axis=-1)


@composite(dtype=promoted)
def frames(x: T, window: T | None = None, *, step: Number, length: Number | None) -> T:
    """Cut signals (batch, time, parts) into overlapping frames, each multiplied by `window`.

    Real signals may lack the last axis, as ONNX Runtime allows.
    """
    x = x[..., None] if x.ndim == 2 else x
    expect_shape("signals (batch, time, parts)", x.shape, (*x.shape[:2], x.shape[-1]))
    if length is None:
        length = x.shape[1] if window is None else window.size
    size = integer(number(length, "the length"), "the length", 1)
    hop = integer(number(step, "the step"), "the step", 1)
    if size > x.shape[1]:
        raise ValueError(f"expected frames of at most {x.shape[1]} samples, got {size}")
    cut = take(x, counting(x, (x.shape[1] - size) // hop + 1, 1) * hop + counting(x, size), 1)
    if window is None:
        return cut
    expect_shape("a window", window.shape, (size,))
    return cut * window[:, None]
