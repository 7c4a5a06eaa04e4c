"""rotary: its values, judged as a product of complex numbers, its checks and its sizes."""

import numpy as np
import pytest
from guard_pages import fenced_copy
from support import assert_close, assert_same, normal, run

import treadle as td
from treadle import sym


def expected(x, cos, sin, interleaved=False):
    count, y = cos.shape[-1], x.astype(np.float64)
    first = 2 * np.arange(count) if interleaved else np.arange(count)
    second = first + (1 if interleaved else count)
    turned = (y[..., first] + 1j * y[..., second]) * (cos + 1j * sin.astype(np.float64))
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


def stored_sample_rotary():
    x, cos, sin = map(sym.Variable, ("x", "cos", "sin"))
    cases = [sym.rotary(x, cos, sin), sym.rotary(x, cos, sin, True), sym.rotary(x[..., :2], cos, sin)]
    return sym.Group(cases), {"x": normal(2, 3, 5), "cos": normal(3, 2), "sin": normal(3, 2, seed=1)}


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-7), ("float64", 1e-15), ("float16", 1e-3)])
def test_values_stay_inside_their_arrays(interleaved, dtype, tolerance):
    for features, pairs in [(2, 1), (7, 3), (64, 32), (80, 10), (74, 37), (5, 0)]:
        x, (cos, sin) = normal(2, 3, 5, features, dtype=dtype), normal(2, 2, 1, 5, pairs, dtype=dtype)
        arrays = map(fenced_copy, (x, cos, sin))
        actual = run(lambda *operands: sym.rotary(*operands, interleaved), *arrays)
        assert actual.dtype == dtype
        assert_close(actual, expected(x, cos, sin, interleaved), tolerance, terms=4)
        assert_same(run(lambda: sym.rotary(sym.constant(x), cos, sin, interleaved)), actual)  # noqa: B023


@pytest.mark.parametrize("features", [2, 22, 64])
def test_an_entry_for_each_feature(features):
    x, cos, sin = map(fenced_copy, normal(3, 5, features))
    halves = np.concatenate([-x[:, features // 2 :], x[:, : features // 2]], -1)
    neighbours = np.stack([-x[:, 1::2], x[:, ::2]], -1).reshape(x.shape)
    assert_same(run(sym.rotary, x, cos, sin), x * cos + halves * sin)
    assert_same(run(lambda *operands: sym.rotary(*operands, True), x, cos, sin), x * cos + neighbours * sin)


def test_any_layout_and_many_tiles():
    x, (cos, sin) = normal(3, 70, 5, 16), normal(2, 70, 1, 8)
    for view in (x, np.asfortranarray(x), x.swapaxes(1, 2).copy().swapaxes(1, 2), x[::-1].copy()[::-1]):
        actual = td.nd.rotary(td.asarray(view), td.asarray(np.asfortranarray(cos)), sin)
        assert_close(actual, expected(x, cos, sin), 3e-7, terms=4)
    assert_close(td.nd.rotary(x[0, 0, 0], cos[0, 0], sin[0, 0]), expected(x, cos, sin)[0, 0, 0], terms=4)


@pytest.mark.parametrize(
    ("x", "cos", "sin", "message"),
    [
        ((3, 8), (3, 5), (3, 5), "at most 4 pairs"),
        ((3, 7), (3, 7), (3, 7), "even number"),
        ((3, 8), (3, 4), (3, 2), "one last size"),
        ((3, 8), (2, 4), (3, 4), "cos to broadcast"),
        ((1, 8), (1, 4), (3, 4), "sin to broadcast"),
        ((8,), (), (), "cos to broadcast"),
    ],
)
def test_refusals(x, cos, sin, message):
    with pytest.raises(ValueError, match=message):
        td.nd.rotary(normal(*x), normal(*cos), normal(*sin))


def test_one_lowering_serves_many_lengths():
    x, cos, sin = map(sym.Variable, ("x", "cos", "sin"))
    model = td.Model(sym.rotary(x.swapaxes(0, 1), cos, sin), {})
    for length in (5, 6, 7, 40, 300):
        x, (cos, sin) = normal(length, 3, 16), normal(2, length, 8)
        assert_close(model.run(x=x, cos=cos, sin=sin)[0], expected(x.swapaxes(0, 1), cos, sin), terms=4)
    assert model.statistics().lowerings <= 2
