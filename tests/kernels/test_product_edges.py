"""Tiles that an edge cuts, and operands that a run packs: against NumPy, on every shape of tile."""

import numpy as np
import pytest
from support import assert_close, normal

import treadle as td
from treadle.lowering.products import matmul, winograd

pytestmark = pytest.mark.usefixtures("either_width")
x, w, bias, residual = map(td.sym.Variable, ["x", "w", "bias", "residual"])


def streamed_or_not(symbol, **arrays):
    results = []
    for streams in 0, 1:
        with pytest.MonkeyPatch.context() as patch:
            for module in matmul, winograd:
                patch.setattr(module, "is_streamed", lambda nbytes, streams=streams: streams)
            results.append(symbol.bind(arrays).run(arrays)[0])
    np.testing.assert_array_equal(*results)
    return results[0]


@pytest.mark.parametrize("columns", [3, 16, 23, 40, 77])
def test_every_remainder_of_rows_has_its_bias_residual_and_bounds(columns):
    b, shift = normal(1300, columns, seed=1), normal(columns, seed=2)
    symbol, executor = td.sym.clip(x @ w + bias + residual, -9, 11), None
    for rows in range(9, 27):
        given = {"x": normal(rows, 1300), "residual": normal(rows, columns, seed=3)}
        executor = executor or symbol.bind({**given, "w": b, "bias": shift})
        expected = given["x"].astype("f8") @ b + shift + given["residual"]
        np.testing.assert_allclose(executor.run(given)[0], expected.clip(-9, 11), atol=5e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("depth", "columns"), [(5, 70), (131, 1100), (777, 37)])
def test_packing_past_the_caches_changes_nothing(depth, columns, order, dtype):
    a = np.asarray(normal(99, depth, dtype=dtype), order=order)
    b = np.asarray(normal(depth, columns, seed=1, dtype=dtype), order=order)
    assert_close(streamed_or_not(x @ w, x=a, w=b), a.astype("f8") @ b, terms=abs(a) @ abs(b))


def test_filters_that_go_past_the_caches_change_nothing():
    image, filters = normal(3, 80, 21, 18), normal(48, 80, 3, 3, seed=1)
    windows = np.lib.stride_tricks.sliding_window_view(image.astype("f8"), (3, 3), (2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, filters, optimize=True)
    np.testing.assert_allclose(streamed_or_not(td.sym.conv2d(x, w), x=image, w=filters), expected, atol=1e-3)
