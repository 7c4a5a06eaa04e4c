"""attention against a plain loop over queries."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close_to_scale, assert_same, normal, run

import treadle as td
from treadle import sym
from treadle.graph import apply, get


def by_loops(q, k, v, mask=None, causal=False, scale=None):
    """One query at a time, over the keys that it sees, in float64."""
    if q.ndim == 2:
        return by_loops(q[None], k[None], v[None], mask, causal, scale)[0]
    batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (np.broadcast_to(x.astype(float), batch + x.shape[-3:]) for x in (q, k, v))
    (heads, queries, size), keys = q.shape[-3:], k.shape[-2]
    mask = np.broadcast_to(True if mask is None else mask, (*q.shape[:-1], keys))
    result = np.zeros((*q.shape[:-1], v.shape[-1]))
    for at in np.ndindex(q.shape[:-1]):
        shared = (*at[:-2], at[-2] * k.shape[-3] // heads)
        seen = mask[at].copy() if mask.dtype == bool else mask[at] != -np.inf
        if causal:
            seen[max(at[-1] + keys - queries + 1, 0) :] = False
        if seen.any():
            scores = k[shared][seen] @ q[at] * (size**-0.5 if scale is None else scale)
            scores += 0 if mask.dtype == bool else mask[at][seen]
            weights = np.exp(scores - scores.max())
            result[at] = weights @ v[shared][seen] / weights.sum()
    return result


def stored_sample_attention():
    q, k, v, bias = map(sym.Variable, ["q", "k", "v", "bias"])
    cases = [
        sym.attention(q, k, v),
        sym.attention(q, k, v, bias, scale=0.25),
        sym.attention(q, k, v, bias > 0, causal=True),
    ]
    shapes = {"q": (2, 4, 3, 6), "k": (2, 2, 5, 6), "v": (2, 2, 5, 7), "bias": (2, 1, 3, 5)}
    return sym.Group(cases), {name: normal(*shape) for name, shape in shapes.items()}


def stored_sample_attention_options():
    symbol, inputs = stored_sample_attention()
    operands, y = [*map(sym.Variable, inputs)], symbol[1]
    attrs = {"causal": True, "scale": 0.25}
    cases = [apply("attention", *operands, **attrs, undefined=rule) for rule in ("nan", "zero")]
    gradients = apply("attention_gradient", y, cases[1], *operands, **attrs, undefined="zero")
    return sym.Group([*cases, *gradients]), inputs


def operands(heads, shared, queries, keys, depth, width, dtype="f4"):
    shapes = (2, heads, queries, depth), (2, shared, keys, depth), (2, shared, keys, width)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def masks(heads, queries, keys):
    """Each way to broadcast, and masks that hide whole blocks at either end, or all the keys of a row."""
    position, low = np.arange(keys), np.finfo("f4").min
    yield from (normal(2, heads, queries, keys), normal(heads, 1, keys), normal(queries, 1) > 0)
    yield np.where(position < np.reshape([keys // 3, 0], (2, 1, 1, 1)), 0, low).astype("f4")
    yield position >= keys - 3 - np.arange(queries)[:, None]
    yield np.array(0.5)


SIZES = [  # heads of q and of k, queries, keys, and the sizes of a key and of a value
    (3, 3, 5, 5, 32, 32),
    (6, 2, 23, 150, 37, 19),  # several strips and blocks, the last of each cut short
    (2, 1, 35, 9, 3, 71),  # more queries than keys, so the first causal ones see none
    (6, 2, 1, 397, 64, 127),  # one query, whose keys are cut into parts
    (11, 1, 1, 260, 5, 1),  # and with enough heads to fill the lanes
]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", SIZES)
def test_kernels_and_reference_between_guard_pages(sizes, causal, monkeypatch):
    fence_working_memory(monkeypatch, at_end=causal)
    for mask in [[], *([mask] for mask in masks(sizes[0], *sizes[2:4]))]:
        arrays = [fenced_copy(x, at_end=causal) for x in (*operands(*sizes), *mask)]
        expected = by_loops(*arrays, causal=causal)
        assert_close_to_scale(run(lambda *x: sym.attention(*x, causal=causal), *arrays), expected)
        with np.errstate(invalid="ignore"):
            assert_close_to_scale(get("attention").reference(*arrays, causal=causal, scale=None), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 1e-3), ("f8", 1e-14)])
def test_other_dtypes_on_arrays(dtype, tolerance):
    for queries in (1, 13):
        arrays = operands(4, 2, queries, 70, 6, 9, dtype)
        result = td.nd.attention(*arrays, causal=True, scale=-0.3)
        assert result.dtype == dtype
        assert_close_to_scale(result, by_loops(*arrays, causal=True, scale=-0.3), tolerance)


def test_any_layout_and_any_rank():
    q, k, v = operands(4, 2, 11, 20, 8, 8)
    cases = [
        (np.asfortranarray(q), k[:, ::-1, ::-2], v[:1, :, 5:15, ::-1]),
        (q[0, 0], k[0, 0], v[0, 0]),
        (q[0], k[0], np.broadcast_to(v[0, :, :1], (2, 20, 8))),
        (q[:, None], k[None], v[None]),
    ]
    for arrays in cases:
        assert_close_to_scale(run(sym.attention, *arrays), by_loops(*arrays))


def test_empty_operands():
    q, k, v = operands(2, 1, 3, 4, 5, 6)
    assert_same(td.nd.attention(q, k[:, :, :0], v[:, :, :0]), np.zeros((2, 2, 3, 6), "f4"))
    assert td.nd.attention(q[:, :, :0], k, v).shape == (2, 2, 0, 6)
    evenly = np.broadcast_to(v.mean(2, keepdims=True), (2, 2, 3, 6))
    assert_close_to_scale(td.nd.attention(q[..., :0], k[..., :0], v), evenly)


@pytest.mark.parametrize("queries", [1, 20])
def test_huge_scores_do_not_overflow_and_hidden_ones_do_not_matter(queries):
    q, k, v = operands(2, 2, queries, 300, 8, 8)
    q, k, seen = np.rint(q * 100), np.rint(k * 100), np.arange(300) % 7 != 3  # the scores are exact
    expected = by_loops(q, k, v, seen, scale=1)
    k[:, :, ~seen] = np.nan
    assert_close_to_scale(td.nd.attention(q, k, v, seen, scale=1), expected)
    assert np.isnan(td.nd.attention(q, k, v).numpy()).all()


def heads_of(x, count):
    return x.reshape(x.shape[0], x.shape[1], count, 16).swapaxes(1, 2)


def test_one_lowering_serves_all_lengths_with_no_copy_and_little_memory():
    x, memory = sym.Variable("x", ("b", "n", 64), "f4"), sym.Variable("memory", ("b", "m", 64), "f4")
    y = sym.attention(
        heads_of(x, 4), heads_of(memory[..., :32], 2), heads_of(memory[..., 32:], 2), causal=True
    )
    model = td.Model(y.swapaxes(1, 2).reshape(x.shape[0], x.shape[1], 64))
    for batch, queries, keys in [(2, 5, 9), (3, 2, 300), (2, 200, 200), (2, 33, 4)]:
        a, b = normal(batch, queries, 64), normal(batch, keys, 64, seed=1)
        expected = by_loops(heads_of(a, 4), heads_of(b[..., :32], 2), heads_of(b[..., 32:], 2), causal=True)
        assert_close_to_scale(heads_of(model.run({"x": a, "memory": b})[0], 4), expected)
    assert model.statistics().lowerings == 1
    assert model.bind(dict.fromkeys(["x", "memory"], (2, 500, 64))).memory.arena_bytes == 0


@pytest.mark.parametrize("sizes", SIZES[1:4])
def test_gradients_by_blocks_are_those_of_the_plain_ops(sizes, monkeypatch):
    """test_gradients.py has finite differences, on operands of one strip and one block."""
    fence_working_memory(monkeypatch, at_end=True)
    (heads, shared, queries, keys), arrays = sizes[:4], operands(*sizes, "f8")
    seen = (np.arange(keys) < keys - 4) & (normal(heads, queries, keys) > -1)
    q, k, v = map(sym.Variable, "qkv")
    k_each, v_each = (sym.repeat(x, heads // shared, 1) for x in (k, v))
    both = seen & np.tri(queries, keys, keys - queries, bool)
    plain = (sym.softmax(sym.where(both, q @ k_each.swapaxes(2, 3) * 0.2, -1e9)) * both) @ v_each
    found = []
    for y in (sym.attention(q, k, v, seen, True, 0.2), plain):
        executor = y.bind(dict(zip("qkv", arrays, strict=True)), grad_req="write", backend="none")
        executor.backward([normal(*executor.forward(is_train=True)[0].shape, dtype="f8")])
        found.append([executor.grad_dict[name].numpy() for name in "qkv"])
    for gradient, expected in zip(*found, strict=True):
        assert_close_to_scale(gradient, expected, 1e-12)


@pytest.mark.parametrize(("keys", "depth"), [(0, 5), (4, 0)])
def test_gradients_of_empty_operands(keys, depth):
    arrays = dict(zip("qkv", operands(2, 1, 3, keys, depth, 6, "f8"), strict=True))
    executor = sym.attention(*map(sym.Variable, arrays)).bind(arrays, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert_same(executor.grad_dict["q"], np.zeros((2, 2, 3, depth)))
    assert_close_to_scale(
        executor.grad_dict["v"], np.full((2, 1, keys, 6), 6 / 4)
    )  # six rows weigh four keys


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (4,), (4,)], "one rank, of at least 2"),
        ([(2, 3, 4), (2, 5, 6), (2, 5, 4)], "heads of one size, got 4 and 6"),
        ([(2, 3, 4), (2, 5, 4), (2, 6, 4)], "as many values as keys"),
        ([(2, 3, 4), (2, 5, 4), (1, 5, 4)], "equally many heads"),
        ([(3, 3, 4), (2, 5, 4), (2, 5, 4)], "the 3 heads of q to be a multiple of the 2"),
        ([(2, 3, 4), (0, 5, 4), (0, 5, 4)], "a multiple of the 0"),
        ([(2, 3, 4), (2, 5, 4), (2, 5, 4), (3, 4)], "a mask that broadcasts"),
        ([(2, 3, 4), (2, 5, 4), (2, 5, 4), (2, 2, 3, 5)], "a mask that broadcasts"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        td.nd.attention(*(np.zeros(shape) for shape in shapes))


def test_wrong_types_are_refused():
    x = np.zeros((2, 2))
    for options, message in [
        ({"mask": x.astype(int)}, "bools"),
        ({"scale": "1"}, "scale"),
        ({"causal": 2}, "causal"),
    ]:
        with pytest.raises(TypeError, match=message):
            td.nd.attention(x, x, x, **options)


def test_named_sizes_pass_through():
    q, k = sym.Variable("q", ("batch", 4, "new", 8), "f4"), sym.Variable("k", ("batch", 2, "all", 8), "f4")
    (result,) = td.Model(sym.attention(q, k, k)).output_types.values()
    assert str(result) == "float32[batch, 4, new, 8]"
