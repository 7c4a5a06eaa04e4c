"""A rewrite may change rounding, but no infinity, NaN or zero. NumPy runs each formula as it is written."""

import numpy as np
import pytest
import scipy.special
from onnx_cases import model_of, node
from support import assert_same, normal, run

import treadle as td

X, W = normal(5, 8), normal(8, 8)
ROWS = {"axis": -1, "keepdims": True}


def assert_as_written(actual, formula, *arrays):
    with np.errstate(all="ignore"):
        expected = formula(*arrays)
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=0, strict=True)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w: (x @ w) * -np.inf,
        lambda x, w: (x @ w + 1) * np.float32([np.inf, 1, 0, 2, 1, 1, 1, 1]),
        lambda x, w: ((x * 1e30) @ w) * 1e30,
        lambda x, w: ((x * 1e36) @ w) * 1000,
        lambda x, w: ((x * 1e30) @ (w * 1e-20)) * 1e-30,
        lambda x, w: ((x * 1e-30) @ (w * 1e20)) * 1e30,
        lambda x, w: 1 / ((x @ w) * 0.0),
    ],
)
def test_an_extreme_constant_scale_stays_out_of_the_weights(formula):
    executor = formula(*map(td.sym.Variable, "xw")).bind(x=X, w=W)
    assert_as_written(executor.run(x=X)[0], formula, X, W)


def test_an_ordinary_scale_still_costs_no_step():
    x, w, r = map(td.sym.Variable, "xwr")
    executor = ((x @ w) * 0.125 + r).bind(x=X, w=W, r=X)
    assert len(executor._planner.bound.program.steps) == 1
    assert_as_written(executor.run()[0], lambda: (X @ W) * 0.125 + X)


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, x: f.exp(x) / f.exp(x).sum(**ROWS),
        lambda f, x: x - f.log(f.exp(x).sum(**ROWS)),
        lambda f, x: f.exp(x - getattr(f, "logsumexp", scipy.special.logsumexp)(x, **ROWS)),
        lambda f, x: f.exp(x - x.max(**ROWS)) / f.exp(x - x.max(**ROWS)).sum(**ROWS),
    ],
)
def test_a_recognised_softmax_treats_infinities_as_its_spelling_does(formula):
    x = np.float32([[1, np.inf, -np.inf], [1, 2, -np.inf], [np.nan, np.inf, 0], [-np.inf] * 3, [1, 2, 3]])
    executor = formula(td.sym, td.sym.Variable("x")).bind(x=x)
    assert [each.attrs["by"] for each in executor.symbol.nodes] == ["softmax"]
    assert_as_written(executor.run()[0], formula, np, x)


def test_uneven_bins_keep_an_infinity():
    x = np.float32([1, np.inf, 3, 4, -np.inf]).reshape(1, 1, 1, 5)
    expected = np.float32([np.inf, np.inf, -np.inf]).reshape(1, 1, 1, 3)
    assert_same(run(lambda v: td.sym.adaptive_avg_pool2d(v, (1, 3)), x), expected)


@pytest.mark.parametrize("backend", ["cpu", "none"])
def test_onnxs_layer_norm_idiom_broadcasts_a_last_size_of_one(backend):
    nodes = [
        node("ReduceMean", ["x"], ["mean"], axes=[-1]),
        node("Sub", ["x", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squares"]),
        node("ReduceMean", ["squares"], ["variance"], axes=[-1]),
        node("Add", ["variance", "eps"], ["padded"]),
        node("Sqrt", ["padded"], ["spread"]),
        node("Div", ["centred", "spread"], ["unit"]),
        node("Mul", ["unit", "gamma"], ["scaled"]),
        node("Add", ["scaled", "beta"], ["y"]),
    ]
    gamma, beta = normal(8), normal(8, seed=1)
    stored = {"gamma": gamma, "beta": beta, "two": np.float32(2), "eps": np.float32(0.1)}
    model = td.onnx_backend.prepare(model_of(nodes, {"x": X}, stored=stored, symbolic=True, opset=13)).model
    assert [each.op for each in model.bind({"x": X.shape}, "none").symbol.nodes] == ["layer_norm"]
    for x in (X, X[:, :1], np.float32([[np.inf], [3]])):
        (result,) = model.bind({"x": x.shape}, backend).run(x=x)
        assert_as_written(
            result, lambda x: (x - x.mean(**ROWS)) / np.sqrt(x.var(**ROWS) + 0.1) * gamma + beta, x
        )


def test_onnxs_gelu_idiom_keeps_the_precision_of_float64():
    nodes = [
        node("Div", ["x", "root"], ["scaled"]),
        node("Erf", ["scaled"], ["curve"]),
        node("Add", ["curve", "one"], ["gate"]),
        node("Mul", ["x", "gate"], ["gated"]),
        node("Mul", ["gated", "half"], ["y"]),
    ]
    x, root = np.linspace(0.5, 2, 4), float(np.float32(2**0.5))
    model = model_of(nodes, {"x": x}, stored={"root": root, "one": 1.0, "half": 0.5})
    (result,) = td.onnx_backend.run_model(model, [x])
    np.testing.assert_allclose(result, x * (scipy.special.erf(x / root) + 1) / 2, rtol=1e-13)


def test_nodes_merge_only_if_their_numbers_are_the_same_in_every_way():
    def formulas(f, x, k):
        pads = [f.pad(x, 1, constant_values=value) for value in (0.0, -0.0, np.nan)]
        return [*(1 / padded for padded in pads), k + 1, k + 1.0, k + True, k * np.int8(1), k * np.uint8(1)]

    x, k = np.float32([2]), np.int8([127])
    with np.errstate(all="ignore"):
        expected = formulas(np, x, k)
    for actual, wanted in zip(run(lambda *v: formulas(td.sym, *v), x, k), expected, strict=True):
        assert_same(actual, wanted)


SCALED = {
    "matmul": lambda f, x, w, s: (x @ w + 1e-40) * s,
    "twice": lambda f, x, w, s: (x @ w) * 0.5 * s,
    "linear": lambda f, x, w, s: (x @ w.T if f is np else f.linear(x, w)) * s,
    "batch norm": lambda f, x, w, s: (
        (x @ w) * s if f is np else f.batch_norm(x @ w, s, *np.float32([[0], [0], [1]]).repeat(8, 1), 0.0)
    ),
}


@pytest.mark.parametrize("name", SCALED)
def test_a_folded_parameter_may_change_to_any_value_and_back(name):
    executor = SCALED[name](td.sym, *map(td.sym.Variable, "xws")).bind(x=X, w=W, s=normal(8))
    assert len(executor._planner.bound.program.steps) == 1
    cases = [
        (1, 1, 2),
        (1, 1, np.inf),
        (1e30, 1e-20, 1e-30),
        (1e-30, 1e37, 1e3),
        (1e30, 1, 1e30),
        (1, 1, 0.5),
    ]
    for for_x, for_w, for_s in cases:
        x, w, s = X * for_x, W * for_w, np.float32([1, 1, for_s, -for_s, 1, 1, 1, 1])
        executor.copy_params_from(w=w, s=s)
        for result in (executor.run(x=x)[0], executor.forward(x=x)[0].numpy()):
            assert_as_written(result, SCALED[name], np, x, w, s)


def test_one_negligible_weight_does_not_stop_a_fold():
    x, w, s = map(td.sym.Variable, "xws")
    weight = W.copy()
    weight[0, 0] = 1e-44
    executor = ((x @ w) * s).bind(x=X, w=weight, s=normal(8) / 8)
    assert_as_written(executor.run()[0], lambda: X @ weight * (normal(8) / 8))
    assert executor._planner.bound._derived.fill(td.engine.get(), [None] * 9) == frozenset()


def test_falling_back_draws_the_same_numbers_and_training_needs_no_fallback():
    x, w, s = map(td.sym.Variable, "xws")
    symbol, draws = td.sym.Group([(x @ w) * s, td.sym.uniform(size=3)]), []
    for scale in (1, np.inf):
        arrays = {"x": X, "w": W, "s": np.full(8, scale, np.float32)}
        td.random.seed(0)
        executor = symbol.bind(arrays)
        draws.append([executor.run()[1], executor.run()[1]])
        trained = symbol[0].bind(arrays, grad_req={"x": "write"}).forward(is_train=True)[0].numpy()
        assert_as_written(trained, lambda x, w, s: x @ w * s, *arrays.values())
    assert_same(*map(np.array, draws))


@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_winograds_method_does_not_spread_what_is_not_finite(special):
    x, w = abs(normal(1, 32, 16, 16)), abs(normal(32, 32, 3, 3)) / 9
    executor = td.sym.relu(td.sym.conv2d(*map(td.sym.Variable, "xw"), padding=1)).bind(x=x, w=w)
    assert any(
        step.kernel and step.function for step in executor._planner.bound.program.steps
    )  # it is checked

    def direct(x):
        padded = np.pad(x.astype(float), [(0, 0), (0, 0), (1, 1), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows, w).astype(np.float32)

    (before,) = executor.run()
    for row, column in [(0, 0), (3, 4), (6, 5), (15, 8)]:
        image = x.copy()
        image[0, 7, row, column] = special
        assert_as_written(executor.run(x=image)[0], direct, image)
    assert_same(executor.run()[0], before)
