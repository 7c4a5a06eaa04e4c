"""Packing matrices of weights with NumPy, and unpacking them. `kernels/weight_formats.py` has the layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from treadle.kernels.weight_formats import FORMATS, GROUP, PANEL, WeightFormat

from ..buffers import aligned_array
from ..layout import ceil_div

_SLAB = 2**17  # weights that are worked on at a time, so that temporaries stay in the cache
_HALF_SCALES = 2.0**-17, 65504.0  # each row's largest scale lies between these if scales are float16
_STRETCHES = 1.0, 0.94, 0.88, 0.82, 1.06, 1.12  # of a block's largest weight, beyond the lowest 4-bit code


class PackedArrays(NamedTuple):
    """The operands and attributes of `unpack_weights`."""

    format: WeightFormat
    shape: tuple[int, int]
    block: int
    arrays: tuple[np.ndarray, ...]  # the codes, and the scales and zeros as far as there are any

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


def codes_shape(format: WeightFormat, rows: int, depth: int) -> tuple[int, int, int]:
    return ceil_div(rows, PANEL), ceil_div(depth, GROUP) * GROUP // len(format.places), PANEL


def is_worth_packing(rows: int, depth: int) -> bool:
    """Whether a matrix is large enough not to be mostly padding."""
    return rows >= PANEL // 2 and depth >= GROUP


def whole_row(depth: int) -> int:
    """Return the block that holds a whole row."""
    return max(GROUP, 1 << (depth - 1).bit_length())


def block_within(depth: int, block: int | None) -> int:
    """Return `block`, or that of a whole row if it is larger, 0 or None."""
    return min(block, whole_row(depth)) if block else whole_row(depth)


def slabs(rows: int, depth: int) -> Iterator[tuple[slice, slice]]:
    """Cut a matrix into runs of whole panels. Yield the rows of each, and its panels."""
    step = ceil_div(_SLAB, PANEL * depth)
    for panel in range(0, ceil_div(rows, PANEL), step):
        yield slice(panel * PANEL, (panel + step) * PANEL), slice(panel, panel + step)


def _filled(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return a matrix with zeros added, up to multiples of these sizes."""
    widths = (0, -matrix.shape[0] % rows), (0, -matrix.shape[1] % columns)
    return np.pad(matrix, widths) if widths[0][1] or widths[1][1] else matrix


def by_panel(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix[row, i]` as a view `[panel, i, PANEL]`."""
    return _filled(matrix, PANEL, 1).reshape(-1, PANEL, matrix.shape[1]).swapaxes(1, 2)


def _by_row(panels: np.ndarray) -> np.ndarray:
    return panels.swapaxes(1, 2).reshape(-1, panels.shape[1])


def _lanes(format: WeightFormat, codes: np.ndarray) -> np.ndarray:
    parts = _filled(codes, 1, GROUP).reshape(len(codes), -1, len(format.places))
    lanes = np.zeros(parts.shape[:2], format.lane)
    for index, place in enumerate(format.places):
        lanes |= parts[..., index].astype(format.lane) << place
    return by_panel(lanes)


def pack_codes(format: WeightFormat, codes: np.ndarray, block: int = 0, *factors: np.ndarray) -> PackedArrays:
    """Pack a matrix of unsigned codes as it is. `factors` are the scales and zeros, `[row, block]`."""
    rows, depth = codes.shape
    packed = aligned_array(codes_shape(format, rows, depth), format.lane)
    for some, panels in slabs(rows, depth):
        packed[panels] = _lanes(format, codes[some])
    arrays = packed, *[np.ascontiguousarray(by_panel(each)) for each in factors]
    return PackedArrays(format, (rows, depth), block or whole_row(depth), arrays)


def pack_integers(
    codes: np.ndarray, bits: int, block: int, scales: np.ndarray, zeros: np.ndarray
) -> PackedArrays:
    """Pack a matrix of int8 or uint8 that use so many bits, with no loss. A block of 0 is the whole row.

    A weight is `(code - zero) * scale`, where both factors broadcast to `[row, block]`.
    """
    format, (rows, depth) = FORMATS["int8" if bits > 4 else "int4"], codes.shape
    block, shift = (
        block_within(depth, block),
        2 ** (bits - 1) * (codes.dtype.kind == "i"),
    )
    scales, zeros = (np.broadcast_to(each, (rows, ceil_div(depth, block))) for each in (scales, zeros))
    if bits == 2 and (zeros.astype(int) + shift == 2).all():
        shift += (format.zero or 0) - 2
    codes, zeros = (each.view(np.uint8) + np.uint8(shift) for each in (codes, zeros))
    return pack_codes(format, codes, block, scales, *([] if (zeros == format.zero).all() else [zeros]))


def _in_blocks(weights: np.ndarray, block: int) -> np.ndarray:
    """Return `weights[row, k]` as float32 `[k in its block, row, block]`. NumPy is slow on short rows."""
    size = min(block, weights.shape[1])
    blocks = _filled(weights, 1, size).reshape(len(weights), -1, size)
    return np.moveaxis(blocks, 2, 0).astype(np.float32, order="C")


def _nearest(format: WeightFormat, blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the signed codes that come nearest to the weights."""
    zero, codes = format.zero or 0, blocks / np.where(scales == 0, np.inf, scales)
    return np.rint(codes, out=codes).clip(-zero, zero - 1, out=codes)


def _scales(format: WeightFormat, blocks: np.ndarray) -> np.ndarray:
    """Return each block's scale, which may be negative, so that its largest weight gets the lowest code.

    With few codes it pays to try several, each refitted by least squares, and keep that of least error.
    Errors in large weights count for more, since they cost a language model more.
    """
    low, high = blocks.min(0), blocks.max(0)
    plain = np.where(high > -low, high, low) / -(format.zero or 0)
    if format.bits > 4:
        return plain
    units = blocks / np.where(plain == 0, np.inf, plain)  # of moderate size, whatever the weights are
    best, most = np.ones_like(plain), np.zeros_like(plain)
    importance = abs(units) + 1
    for stretch in _STRETCHES:
        codes = _nearest(format, units, np.array(1 / stretch, np.float32))
        counted = codes * importance
        overlap, energy = np.einsum("kij,kij->ij", counted, units), np.einsum("kij,kij->ij", counted, codes)
        fitted = overlap / np.maximum(energy, 1)
        best, most = np.where(fitted * overlap > most, fitted, best), np.maximum(most, fitted * overlap)
    return plain * best


def pack(format: WeightFormat, weights: np.ndarray, block: int) -> PackedArrays:
    """Round a matrix of floats to a format, and pack it. Integers need finite weights."""
    rows, depth = weights.shape
    codes = np.empty(weights.shape, f"uint{max(format.bits, 8)}")
    if format.narrow:
        for some, _ in slabs(rows, depth):
            codes[some] = format.narrow(weights[some].astype(np.float32, order="C"))
        return pack_codes(format, codes)
    scales = np.concatenate(
        [_scales(format, _in_blocks(weights[some], block)) for some, _ in slabs(rows, depth)]
    )
    largest = abs(scales).max(1)
    if ((largest == 0) | ((largest >= _HALF_SCALES[0]) & (largest <= _HALF_SCALES[1]))).all():
        scales = scales.astype(np.float16)
    for some, _ in slabs(rows, depth):
        signed = _nearest(format, _in_blocks(weights[some], block), scales[some].astype(np.float32))
        unsigned = (signed + (format.zero or 0)).astype(np.uint8)
        codes[some] = np.moveaxis(unsigned, 0, 2).reshape(unsigned.shape[1], -1)[:, :depth]
    return pack_codes(format, codes, block, scales)


def unpacked_slabs(packed: PackedArrays) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield some rows of a packed matrix at a time, with their weights as float32."""
    format, (rows, depth), (codes, *factors) = packed.format, packed.shape, packed.arrays
    places = np.array(format.places, format.lane)
    lines = ceil_div(depth, len(places))
    block_of_line = np.arange(lines) * len(places) // packed.block
    for some, panels in slabs(rows, depth):
        own = [_by_row(each[panels])[:, block_of_line, None] for each in factors]
        scale = own[0].astype(np.float32) if own else None
        zero = own[1].astype(np.int32) if len(own) > 1 else format.zero
        weights = format.weights(_by_row(codes[panels, :lines])[..., None], places, scale, zero)
        yield some, weights.reshape(len(weights), -1)[: rows - some.start, :depth]
