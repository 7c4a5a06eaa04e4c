"""Planning Fourier transforms of any length, out of a kernel for short ones whose factors are small.

Signals are views (outer, inner, length, parts), whose last axis has the real part and perhaps the imaginary
one. The method depends on the length alone, so the number of signals changes no bit of a result.
"""

import math

import numpy as np

from treadle.graph.sizes import is_surely, larger
from treadle.kernels import Kernel, target
from treadle.kernels.arguments.fourier import Samples, Transform

from .formula import Formula
from .layout import ceil_div
from .loops import copy_kernel
from .lowering import Lowering
from .view import View

_LARGEST_RADIX = 127  # a pass takes time in proportion to its radix, so beyond this a convolution is quicker
_MOST_POINTS = 2048  # of one kernel call, whose working memory should stay in the second-level cache
_TILE = 2**14  # points
_PLANAR = (3, 0, 1, 2)  # the order of axes that keeps real and imaginary parts apart, for elementwise loops


def _radices(length: int) -> list[int] | None:
    """Return factors of `length` that the kernel takes, or None if it has a larger prime factor."""
    found = []
    for radix in (4, 2, *range(3, _LARGEST_RADIX + 1, 2)):
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _roots(numbers: np.ndarray, length: int) -> np.ndarray:
    """Return `exp(-2 pi i numbers / length)`, exactly at the quarter turns."""
    quarters = (4 * numbers + length // 2) // length
    rest = np.exp(-0.5j * np.pi * ((4 * numbers - quarters * length) / length))
    return rest * np.array([1, -1j, -1, 1j])[quarters % 4]


def _table(lowering: Lowering, numbers: np.ndarray, dtype: np.dtype, conjugate: bool) -> list[View]:
    """Return the real and the imaginary parts of complex numbers, or of their conjugates, as constants."""
    parts = numbers.real, -numbers.imag if conjugate else numbers.imag
    return [lowering.constant(np.ascontiguousarray(part, dtype)) for part in parts]


def _multiply(lowering: Lowering, x: View, factors: list[View], y: View) -> View:
    """Write `x * factors` into `y`, and return that."""
    imaginary = x[..., 1] if x.shape[3] == 2 else lowering.constant(0, x.dtype)
    formula, dtype = Formula([x[..., 0], imaginary, *factors]), x.dtype.name
    operands = tuple((number, dtype) for number in range(4))
    formula.instructions += [(text, operands, dtype) for text in ("a * c - b * d", "a * d + b * c")]
    formula.dtypes += [x.dtype] * 2
    formula.run(lowering, [(4 + part, y[..., part]) for part in range(y.shape[3])])
    return y


def _samples(view: View, halved: bool = False) -> list[Samples]:
    (_, _, count, parts), (outer, inner, step, part_step) = view.shape, view.strides
    steps = {"outer_step": outer, "inner_step": inner}
    if halved:
        return [Samples(address=view, step=step, count=count, slot=0, slot_step=1, **steps)]
    if parts == 2 and is_surely(step, 2 * part_step):
        return [Samples(address=view, step=part_step, count=2 * count, slot=0, slot_step=1, **steps)]
    return [
        Samples(address=view.narrow(3, part, 1), step=step, count=count, slot=part, slot_step=2, **steps)
        for part in range(parts)
    ]


def _in_one_call(lowering: Lowering, x: View, y: View, length: int, inverse: bool, halved: bool) -> None:
    points, signals, unit = length // (1 + halved), x.shape[0] * x.shape[1], target()
    radices, roots, lanes = _radices(points) or [], _roots(np.arange(length), length), unit.lanes(x.dtype)
    tile_signals = lanes * larger(1, _TILE // (lanes * points))
    args = Transform(
        move=copy_kernel(x, y), sources=_samples(x, halved), goals=_samples(y), radices=radices,
        roots=lowering.constant(np.stack([roots.real, roots.imag], 1), x.dtype), points=points,
        halved=int(halved), inverse=int(inverse), signals=signals, inner=x.shape[1],
        tile_signals=tile_signals,
    )  # fmt: skip
    lowering.step(
        Kernel("fourier", "transform", x.dtype.name),
        args,
        [y],
        tiles=ceil_div(signals, tile_signals),
        cost=signals * points * (1 + 0.3 * sum(radices) / lanes),
        scratch=4 * (points + 1) * unit.width,
    )


def _in_two_stages(lowering: Lowering, x: View, y: View, length: int, rows: int, inverse: bool) -> None:
    """Lay each signal out as a matrix, and transform its columns and then its rows."""
    signals, columns, dtype = x.shape[0] * x.shape[1], length // rows, x.dtype
    if x.shape[2] < length:
        whole = lowering.copy(
            lowering.constant(0, dtype), lowering.empty((*x.shape[:2], length, x.shape[3]), dtype)
        )
        lowering.copy(x, whole.narrow(2, 0, x.shape[2]))
        x = whole
    first, second = (lowering.empty((signals, rows, columns, 2), dtype, _PLANAR) for _ in range(2))
    by_columns = x.reshaped((signals, rows, columns, x.shape[3])).swapaxes(1, 2)
    transform(lowering, by_columns, first.swapaxes(1, 2), rows, inverse)
    twiddles = _roots(np.outer(np.arange(rows), np.arange(columns)), length)
    _multiply(lowering, first, _table(lowering, twiddles, dtype, inverse), second)

    # Bin k of row r is bin `k * rows + r` of the whole.
    (*_, bins, parts), lines = y.shape, ceil_div(y.shape[2], rows)
    order = _PLANAR if y.is_dense(_PLANAR) else None
    fits = bins == lines * rows and y.is_dense(order)
    result = y if fits else lowering.empty((*y.shape[:2], lines * rows, parts), dtype, order)
    transform(
        lowering, second, result.reshaped((signals, lines, rows, parts)).swapaxes(1, 2), columns, inverse
    )
    if not fits:
        lowering.copy(result.narrow(2, 0, bins), y)


def _by_convolution(lowering: Lowering, x: View, y: View, length: int, inverse: bool) -> None:
    """Bluestein's method: since 2jk is j² + k² - (k - j)², a transform is a convolution with a chirp."""
    given, bins, dtype = int(x.shape[2]), y.shape[2], x.dtype
    size = min(odd << (ceil_div(given + bins - 1, odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp = _roots(np.arange(max(given, bins)) ** 2 % (2 * length), 2 * length)
    chirp, taps = chirp.conj() if inverse else chirp, np.zeros(size, complex)
    taps[:bins], taps[size - given + 1 :] = chirp[:bins].conj(), chirp[given - 1 : 0 : -1].conj()

    def fresh(count: int) -> View:
        return lowering.empty((*x.shape[:2], count, 2), dtype, _PLANAR)

    def times(signal: View, factors: np.ndarray, goal: View) -> View:
        return _multiply(lowering, signal, _table(lowering, factors, dtype, False), goal)

    spectrum = transform(lowering, times(x, chirp[:given], fresh(given)), fresh(size), size, False)
    filtered = times(spectrum, np.fft.fft(taps) / size, fresh(size))
    times(transform(lowering, filtered, fresh(bins), size, True), chirp[:bins], y)


def transform(lowering: Lowering, x: View, y: View, length: int, inverse: bool) -> View:
    """Write into `y` the first bins of the transform of `x` with zeros added up to `length`. Return `y`.

    Neither is longer than `length`, and both are float32 or float64. The inverse is not scaled.
    """
    radices = _radices(length)
    halved = x.shape[3] == 1 and not inverse and length % 2 == 0 and y.shape[2] <= length // 2 + 1
    if radices is None:
        _by_convolution(lowering, x, y, length, inverse)
    elif length <= _MOST_POINTS * (1 + halved):
        _in_one_call(lowering, x, y, length, inverse, halved)
    else:
        rows = max(divisor for divisor in range(1, math.isqrt(length) + 1) if length % divisor == 0)
        _in_two_stages(lowering, x, y, length, rows, inverse)
    return y
