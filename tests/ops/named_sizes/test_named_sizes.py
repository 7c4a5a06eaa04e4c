"""Graphs that are built from named sizes: their shapes while they are built, and their results."""

import itertools
import random

import numpy as np
import pytest
from model_helpers import in_numpy
from support import assert_close, assert_same, normal

import treadle as td
from treadle import sym
from treadle.graph import infer, verify
from treadle.graph.names import Formula, larger, may_be_negative, smaller

TABLE, WEIGHT = normal(6, 8), normal(8, 8)
SIZES = [(1, 1), (2, 5), (3, 3), (4, 6)]


def stored_sample_named_sizes():
    x = sym.Variable("x", ("batch", "length", 4))
    b, n, _ = x.shape
    cases = [x[:, n - 1], x[None, ..., : n // 2, ::-1], x.reshape(b * n, -1) / n, x * n**-0.5, x < n - 3]
    return sym.Group(cases), {"x": normal(2, 3, 4)}


def at(size, **values):
    """Return a size of a shape at these values of the names. Python reads the formula that it prints as."""
    return None if "?" in str(size) else eval(str(size), {"min": min, "max": max}, values)


def built(text, library, x):
    b, n, d = x.shape
    table, w = (sym.constant(array) if library is sym else array for array in (TABLE, WEIGHT))
    return eval(text, {"f": library, "np": np, "x": x, "b": b, "n": n, "d": d, "table": table, "w": w})


CASES = {
    "x.reshape(b, -1)": "batch, 8 * length",
    "x.reshape(b * n, d).reshape(b, n, -1)": "batch, length, 8",
    "x.reshape(-1, d)": "batch * length, 8",
    "(x @ w).reshape(b, n, 2, -1).transpose(0, 2, 1, 3)": "batch, 2, length, 4",
    "f.concatenate([x, x[:, :1]], 1).reshape(b, -1, 4)": "batch, 2 * length + 2 * min(length, 1), 4",
    "f.pad(x, ((0, 0), (1, 0), (0, 0))).reshape(b, n + 1, -1)": "batch, length + 1, 8",
    "table[:n]": "min(length, 6), 8",
    "table[:n] + x": "batch, length, 8",
    "x + table[:n]": "batch, length, 8",
    "table[n - 1]": "8",
    "table[[b, 0, n - 1]]": "3, 8",
    "x[:, n - 1]": "batch, 8",
    "x[b - 1, ..., None, n]": "length, 1",
    "x[:, : n // 2]": "batch, length // 2, 8",
    "x[:, n // 2 :]": "batch, length - length // 2, 8",
    "x[:, 1:]": "batch, max(length - 1, 0), 8",
    "x[:, : n - 1]": "batch, max(length - 1, 0), 8",
    "x[:, ::-1]": "batch, length, 8",
    "x[:, n - 1 :: -2]": "batch, (length + 1) // 2, 8",
    "x[:, -n - 3 :: -1]": "batch, 0, 8",
    "x[:, n - 4 : b]": "batch, ?, 8",
    "x[..., ::n]": "batch, length, ?",
    "x[:, : n * np.int64(2)]": "batch, length, 8",
    "x[:, : f.minimum(n, 2)]": "batch, min(length, 2), 8",
    "x[:, : n % 2]": "batch, length % 2, 8",
    "f.broadcast_to(x[:, :1, 0].sum(1, keepdims=True), (b, n))": "batch, length",
    "f.broadcast_to(np.ones(1), (b, n))": "batch, length",
    "x.sum(1) / n": "batch, 8",
    "x * n**-0.5": "batch, length, 8",
    "n * x - b / n + n**-1 + n**2": "batch, length, 8",
    "x / x.size": "batch, length, 8",
    "f.where(x > 0, x, -n)": "batch, length, 8",
    "f.where(n > 3, x, 0)": "batch, length, 8",
    "f.clip(x, -1 / n, b)": "batch, length, 8",
    "f.pad(x, ((0, 0), (n, 1), (0, b)))": "batch, 2 * length + 1, batch + 8",
    "f.pad(x[0], n)": "3 * length, 2 * length + 8",
    "f.tile(x, (n, 1))": "batch, length * length, 8",
    "f.repeat(x, b, 2)": "batch, length, 8 * batch",
    "f.split(x, [n // 2], 1)[1]": "batch, length - length // 2, 8",
    "f.split(x, [1, n], -1)[2]": "batch, length, max(8 - length, 0)",
    "f.split(f.tile(x, (2, 1)), 2, 1)[0]": "batch, length, 8",
    "f.stack([x, x], 1)": "batch, 2, length, 8",
    "f.take(x, n - 1, 1)": "batch, 8",
    "f.tril(f.ones((n, n), 'float32'), b - 2)": "length, length",
    "f.full((b, 2), n, 'int32')": "batch, 2",
    "f.full_like(x, n)": "batch, length, 8",
    "f.einsum('bnd,bmd->bnm', x, x)": "batch, length, length",
    "f.dot(x, w)": "batch, length, 8",
    "f.sort(x, None)": "8 * batch * length",
    "x @ x.mT": "batch, length, length",
    "x.max(2).cumsum(1)": "batch, length",
    "f.stack([b, n])": "2",
}


@pytest.mark.parametrize("text", CASES)
def test_shapes_and_results_are_numpys(text):
    y = built(text, sym, sym.Variable("x", ("batch", "length", 8)))
    assert str(y.outputs[0].type).endswith(f"[{CASES[text]}]")
    verify(infer(y), typed=False)
    for b, n in SIZES:
        x = normal(b, n, 8)
        expected = built(text, np, x)
        (result,) = in_numpy(td.Model(y), {"x": x})
        assert_close(result, expected, terms=10)
        assert result.dtype == expected.dtype == y.infer_type()[1][0]
        for size, real in zip(y.shape, expected.shape, strict=True):
            assert at(size, batch=b, length=n) in (None, real)
        assert y.infer_shape(x=x.shape)[1] == [expected.shape]


def test_attention_runs_at_changing_sizes_and_trains():
    def attention(f, x, table, w):
        b, n, d = x.shape
        heads = ((x + table[:n]) @ w).reshape(b, n, 2, -1).transpose(0, 2, 1, 3)
        scores = f.tanh(heads @ heads.mT) * heads.shape[2] ** -0.5
        return (scores @ heads).transpose(0, 2, 1, 3).reshape(b, n, d)[:, n // 2 :].sum(1) / n

    x, table = sym.Variable("x", ("batch", "length", 8)), sym.Variable("table", (6, 8))
    model = td.Model(attention(sym, x, table, sym.Variable("w", (8, 8))), table=TABLE, w=WEIGHT)
    for b, n in SIZES[1:3]:
        assert_close(model.run(normal(b, n, 8))[0], attention(np, normal(b, n, 8), TABLE, WEIGHT), 1e-4, 10)

    executor = (table[: x.shape[1]] * x.shape[0]).bind(x=normal(2, 4, 8), table=TABLE, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert_same(executor.grad_dict["table"], np.repeat(np.float32([2, 2, 2, 2, 0, 0]), 8).reshape(6, 8))


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "float64"])
def test_a_size_adapts_as_a_python_number_does(dtype, declared):
    data = np.arange(6).reshape(2, 3).astype(dtype)
    x = sym.Variable("x", (2, "n"), dtype if declared else None)
    for compute in (
        lambda f, x, n: x * n,
        lambda f, x, n: n / (x + 1),
        lambda f, x, n: x * (n / 2),
        lambda f, x, n: x < 100 * n,
        lambda f, x, n: f.where(x > 1, n, x),
    ):
        (result,) = in_numpy(td.Model(compute(sym, x, x.shape[1])), {"x": data})
        assert_same(result, compute(np, data, 3))


def test_every_slice_has_the_length_that_its_formula_gives():
    x = sym.Variable("x", ("n",))
    bounds = ["None", "0", "2", "-1", "-3", "n", "n - 1", "n // 2", "-n - 1", "n - 2"]
    for start, stop, step in itertools.product(bounds, bounds, (1, 2, -1, -3)):
        text = f"x[{start}:{stop}:{step}]"
        (size,) = eval(text, {"x": x, "n": x.shape[0]}).shape
        for n in range(7):
            assert at(size, n=n) in (None, len(eval(text, {"x": range(n), "n": n}))), (text, size, n)


def test_formulas_agree_with_integers():
    def draw(depth):
        if not depth:
            return rng.choice(["a", "b", "a", "1", "2", "6"])
        form = rng.choice(
            ["{} + {}", "{} - {}", "{} * {}", "{} // {}", "{} % {}", "min({}, {})", "max({}, {})"]
        )
        return f"({form.format(draw(rng.randrange(depth)), draw(depth - 1))})"

    rng, names = random.Random(0), {"a": Formula.named("a"), "b": Formula.named("b")}
    for text in (draw(3) for _ in range(600)):
        for a, b in itertools.product((0, 1, 2, 7), repeat=2):
            try:
                expected = at(text, a=a, b=b)
            except ZeroDivisionError:
                continue
            term = eval(text, {"min": smaller, "max": larger}, names)
            assert at(term, a=a, b=b) in (None, expected), (text, term)
            assert expected >= 0 or may_be_negative(term), (text, term)


def test_layers_keep_the_names_that_they_can_be_sure_of():
    x, v = sym.Variable("x", ("batch", 4, "height", "width")), sym.Variable("v", (4,))
    b, _, h, w = x.shape
    for y in (
        sym.conv2d(x, sym.Variable("w", (4, 4, 3, 3)), stride=2),
        sym.max_pool2d(x, 3, 2, padding=1, ceil_mode=True),
        sym.batch_norm(x, v, v, sym.Variable("mean", (4,)), sym.Variable("var", (4,))),
        sym.instance_norm(x, sym.Variable("gamma"), sym.Variable("beta")),
        sym.softmax(sym.dropout(sym.flatten(x), 0.5)),
        sym.resize_bilinear(x, (2 * h, w + 1)),
        sym.adaptive_avg_pool2d(x, 1),
        sym.topk(x, w // 2)[1],
        sym.normal(size=(b, h)),
    ):
        assert y.shape[0] == "batch"
        for height, width in [(3, 4), (6, 7)]:
            (real,) = y.infer_shape(x=(2, 4, height, width))[1]
            for size, expected in zip(y.shape, real, strict=True):
                assert at(size, batch=2, height=height, width=width) in (None, expected)


def test_a_name_is_not_guessed():
    a, b = sym.Variable("a", ("n",)), sym.Variable("b", ("m",))
    assert (a + b).shape.names == (a + sym.Variable("c", (None,))).shape.names == (None,)
    assert (a + np.ones(3)).shape == (3,)
    capped = td.ops.register("first_five", lambda x: x[:5], shape=lambda x: (min(x[0], 5),))
    assert capped(a).shape.names == (None,)
    assert td.ops.register("unchanged", lambda x: x)(a).shape.names == ("n",)


def test_sizes_with_no_name_work_beside_named_ones():
    x = sym.Variable("x", ("batch", None, 8))
    b, n, _ = x.shape
    assert x.reshape(b, n, 2, -1).shape == ("batch", None, 2, 4)
    assert (x @ sym.Variable("unknown")).reshape(b, n, 2, -1).shape == ("batch", None, 2, None)


def test_a_long_graph_has_short_formulas():
    x = sym.Variable("x", ("n", "m"))
    for _ in range(200):
        n, m = x.shape
        x = sym.pad(x, ((n // 2, m // 3), (0, n * m)))
    assert len(x.nodes) < 200 * 20
    assert max(len(str(node.outputs[0].type)) for node in x.nodes) < 500


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("x.reshape(b, n, 3, -1)", ValueError, r"8 \* batch \* length elements.*\[batch, length, 8\]"),
        ("x.reshape(b, n, 7)", ValueError, "expected a shape with"),
        ("x.reshape(b, -1, -1)", ValueError, "at most one size of -1"),
        ("x @ table", ValueError, r"\[batch, length, 8\], float32\[6, 8\]"),
        ("x[0, 0, 0, n]", IndexError, "at most 3 indices"),
        ("x[: n / 2]", IndexError, "divide with //"),
        ("x[n, 1.5]", IndexError, "expected integers"),
        ("x[n::0]", ValueError, "step cannot be zero"),
        ("f.split(x, n)", TypeError, "fixed number of sections"),
        ("f.split(x, [n], 3)", ValueError, "axis 3"),
    ],
)
def test_what_cannot_work_is_refused_on_its_line(text, error, message):
    with pytest.raises(error, match=message):
        built(text, sym, sym.Variable("x", ("batch", "length", 8)))


def test_an_index_out_of_range_is_refused_at_bind():
    x = sym.Variable("x", ("n",))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[x.shape[0]].simple_bind(x=3)
