"""Weights that are packed ahead of the run: by the kernel or by NumPy, with or without a scale."""

import tracemalloc

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle.lowering import buffers
from treadle.lowering.products import panels
from treadle.sym import Variable

LAYOUTS = {
    "dense": fenced_copy,
    "channels last": lambda w: np.moveaxis(np.moveaxis(w, 1, -1).copy(), -1, 1),
    "reversed": lambda w: w[::-1].copy()[::-1],
    "every other filter": lambda w: np.repeat(w, 2, 0)[::2],
    "unaligned": lambda w: np.frombuffer(bytearray(b"." + w.tobytes()), w.dtype, offset=1).reshape(w.shape),
}


def scaled_convolution(x, weight, factor, stride=2):
    """Return the result by a model, and by NumPy in float64."""
    y = td.sym.conv2d(Variable("x"), Variable("w"), stride=stride) * Variable("factor")
    (found,) = td.Model(y, w=td.asarray(weight), factor=factor[:, None, None]).run(x)
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    expected = np.einsum("ncyxij,ocij->noyx", windows.astype("f8"), weight.astype("f8"), optimize=True)
    return found, expected * factor[:, None, None]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(64, 16, 1, 1), (200, 37, 1, 1), (130, 19, 3, 3), (129, 3, 7, 5)])
def test_the_kernel_packs_as_numpy_does(monkeypatch, shape, layout):
    x, weight, factor = normal(2, shape[1], 9, 8), LAYOUTS[layout](normal(*shape)), normal(shape[0])
    fence_working_memory(monkeypatch, at_end=True)
    monkeypatch.setattr(buffers, "_PART", 2**14)
    monkeypatch.setattr(panels, "_LEAST", 0)
    found, expected = scaled_convolution(x, weight, factor)
    assert_close_to_scale(found, expected)
    monkeypatch.setattr(panels, "_LEAST", 2**40)
    assert_same(scaled_convolution(x, weight, factor)[0], found)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_filters_that_are_scaled_as_they_are_transformed_equal_scaled_ones(monkeypatch, layout):
    x, weight, factor = normal(1, 32, 18, 18), LAYOUTS[layout](normal(144, 32, 3, 3)), normal(144)
    fence_working_memory(monkeypatch, at_end=True)
    monkeypatch.setattr(buffers, "_PART", 2**14)
    found, expected = scaled_convolution(x, weight, factor, stride=1)
    assert_close_to_scale(found, expected, 1e-4)
    beforehand = weight * factor[:, None, None, None]
    assert_same(scaled_convolution(x, beforehand, np.ones_like(factor), stride=1)[0], found)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_linear_layer_follows_its_weight(rows):
    x, weight = normal(rows, 131), normal(203, 131)
    model = td.Model(td.sym.linear(Variable("x"), Variable("w")), w=weight)
    assert_close_to_scale(model.run(x)[0], x.astype("f8") @ weight.T)
    model.params["w"][...] = weight[::-1]
    assert_close_to_scale(model.run(x)[0], x.astype("f8") @ weight[::-1].T)


@pytest.mark.parametrize("stride", [1, 2], ids=["Winograd", "direct"])
@pytest.mark.parametrize("channel", [3, 143], ids=["in a whole panel", "in the last"])
@pytest.mark.parametrize(
    ("size", "scale", "pixel"), [(1e36, 1e3, 1e-30), (1e-30, 1e-14, 1e30)], ids=["overflow", "underflow"]
)
def test_a_scale_that_takes_weights_out_of_range_stays_outside(size, scale, pixel, channel, stride):
    x, weight, factor = normal(1, 32, 18, 18) * np.float32(pixel), normal(144, 32, 3, 3), normal(144)
    weight[channel] *= size
    factor[channel] = scale
    found, expected = scaled_convolution(x, weight, factor, stride)
    for number in (channel - 1, channel):
        assert_close_to_scale(found[:, number], expected[:, number], 1e-4)


def test_packing_makes_no_copy_of_a_scaled_weight():
    x, weight, factor = normal(1, 512, 3, 3), normal(512, 512, 3, 3), normal(512, 1, 1)
    y = td.sym.conv2d(Variable("x"), Variable("w"), stride=2, padding=1) * Variable("factor")
    td.Model(y, w=weight, factor=factor).run(x)  # which compiles
    model = td.Model(y, w=weight, factor=factor)
    tracemalloc.start()
    try:
        model.run(x)
        assert weight.nbytes < tracemalloc.get_traced_memory()[1] < 1.5 * weight.nbytes
    finally:
        tracemalloc.stop()
