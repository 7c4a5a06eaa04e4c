"""RMS norm and rotary embedding written out: the spellings that match, and the near misses that must not.

Each formula takes `f`, the module of functions, so that NumPy in float64 can judge the result.
"""

import numpy as np
import pytest
from support import assert_close, normal

import treadle as td
from treadle.subgraph.cpu.layers import RecogniseLayerNorm, RecogniseRmsNorm
from treadle.subgraph.cpu.rotary import RecogniseRotary

ROWS = {"axis": -1, "keepdims": True}


def found(formula, *shapes):
    """Hold `formula(f, *operands)` to NumPy, and return the layers that were recognised in it."""
    arrays = {f"v{i}": normal(*shape, seed=i) for i, shape in enumerate(shapes)}
    symbol = formula(td.sym, *map(td.sym.Variable, arrays))
    backend = [RecogniseLayerNorm(), RecogniseRmsNorm(), RecogniseRotary()]
    executor = symbol.bind({name: arrays[name] for name in symbol.list_arguments()}, backend=backend)
    assert_close(executor.run()[0], formula(np, *[x.astype("f8") for x in arrays.values()]), terms=4)
    ops = [node.attrs.get("by", node.op) for node in executor.symbol.nodes]
    return [op for op in ops if op in ("layer_norm", "rms_norm", "rotary")]


def mean_square(x):
    return (x * x).mean(**ROWS)


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, x, g: g * (x * f.reciprocal(f.sqrt((x**2).mean(**ROWS) + 1e-5))),
        lambda f, x, g: g * (x * (1 / f.sqrt(mean_square(x) + 0.5))),
        lambda f, x, g: x / f.sqrt(0.5 + f.square(x).sum(**ROWS) / 6) * (1 + g),
        lambda f, x, g: x * mean_square(x) ** -0.5,
        lambda f, x, g: x / f.sqrt((x * x).mean((1, 2), keepdims=True) + 0.5) * g,
        lambda f, x, g: x / f.sqrt(mean_square(x) + 0.5) * g[:, None],  # whose product stays outside
    ],
)
def test_rms_norm_is_found(formula):
    assert found(formula, (6, 6, 6), (6,)) == ["rms_norm"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, x, g: x / (f.sqrt(mean_square(x)) + 0.5),
        lambda f, x, g: x / f.sqrt((x * x).sum(**ROWS) + 0.5),
        lambda f, x, g: x / f.sqrt((x * x).mean(-1) + 0.5),
        lambda f, x, g: x / f.sqrt((x * x).mean(1, keepdims=True) + 0.5),
        lambda f, x, g: g / f.sqrt(mean_square(x) + 0.5),
        lambda f, x, g: x / f.sqrt(mean_square(x) - 1e-3),
        lambda f, x, g: x / (root := f.sqrt(mean_square(x))) + root,
    ],
)
def test_what_is_not_rms_norm(formula):
    assert found(formula, (6, 6, 6), (6,)) == []


def test_layer_norm_is_not_taken_for_the_rms_norm_inside_it():
    def formula(f, x):
        centred = x - x.mean(**ROWS)
        return centred / f.sqrt(mean_square(centred) + 0.5)

    assert found(formula, (6, 6)) == ["layer_norm"]


def halves(f, a, b):
    return f.concatenate([a, b], -1)


def neighbours(f, a, b):
    return f.stack([a, b], -1).reshape(8, 8, 8)


def by_pair(f, join, a, b, cos, sin):
    return join(f, a * cos - b * sin, sin * a + cos * b)


@pytest.mark.parametrize(
    ("formula", "table"),
    [
        (lambda f, x, c, s: x * c + halves(f, -x[..., 4:], x[..., :4]) * s, (8, 8)),
        (lambda f, x, c, s: s * halves(f, -x[:, :, -4:], x[:, :, 0:-4]) + c * x, (8, 1, 8)),
        (lambda f, x, c, s: x * c + neighbours(f, -x[..., 1::2], x[..., ::2]) * s, (8,)),
        (lambda f, x, c, s: by_pair(f, halves, *f.split(x, 2, -1), c, s), (8, 4)),
        (lambda f, x, c, s: by_pair(f, neighbours, x[..., ::2], x[..., 1::2], c, s), (8, 4)),
    ],
)
def test_rotary_is_found(formula, table):
    assert found(formula, (8, 8, 8), table, table) == ["rotary"]


@pytest.mark.parametrize(
    ("formula", "table"),
    [
        (lambda f, x, c, s: x * c + halves(f, x[..., 4:], -x[..., :4]) * s, (8, 8)),
        (lambda f, x, c, s: x * c + halves(f, -x[..., 3:], x[..., :3]) * s, (8, 8)),
        (lambda f, x, c, s: x * c + halves(f, -x[..., 1::2], x[..., ::2]) * s, (8, 8)),
        (lambda f, x, c, s: x * c + halves(f, -x[::-1, :, 4:], x[..., :4]) * s, (8, 8)),
        (lambda f, x, c, s: x * c + f.concatenate([-x[:, 4:], x[:, :4]], 1) * s, (8, 8)),
        (lambda f, x, c, s: x * c + halves(f, -x[..., 4:], x[..., :4]) * s, (8, 1)),
        (lambda f, x, c, s: x * c + halves(f, -x[..., 4:], x[..., :4]) * s, (2, 1, 1, 8)),
        (lambda f, x, c, s: by_pair(f, halves, x[..., :4], x[..., 4:], c, s), (8, 1)),
        (lambda f, x, c, s: by_pair(f, neighbours, x[..., :4], x[..., 4:], c, s), (8, 4)),
    ],
)
def test_what_is_not_rotary(formula, table):
    assert found(formula, (8, 8, 8), table, table) == []
