"""td.dask.mean, var and std, against NumPy and exact arithmetic."""

import math
import warnings
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from reduction_helpers import awkward_samples, exact_variance
from support import assert_close, assert_same, normal

import treadle as td

OPS = ["mean", "var", "std"]


def reduced(op, x, chunks, **options):
    lazy = getattr(td.dask, op)(da.from_array(x, chunks, name=False), **options)
    result = lazy.compute()
    assert (lazy.shape, lazy.dtype) == (result.shape, result.dtype)
    return result


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("axis", [None, 0, 1, -1, (2, 0), (1, 2), ()])
@pytest.mark.parametrize("chunks", [((3, 0, 1, 3), 2, 4), (2, 5, 9)], ids=["ragged", "rows"])
def test_any_axes_match_numpy(op, axis, chunks):
    x = normal(7, 5, 9) + 3
    for keepdims, split_every in [(False, None), (True, 2)]:
        result = reduced(op, x, chunks, axis=axis, keepdims=keepdims, split_every=split_every)
        assert result.dtype == np.float32
        assert_close(result, getattr(np, op)(x.astype(float), axis, keepdims=keepdims), 1e-7)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("stored", "asked"), [("bool", None), ("int16", None), ("float16", None), (">f4", None), ("f4", "f8")]
)
def test_dtypes_follow_numpy(op, stored, asked):
    x = (normal(40) * 3).astype("int16").astype(stored)
    expected = getattr(np, op)(x.astype(float)).astype(getattr(np, op)(x, dtype=asked).dtype)
    result = reduced(op, x, 7, dtype=asked)
    assert result.dtype == expected.dtype
    assert_close(result, expected, 2 * np.finfo(result.dtype).eps)


@pytest.mark.parametrize("op", OPS)
def test_nan_infinity_and_no_elements_give_what_numpy_gives(op):
    odd = np.float64([[1, np.nan, 2], [np.inf, 1, 2], [1, 2, -np.inf], [np.inf, 0, -np.inf], [0, 0, 0]])
    for x in (odd, np.ones((2, 0)), np.ones((0, 2))):
        with warnings.catch_warnings(action="ignore"):
            expected = getattr(np, op)(x, 1)
        assert_same(reduced(op, x, (2, (1,) * x.shape[1] or (0, 0)), axis=1), expected)


@pytest.mark.parametrize("chunks", [1, 2, 4])
def test_a_correction_under_either_name(chunks):
    x = np.float64([1, 2, 4, 9])
    assert reduced("var", x, chunks) == 9.5
    assert_close(reduced("var", x, chunks, correction=1), x.var(ddof=1), 1e-15)
    assert_close(reduced("std", x, chunks, ddof=1.5), x.std(ddof=1.5), 1e-15)
    assert reduced("var", x, chunks, ddof=5) == np.inf
    assert np.isnan(reduced("std", x * 0, chunks, ddof=4))


def test_chunks_of_unknown_size_and_a_scalar():
    x = da.from_array(normal(100), 9)
    assert_close(td.dask.var(x[x > 1]).compute(), normal(100)[normal(100) > 1].var())
    assert td.dask.mean(x[3]).compute() == normal(100)[3]


def test_results_of_one_array_are_told_apart_in_one_graph():
    x, data = da.from_array(normal(6, 6), (2, 6)), normal(6, 6)
    calls = [(op, {"axis": axis}) for op in OPS for axis in (0, 1)]
    calls += [("var", {"axis": axis, "ddof": 1}) for axis in (0, 1)]
    results = da.compute(*[getattr(td.dask, op)(x, **options) for op, options in calls])
    for result, (op, options) in zip(results, calls, strict=True):
        assert_close(result, getattr(data, op)(**options))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_variance_meets_the_bound_of_the_local_one(dtype):
    allowed = float(np.finfo(dtype).eps) * (0.51 if dtype == "float32" else 8)
    for name, x in awkward_samples(dtype):
        expected = exact_variance(x)
        for split_every in (2, None):
            actual = float(reduced("var", x, len(x) // 37, split_every=split_every))
            assert abs(Fraction(actual) / expected - 1) <= allowed, name


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_std_covers_the_whole_range_and_is_zero_for_a_constant(dtype):
    info, signs = np.finfo(dtype), np.repeat([1, -1], 50)
    for size in (float(info.max), 0.1, float(info.smallest_normal), 8 * float(info.smallest_subnormal)):
        x = (signs * size).astype(dtype)
        assert reduced("std", x, 10) == pytest.approx(size, rel=8 * float(info.eps), abs=0)
        assert reduced("std", abs(x), 7) == 0
    assert reduced("var", (signs * float(info.max)).astype(dtype), 10) == math.inf


def test_a_mean_survives_cancellation_between_chunks():
    x = np.concatenate([[1e15], normal(1000, dtype="float64"), [-1e15]])
    assert reduced("mean", x, ((1, 300, 700, 1),)) == pytest.approx(math.fsum(x) / len(x), rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: td.dask.var(x, axis=2), "axis"),
        (lambda x: td.dask.var(x, axis=(0, 0)), "ax"),
        (lambda x: td.dask.std(x, correction=1, ddof=1), "both"),
        (lambda x: td.dask.mean(x, dtype="int32"), "int32"),
        (lambda x: td.dask.mean(x * 1j), "complex"),
        (lambda x: td.dask.mean(da.ma.masked_less(x, 0)), "MaskedArray"),
    ],
)
def test_a_mistake_is_refused_before_any_work(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(da.ones((4, 4), chunks=2))
