"""Reductions against NumPy: axes, layouts, dtypes, special values and errors."""

import warnings

import numpy as np
import pytest
import scipy.special
from reduction_helpers import layouts, lowered, scrambled, temporary_bytes
from support import assert_same, normal, python, run

import treadle as td

PEERS = {
    name: getattr(np, name) for name in ("sum", "prod", "mean", "min", "max", "any", "all", "var", "std")
}
PEERS |= {"argmin": np.argmin, "argmax": np.argmax, "logsumexp": scipy.special.logsumexp}
PEERS["norm"] = lambda x, axis, keepdims=False: np.linalg.vector_norm(x, axis=axis, keepdims=keepdims)
DTYPES = [np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]


def quietly(function, *args, **options):
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(function(*args, **options))


def check(op, x, **options):
    """Hold an op to NumPy's result dtype, and to NumPy's values computed in float64."""
    actual = getattr(td.nd, op)(td.asarray(x), **options).numpy()
    expected = quietly(PEERS[op], x if x.dtype.kind == "f" or op != "logsumexp" else x / 1.0, **options)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.dtype.kind != "f":
        return assert_same(actual, expected)
    wide = quietly(lambda: PEERS[op](x.astype(np.float64), **options).astype(actual.dtype))
    tolerance = np.finfo(actual.dtype).eps * (2000 if actual.dtype == np.float64 else 2)
    return np.testing.assert_allclose(actual, wide, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("op", PEERS)
def test_every_axis_and_layout(op):
    x = 1 + normal(5, 37, 67) / 8
    x[2, 5:9] = 0
    for view in layouts(x):
        for axis in (None, 0, 1, -1) if op.startswith("arg") else (None, 0, 1, -1, (0, 2), (2, 1), ()):
            check(op, view, axis=axis, keepdims=axis == 1)


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_and_strides(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        x = scrambled(rng, "float64" if seed == 0 else "float32")
        axes = tuple(int(axis) for axis in rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)])
        for op in ("sum", "max", "var", "logsumexp"):
            check(op, x, axis=axes)
        check("argmax", x, axis=axes[0])
        check("argmin", x, axis=None)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(dtype):
    rng = np.random.default_rng(0)
    if dtype.kind == "f":
        x = (1 + rng.standard_normal((19, 300)) / 16).astype(dtype)
    elif dtype.kind == "b":
        x = rng.random((19, 300)) < np.linspace(0, 1, 300)
    else:
        x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (19, 300), dtype, endpoint=True)
    for op in ("sum", "prod", "mean", "max", "argmin", "all", "std"):
        for axis in (0, 1):
            check(op, x, axis=axis)


@pytest.mark.parametrize(
    ("op", "given", "dtype"),
    [
        ("sum", "i8", "i1"),
        ("sum", "f4", "f8"),
        ("sum", "f4", "i8"),
        ("sum", "i1", "?"),
        ("sum", "i8", "f4"),
        ("prod", "i1", "i1"),
        ("mean", "f4", "f8"),
        ("mean", "i8", "i8"),
        ("var", "f4", "f8"),
    ],
)
def test_dtype_argument(op, given, dtype):
    x = (np.arange(-40, 110).reshape(3, 50) * 0.75).astype(given)
    expected = PEERS[op](x, axis=1, dtype=dtype)
    np.testing.assert_allclose(
        getattr(td.nd, op)(x, axis=1, dtype=dtype).numpy(), expected, 1e-14, strict=True
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", PEERS)
def test_nan_and_infinities(op, dtype):
    specials = [[np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.inf, np.inf], [np.inf, np.nan, np.nan]]
    for length in (5, 20_000):
        x = np.ones((3 * len(specials) + 1, length), dtype)
        x[-1] = -np.inf
        for row, values in enumerate(specials):
            for shift, places in enumerate(([0, 1, 2], [-1, 2, 0], [length // 2, -1, 1])):
                x[3 * row + shift, places[: len(values)]] = values
        check(op, x, axis=1)
        check(op, x.T.copy(), axis=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_var_mean_gives_both(dtype):
    x = normal(6, 9000, dtype=dtype)
    x[0, 0], x[1, -1], x[2, 3] = np.inf, -np.inf, np.nan
    for view in layouts(x):
        variance, mean = td.nd.var_mean(td.asarray(view), axis=1, correction=1)
        np.testing.assert_allclose(variance, quietly(np.var, x.astype("f8"), axis=1, ddof=1), 1e-7)
        np.testing.assert_allclose(mean, x.astype("f8").mean(axis=1), 1e-7)


def test_ties_go_to_the_first_in_c_order():
    x = np.zeros((300, 700), np.float32)
    x[[250, 7, 7], [3, 650, 690]] = 1
    x[0, 1] = -0.0
    for view in layouts(x):
        assert td.nd.argmax(td.asarray(view)).numpy() == 7 * 700 + 650
        assert td.nd.argmin(td.asarray(view)).numpy() == 0


@pytest.mark.parametrize("op", PEERS)
def test_empty_and_scalar_operands(op):
    check(op, np.array(2.5, np.float32), axis=None)
    check(op, np.zeros((0, 3), np.float32), axis=1)
    if op.endswith(("min", "max")):
        with pytest.raises(ValueError, match="at least one element"):
            getattr(td.nd, op)(np.zeros((0, 3), np.float32), axis=0)
    else:
        check(op, np.zeros((0, 3), np.float32), axis=0)


@pytest.mark.parametrize("order", [None, 0, 1, 2, 3, -1, 0.5, np.inf, -np.inf])
def test_vector_norms(order):
    x = normal(7, 40)
    x[0, 0] = 0
    expected = quietly(np.linalg.norm, x, order, 1)
    np.testing.assert_allclose(td.nd.norm(x, order, 1).numpy(), expected, 1e-5, strict=True)


@pytest.mark.parametrize("order", ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf])
def test_matrix_norms(order):
    x = normal(5, 6, 7)
    for axis, keepdims in (((0, 2), False), ((2, 1), True)):
        expected = np.linalg.norm(x, order, axis, keepdims)
        np.testing.assert_allclose(td.nd.norm(x, order, axis, keepdims).numpy(), expected, 1e-5, strict=True)


def test_corrections_and_methods():
    x = normal(4, 9)
    array = td.array(x)
    for correction in (1, 2.5, 9, 12):
        expected = quietly(np.var, x, axis=1, ddof=correction)
        np.testing.assert_allclose(td.nd.var(array, 1, correction), expected, 1e-6)
        np.testing.assert_allclose(array.std(axis=1, ddof=correction), np.sqrt(expected), 1e-6)
    np.testing.assert_allclose(np.var(array, ddof=1), x.var(ddof=1), 1e-6)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: td.nd.sum(x, axis=2), np.exceptions.AxisError, "out of bounds"),
        (lambda x: td.nd.mean(x, axis=(0, -2)), ValueError, "distinct axes"),
        (lambda x: td.nd.max(x, axis=0.5), TypeError, "integer for the axis"),
        (lambda x: td.nd.argmax(x, axis=(0, 1)), TypeError, "one axis or None"),
        (lambda x: td.nd.sum(x, dtype="complex64"), TypeError, "got complex64"),
        (lambda x: td.nd.var(x, dtype="int32"), TypeError, "float64 for dtype"),
        (lambda x: td.nd.var(x, correction=1, ddof=1), ValueError, "either correction or ddof"),
        (lambda x: td.nd.std(x, correction="1"), TypeError, "number for correction"),
        (lambda x: td.nd.norm(x, 3), ValueError, "over two axes"),
        (lambda x: td.nd.norm(x, "fro", axis=0), ValueError, "vector norm"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call(normal(3, 4))


def test_shapes_are_inferred_as_far_as_they_go():
    x = td.sym.Variable("x", (None, 3, 5))
    assert td.sym.max(x, axis=1).shape == (None, 5)
    assert td.sym.var(x, axis=(0, 2), keepdims=True).shape == (1, 3, 1)


@pytest.mark.parametrize("op", ["sum", "var", "argmax", "logsumexp", "any"])
def test_no_layout_or_dtype_is_copied(op):
    for view in layouts(np.zeros((2048, 2048), np.float16)):
        for axis in (None, 0, 1):
            steps = lowered(op, view, axis=axis)
            assert all(step.kernel for step in steps)
            assert temporary_bytes(steps) < view.nbytes / 8


def test_results_are_the_same_bits_on_any_engine():
    def many(x):
        return [x.sum(), x.var(axis=0), x.mean(axis=1), td.sym.logsumexp(x), td.sym.softmax(x), x.cumsum(0)]

    x = normal(1500, 1100, dtype="float64")
    with td.engine.NaiveEngine():
        expected = run(many, x)
    for workers in (1, 2, 8):
        with td.engine.ThreadedEngine(workers=workers):
            for actual, wanted in zip(run(many, x), expected, strict=True):
                assert_same(actual, wanted)


def test_new_shapes_and_layouts_compile_nothing(tmp_path):
    code = """
        import numpy as np, treadle as td
        from treadle.kernels import compiling
        td.engine.NaiveEngine().__enter__()
        x = td.sym.Variable("x")
        executor = x.var(axis=0).simple_bind({"x": (4, 4)})
        softmax = td.sym.softmax(x).simple_bind({"x": (4, 4)})
        executor.run()
        compiled = []
        with compiling(compiled.append):
            for shape in (3, 2**16), (5000, 7), (1, 33):  # longer rows need other kernels
                assert np.allclose(softmax.run({"x": np.ones(shape, "f")})[0], 1 / shape[1])
            for x in np.ones((3, 70000), "f"), np.ones((9, 50000), "f").T, np.ones((50, 50), "f")[::2, ::3]:
                assert not executor.run({"x": x})[0].any()
        print(compiled)
    """
    assert python(code, TREADLE_CACHE_DIR=tmp_path) == "[]"


def test_narrow_vectors():
    code = """
        import numpy as np, scipy.special, treadle as td
        x = np.random.default_rng(0).standard_normal((131, 203)).astype("float32")
        for axis in 0, 1:
            np.testing.assert_allclose(td.nd.var(x, axis), x.var(axis), 1e-5)
            np.testing.assert_array_equal(td.nd.argmax(x, axis), x.argmax(axis))
            np.testing.assert_allclose(td.nd.cumsum(x, axis), x.cumsum(axis), atol=1e-4)
        np.testing.assert_allclose(td.nd.softmax(x), scipy.special.softmax(x, 1), 1e-5)
        print("right")
    """
    assert python(code, TREADLE_VECTORS="neon") == "right"
