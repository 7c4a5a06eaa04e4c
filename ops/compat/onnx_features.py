"""Features of text and of sound: counts of n-grams, and mel filters."""

import numpy as np

from treadle.graph import Shape, T, apply
from treadle.graph.checks import expect_rank, expect_shape, integer

from ..composite import Number, composite, full, number
from ..indexing import check_range, take
from .numpy_ops import in_numpy


def _counts_shape(x: Shape, grams: Shape, places: Shape, size: int, skips: int) -> Shape:
    if len(x) not in (1, 2):
        raise ValueError(f"expected a sequence of tokens or a batch of them, got shape {x}")
    expect_rank("n-grams", grams, 2)
    expect_shape("a place for each n-gram", places, grams[:1])
    integer(skips, "the number of skips", 0)
    return (*x[:-1], integer(size, "the size", 0))


@in_numpy(_counts_shape, lambda *dtypes, **_: np.float32)
def count_ngrams(x: np.ndarray, grams: np.ndarray, places: np.ndarray, size: int, skips: int) -> np.ndarray:
    """Count how often each row of `grams` occurs in each row of `x`, and store that at its place.

    The tokens of an occurrence are evenly spaced, with up to `skips` others between neighbours.
    """
    check_range(0, size, "place", places)
    place_of = dict(zip(map(tuple, grams.tolist()), places.tolist(), strict=True))
    counts, last = np.zeros((*x.shape[:-1], size), np.float32), grams.shape[1] - 1
    for row, tokens in zip(np.atleast_2d(counts), np.atleast_2d(x).tolist(), strict=True):
        for step in range(1, min(skips, len(tokens)) + 2 if last else 2):
            for gram in zip(*(tokens[i * step :] for i in range(last + 1)), strict=False):
                if gram in place_of:
                    row[place_of[gram]] += 1
    return counts


@composite(expects={1: "int64"})
def select_features(x: T, indices: T) -> T:
    """Take from the last axis at all of `indices`, whatever their shape. A vector gives one row."""
    return take(x[None] if x.ndim == 1 else x, indices.reshape(indices.size), -1)


def _triangles_shape(like: Shape, bands: int, length: int, rate: float, low: float, high: float) -> Shape:
    if not (rate > 0 and 0 <= low <= high < np.inf):
        raise ValueError(f"expected a rate above 0 and edges in order from 0, got {rate}, {low} and {high}")
    return integer(length, "the DFT's length", 1) // 2 + 1, integer(bands, "the number of bands", 0)


@in_numpy(_triangles_shape, lambda like, **_: np.float64)
def mel_triangles(
    like: np.ndarray, bands: int, length: int, rate: float, low: float, high: float
) -> np.ndarray:
    """Return triangular filters [frequency, band], evenly spaced in mels. The operand is not read.

    As in ONNX, their corners are rounded down to whole bins, and the last lies one step short of `high`.
    """
    mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], np.arange(length // 2 + 1)[:, None]
    width = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    return np.maximum(1 - np.abs(bins - peak) / width, 0)


@composite(dtype=lambda like, **_: np.float64)
def mel_filters(like: T, bands: Number, length: Number, rate: Number, low: Number, high: Number) -> T:
    """As `mel_triangles`, but on a constant operand, which lets it fold at bind."""
    given = {"bands": bands, "length": length, "rate": rate, "low": low, "high": high}
    return apply(
        "mel_triangles", full(like, (), 0), name=None, **{key: number(n, key) for key, n in given.items()}
    )
