"""The gradients of layer_norm and rms_norm, against derivatives of NumPy's formulas by a complex step."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle.sym import Variable

EPS = 1e-3


def in_numpy(centres, x, gamma, beta):
    axes = tuple(range(-gamma.ndim, 0))
    x = x - x.mean(axes, keepdims=True) if centres else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + EPS) * gamma + beta


def bound(centres, shape, arrays):
    x, gamma, beta = Variable("x", shape), Variable("gamma"), Variable("beta")
    axes = tuple(range(-arrays["gamma"].ndim, 0))
    y = td.sym.layer_norm(x, gamma, beta, EPS) if centres else td.sym.rms_norm(x, gamma, axes, EPS) + beta
    return y.bind(arrays, grad_req="write")


def gradients(executor, head, **fed):
    executor.forward(fed, is_train=True)
    executor.backward([head])
    return {name: array.numpy() for name, array in executor.grad_dict.items()}


@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize(
    ("shape", "rank", "dtype", "offset", "tolerance"),
    [
        ((37,), 1, "float32", 0, 1e-6),
        ((5, 3, 37), 1, "float32", 1000, 1e-6),
        ((1100, 9), 1, "float32", 0, 1e-6),
        ((3, 70, 41), 2, "float32", 0, 1e-6),
        ((19, 64), 1, "float64", 3, 1e-14),
        ((19, 33), 1, "float16", 0, 2e-3),
    ],
)
def test_each_gradient_gives_the_derivative_in_any_direction(
    monkeypatch, centres, shape, rank, dtype, offset, tolerance
):
    fence_working_memory(monkeypatch, at_end=True)
    shapes = {"x": shape, "gamma": shape[-rank:], "beta": shape[-rank:]}
    arrays = {name: normal(*each, dtype=dtype, seed=len(name)) for name, each in shapes.items()}
    arrays["x"] += offset
    head, exact = normal(*shape, dtype=dtype, seed=7), {n: x.astype(complex) for n, x in arrays.items()}
    found = gradients(bound(centres, shape, {n: fenced_copy(x) for n, x in arrays.items()}), head)
    for name, gradient in found.items():
        for seed in range(10, 14):
            step = normal(*shapes[name], dtype="float64", seed=seed)
            moved = in_numpy(centres, **{**exact, name: exact[name] + 1e-30j * step})
            error = (gradient * step).sum() - (moved.imag * head).sum() * 1e30
            assert abs(error) <= 4 * tolerance * np.linalg.norm(gradient.astype("f8")), name


@pytest.mark.parametrize("centres", [True, False])
def test_one_plan_serves_any_number_of_rows_with_the_bits_of_a_fresh_one(centres):
    weights = {"gamma": normal(24, seed=1), "beta": normal(24, seed=2)}
    executor = bound(centres, ("rows", 24), {"x": normal(40, 24), **weights})
    for rows in 40, 1025, 17, 16, 2, 1, 0, 300:
        x, head = normal(rows, 24, seed=3), normal(rows, 24, seed=4)
        fresh = gradients(bound(centres, x.shape, {"x": x, **weights}), head)
        for name, gradient in gradients(executor, head, x=x).items():
            assert_same(gradient, fresh[name])
        assert_close_to_scale(fresh["beta"] + 1, head.sum(0) + 1)
    assert executor.statistics().lowerings <= 7
