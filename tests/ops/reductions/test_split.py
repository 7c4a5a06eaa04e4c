"""The splitter that keeps offsets within 32 bits, and the accumulator that carries states across pieces."""

import itertools
import math

import numpy as np
import pytest
from reduction_helpers import lowered, scrambled, temporary_bytes
from support import assert_same, run

import treadle as td
from treadle.lowering.reductions import index_space as _reduce_space
from treadle.lowering.reductions.index_space import normalise, split


def visited(space):
    """Each pair of offsets that a space of two operands visits."""
    for index in itertools.product(*map(range, space.sizes)):
        pairs = zip(space.offsets, space.strides, strict=True)
        yield tuple(offset + int(np.dot(index, strides)) for offset, strides in pairs)


@pytest.mark.parametrize("limit", [1, 7, 40, 1000])
def test_pieces_fit_and_cover_the_space_once(limit):
    shape, strides = (5, 4, 7), [(-2, 100, 10), (0, 1, 0)]
    pieces = list(split(normalise(shape, (0, 2), strides), limit))
    expected = [tuple(int(np.dot(index, s)) for s in strides) for index in np.ndindex(shape)]
    assert sorted(pair for piece in pieces for pair in visited(piece.space)) == sorted(expected)
    begun, finished = set(), set()
    for space, first, last in pieces:
        assert math.prod(space.sizes) <= limit
        assert max(abs(offset - space.offsets[0]) for offset, _ in visited(space)) <= limit
        results = {result for _, result in visited(space)}
        assert results.isdisjoint(finished)
        assert results.isdisjoint(begun) if first else results <= begun
        begun |= results
        finished |= results if last else set()
    assert finished == set(range(4))


def test_the_default_limit_is_32_bits():
    def count(size):
        return len(list(split(normalise((size,), (0,), [(1,)]))))

    assert (count(2**31 - 1), count(2**31)) == (1, 2)


@pytest.mark.parametrize("seed", range(3))
def test_forced_splits_give_the_same_results(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        x = scrambled(rng)
        monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", max(2, x.size // int(rng.choice([2, 3, 20]))))
        axis = [None, *range(x.ndim)][rng.integers(x.ndim + 1)]
        total, position, variance = run(lambda v, axis=axis: [v.sum(axis), v.argmax(axis), v.var(axis)], x)
        assert_same(total, x.sum(axis))
        assert_same(position, x.argmax(axis))
        np.testing.assert_allclose(variance, x.astype("f8").var(axis), 1e-7, 1e-12)


def test_states_are_carried_wider_than_the_output(monkeypatch):
    monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", 100)
    x = np.repeat(np.array([60000, -60000, 1], np.float16), 1000)
    assert len(lowered("sum", x)) >= 30
    assert_same(run(td.sym.sum, x), np.float16(1000))


def test_the_accumulator_does_not_grow_with_the_extent():
    small, large = (np.broadcast_to(np.ones(8, np.float32), (rows, 8)) for rows in (2**30, 2**35))
    assert temporary_bytes(lowered("var", large, axis=0)) == temporary_bytes(lowered("var", small, axis=0))
