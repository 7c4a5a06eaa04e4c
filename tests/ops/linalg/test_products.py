"""matmul, convolution and pooling, against direct float64 definitions, at every vector width."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_close, assert_close_to_scale, assert_same, normal, python, run

import treadle as td
from treadle.graph import get
from treadle.kernels import target
from treadle.lowering.products import matrix_vector

WIDTHS = sorted({target().name, "neon", *(["avx2"] if target().name == "avx512" else [])})


@pytest.fixture(params=WIDTHS)
def width(request, monkeypatch):
    monkeypatch.setenv("TREADLE_VECTORS", request.param)
    assert target().name == request.param


def windows(x, kernel, stride, padding, dilation, fill=0.0):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *padding], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    view = sliding_window_view(padded, spans, range(2, x.ndim))
    return view[:, :, *[slice(None, None, step) for step in (*stride, *dilation)]]


def direct_convolution(x, w, stride, padding, dilation, groups):
    rank = x.ndim - 2
    pieces = zip(
        np.split(windows(x, w.shape[2:], stride, padding, dilation), groups, 1),
        np.split(w, groups),
        strict=True,
    )
    summed = ([1, *range(2 + rank, 2 + 2 * rank)], range(1, 2 + rank))
    return np.moveaxis(np.concatenate([np.tensordot(a, b, summed) for a, b in pieces], -1), -1, 1)


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 1, 1),
        (1, 300, 70),
        (4099, 75, 1),
        (7, 129, 64),
        (50, 33, 17),
        (263, 700, 200),
        (5, 0, 3),
        (0, 4, 3),
    ],
)
def test_matmul_edges(width, m, k, n):
    a, b = normal(m, k), normal(k, n, seed=1)
    expected = a.astype(np.float64) @ b
    executor = (td.sym.Variable("a") @ td.sym.Variable("b")).bind({"a": a, "b": b})
    assert_close(executor.run()[0], expected, terms=abs(a) @ abs(b))
    assert_close(executor.run(b=b)[0], expected, terms=abs(a) @ abs(b))  # packed during the run
    assert_close(
        td.asarray(np.asfortranarray(a)) @ td.asarray(np.asfortranarray(b)), expected, terms=abs(a) @ abs(b)
    )


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_products_wrap_as_numpy_s_do(width, dtype):
    rng = np.random.default_rng(0)
    for m, k, n in [(1, 70, 33), (37, 600, 1), (13, 9, 50)]:
        a, b = (rng.integers(0, 2**64, shape, np.uint64) for shape in [(m, k), (k, n)])
        a, b = (x % 7 == 0 if dtype == "bool" else x.astype(dtype) for x in (a, b))
        executor = (td.sym.Variable("a") @ td.sym.Variable("b")).bind(a=a, b=b)
        assert all(step.kernel for step in executor._planner.bound.program.steps)
        assert_same(executor.run()[0], a @ b)
        assert_same(executor.run(b=np.asfortranarray(b))[0], a @ b)


LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "columns, backwards": lambda a: np.asfortranarray(a[:, ::-1])[:, ::-1],
    "one column, repeated": lambda a: np.broadcast_to(a[:, :1].copy(), a.shape),
}


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
def test_matmul_of_changing_operands_in_any_layout(left, right):
    for m, k, n in [(33, 150, 301), (20, 3, 70), (290, 600, 600), (70, 50, 9), (1, 9, 5), (9, 1, 5)]:
        a, b = LAYOUTS[left](normal(m, k)), LAYOUTS[right](normal(k, n, seed=1))
        executor = (td.sym.Variable("a") @ td.sym.Variable("b")).simple_bind(a=a.shape, b=b.shape)
        assert_close(executor.run(a=a, b=b)[0], a.astype(np.float64) @ b, terms=abs(a) @ abs(b))


@pytest.mark.parametrize(
    "shapes",
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 9, 5), (3, 5, 32)), ((4, 40, 8), (8, 20))],
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
def test_matmul_ranks_and_dtypes(shapes, dtype):
    a, b = ((3 * normal(*shape)).astype(dtype) for shape in shapes)
    for actual, function in [(run(td.sym.matmul, a, b), np.matmul), (td.nd.dot(a, b), np.dot)]:
        assert actual.dtype == dtype
        assert_close(
            actual,
            function(a, b),
            2e-3 if dtype == "float16" else 1e-5,
            terms=function(abs(a).astype(float), abs(b)),
        )


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "bool"])
def test_batches_of_tiny_products_as_their_sizes_change(dtype):
    sizes = [((70,), 3, 3, 3), ((90,), 2, 4, 1), ((9, 11), 1, 1, 4), ((80,), 3, 5, 2), ((63,), 3, 3, 3)]
    for batch, m, k, n in sizes:
        a, b = ((3 * normal(*shape)).astype(dtype) for shape in [(*batch, m, k), (*batch, n, k)])
        for left in a, a[0], a[(0,) * (a.ndim - 1)]:
            expected, terms = left @ b.mT, abs(left.astype(float)) @ abs(b.mT.astype(float))
            for actual in run(td.sym.matmul, left, b.mT), (td.array(left) @ td.array(b).mT).numpy():
                assert actual.dtype == dtype
                assert_close(actual, expected, 2e-3 if dtype == "float16" else 1e-5, terms=terms)


@pytest.mark.parametrize("subscripts", ["ijk,ijk->ij", "ijk,ijk->j", "ijk,jk->kj", "ijk,ijk,ijk->ki"])
def test_einsum_of_many_pairs_of_vectors(subscripts):
    shapes = [(5, 6, 7)[-len(term) :] for term in subscripts.split("->")[0].split(",")]
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    terms = np.einsum(subscripts, *map(abs, operands))
    actual = run(lambda *symbols: td.sym.einsum(subscripts, *symbols), *operands)
    assert_close(actual, np.einsum(subscripts, *operands, dtype=float), terms=terms)


@pytest.mark.parametrize(("kernel", "stride", "groups"), [(1, 1, 1), (3, 1, 20), (3, 2, 20)])
def test_convolution_of_data_large_enough_to_be_prefetched(width, kernel, stride, groups):
    x, w = normal(2, 20, 165, 163), normal(20, 20 // groups, kernel, kernel)
    y = run(lambda *v: td.sym.conv2d(*v, None, stride, kernel // 2, 1, groups), x, w)
    assert_close(
        y,
        direct_convolution(x, w, (stride,) * 2, [(kernel // 2,) * 2] * 2, (1, 1), groups),
        terms=direct_convolution(abs(x), abs(w), (stride,) * 2, [(kernel // 2,) * 2] * 2, (1, 1), groups),
    )


def test_convolution(width):
    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(st.data())
    def check(data):
        rank = data.draw(st.sampled_from([2, 2, 2, 1, 3]))
        kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, n)] * rank)) for n in (3, 2, 2))
        padding = data.draw(st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * rank))
        groups, inner, outer = data.draw(
            st.sampled_from([(1, 3, 20), (1, 17, 65), (1, 150, 8), (3, 4, 5), (37, 1, 1), (4, 1, 2)])
        )
        x = normal(
            data.draw(st.integers(1, 2)), groups * inner, *data.draw(st.tuples(*[st.integers(5, 9)] * rank))
        )
        w, b = normal(groups * outer, inner, *kernel), normal(groups * outer)
        expected = direct_convolution(x, w, stride, padding, dilation, groups) + b.reshape(-1, *[1] * rank)
        terms = direct_convolution(abs(x), abs(w), stride, padding, dilation, groups) + abs(b).reshape(
            -1, *[1] * rank
        )
        op = getattr(td.sym, f"conv{rank}d")
        attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        assert_close(run(lambda *v: op(*v, **attrs), x, w, b), expected, terms=terms)
        assert_close(op(x, w, b, **attrs), expected, terms=terms)
        assert_close(get(op.__name__).reference(x, w, b, **attrs), expected)

    check()


@pytest.mark.parametrize(
    ("batch", "inner", "outer", "sizes", "padding"),
    [
        (1, 64, 64, (28, 28), 1),
        (3, 48, 80, (13, 18), 1),
        (1, 128, 256, (14, 14), 0),
        (2, 256, 256, (7, 7), 1),
    ],
)
def test_large_3x3_convolution_with_its_epilogue(width, batch, inner, outer, sizes, padding):
    x, w, b = normal(batch, inner, *sizes), normal(outer, inner, 3, 3) / 20, normal(outer)
    product = direct_convolution(x, w, (1, 1), [(padding, padding)] * 2, (1, 1), 1) + b[:, None, None]
    r = normal(*product.shape, seed=2)
    actual = run(lambda x, w, b, r: td.sym.relu(td.sym.conv2d(x, w, b, padding=padding) + r), x, w, b, r)
    assert_close_to_scale(actual, np.maximum(product + r, 0), 3e-5)
    assert_close_to_scale(
        run(lambda *v: td.sym.tanh(td.sym.conv2d(*v, padding=padding)), x, w, b), np.tanh(product), 2e-4
    )


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "dilation", "dtype"),
    [
        (37, 3, 1, 1, "float32"),
        (16, 3, 2, 1, "float32"),
        (21, 5, 2, 1, "float32"),
        (19, 7, 1, 1, "float64"),
        (3, 3, 1, 1, "float32"),
        (18, 3, 1, 2, "float32"),
        (18, 2, 3, 1, "float32"),
        (18, 9, 2, 1, "float32"),
    ],
)
def test_depthwise_convolution_with_an_activation(width, channels, kernel, stride, dilation, dtype):
    for size, padding in [(9, 0), (14, kernel // 2), (30, kernel + 8)]:
        shapes = (2, channels, 9, size), (channels, 1, kernel, kernel), (channels,)
        x, w, b = (normal(*shape).astype(dtype) for shape in shapes)
        y = direct_convolution(x, w, (stride,) * 2, [(padding, padding)] * 2, (dilation,) * 2, channels)
        attrs = stride, padding, dilation, channels
        actual = run(lambda *v, attrs=attrs: td.sym.tanh(td.sym.conv2d(*v, *attrs)), x, w, b)
        assert_close(
            actual,
            np.tanh(y + b[:, None, None]),
            terms=direct_convolution(
                abs(x), abs(w), (stride,) * 2, [(padding, padding)] * 2, (dilation,) * 2, channels
            )
            + abs(b)[:, None, None],
        )


@pytest.mark.parametrize("columns", [24, 34, 40, 68, 80, 100])
def test_every_tile_at_every_edge(width, columns):
    w = normal(19, columns)
    executor = (td.sym.Variable("x") @ td.sym.Variable("w")).bind(x=normal(2, 19), w=w)
    for rows in range(2, 18):
        assert_close(
            executor.run(x=normal(rows, 19))[0],
            normal(rows, 19).astype(np.float64) @ w,
            terms=abs(normal(rows, 19)) @ abs(w),
        )


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "float16"])
@pytest.mark.parametrize("groups", [2, 3, 4, 5])
def test_channel_shuffle(width, dtype, groups):
    def shuffled(x):
        image = x.transpose(0, 3, 1, 2)
        return image.reshape(2, groups, -1, 3, 5).swapaxes(1, 2).reshape(2, -1, 3, 5).transpose(0, 2, 3, 1)

    for each in (7, 16, 37, 150):
        x = (20 * abs(normal(2, 3, 5, groups * each))).astype(dtype)
        assert_same(run(shuffled, x), shuffled(x))


@pytest.mark.parametrize(
    ("stride", "padding", "extra", "dilation", "groups"), [(1, 0, 0, 1, 1), (2, 1, 1, 1, 2), (3, 2, 0, 2, 4)]
)
def test_transposed_convolution_is_the_adjoint(stride, padding, extra, dilation, groups):
    x, w = normal(2, 4, 5, 6), normal(4, 3, 3, 2)
    y = run(lambda *v: td.sym.conv_transpose(*v, None, stride, padding, extra, dilation, groups), x, w)
    attrs = {
        "stride": stride,
        "padding": padding,
        "output_padding": extra,
        "dilation": dilation,
        "groups": groups,
    }
    assert_close_to_scale(get("conv_transpose").reference(x, w, **attrs), y)
    for seed in range(3):
        probe = normal(*y.shape, seed=seed)
        back = direct_convolution(probe, w, (stride,) * 2, [(padding, padding)] * 2, (dilation,) * 2, groups)
        assert np.vdot(probe, y) == pytest.approx(np.vdot(back, x), abs=1e-3)


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, None, 0), (3, 2, 1), (3, 1, 1), (7, 1, 0)])
def test_pooling(width, kernel, stride, padding):
    x = normal(2, 37, 9, 7)
    x[0, 0, 0, 0] = np.nan
    shape = (kernel,) * 2, (stride or kernel,) * 2, [(padding, padding)] * 2, (1, 1)
    largest = windows(x, *shape, -np.inf).max((-1, -2)).astype(np.float32)
    assert_same(run(lambda v: td.sym.max_pool2d(v, kernel, stride, padding), x), largest)
    total = windows(x, *shape).sum((-1, -2))
    assert_close(
        td.nd.avg_pool2d(x, kernel, stride, padding),
        total / kernel**2,
        terms=windows(abs(x), *shape).mean((-1, -2)),
    )
    counts = windows(np.ones_like(x), *shape).sum((-1, -2))
    assert_close(
        td.nd.avg_pool2d(x, kernel, stride, padding, count_include_pad=False),
        total / counts,
        terms=windows(abs(x), *shape).sum((-1, -2)) / counts,
    )


def test_pooling_with_ceil_mode():
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 5)
    assert td.nd.max_pool1d(x, 2, ceil_mode=True).tolist() == [[[1, 3, 4]]]
    assert td.nd.avg_pool1d(x, 2, ceil_mode=True).tolist() == [[[0.5, 2.5, 4]]]
    assert td.nd.max_pool1d(x.astype(np.uint8), 2, padding=1, ceil_mode=True).tolist() == [[[0, 2, 4]]]


def test_batch_norm_and_the_loss():
    x, (gamma, beta, mean, var) = normal(4, 6, 5), normal(4, 6)
    shaped = [s[:, None] for s in (gamma, beta, mean, var**2)]
    expected = (x - shaped[2]) / np.sqrt(shaped[3] + 1e-3) * shaped[0] + shaped[1]
    assert_close(
        run(lambda *v: td.sym.batch_norm(*v, eps=1e-3), x, gamma, beta, mean, var**2),
        expected,
        terms=abs(shaped[1]),
    )
    logits, labels = normal(4, 6), np.array([0, 5, 2, 2])
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_close(run(td.sym.cross_entropy, logits, labels), -np.log(probabilities[range(4), labels]).mean())
    with pytest.raises(IndexError, match="label -1"):
        run(td.sym.cross_entropy, logits, labels - 1)


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (td.sym.matmul, [(2, 3), (4, 5)], "matmul.*inner sizes, got 3 and 4"),
        (td.sym.linear, [(2, 3), (5, 4)], r"linear.*\(5, 3\), got \(5, 4\)"),
        (td.sym.conv2d, [(1, 3, 8, 8), (4, 2, 3, 3)], "conv2d.*2 channels.*got 3"),
        (td.sym.conv2d, [(3, 8, 8), (4, 3, 3, 3)], "4 dimensions"),
        (td.sym.conv2d, [(1, 3, 2, 2), (4, 3, 3, 3)], "holds a window"),
        (td.sym.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3), (5,)], r"bias of shape \(4,\), got \(5,\)"),
        (lambda x, w: td.sym.conv2d(x, w, stride=0), [(1, 3, 8, 8), (4, 3, 3, 3)], "stride to be at least 1"),
        (lambda x: td.sym.max_pool2d(x, 2, padding=-1), [(1, 3, 8, 8)], "padding to be at least 0"),
    ],
)
def test_refusals(function, shapes, message):
    with pytest.raises(ValueError, match=message):
        run(function, *[normal(*shape) for shape in shapes])


def test_a_vector_unit_that_the_processor_lacks(monkeypatch):
    monkeypatch.setenv("TREADLE_VECTORS", "mmx")
    with pytest.raises(ValueError, match=r"TREADLE_VECTORS is 'mmx'.*neon"):
        run(td.sym.exp, normal(3))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_product_with_no_terms_is_its_bias(dtype):
    arrays = {"x": np.ones((2, 0), dtype), "w": np.ones((3, 0), dtype), "b": np.arange(3, dtype=dtype)}
    x, w, b = map(td.sym.Variable, arrays)
    executor = (td.sym.linear(x, w, b) - x @ w.T).bind(arrays)
    assert all(step.kernel for step in executor._planner.bound.program.steps)
    np.testing.assert_array_equal(executor.run()[0], np.tile(arrays["b"], (2, 1)), strict=True)


def test_an_empty_intermediate():
    assert_same(run(lambda x, w: x @ abs(w), normal(2, 0), normal(0, 3)), np.zeros((2, 3), np.float32))


def test_the_threads_of_blas_change_no_bit_of_a_convolution():
    code = """
        import hashlib, numpy as np, treadle as td
        x, w = (np.random.default_rng(0).random((n, 128, s, s), "f4") for n, s in [(8, 28), (128, 3)])
        y = td.sym.conv2d(td.sym.Variable("x"), td.sym.Variable("w")).bind(x=x, w=w).run()[0]
        print(hashlib.sha256(y.tobytes()).hexdigest())
    """
    assert python(code, OPENBLAS_NUM_THREADS=1) == python(code, OPENBLAS_NUM_THREADS=2)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("shape", [(2, 2), (8, 16), (21, 37), (300, 5), (19, 9001)])
def test_a_vector_times_rows_that_are_read_in_place(shape, dtype):
    random = np.random.default_rng(0)
    a = random.integers(-9, 9, (shape[0] + 1, shape[1] + 3)).astype(dtype)[:0:-1, 2:-1]
    x, bias = (random.integers(-9, 9, size).astype(dtype) for size in shape)
    np.testing.assert_array_equal(td.asarray(x) @ td.asarray(a), x @ a)
    np.testing.assert_array_equal(td.asarray(a).T @ td.asarray(x), x @ a)
    layer = run(lambda v, w, b: td.sym.relu(td.sym.linear(v, w.T, b) + b), x, a, bias)
    np.testing.assert_array_equal(layer, np.maximum(x @ a + 2 * bias, 0))


def test_prefetching_the_rows_of_an_uncached_matrix_changes_nothing(monkeypatch):
    monkeypatch.setattr(matrix_vector, "_UNCACHED", 0)
    monkeypatch.setattr(matrix_vector, "_STREAMED", 0)
    x, a = (np.random.default_rng(0).integers(-3, 4, shape).astype("f4") for shape in [(3, 43), (43, 77)])
    executor = (td.sym.Variable("x") @ td.sym.Variable("a")).bind(x=x, a=a)
    for rows in 1, 3:
        assert_same(executor.run(x=x[:rows], a=a)[0], x[:rows] @ a)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_long_dot_product_in_pieces(dtype):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 10 * 2**15 + 37)).astype(dtype)
    executor = (td.sym.Variable("a", ("n",)) @ td.sym.Variable("b", ("n",))).bind(a=a, b=b)
    for size in len(a), 9 * 2**15, 9 * 2**15 + 1, 2**18, 2**15 + 1, 2**15 + 33, 2**15:
        assert_same(executor.run(a=a[:size], b=b[:size])[0], np.asarray(a[:size] @ b[:size]))
    assert td.asarray(a[::-1]) @ td.asarray(b) == a[::-1] @ b
