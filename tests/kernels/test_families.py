"""One small case for each family of kernels, against the ops' NumPy references. Other platforms run these."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close, assert_close_to_scale, assert_same, normal, run

import treadle as td
from treadle import sym
from treadle.graph import apply, evaluate, infer
from treadle.kernels.weight_formats import FORMATS
from treadle.lowering.products.packing import pack
from treadle.ops.quantized.rounding import uint8_range
from treadle.ops.quantized.weights import round_to_int8, unpack_weights

IMAGES, ROWS = normal(2, 19, 9, 11), normal(5, 37)
BYTES = np.random.default_rng(0).integers(-128, 128, (37, 37), np.int8)
PACKED = pack(FORMATS["int4"], normal(19, 96), 32)
INDICES = np.int64([[3, 0, 36], [1, 1, 2], [5, 4, 3], [0, 0, 0], [9, 8, 30]])


def packed(x, *arrays):
    weights = unpack_weights(*arrays, format="int4", shape=PACKED.shape, block=32)
    return [sym.linear(round_to_int8(x), weights), weights[np.int64([17, 0])]]


CASES = {
    "formula": (lambda x: sym.gelu(x) + sym.hypot(x, 2) * sym.sin(x) + sym.floor(x), ROWS),
    "float64": (lambda x: sym.exp(x) + sym.sin(x) * sym.cos(x) + sym.arcsinh(x), ROWS.astype("f8") * 9),
    "float16": (lambda x: (x * 3).astype("float16"), ROWS),
    "transpose": (lambda x: x.T.copy(), normal(37, 19)),
    "reductions": (lambda x: [x.sum(axis=0), x.std(axis=1), x.argmax(axis=1)], ROWS),
    "scans": (lambda x: [sym.cumsum(x, 1), sym.cumprod(x, 1), *sym.topk(x, 3)], ROWS),
    "norms": (lambda x, g: [sym.softmax(x), sym.layer_norm(x, g), sym.rms_norm(x, g)], ROWS, ROWS[0]),
    "layer norm": (lambda x, g: sym.layer_norm(x, g, g), ROWS, ROWS[0]),
    "gathers": (lambda x, i: [sym.take(x, i, 1), sym.take_along_axis(x, i)], ROWS, INDICES),
    "product": (lambda a, b: sym.relu(a @ b), normal(23, 37), normal(37, 41)),
    "matrix and vector": (lambda x, w: [sym.linear(x, w), x @ w], ROWS[:1], normal(37, 37)),
    "convolution": (lambda x, w: sym.conv2d(x, w, stride=2, padding=1), IMAGES, normal(5, 19, 3, 3)),
    "winograd": (lambda x, w: sym.conv2d(x, w, padding=1), normal(1, 32, 24, 24), normal(48, 32, 3, 3)),
    "depthwise": (lambda x, w: sym.conv2d(x, w, padding=1, groups=19), IMAGES, normal(19, 1, 3, 3)),
    "pooling": (lambda x: sym.max_pool2d(x, 3, 2, 1), IMAGES),
    "sampling a grid": (
        lambda x, g: apply("grid_sample", x, g, mode="linear", padding="zeros", align_corners=False),
        IMAGES,
        normal(2, 4, 3, 2),
    ),
    "fourier": (
        lambda x: apply("fourier", x, axis=1, length=None, inverse=False, onesided=False),
        normal(5, 60, 2),
    ),
    "attention": (lambda x: sym.attention(x, x, x, causal=True), normal(1, 2, 70, 16)),
    "rotary": (lambda x, t: sym.rotary(x, t, t[::-1]), normal(2, 5, 38), normal(5, 19)),
    "recurrent": (lambda x, w: sym.rnn(x, [[w, w]])[0], normal(4, 3, 9), normal(9, 9) / 4),
    "bytes": (lambda x: apply("integer_matmul", x[:7], x, np.int8(3), np.int8(-5)), BYTES),
    "range of bytes": (uint8_range, ROWS),
    "packed weights": (packed, normal(3, 96), *PACKED.arrays),
}


def built(function, given):
    """Return a function's graph, and the arrays by the names of its variables."""
    arrays = {f"v{index}": x for index, x in enumerate(given)}
    result = function(*[sym.Variable(name, x.shape, x.dtype) for name, x in arrays.items()])
    return sym.Group(result) if isinstance(result, list | tuple) else result, arrays


def by_references(function, given):
    graph, arrays = built(function, given)
    return evaluate(infer(graph, {}).outputs, arrays.__getitem__)


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    fence_working_memory(monkeypatch, at_end=True)


@pytest.mark.parametrize("name", CASES)
def test_a_family_agrees_with_its_reference(name):
    function, *given = CASES[name]
    graph, arrays = built(function, given)
    results = graph.bind({name: td.asarray(fenced_copy(x)) for name, x in arrays.items()}).run()
    for result, expected in zip(results, by_references(function, given), strict=True):
        (assert_close_to_scale if expected.dtype.kind == "f" else assert_same)(result, expected)


@pytest.mark.parametrize("name", ["attention", "layer norm", "pooling", "winograd"])
def test_a_gradient_agrees_with_a_difference_of_references(name):
    function, *given = CASES[name]
    graph, arrays = built(function, given)
    executor = graph.bind(arrays, grad_req="write")
    head = normal(*executor.forward(is_train=True)[0].shape, seed=1)
    executor.backward([head])
    steps = [normal(*x.shape, dtype="f8", seed=2) * 1e-7 for x in given]
    (ahead,), (behind,) = (
        by_references(function, [x + sign * step for x, step in zip(given, steps, strict=True)])
        for sign in (1, -1)
    )
    terms = [executor.grad_dict[name].numpy() * step for name, step in zip(arrays, steps, strict=True)]
    size = sum(np.linalg.norm(each) for each in terms)
    assert abs(sum(each.sum() for each in terms) - (head * (ahead - behind)).sum() / 2) < 1e-4 * size


def test_sizes_and_loops_that_follow_from_values():
    assert_same(run(lambda x: sym.flatnonzero(x > 0), ROWS), np.flatnonzero(ROWS > 0))
    boxes, scores = np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]]), np.float32([0.5, 0.9, 0.1])
    assert run(sym.non_max_suppression, boxes[None], scores[None, None])[:, 2].tolist() == [1, 2]
    doubled = run(lambda x: sym.while_loop(lambda y: y.sum() < 100, lambda y: y * 2, x), scores)
    assert_same(doubled, scores * 128)


def test_draws_follow_their_distributions():
    td.random.seed(0)
    numbers = td.nd.normal(3, 2, size=20_000).numpy()
    assert_close([numbers.mean(), numbers.std()], [3, 2], 0.03)
    weights = np.float32([[1, 0, 3, 4]])
    drawn = run(lambda w: sym.multinomial(w, 20_000, replacement=True), weights)
    assert_close(np.bincount(drawn[0]) / 2500, weights[0], 0.08)
    assert sorted(run(lambda w: sym.multinomial(w, 3), weights)[0]) == [0, 2, 3]
