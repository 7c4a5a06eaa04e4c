"""Sums and variances against exact arithmetic, on data that breaks the usual formulas."""

import math
from fractions import Fraction

import numpy as np
import pytest
from reduction_helpers import awkward_samples, exact_variance, lowered, temporary_bytes
from support import assert_same, normal

import treadle as td


def both_ways(op, x):
    """The op on `x` as one row, and as a column beside another."""
    function = getattr(td.nd, op)
    return float(function(x).numpy()), float(function(np.stack([x, x], axis=1), axis=0).numpy()[1])


@pytest.mark.parametrize("order", "CF")
def test_constant_columns_have_no_spread(order):
    x = np.empty((10**6, 2), np.float32, order=order)
    x[:] = 100.1, -3.3e7
    assert_same(td.nd.std(td.asarray(x), axis=0), np.zeros(2, np.float32))


def test_twenty_million_ones_have_mean_one():
    x = td.asarray(np.ones((20_000_000, 2), np.float32))
    assert_same(td.nd.mean(x, axis=0), np.ones(2, np.float32))


def test_a_small_spread_about_a_large_offset():
    x = np.array([4096, 4096.5], np.float32)
    assert td.nd.var(x, correction=1).numpy() == 0.125
    assert td.nd.var(x, axis=0, correction=1).numpy() == 0.125
    assert td.nd.var(x[:, None], axis=0, correction=1).numpy() == [0.125]


def test_one_element():
    x = np.array([7.3], np.float32)
    assert td.nd.std(x).numpy() == 0
    assert np.isnan(td.nd.std(x, correction=1).numpy())


def test_a_broadcast_view_past_32_bits():
    count = 2**32 + 5
    integers, floats = (np.broadcast_to(np.ones((), dtype), (count,)) for dtype in ("int8", "float32"))
    assert_same(td.nd.sum(td.asarray(integers)), np.int64(count))
    variance, mean = td.nd.var_mean(td.asarray(floats))
    assert (variance.numpy(), mean.numpy()) == (0, 1)
    assert td.nd.mean(td.asarray(floats)).numpy() == 1
    assert temporary_bytes(lowered("sum", integers)) < 2**20
    assert temporary_bytes(lowered("var", floats)) < 2**20


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_variance_is_right_to_the_last_digits(dtype):
    allowed = float(np.finfo(dtype).eps) * (0.51 if dtype == "float32" else 8)
    for name, x in awkward_samples(dtype):
        expected = exact_variance(x)
        for actual in both_ways("var", x):
            assert abs(Fraction(actual) / expected - 1) <= allowed, name


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_std_and_norm_cover_the_whole_range(dtype):
    info, signs = np.finfo(dtype), np.resize([1, -1], 10_000)
    for size in (float(info.max), float(info.smallest_normal), 8 * float(info.smallest_subnormal)):
        x = (signs * size).astype(dtype)
        assert both_ways("std", x) == pytest.approx((size, size), rel=8 * float(info.eps), abs=0)
    for size in (float(info.max) / 128, float(info.smallest_normal)):
        x = (signs * size).astype(dtype)
        assert both_ways("norm", x) == pytest.approx((100 * size,) * 2, rel=8 * float(info.eps), abs=0)
    assert both_ways("var", (signs * float(info.max)).astype(dtype)) == (math.inf, math.inf)


def test_float16_does_not_overflow_on_the_way():
    x = np.resize(np.array([60000, 59968], np.float16), 100_000)
    assert_same(td.nd.var(x), np.float16(256))
    assert_same(td.nd.mean(x[::2]), np.float16(60000))


@pytest.mark.parametrize(("dtype", "allowed"), [("float32", 0.51), ("float64", 4)])
def test_long_sums_do_not_drift(dtype, allowed):
    x = 0.1 + abs(normal(3_000_000, dtype=dtype))
    expected = math.fsum(x.tolist())
    assert both_ways("sum", x) == pytest.approx((expected,) * 2, rel=allowed * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logsumexp_at_large_offsets(dtype):
    for offset in (1e4, -1e4, 1e30):
        x = np.full(50_000, offset, dtype)
        expected = float(x[0]) + math.log(len(x))
        assert both_ways("logsumexp", x) == pytest.approx((expected,) * 2, rel=float(np.finfo(dtype).eps))
