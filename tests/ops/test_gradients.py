"""Every gradient against central differences in float64. The op registry says which cases must exist."""

import inspect
import math
from typing import get_args

import numpy as np
import pytest
from support import normal

import treadle as td
from treadle import sym as s
from treadle.graph import T, apply
from treadle.graph.registry import registry
from treadle.ops.nn.cells import CELLS

INDICES = np.array([[2, -1], [0, 0]])

# Each case is a function of symbols and the shapes of its operands.
CASES = {
    "where": [(lambda a, b: s.where(a > b, a, b * 2), (3, 4), (4,))],
    "clip": [(lambda x, low, high: s.clip(x, low - 0.5, high + 0.5), (5, 4), (4,), (5, 1))],
    "astype": [(lambda x: x.astype("float64"), (3,))],
    "leaky_relu": [(s.leaky_relu, (3, 4), (4,))],
    "gelu": [(s.gelu, (9,)), (lambda x: s.gelu(x, "tanh"), (9,))],
    "power": [(lambda a, b: abs(a) ** b, (3, 4), (4,)), (lambda x: x**3 + x**-2 + s.power(x, 0), (5,))],
    "reshape": [(lambda x: x.T.reshape(2, -1), (3, 4))],
    "flatten": [(s.flatten, (2, 3, 4))],
    "squeeze": [(s.squeeze, (3, 1))],
    "expand_dims": [(lambda x: s.expand_dims(x, 1), (3, 2))],
    "transpose": [(lambda x: x.transpose(1, 2, 0), (2, 3, 4)), (s.transpose, ())],
    "swapaxes": [(lambda x: x.swapaxes(0, -1), (2, 3, 4))],
    "moveaxis": [(lambda x: s.moveaxis(x, 0, -1), (2, 3, 4))],
    "broadcast_to": [(lambda x: s.broadcast_to(x, (2, 3, 4)), (3, 1))],
    "flip": [(lambda x: s.flip(x, 1), (3, 4))],
    "copy": [(s.copy, (3,))],
    "concatenate": [(lambda a, b: s.concatenate([a, b, a], -1), (2, 3), (2, 1))],
    "split": [(lambda x: s.split(x, 2, 1)[1], (3, 4)), (lambda x: s.split(x, [3, 1], -1), (2, 4))],
    "tile": [(lambda x: s.tile(x, (2, 1, 3)), (3, 2))],
    "repeat": [(lambda x: s.repeat(x, 3, 0), (3, 2))],
    "getitem": [(lambda x: x[::-2, None, 1], (5, 3))],
    "take": [(lambda x: s.take(x, INDICES, 1), (2, 3, 2))],
    "take_along_axis": [
        (lambda x: s.take_along_axis(x, INDICES, 1), (2, 3)),
        (lambda x: s.take_along_axis(x, INDICES, 0), (3, 1)),
    ],
    "gather_tuples": [
        (lambda x: apply("gather_tuples", x, INDICES, batch_axes=0), (3, 3, 2)),
        (lambda x: apply("gather_tuples", x, INDICES, batch_axes=1), (2, 3, 3)),
    ],
    "fourier": [
        (
            lambda x, n=n, way=way, half=half: apply(
                "fourier", x, axis=1, length=n, inverse=way, onesided=half
            ),
            (2, 5, 3, parts),
        )
        for n in (None, 4, 11)
        for way, half, parts in [(0, 0, 1), (0, 0, 2), (0, 1, 1), (1, 0, 2), (1, 1, 1), (1, 1, 2)]
    ],
    "frames": [
        (lambda x, window: apply("frames", x, window, step=2, length=None), (2, 10, 2), (5,)),
        (lambda x: apply("frames", x, step=3, length=4), (2, 9)),
    ],
    "pad": [
        (lambda x, mode=mode: s.pad(x, ((1, 0), (2, 4)), mode), (2, 3))
        for mode in ("constant", "reflect", "edge")
    ],
    "matmul": [
        (s.matmul, *shapes)
        for shapes in [
            ((3, 4), (4, 2)),
            ((4,), (2, 4, 3)),
            ((2, 3, 4), (4,)),
            ((4,), (4,)),
            ((2, 1, 3, 4), (2, 4, 2)),
        ]
    ],
    "linear": [(s.linear, (2, 3, 4), (5, 4), (5,)), (s.linear, (4,), (5, 4))],
    "conv1d": [(lambda x, w: s.conv1d(x, w, stride=3, padding=4, dilation=2), (2, 2, 8), (3, 2, 3))],
    "conv2d": [
        (lambda *v: s.conv2d(*v, padding=1), (2, 2, 4, 5), (3, 2, 3, 3), (3,)),
        (lambda *v: s.conv2d(*v, stride=2, padding=((0, 1), 1)), (2, 2, 6, 5), (3, 2, 3, 2)),
        (lambda *v: s.conv2d(*v, dilation=(2, 1), groups=2), (1, 4, 6, 4), (6, 2, 2, 3)),
        (lambda *v: s.conv2d(*v, stride=2, padding=1, groups=3), (2, 3, 5, 5), (3, 1, 3, 3), (3,)),
        (s.conv2d, (2, 3, 2, 2), (4, 3, 1, 1)),
        (lambda *v: s.conv2d(*v, stride=2), (2, 3, 4, 4), (4, 3, 1, 1)),
        (lambda *v: s.conv2d(*v, padding=2), (1, 2, 3, 3), (2, 2, 2, 2)),
    ],
    "conv3d": [(lambda *v: s.conv3d(*v, stride=(1, 2, 1), padding=1), (1, 2, 3, 4, 3), (2, 2, 2, 3, 2))],
    "conv_transpose": [
        (
            lambda *v: s.conv_transpose(*v, stride=2, padding=1, output_padding=1, groups=2),
            (2, 4, 3, 3),
            (4, 2, 3, 3),
            (4,),
        ),
        (lambda *v: s.conv_transpose(*v, dilation=2, output_padding=1), (1, 2, 4), (2, 3, 2)),
    ],
    "batch_norm": [(lambda x, g, b, m, v: s.batch_norm(x, g, b, m * 1, v * v + 0.1), (3, 2, 2), *[(2,)] * 4)],
    "batch_norm_training": [
        (lambda x, g, b: s.batch_norm(x, g, b, np.zeros(2), np.ones(2)), (3, 2, 2, 2), (2,), (2,))
    ],
    "dropout": [(lambda x: s.dropout(x, 0.4), (20,))],
    "rms_norm": [
        (s.rms_norm, (2, 3, 4), (4,)),
        (s.rms_norm, (4,)),
        (lambda x, gamma: s.rms_norm(x, gamma, (2, 0), 0.1), (2, 3, 4), (2, 4)),
    ],
    "rotary": [
        (s.rotary, (2, 3, 5), (3, 2), (2, 1, 2)),
        (s.rotary, (2, 3, 4), (3, 4), (4,)),
        (lambda *operands: s.rotary(*operands, interleaved=True), (2, 3, 4), (3, 2), (3, 2)),
        (lambda *operands: s.rotary(*operands, interleaved=True), (2, 3, 4), (3, 4), (3, 4)),
    ],
    "layer_norm": [(s.layer_norm, (2, 3, 4), (4,), (4,)), (s.layer_norm, (2, 3, 4), (3, 4))],
    "attention": [
        (s.attention, (3, 4), (5, 4), (5, 2)),
        (lambda *v: s.attention(*v, causal=True), (2, 4, 3, 5), (1, 2, 4, 5), (2, 2, 4, 3), (4, 1, 4)),
        (lambda *v: s.attention(*v, np.tri(4, 3, -1, bool), scale=0.7), (2, 4, 5), (1, 3, 5), (1, 3, 2)),
    ],
    "cross_entropy": [(lambda x: s.cross_entropy(x, abs(INDICES)), (2, 2, 3))],
    "softmax": [(lambda x: s.softmax(x, 0), (3, 4))],
    "log_softmax": [(s.log_softmax, (3, 4))],
    "cumsum": [(lambda x: s.cumsum(x, 0), (3, 4))],
    "cumprod": [
        (lambda x: s.cumprod(x, 1), (3, 4)),
        (lambda x: s.cumprod(x - normal(4, dtype=float, seed=0) * [0, 1, 0, 1]), (4,)),
    ],
    "det": [(s.det, (2, 3, 3))],
    "topk": [(lambda x: s.topk(x, 2, 0)[0], (4, 3))],
    "norm": [(lambda x, p=p: s.norm(x, p, 1), (3, 4)) for p in (None, 0, 1, 3, np.inf, -np.inf)]
    + [(lambda x, p=p: s.norm(x, p, (2, 0)), (3, 2, 4)) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf)],
}
for name in ("sum", "prod", "mean", "min", "max", "var", "std", "var_mean", "logsumexp"):
    reduce = getattr(s, name)
    CASES[name] = [(reduce, (3, 2)), (lambda x, reduce=reduce: reduce(x, (0, -1)), (2, 3, 2))]
CASES["std"].append((lambda x: s.std(x, 1, correction=1, keepdims=True), (3, 4)))
CASES["prod"].append((lambda x: s.prod(x - normal(3, dtype=float, seed=0) * [0, 1, 0]), (3,)))
for rank in (1, 2, 3):
    shape, options = (2, 2, *[4] * rank), {"stride": 2, "padding": 1, "ceil_mode": True}
    for name in (f"max_pool{rank}d", f"avg_pool{rank}d"):
        CASES[name] = [(lambda x, name=name, options=options: getattr(s, name)(x, 3, **options), shape)]
CASES["avg_pool2d"].append((lambda x: s.avg_pool2d(x, 2, 1, 1, count_include_pad=False), (1, 2, 3, 3)))


def recurrent_case(cell):
    gates, count = CELLS[cell]
    attrs = {"cell": cell, "activations": [("sigmoid",), ("tanh",), ("softsign",)][:count], "clip": 2.5}

    def layer(x, weight, bias, peepholes, h, c):
        return apply("recur", x, weight, bias, peepholes, [4, 0, 2], h, c, reverse=cell != "lstm", **attrs)

    return layer, (4, 3, 2 * gates), (2 * gates, 2), (2 * gates,), (6,), (3, 2), (3, 2)


CASES["recur"] = [*map(recurrent_case, CELLS)]
CASES["lstm"] = [(lambda x, h, *w: s.lstm(x, w, h), (3, 2, 2), (1, 2, 2), (12, 2), (12, 2), (2, 3))]

# By design these gradients are not derivatives. tests/formats/mxnet/test_training.py holds them to MXNet's.
NOT_DERIVATIVES = (
    "stop_gradient",
    "mx_make_loss",
    "mx_prediction_only",
    "mx_scale_gradient",
    "mx_straight_through",
    "round_mantissa",
    "round_to_int8",
    "unpack_weights",
)
CASES["mx_maximum"] = [(lambda a, b: apply("mx_maximum", a, b), (3, 4), (4,))]
CASES["mx_minimum"] = [(lambda a, b: apply("mx_minimum", a, b), (3, 4), (4,))]
CASES["mx_open_clip"] = [(lambda x: apply("mx_open_clip", x, 0, 1), (3, 4))]

# The other elementwise ops need only operands in their domains.
DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log2", "log10", "log1p"], abs),
    **dict.fromkeys(["arcsin", "arccos", "arctanh"], s.tanh),
    "arccosh": lambda x: abs(x) + 1,
}
for name, op in registry.items():
    if op.scalar and op.gradient and name not in {*CASES, *NOT_DERIVATIVES}:
        inside = DOMAINS.get(name, lambda x: x)
        parameters = inspect.signature(op.function).parameters.values()
        count = sum(p.name != "out" and T in (p.annotation, *get_args(p.annotation)) for p in parameters)
        CASES[name] = [
            (
                lambda x, *rest, op=op, inside=inside: op.function(inside(x), *rest),
                *[(3, 4), (4,), (3, 1)][:count],
            )
        ]
CASES["leading"] = [(lambda x: apply("leading", x, count=2), (3, 4))]
CASES["take_masked"] = [(lambda x: x[x > 0], (3, 4))]
CASES["sort"] = [(s.sort, (2, 5)), (lambda x: s.sort(x, None), (2, 5))]

# Ops that are defined by others inherit their gradients.
CASES["tril"] = [(s.tril, (3, 4))]
CASES["lrn"] = [(lambda x: s.lrn(x, 3, 0.5), (1, 4, 2, 2))]
CASES["instance_norm"] = [(s.instance_norm, (2, 2, 3), (2,), (2,))]
CASES["einsum"] = [(lambda a, b: s.einsum("ij,kj->ki", a, b), (2, 3), (4, 3))]
CASES["resize_bilinear"] = [(lambda x: s.resize_bilinear(x, (3, 5)), (1, 1, 2, 3))]


# Ops whose results are not floats, or do not follow smoothly from floats.
WITHOUT_GRADIENT = ("argmin", "argmax", "any", "all", "uniform", "normal", "multinomial")
DRIVEN = ("cond",)  # in training its bodies are differentiated, as programs of their own


def makes_floats_from_floats(op):
    if op.scalar is None:
        return op.name not in WITHOUT_GRADIENT
    return any(code.endswith("d->d") for code in getattr(op.reference, "types", ["d->d"]))


def test_no_op_is_missed():
    built_in = registry
    public = [
        op for name, op in built_in.items() if hasattr(s, name) and not op.expand and name not in DRIVEN
    ]
    lacking = [op.name for op in public if makes_floats_from_floats(op) and not op.gradient]
    assert not lacking, "give these a gradient, or list them in WITHOUT_GRADIENT"
    assert [
        name for name, op in built_in.items() if op.gradient and name not in {*CASES, *NOT_DERIVATIVES}
    ] == []


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=f"{name}-{n}") for name, cases in CASES.items() for n, case in enumerate(cases)],
)
def test_against_finite_differences(case):
    function, *shapes = case
    arrays = {f"v{seed}": normal(*shape, dtype=float, seed=seed) for seed, shape in enumerate(shapes)}
    executor = function(*map(s.Variable, arrays)).bind(arrays, grad_req="write", backend="none")

    def outputs(**given):
        td.random.seed(0)
        return [output.numpy() for output in executor.forward(given, is_train=True)]

    heads = [normal(*output.shape, dtype=float, seed=9 + n) for n, output in enumerate(outputs())]
    executor.backward(heads)
    for name, array in arrays.items():
        gradient = executor.grad_dict[name].numpy()
        for seed in range(3):  # three random directions tell a wrong gradient from a right one
            step = 1e-6 * normal(*array.shape, dtype=float, seed=20 + seed)
            moves = zip(heads, outputs(**{name: array + step}), outputs(**{name: array - step}), strict=True)
            change = sum(np.vdot(head, above - below) for head, above, below in moves) / 2
            assert np.vdot(gradient, step) == pytest.approx(change, rel=1e-5, abs=1e-13), name


def test_stop_gradient_makes_a_constant_even_of_what_has_no_gradient():
    x, values = s.Variable("x"), np.float32([1, 2, 3])
    opaque = apply("scatter_tuples", x, np.array([[0]]), x[1:2], reduction="add")
    executor = (x * s.stop_gradient(opaque)).bind({"x": values}, grad_req="write")
    assert executor.forward(is_train=True)[0].tolist() == [3, 4, 9]
    executor.backward()
    assert executor.grad_dict["x"].tolist() == [3, 2, 3]
    assert td.nd.stop_gradient(td.nd.array(values)).tolist() == [1, 2, 3]


def test_ties_have_one_gradient_between_them():
    x = s.Variable("x")
    for symbol, expected in [
        (s.max_pool1d(x, 2), [1, 0, 1, 0]),
        (x.max(), [0.25] * 4),
        (s.maximum(x, x), [1] * 4),
    ]:
        executor = symbol.simple_bind(x=(1, 1, 4), grad_req="write")
        executor.forward(is_train=True)
        executor.backward()
        assert executor.grad_dict["x"].ravel().tolist() == expected


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 4e-3)])
def test_the_slope_of_gelu_holds_near_zero_and_in_the_tails(dtype, tolerance):
    sizes = np.array([0, 1e-44, 1e-38, 1e-7, 2e-7, 1e-3, 0.3, 2, 5, 9, 1e4])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    executor = s.gelu(s.Variable("x")).bind(x=x, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    slopes = [math.erfc(-v / 2**0.5) / 2 + v * math.exp(-v * v / 2) / math.tau**0.5 for v in x.tolist()]
    np.testing.assert_allclose(executor.grad_dict["x"].numpy(), slopes, 0, tolerance)
