"""Training 3x3 convolutions by Winograd's method."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close_to_scale, assert_same, normal

import treadle as td


def windows(x, padding):
    return np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), *padding]), (3, 3), (2, 3))


def trained(executor, x):
    (y,) = executor.forward(x=td.asarray(x), is_train=True)
    executor.backward(head := normal(*y.shape, seed=1))
    return y.numpy(), head, executor.grad_dict["w"].numpy()


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("inner", "outer", "padding"),
    [(16, 32, ((1, 1), (1, 1))), (80, 144, ((0, 3), (2, 0))), (24, 40, ((0, 0),) * 2)],
)
def test_results_and_gradients_at_changing_sizes(monkeypatch, at_end, inner, outer, padding):
    fence_working_memory(monkeypatch, at_end)
    w, image = normal(outer, inner, 3, 3), td.sym.Variable("x", ("batch", inner, "height", "width"))
    symbol = td.sym.conv2d(image, td.sym.Variable("w"), padding=padding)
    arrays = {"x": normal(3, inner, 14, 15), "w": td.asarray(fenced_copy(w, at_end))}
    executor = symbol.bind(arrays, grad_req={"w": "write"})
    kernels = {step.kernel.key[1] for step in executor._planner.bound_training.program.steps}
    assert "filter_gradient" in kernels or inner % 16
    for batch, height, width in [(1, 10, 11), (2, 3, 3), (5, 41, 38 if inner == 16 else 6)]:
        x = fenced_copy(normal(batch, height, width, inner), at_end).transpose(0, 3, 1, 2)
        y, head, gradient = trained(executor, x)
        seen = windows(x.astype(float), padding)
        assert_close_to_scale(y, np.einsum("nchwij,ocij->nohw", seen, w, optimize=True), 2e-5)
        assert_close_to_scale(gradient, np.einsum("nchwij,nohw->ocij", seen, head, optimize=True), 2e-5)
    plain = td.sym.conv2d(*map(td.sym.Variable, "xw"), padding=padding)
    assert_same(trained(plain.bind(x=td.asarray(x), w=w, grad_req={"w": "write"}), x)[2], gradient)
