"""Ops that few models use. They run through NumPy."""

from typing import Any

import numpy as np

from treadle.graph import Op, Shape, add_op, as_dtype
from treadle.graph.checks import expect_shape, floating, integer, one_axis, promoted, working

from ..composite import composite, counting, number
from ..indexing import take


def _bitcast_dtype(x: np.dtype, dtype: str) -> np.dtype:
    if as_dtype(dtype).itemsize != x.itemsize:
        raise TypeError(f"expected a dtype of {x.itemsize} bytes, as {x} has, got {dtype}")
    return as_dtype(dtype)


def _bitcast_reference(x: np.ndarray, dtype: str) -> np.ndarray:
    return x.view(np.uint8) != 0 if as_dtype(dtype).kind == "b" else x.view(dtype)


add_op(Op("bitcast", dtype=_bitcast_dtype, reference=_bitcast_reference))


def _fourier_length(size: int, length: Any, inverse: bool, onesided: bool) -> int:
    if length is None:
        return 2 * (size - 1) if inverse and onesided else size
    return integer(number(length, "the length"), "the length", 1)


def _fourier_shape(x: Shape, axis: Any, length: Any, inverse: bool, onesided: bool) -> Shape:
    along = one_axis(number(axis, "the axis"), len(x))
    if along == len(x) - 1 or int(x[-1]) not in ((1,) if onesided and not inverse else (1, 2)):
        raise ValueError(f"expected a last axis of real, or of real and imaginary, parts, got shape {x}")
    count = _fourier_length(x[along], length, inverse, onesided)
    if count < 1:
        raise ValueError(f"expected a signal that is not empty, got shape {x}")
    count = count // 2 + 1 if onesided and not inverse else count
    return (*x[:along], count, *x[along + 1 : -1], 1 if inverse and onesided else 2)


def _fourier_reference(x: np.ndarray, axis: Any, length: Any, inverse: bool, onesided: bool) -> np.ndarray:
    along, wide = number(axis, "the axis") % x.ndim, x.astype(working(x.dtype))
    signal = wide[..., 0] if x.shape[-1] == 1 else wide[..., 0] + 1j * wide[..., 1]
    transforms: Any = (np.fft.rfft, np.fft.irfft) if onesided else (np.fft.fft, np.fft.ifft)
    y = transforms[bool(inverse)](signal, _fourier_length(x.shape[along], length, inverse, onesided), along)
    return y[..., None] if inverse and onesided else np.stack([y.real, y.imag], axis=-1)


# The discrete Fourier transform of numbers whose real and imaginary parts lie on the last axis.
add_op(Op("fourier", _fourier_shape, floating, _fourier_reference))


@composite(dtype=promoted)
def frames(x: Any, window: Any = None, *, step: Any, length: Any) -> Any:
    """Cut signals (batch, time, parts) into overlapping frames, each multiplied by `window`."""
    expect_shape("signals (batch, time, parts)", x.shape, (*x.shape[:2], x.shape[-1]))
    if length is None:
        length = x.shape[1] if window is None else window.size
    size, hop = (
        integer(number(length, "the length"), "the length", 1),
        integer(number(step, "the step"), "the step", 1),
    )
    if size > x.shape[1]:
        raise ValueError(f"expected frames of at most {x.shape[1]} samples, got {size}")
    cut = take(x, counting(x, (x.shape[1] - size) // hop + 1, 1) * hop + counting(x, size), 1)
    if window is None:
        return cut
    expect_shape("a window", window.shape, (size,))
    return cut * window[:, None]
