"""Convolution along one axis by Winograd's method."""

import numpy as np
import pytest
from guard_pages import fence_working_memory
from support import assert_close_to_scale, assert_same, normal

import treadle as td

X, W, B = map(td.sym.Variable, "xwb")


def direct(x, w, b, padding, dilation):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), padding])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (w.shape[2] - 1) * dilation + 1, 2)
    return (np.einsum("nclk,ock->nol", windows[..., ::dilation], w) + b[:, None]).astype(np.float32)


def uses_lines(executor):
    steps = executor._planner.bound.program.steps
    return any(step.kernel and step.kernel.key[1] == "convolve_lines" for step in steps)


@pytest.mark.parametrize(
    ("taps", "dilation", "padding", "inner", "outer"),
    [
        (3, 1, (1, 1), 32, 32),
        (4, 2, (0, 9), 48, 80),
        (5, 3, (12, 0), 32, 144),
        (7, 12, (36, 36), 32, 48),
        (11, 5, (0, 0), 64, 32),
    ],
)
def test_any_length_gives_the_direct_sums(taps, dilation, padding, inner, outer, monkeypatch):
    fence_working_memory(monkeypatch, taps != 4)
    w, b = normal(outer, inner, taps), normal(outer)
    symbol = td.sym.conv1d(X, W, B, padding=[padding], dilation=dilation)
    executor = symbol.bind(x=normal(1, inner, 400), w=w, b=b)
    assert uses_lines(executor)
    for batch, length in [(1, 400), (3, 301), (2, 255), (1, 1022), (2, 60)]:
        x = normal(batch, inner, length)
        (y,) = executor.run(x=x)
        assert_close_to_scale(y, direct(x, w, b, padding, dilation))
        assert_same(y, symbol.bind(x=x, w=w, b=b).run()[0])


def test_a_residual_and_an_activation_follow():
    x, w, b = normal(2, 32, 203), normal(32, 32, 7) / 15, normal(32)
    executor = td.sym.tanh(td.sym.conv1d(X, W, B, padding=9, dilation=3) + X * 2).bind(x=x, w=w, b=b)
    assert uses_lines(executor)
    assert_close_to_scale(executor.run()[0], np.tanh(direct(x, w, b, (9, 9), 3) + x * 2), 1e-4)


@pytest.mark.parametrize("taps", [3, 5, 7])
@pytest.mark.parametrize("place", [0, 41, 99])
def test_an_infinity_does_not_spread(taps, place):
    x, w, b = abs(normal(1, 32, 100)), abs(normal(32, 32, taps)), normal(32)
    x[0, 5, place] = np.inf
    (y,) = td.sym.conv1d(X, W, B, padding=2).bind(x=x, w=w, b=b).run()
    assert_same(np.isinf(y), np.isinf(direct(x, w, b, (2, 2), 1)))
    assert not np.isnan(y).any()
