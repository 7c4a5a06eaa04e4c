"""Softmax, layer norm and GELU written out: the spellings that match, and the near misses that must not.

Each formula takes `f`, the module of functions, so that NumPy in float64 can judge the result.
"""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
from support import assert_close, assert_close_to_scale, normal, run

import treadle as td
from treadle.graph.patterns import Match
from treadle.subgraph.cpu import layers as _patterns

NUMPY = SimpleNamespace(
    **vars(np),
    erf=scipy.special.erf,
    logsumexp=scipy.special.logsumexp,
    var_mean=lambda x, **attrs: (x.var(**attrs), x.mean(**attrs)),
)
RECOGNISED = {"softmax", "log_softmax", "layer_norm", "gelu"}
VIEWS = ("reshape", "broadcast_to")
ROWS = {"axis": -1, "keepdims": True}
ROOT2, SLOPE, BEND = math.sqrt(2), math.sqrt(2 / math.pi), 0.044715


def running_ops(graph):
    """The ops that run, with each region opened up."""
    for node in graph.nodes:
        if node.subgraph is None:
            yield node.op
        else:
            runner = node.attrs["runner"]
            yield from running_ops(runner if isinstance(runner, td.Symbol) else node.subgraph)


def listed(result):
    return result if isinstance(result, list) else [result]


def check(formula, dtype="float32", tolerance=1e-5):
    """Hold `formula(f, x, g, b)` to NumPy, and return the executor's graph. x is a cube: any axis fits."""
    arrays = {"x": normal(6, 6, 6), "g": normal(6), "b": normal(6, seed=1)}
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    symbol = td.sym.Group(listed(formula(td.sym, *map(td.sym.Variable, arrays))))
    # Only the patterns, so that no loop is compiled for each formula.
    backend = [_patterns.RecogniseSoftmax(), _patterns.RecogniseLayerNorm(), _patterns.RecogniseGelu()]
    executor = symbol.bind({name: arrays[name] for name in symbol.list_arguments()}, backend=backend)
    with np.errstate(all="ignore"):
        expected = listed(formula(NUMPY, *[array.astype(np.float64) for array in arrays.values()]))
    for actual, wanted in zip(executor.run(), expected, strict=True):
        assert_close(actual, wanted, tolerance)
    return executor.symbol


def shifted(x):
    return x - x.max(**ROWS)


def shares(e, **axes):
    return e / e.sum(**(axes or ROWS))


def centred(x):
    return x - x.mean(**ROWS)


def normalised(f, x, variance=None):
    return centred(x) / f.sqrt((x.var(**ROWS) if variance is None else variance) + 1e-3)


def as_tensorflow(f, x, g, b):
    inverse = f.reciprocal(f.sqrt((centred(x) * centred(x)).mean(**ROWS) + 1e-3)) * g
    return x * inverse + (b - x.mean(**ROWS) * inverse)


def from_var_mean(f, x, g, b):
    variance, mean = f.var_mean(x, **ROWS)
    return (x - mean) * (variance + 1e-3) ** -0.5 * g + b


def over(f, x, **axes):
    return (x - x.mean(**axes)) / f.sqrt(x.var(**axes) + 1e-3)


def gelu(f, x, half=0.5, root=ROOT2):
    return half * x * (1 + f.erf(x / root))


def gelu_tanh(f, x, bend=BEND, power=3):
    return 0.5 * x * (1 + f.tanh(SLOPE * (x + bend * x**power)))


SPELLINGS = {
    "softmax": [
        lambda f, x, g, b: shares(f.exp(shifted(x))),
        lambda f, x, g, b: shares(f.exp(x)),
        lambda f, x, g, b: f.exp(shifted(x)) / f.exp(shifted(x)).sum(axis=2, keepdims=True),
        lambda f, x, g, b: (1 / f.exp(x).sum(**ROWS)) * f.exp(x),
        lambda f, x, g, b: f.exp(x) * f.reciprocal(f.exp(x).sum(**ROWS)),
        lambda f, x, g, b: f.exp(x) / f.exp(x).sum(axis=1)[:, None],
        lambda f, x, g, b: shares(f.exp(x - f.expand_dims(x.max(axis=-1), -1))),
        lambda f, x, g, b: f.exp(x) / f.exp(x).sum(axis=-1).reshape(6, 6, 1),
        lambda f, x, g, b: shares(f.exp(x - x.max(axis=0)), axis=0),
        lambda f, x, g, b: shares(f.exp(x - x.max()), axis=None),
        lambda f, x, g, b: shares(f.exp(x - x.max(axis=(2, 0), keepdims=True)), axis=(0, 2), keepdims=True),
        lambda f, x, g, b: f.exp(x - f.logsumexp(x, **ROWS)),
    ],
    "log_softmax": [
        lambda f, x, g, b: shifted(x) - f.log(f.exp(shifted(x)).sum(**ROWS)),
        lambda f, x, g, b: x - f.log(f.exp(x).sum(**ROWS)),
        lambda f, x, g, b: x - f.logsumexp(x, **ROWS),
        lambda f, x, g, b: shifted(x) - f.logsumexp(shifted(x), **ROWS),
        lambda f, x, g, b: x - (f.log(f.exp(shifted(x)).sum(**ROWS)) + x.max(**ROWS)),
    ],
    "layer_norm": [
        lambda f, x, g, b: normalised(f, x) * g + b,
        lambda f, x, g, b: b + g * normalised(f, x, (centred(x) ** 2).mean(**ROWS)),
        lambda f, x, g, b: normalised(f, x, f.power(centred(x), 2.0).mean(**ROWS)) * g,
        lambda f, x, g, b: normalised(f, x, f.square(centred(x)).sum(**ROWS) / 6) + b,
        lambda f, x, g, b: normalised(f, x, centred(x).var(**ROWS)),
        lambda f, x, g, b: normalised(f, x, x.std(**ROWS) ** 2),
        lambda f, x, g, b: normalised(f, x, (x * x).mean(**ROWS) - x.mean(**ROWS) ** 2),
        lambda f, x, g, b: normalised(f, x, f.maximum(0, (x**2).mean(**ROWS) - x.mean(**ROWS) ** 2)),
        lambda f, x, g, b: g * centred(x) / f.sqrt(1e-3 + x.var(**ROWS)) + b,
        lambda f, x, g, b: centred(x) * (g * (1 / (x.var(**ROWS) + 1e-3) ** 0.5)) + b,
        lambda f, x, g, b: centred(x) / x.std(**ROWS) * g + b,
        lambda f, x, g, b: (x - x.sum(**ROWS) / 6) / f.sqrt(x.var(axis=2)[..., None]),
        lambda f, x, g, b: over(f, x, axis=(1, 2), keepdims=True),
        lambda f, x, g, b: over(f, x),
        lambda f, x, g, b: normalised(f, x) * np.arange(6, dtype=np.float32).reshape(1, 1, 6),
        as_tensorflow,
        from_var_mean,
    ],
    "gelu": [
        lambda f, x, g, b: gelu(f, x),
        lambda f, x, g, b: x * (f.erf(x / 1.4142135) + 1) * 0.5,
        lambda f, x, g, b: x * (0.5 * (1.0 + f.erf(0.70710678 * x))),
        lambda f, x, g, b: (f.erf(x / ROOT2) + 1) * x / 2,
        lambda f, x, g, b: x * (0.5 + 0.5 * f.erf(x / ROOT2)),
        lambda f, x, g, b: x / 2 + x / 2 * f.erf(x / ROOT2),
        lambda f, x, g, b: gelu_tanh(f, x),
        lambda f, x, g, b: x * 0.5 * (f.tanh((x * x * x * BEND + x) * 0.7978845608) + 1),
        lambda f, x, g, b: 0.5 * x * (1 + f.tanh(SLOPE * (x + BEND * (f.square(x) * x)))),
        lambda f, x, g, b: 0.5 * x * (1 + f.tanh(x * 0.79788456 * (1 + BEND * x * x))),
        lambda f, x, g, b: 0.5 * x * (1 + f.tanh(x * (SLOPE + SLOPE * BEND * x**2))),
        lambda f, x, g, b: 0.5 * x * (1 + f.tanh(SLOPE * x + SLOPE * BEND * x**3)),
    ],
}


@pytest.mark.parametrize(("op", "index"), [(op, i) for op in SPELLINGS for i in range(len(SPELLINGS[op]))])
def test_a_spelling_becomes_one_op(op, index):
    assert [name for name in running_ops(check(SPELLINGS[op][index])) if name not in VIEWS] == [op]


@pytest.mark.parametrize("op", SPELLINGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float64", 1e-13)])
def test_other_floats(op, dtype, tolerance):
    assert list(running_ops(check(SPELLINGS[op][0], dtype, tolerance))) == [op]


NEAR_MISSES = {
    "sums that line up with another axis": lambda f, x, g, b: shares(f.exp(x), axis=-1),
    "sums reshaped onto another axis": lambda f, x, g, b: f.exp(x) / f.exp(x).sum(axis=2)[:, None],
    "sums reversed": lambda f, x, g, b: f.exp(x) / f.exp(x).sum(axis=2)[::-1, :, None],
    "another numerator": lambda f, x, g, b: f.exp(x) / f.exp(shifted(x)).sum(**ROWS),
    "a mean for the sum": lambda f, x, g, b: f.exp(x) / f.exp(x).mean(**ROWS),
    "upside down": lambda f, x, g, b: f.exp(x).sum(**ROWS) / f.exp(x),
    "a constant inside": lambda f, x, g, b: f.exp(x) / (2 * f.exp(x).sum(**ROWS)),
    "exp is an output": lambda f, x, g, b: [shares(f.exp(x)), f.exp(x)],
    "the sum is read again": lambda f, x, g, b: shares(f.exp(x)) + f.exp(x).sum(**ROWS),
    "a wider sum": lambda f, x, g, b: shares(f.exp(x), dtype="float64", **ROWS),
    "reversed log_softmax": lambda f, x, g, b: f.logsumexp(x, **ROWS) - x,
    "std plus eps": lambda f, x, g, b: centred(x) / (x.std(**ROWS) + 0.1),
    "unbiased": lambda f, x, g, b: normalised(f, x, x.var(ddof=1, **ROWS)),
    "another count": lambda f, x, g, b: normalised(f, x, f.square(centred(x)).sum(**ROWS) / 5),
    "variance along another axis": lambda f, x, g, b: normalised(f, x, x.var(axis=1, keepdims=True)),
    "variance of something else": lambda f, x, g, b: normalised(f, x, (x * g).var(**ROWS)),
    "root mean square": lambda f, x, g, b: normalised(f, x, (x * x).mean(**ROWS)),
    "not the last axis": lambda f, x, g, b: over(f, x, axis=1, keepdims=True),
    "not adjacent axes": lambda f, x, g, b: over(f, x, axis=(0, 2), keepdims=True),
    "no root": lambda f, x, g, b: centred(x) * (x.var(**ROWS) + 1e-3) ** -1.0,
    "a negative eps": lambda f, x, g, b: centred(x) / f.sqrt(x.var(**ROWS) + -1e-3),
    "eps is a tensor": lambda f, x, g, b: centred(x) / f.sqrt(x.var(**ROWS) + g * g),
    "the mean is an output": lambda f, x, g, b: [normalised(f, x), x.mean(**ROWS)],
    "moments swapped": lambda f, x, g, b: (x - f.var_mean(x, **ROWS)[0]) / f.sqrt(f.var_mean(x, **ROWS)[1]),
    "another half": lambda f, x, g, b: gelu(f, x, half=0.501),
    "a rough root": lambda f, x, g, b: gelu(f, x, root=1.414),
    "a negative root": lambda f, x, g, b: gelu(f, x, root=-ROOT2),
    "another bend": lambda f, x, g, b: gelu_tanh(f, x, bend=0.0447),
    "another power": lambda f, x, g, b: gelu_tanh(f, x, power=2),
    "another gate": lambda f, x, g, b: 0.5 * x * (1 + f.erf(g / ROOT2)),
    "the root of a square": lambda f, x, g, b: 0.5 * f.sqrt(x * x) * (1 + f.erf(x / ROOT2)),
    "the square of a root": lambda f, x, g, b: 0.5 * f.sqrt(x) ** 2 * (1 + f.erf(x / ROOT2)),
    "erf is an output": lambda f, x, g, b: [gelu(f, x), f.erf(x / ROOT2)],
    "a wider constant": lambda f, x, g, b: gelu(f, x, half=np.array(0.5)),
    "a constant that adds an axis": lambda f, x, g, b: gelu(f, x, half=np.full((1, 1, 1, 1), 0.5, "f4")),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert not RECOGNISED.intersection(running_ops(check(NEAR_MISSES[name])))


PARTLY = {
    "another max": (lambda f, x, g, b: shares(f.exp(x - x.max(axis=0))), "max subtract softmax"),
    "a temperature": (lambda f, x, g, b: shares(f.exp(shifted(x / 3))) * 2, "divide softmax multiply"),
    "gamma by row": (
        lambda f, x, g, b: normalised(f, x) * g[:, None] + b,
        "layer_norm getitem multiply add",
    ),
    "a residual": (lambda f, x, g, b: normalised(f, x) * g + x, "layer_norm add"),
    "a wider gamma": (lambda f, x, g, b: normalised(f, x) * np.arange(6.0), "layer_norm multiply"),
    "unscaled is an output": (
        lambda f, x, g, b: [normalised(f, x) * g, normalised(f, x)],
        "layer_norm multiply",
    ),
    "x is a product": (lambda f, x, g, b: gelu(f, x * g * 0.5), "multiply multiply gelu"),
    "twice": (lambda f, x, g, b: gelu_tanh(f, gelu(f, x)), "gelu gelu"),
    "one after another": (
        lambda f, x, g, b: shares(f.exp(gelu(f, normalised(f, normalised(f, x) * g)))),
        "layer_norm layer_norm gelu softmax",
    ),
}


@pytest.mark.parametrize("name", PARTLY)
def test_what_surrounds_a_match_stays(name):
    formula, ops = PARTLY[name]
    assert [op for op in running_ops(check(formula)) if op not in VIEWS] == ops.split()


def regions(symbol, **shapes):
    return [node.attrs.get("by") for node in symbol.optimize_for("cpu", shapes).nodes]


def test_the_cpu_backend_keeps_gelu_in_its_product_or_loop():
    x, w, b = map(td.sym.Variable, "xwb")
    shapes = {"x": (4, 8), "w": (8, 8), "b": (8,)}
    assert regions(gelu(td.sym, x @ w + b), **shapes) == ["product"]
    assert regions(gelu_tanh(td.sym, x @ w + b), **shapes) == ["product"]
    for curve in (gelu, gelu_tanh):
        assert list(running_ops(curve(td.sym, x @ w).optimize_for("cpu", x=(4, 8), w=(8, 8)))) == [
            "matmul",
            "gelu",
        ]
    assert regions(gelu(td.sym, x + b).sum(axis=1), x=(4, 8), b=(8,)) == ["reduction"]
    assert regions(shares(td.sym.exp(x @ w + b)), **shapes) == ["product", "softmax"]
    assert regions(normalised(td.sym, x @ w + x) * b, **shapes) == ["product", "layer_norm"]
    gated = (gelu(td.sym, x + b) * x).bind(x=normal(4, 8), b=normal(8))
    assert list(running_ops(gated.symbol)) == ["add", "gelu", "multiply"]
    assert len(gated.symbol.nodes) == 1
    assert not gated.memory.buffers


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_cpu_backend_gives_numpys_values(approximate):
    def block(f, x, w, g):
        curve = gelu if approximate == "none" else gelu_tanh
        hidden = curve(f, normalised(f, curve(f, x @ w) + x) * g + g)
        return shares(f.exp(shifted(hidden)))

    arrays = normal(37, 50), normal(50, 50) / 7, normal(50)
    expected = block(NUMPY, *[array.astype(np.float64) for array in arrays])
    assert_close_to_scale(run(lambda *symbols: block(td.sym, *symbols), *arrays), expected)


def test_a_graph_partitioned_before_its_batch_is_known():
    x, g = td.sym.Variable("x", (None, 5), "float32"), td.sym.Variable("g", (5,), "float32")
    symbol = shares(td.sym.exp(normalised(td.sym, x) * g)).optimize_for("cpu")
    assert list(running_ops(symbol)) == ["layer_norm", "softmax"]
    data, gamma = normal(7, 5), normal(5)
    assert_close(symbol.bind(x=data, g=gamma).run()[0], shares(np.exp(normalised(np, data) * gamma)))


@pytest.mark.parametrize("op", SPELLINGS)
def test_nothing_is_assumed_of_unknown_types(op):
    for formula in SPELLINGS[op]:
        symbol = formula(td.sym, *map(td.sym.Variable, "xgb")).optimize_for("cpu")
        assert not RECOGNISED.intersection(running_ops(symbol))


def test_a_softmax_without_its_max_no_longer_overflows():
    symbol = shares(td.sym.exp(td.sym.Variable("x")))
    assert_close(symbol.bind(x=np.array([500, 500], np.float32)).run()[0], [0.5, 0.5])


def test_the_search_costs_the_same_for_each_layer(monkeypatch):
    calls, taking = [], Match.taking
    monkeypatch.setattr(Match, "taking", lambda *args: calls.append(1) or taking(*args))

    def work(layers):
        calls.clear()
        x = td.sym.Variable("x")
        for _ in range(layers):
            x = shares(td.sym.exp(gelu_tanh(td.sym, normalised(td.sym, td.sym.sqrt(x * x) * x))))
        assert list(running_ops(x.optimize_for("cpu", x=(2, 3)))).count("softmax") == layers
        return len(calls)

    assert work(100) < 11 * work(10)
