"""softmax, log_softmax and layer_norm."""

import numpy as np
import pytest
import scipy.special
from reduction_helpers import layouts
from support import assert_close, assert_close_to_scale, assert_same, normal, run

import treadle as td

SOFTMAXES = [(td.nd.softmax, scipy.special.softmax), (td.nd.log_softmax, scipy.special.log_softmax)]
LENGTHS = [1, 3, 16, 31, 48, 128, 1001, 5000, 70_000]


def layer_norm(x, gamma, beta, eps=1e-5):
    axes = tuple(range(-gamma.ndim, 0))
    centred = x.astype("f8") - x.astype("f8").mean(axes, keepdims=True)
    centred -= centred.mean(axes, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axes, keepdims=True) + eps) * gamma + beta


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
@pytest.mark.parametrize(("ours", "peer"), SOFTMAXES)
def test_softmax_of_rows(ours, peer, dtype, tolerance):
    for length in LENGTHS:
        x = 3 * normal(19, length, dtype=dtype) + 1000
        actual = ours(x).numpy()
        assert actual.dtype == dtype
        absolute = tolerance if peer is scipy.special.log_softmax else 0
        np.testing.assert_allclose(actual, peer(x.astype("f8"), axis=-1), tolerance, absolute)


@pytest.mark.parametrize(("ours", "peer"), SOFTMAXES)
def test_softmax_on_any_axis_and_layout(ours, peer):
    x = normal(4, 21, 35)
    for view in layouts(x):
        for axis in (0, 1, 2, None, (0, 2), (1, 2), ()):
            assert_close(ours(td.asarray(view), axis), peer(x.astype("f8"), axis), 1e-6)


@pytest.mark.parametrize(("dtype", "result"), [("float16", "float16"), ("int32", "float64")])
def test_softmax_of_other_dtypes(dtype, result):
    x = (4 * normal(5, 40)).astype(dtype)
    actual = td.nd.softmax(x).numpy()
    assert actual.dtype == result
    expected, limits = scipy.special.softmax(x.astype("f8"), -1), np.finfo(result)
    assert_close(actual, expected, limits.eps * 2, terms=expected + limits.tiny)  # SciPy rounds too


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_special_values(axis):
    inf, nan = np.inf, np.nan
    rows = np.array([[0, -inf, 0], [-3e38, 3e38, 0], [1, nan, 2], [1, inf, 2], [-inf] * 3], np.float32)
    expected = np.array([[0.5, 0, 0.5], [0, 1, 0], *[[nan] * 3] * 3], np.float32)
    x, expected = (rows, expected) if axis else (rows.T.copy(), expected.T)
    assert_same(td.nd.softmax(x, axis), expected)
    assert_close(np.exp(td.nd.log_softmax(x, axis).numpy()), expected)


def test_empty_operands():
    assert td.nd.softmax(np.zeros((3, 0), "f")).numpy().shape == (3, 0)
    assert td.nd.layer_norm(np.zeros((0, 3), "f"), normal(3), normal(3)).numpy().shape == (0, 3)


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [("float32", 1e6, 3e-7), ("float64", 1e14, 1e-14)])
def test_layer_norm_with_a_large_offset(dtype, offset, tolerance):
    for length in LENGTHS:
        x, (gamma, beta) = normal(11, length, dtype=dtype) + offset, normal(2, length, dtype=dtype)
        assert_close(
            td.nd.layer_norm(x, gamma, beta),
            layer_norm(x, gamma, beta),
            tolerance,
            terms=abs(gamma) + abs(beta),
        )


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 2.0**100), ("float64", 2.0**700)])
def test_layer_norm_where_squares_leave_the_range(dtype, scale):
    x, (gamma, beta) = normal(5, 40, dtype=dtype), normal(2, 40, dtype=dtype)
    for factor, eps in ((scale, 1e-5), (1 / scale, 0)):
        for view in (x * factor, np.asfortranarray(x * factor)):
            assert_close(
                td.nd.layer_norm(td.asarray(view), gamma, beta, eps),
                layer_norm(x, gamma, beta, 0),
                terms=abs(gamma) + abs(beta),
            )


def test_layer_norm_keeps_rows_apart():
    x, (gamma, beta) = normal(20, 40), normal(2, 40)
    x[3], x[4, 7], x[9, 0] = 5, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_close(
            td.nd.layer_norm(x, gamma, beta), layer_norm(x, gamma, beta), 1e-6, terms=abs(gamma) + abs(beta)
        )


def test_layer_norm_on_any_layout_and_trailing_axes():
    x = normal(4, 6, 35)
    for view in layouts(x):
        for rank in (1, 2, 3):
            gamma, beta = normal(2, *x.shape[-rank:])
            actual = td.nd.layer_norm(td.asarray(view), gamma, beta, eps=0.1)
            assert_close(actual, layer_norm(x, gamma, beta, 0.1), 1e-6, terms=abs(gamma) + abs(beta))
    assert_close(td.nd.layer_norm(x, x[0, 0]), layer_norm(x, x[0, 0], 0), 1e-6, terms=abs(x[0, 0]))


def test_layer_norm_of_float16():
    x, (gamma, beta) = 300 * normal(7, 50, dtype="float16"), normal(2, 50, dtype="float16")
    actual = td.nd.layer_norm(x, gamma, beta).numpy()
    assert actual.dtype == np.float16
    assert_close(actual, layer_norm(x, gamma, beta), 1e-3, terms=abs(gamma) + abs(beta))


def test_layer_norm_infers_and_checks_its_parameters():
    y = td.sym.layer_norm(*map(td.sym.Variable, ("x", "gamma", "beta")))
    assert y.infer_shape(x=(2, 3, 5))[0] == [(2, 3, 5), (5,), (5,)]
    assert y.infer_shape(x=(2, 3, 5), gamma=(3, 5))[0][2] == (3, 5)
    with pytest.raises(ValueError, match=r"expected gamma of shape \(5,\), got \(4,\)"):
        td.nd.layer_norm(normal(2, 5), normal(4), normal(4))
    with pytest.raises(ValueError, match="expected beta of shape"):
        td.nd.layer_norm(normal(2, 5), normal(5), normal(4))
    with pytest.raises(ValueError, match="eps"):
        td.nd.layer_norm(normal(2, 5), normal(5), normal(5), eps=-1)


def test_results_take_their_operands_place():
    def chain(x, gamma):
        return td.sym.log_softmax(td.sym.layer_norm(td.sym.softmax(x * 2), gamma, gamma)) + 1

    x, gamma = normal(300, 100), normal(100)
    inner = layer_norm(scipy.special.softmax(2 * x.astype("f8"), -1), gamma, gamma)
    assert_close_to_scale(run(chain, x, gamma), scipy.special.log_softmax(inner, -1) + 1)
    executor = chain(td.sym.Variable("x"), td.sym.Variable("gamma")).bind({"x": x, "gamma": gamma})
    assert executor.memory.arena_bytes < 1.1 * x.nbytes
