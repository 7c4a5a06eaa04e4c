"""rms_norm: its values on any layout, its range, its checks and its sizes."""

import numpy as np
import pytest
from guard_pages import fenced_copy
from support import assert_close, normal, run

import treadle as td
from treadle import sym


def expected(x, gamma=1, axis=-1, eps=1e-5):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + eps) * gamma


def stored_sample_rms_norm():
    x, gamma = sym.Variable("x"), sym.Variable("gamma")
    cases = [sym.rms_norm(x, gamma), sym.rms_norm(x, axis=(0, 1), eps=0.5)]
    return sym.Group(cases), {"x": normal(2, 3, 4), "gamma": normal(4)}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-7), ("float64", 1e-15)])
def test_rows_of_any_length_stay_inside_their_arrays(dtype, tolerance):
    for length in (1, 3, 8, 17, 64, 100, 577):
        x, gamma = (fenced_copy(normal(*shape, dtype=dtype)) for shape in [(11, length), (length,)])
        assert_close(run(sym.rms_norm, x, gamma), expected(x, gamma), tolerance)
        assert_close(run(sym.rms_norm, x), expected(x), tolerance)


@pytest.mark.parametrize(
    ("axis", "lined_up"), [(-1, (1, 1, 35)), (1, (1, 6, 1)), ((2, 0), (4, 1, 35)), (None, (4, 6, 35))]
)
def test_any_axes_and_layout(axis, lined_up):
    x, gamma = normal(4, 6, 35), normal(*lined_up)
    wanted = expected(x, gamma, axis, 0.1)
    for view in (x, np.asfortranarray(x)):
        assert_close(td.nd.rms_norm(td.asarray(view), gamma.squeeze(), axis, 0.1), wanted, 3e-7)
    assert_close(run(lambda: sym.rms_norm(sym.constant(x), gamma.squeeze(), axis, 0.1)), wanted, 3e-7)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 2.0**100), ("float64", 2.0**700)])
def test_squares_may_leave_the_range(dtype, scale):
    x = normal(5, 40, dtype=dtype)
    for factor, eps in ((scale, 1e-5), (1 / scale, 0)):
        assert_close(td.nd.rms_norm(x * factor, eps=eps), expected(x, eps=0))
        assert_close(run(lambda: sym.rms_norm(sym.constant(x * factor), eps=eps)), expected(x, eps=0))  # noqa: B023


def test_rows_are_kept_apart():
    x = normal(20, 40)
    x[3], x[4, 7], x[9, 0] = 0, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_close(td.nd.rms_norm(x), expected(x), 3e-7)


def test_float16_is_rounded_once():
    x, gamma = 300 * normal(7, 50, dtype="float16"), normal(50, dtype="float16")
    actual = td.nd.rms_norm(x, gamma).numpy()
    assert actual.dtype == np.float16
    assert_close(actual, expected(x, gamma), 5e-4, terms=1e-3)


def test_gamma_is_inferred_and_checked():
    y = sym.rms_norm(sym.Variable("x"), sym.Variable("gamma"), axis=(1, 2))
    assert y.infer_shape(x=(2, 3, 5))[0] == [(2, 3, 5), (3, 5)]
    with pytest.raises(ValueError, match=r"expected gamma of shape \(5,\), got \(4,\)"):
        td.nd.rms_norm(normal(2, 5), normal(4))
    with pytest.raises(ValueError, match="eps"):
        td.nd.rms_norm(normal(2, 5), eps=-1)
    with pytest.raises(TypeError, match="float"):
        td.nd.rms_norm(np.arange(3))


@pytest.mark.parametrize("axis", [-1, 0])
def test_one_lowering_serves_many_sizes(axis):
    model = td.Model(sym.rms_norm(sym.Variable("x"), axis=axis), {})
    for rows in range(20, 30):
        x = normal(rows, rows + 13)
        assert_close(model.run(x=x)[0], expected(x, axis=axis), 3e-7)
    assert model.statistics().lowerings <= 2
