"""Normalisation and resampling layers, against their definitions written as loops."""

import math

import numpy as np
import pytest
from scipy import ndimage
from support import assert_close, normal, run

import treadle as td


@pytest.mark.parametrize(("size", "beta"), [(3, 0.75), (4, 0.6), (1, 0.75)])
def test_lrn(size, beta):
    x = normal(2, 5, 3)
    windows = [x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] for c in range(5)]
    squares = np.stack([np.square(window).sum(1) for window in windows], 1)
    assert_close(run(lambda v: td.sym.lrn(v, size, 0.8, beta, 2), x), x / (2 + 0.8 / size * squares) ** beta)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_instance_norm(dtype, tolerance):
    x, gamma, beta = normal(2, 3, 4, 5, dtype=dtype), normal(3, dtype=dtype), normal(3, dtype=dtype, seed=1)
    expected = np.empty(x.shape)
    for item, channel in np.ndindex(2, 3):
        image = x[item, channel].astype(float)
        expected[item, channel] = (image - image.mean()) / np.sqrt(image.var() + 0.1) * gamma[channel] + beta[
            channel
        ]
    result = td.nd.instance_norm(x, gamma, beta, 0.1).numpy()
    assert result.dtype == dtype
    assert_close(result, expected, tolerance, terms=(abs(gamma) + abs(beta))[:, None, None])


def test_instance_norm_infers_its_parameters():
    y = td.sym.instance_norm(*map(td.sym.Variable, ("x", "gamma", "beta")))
    assert y.infer_shape(x=(2, 3, 4))[:2] == ([(2, 3, 4), (3,), (3,)], [(2, 3, 4)])


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(7, 3), (4, 5), (4, 11)])
def test_resize_bilinear(size, align_corners):
    x = normal(1, 2, 4, 5)
    zoom = (1, 1, size[0] / 4, size[1] / 5)
    expected = ndimage.zoom(x, zoom, order=1, mode="nearest", grid_mode=not align_corners)
    assert_close(
        td.nd.resize_bilinear(x, size, align_corners),
        expected,
        terms=ndimage.zoom(abs(x), zoom, order=1, mode="nearest", grid_mode=not align_corners),
    )


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (4, 2), (7, 6)])
def test_adaptive_avg_pool2d(size):
    x, expected = normal(1, 2, 6, 5), np.empty((1, 2, *size))
    for i, j in np.ndindex(size):
        rows = slice(i * 6 // size[0], math.ceil((i + 1) * 6 / size[0]))
        columns = slice(j * 5 // size[1], math.ceil((j + 1) * 5 / size[1]))
        expected[:, :, i, j] = x[:, :, rows, columns].mean((2, 3))
    assert_close(run(lambda v: td.sym.adaptive_avg_pool2d(v, size), x), expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: td.nd.lrn(x, 0), "at least 1"),
        (lambda x: td.nd.lrn(x, 10**6), "at most 1023"),
        (lambda x: td.nd.lrn(x.astype(int), 3), "float"),
        (lambda x: td.nd.instance_norm(x, normal(3), normal(2)), "gamma"),
        (lambda x: td.nd.resize_bilinear(x[0], 3), "4 dimensions"),
        (lambda x: td.nd.resize_bilinear(x, (2, 2**40)), "at most"),
        (lambda x: td.nd.adaptive_avg_pool2d(x, (1, 2, 3)), "two sizes"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call(normal(1, 2, 3, 3))
