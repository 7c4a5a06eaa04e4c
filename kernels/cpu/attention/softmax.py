"""The arithmetic of a softmax that takes its scores a block at a time.

A row keeps its *peak*, the highest score so far, and its *total*, the sum of `exp(score - peak)`. When the
peak rises, all that has been summed is multiplied by `exp(old peak - peak)`. A peak starts as the lowest
finite number, so that hidden keys, whose scores are -inf, weigh 0 and never make a NaN.
"""

import math

import numpy as np

from ...dsl.record import Record
from ...dsl.simd import Vec, constant, where


def lowest(dtype: np.dtype) -> float:
    """Return the first peak."""
    return float(np.finfo(dtype).min)


def biased(score: Vec, bias: Vec) -> Vec:
    """Add a mask's entries to scores. One that is -inf or the lowest finite number replaces its score."""
    return where(bias <= lowest(bias.dtype), bias, score + bias)


def hiding_bias(peak: Vec) -> Vec:
    """Return the mask's entry at or below which a key has no weight in a row that reaches this peak.

    Many models hide keys by the lowest finite number, which leaves them a weight in a row that has no others.
    """
    low = lowest(peak.dtype)
    return where(peak > low / 2, constant(low, peak.dtype), -math.inf)


def normaliser(total: Vec, undefined: Record) -> Vec:
    """Return what a row's weighted sum is multiplied by in the end, with `panels.scaled`."""
    inverse = where(total == 0, undefined.if_empty.astype(total.dtype), 1 / total)
    return where((total != total) & (undefined.clears_nan != 0), 0, inverse)
