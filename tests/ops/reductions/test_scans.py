"""cumsum and topk."""

import numpy as np
import pytest
from reduction_helpers import layouts, lowered, scrambled, temporary_bytes
from support import assert_same, normal

import treadle as td


def check_topk(x, k, axis=-1, largest=True):
    """Compare with Python's stable sort of each line."""

    def best(line):
        keys = [(value != value, 0 if value != value else value) for value in line.tolist()]
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=largest)[:k]

    expected = np.apply_along_axis(best, axis, x)
    values, indices = td.nd.topk(td.asarray(x), k, axis, largest)
    assert_same(indices, expected)
    assert_same(values, np.take_along_axis(x, expected, axis))
    return values.numpy()


@pytest.mark.parametrize("seed", range(2))
def test_cumsum_on_random_shapes_and_strides(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        x = scrambled(rng)
        for axis in (None, *range(-x.ndim, 0)):
            assert_same(td.nd.cumsum(td.asarray(x), axis), x.cumsum(axis))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "uint64", "float16", "float64"])
def test_cumsum_dtypes(dtype):
    x = np.random.default_rng(0).integers(0, 5, (30, 41)).astype(dtype)
    for axis in (0, 1):
        assert_same(td.nd.cumsum(x, axis), x.cumsum(axis))
    assert_same(td.nd.cumsum(x, dtype="int8"), x.cumsum(dtype="int8"))


def test_cumsum_of_float32_does_not_stall():
    x = np.ones(1_000_000, np.float32)
    x[0] = 2**25
    assert_same(td.nd.cumsum(x), x.cumsum(dtype="f8").astype("f4"))


def test_cumsum_passes_special_values_only_forwards():
    x = np.ones((2, 50), np.float32)
    x[0, 20], x[0, 30], x[1, 11] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_same(td.nd.cumsum(x, 1), x.cumsum(1))


def test_empty_scans():
    assert td.nd.cumsum(np.zeros((0, 3), "f"), 0).numpy().shape == (0, 3)
    assert [part.numpy().shape for part in td.nd.topk(normal(2, 5), 0)] == [(2, 0)] * 2


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [1, 5, 128, 129, 300, 19_999, 20_000])
def test_topk_of_long_rows(k, largest):
    ramp = np.arange(20_000, dtype=np.float32)
    x = np.stack([normal(20_000), (3 * normal(20_000)).round(), ramp, -ramp, 0 * ramp])
    check_topk(x, k, largest=largest)


def test_topk_on_any_axis_and_layout():
    x = (3 * normal(6, 40, 70)).round()
    for view in layouts(x):
        for axis, k in ((0, 2), (1, 40), (2, 34)):
            check_topk(view, k, axis)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_topk_of_special_values(dtype, largest):
    x = np.array([0.0, np.nan, -np.inf, -0.0, 1, -np.nan, np.inf, 0.0, -1], dtype)
    values = check_topk(x, len(x), largest=largest)
    assert np.signbit(values[values == 0]).tolist() == [False, True, False]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_topk_of_the_ends_of_integer_ranges(dtype, largest):
    info = np.iinfo(dtype)
    x = np.resize(np.array([info.min, info.max, 1, info.max - 1, info.min + 1], dtype), 500)
    for k in (3, 140, 450):
        check_topk(x, k, largest=largest)


def test_topk_of_booleans():
    check_topk(normal(3, 50) > 1, 12)


def test_topk_copies_nothing():
    x = np.zeros((500, 4000), np.float16)[::-1, ::2]
    assert temporary_bytes(lowered("topk", x, k=3, axis=0)) < x.nbytes / 8


def test_scan_errors():
    with pytest.raises(ValueError, match="at most the 5 elements"):
        td.nd.topk(normal(2, 5), 6)
    with pytest.raises(ValueError, match="k to be at least 0"):
        td.nd.topk(normal(2, 5), -1)
    with pytest.raises(np.exceptions.AxisError):
        td.nd.cumsum(normal(2, 5), 2)


@pytest.mark.parametrize("axis", [0, -1, None])
@pytest.mark.parametrize("shape", [(5, 300), (0, 3), (3, 0)])
def test_sorting_is_stable_with_nans_last(shape, axis):
    x = np.random.default_rng(0).choice(np.float32([-np.inf, -1, 0, 2, 3, np.nan]), shape)
    for name in ("sort", "argsort"):
        expected = getattr(np, name)(x, axis, kind="stable")
        assert_same(getattr(td.nd, name)(x, axis), expected)
        assert_same(getattr(td.sym, name)(td.sym.Variable("x"), axis).bind(x=x).run()[0], expected)


@pytest.mark.parametrize("axis", [0, -1, None])
def test_sort_keeps_the_order_of_zeros(axis):
    x = np.random.default_rng(0).choice([0.0, -0.0, 1, -1, np.inf, np.nan], (70, 300))
    actual, expected = td.nd.sort(x, axis).numpy(), np.sort(x, axis, kind="stable")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("axis", [0, 1, -1, None])
@pytest.mark.parametrize("shape", [(301, 259), (67, 5, 201), (2, 40000)])
def test_a_large_sort_is_stable_in_every_block(shape, axis):
    x = np.round(np.random.default_rng(0).standard_normal(shape)).T  # with zeros of both signs
    x[(1,) * x.ndim] = np.nan
    assert td.nd.sort(td.array(x), axis).numpy().tobytes() == np.sort(x, axis, kind="stable").tobytes()
