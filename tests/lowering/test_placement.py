"""Lifetimes that are made longer where memory is to spare."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from treadle.lowering.placement import lower_bound, place, prolonged


def test_a_freed_piece_is_not_reused_at_once_unless_the_peak_needs_it():
    spans = [(0, 1), (2, 3), (10, 11), (12, 13)]
    lifetimes, sizes = [SimpleNamespace(start=a, end=b) for a, b in spans], [64, 64, 640, 640]
    first, second, third, fourth = place(prolonged(lifetimes, sizes), sizes)
    assert first != second and third == fourth == 0


@pytest.mark.parametrize("seed", range(10))
def test_the_peak_stays_and_live_pieces_never_meet(seed):
    rng = np.random.default_rng(seed)
    starts, sizes = np.sort(rng.integers(0, 60, 40)).tolist(), (64 * rng.integers(1, 50, 40)).tolist()
    lifetimes = [SimpleNamespace(start=start, end=start + int(rng.integers(0, 9))) for start in starts]
    longer = prolonged(lifetimes, sizes)
    assert lower_bound(longer, sizes) == lower_bound(lifetimes, sizes)
    for (a, low, size), (b, offset, more) in itertools.combinations(
        zip(lifetimes, place(longer, sizes), sizes, strict=True), 2
    ):
        assert a.end < b.start or low + size <= offset or offset + more <= low
