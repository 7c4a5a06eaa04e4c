import itertools
import math

import numpy as np
import pytest
import scipy.special
from support import assert_close, assert_same, normal, run

import treadle as td
import treadle.ops  # fills the registry
from treadle.graph.registry import registry

UFUNCS = {
    name: op.reference for name, op in registry.items() if isinstance(op.reference, np.ufunc) and op.scalar
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, 1e-30, -1e4, np.inf, -np.inf, np.nan]


def samples(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array(SPECIAL, dtype)
    if dtype == "bool":
        return np.array([True, False])
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, 3, 7, 40, info.max, *([-1, -7, info.min] if info.min else [])], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32", "uint8", "int64", "bool"])
def test_every_ufunc_matches_numpy_on_edge_values(dtype):
    """All the ops go into one graph, so that a few fused loops cover them."""
    a, b = np.array(list(itertools.product(samples(dtype), repeat=2)), dtype).T.copy()
    expected = {}
    for name, ufunc in UFUNCS.items():
        try:
            with np.errstate(all="ignore"):
                expected[name] = ufunc(*(a, b)[: ufunc.nin])
        except (TypeError, ValueError):
            continue
    assert len(expected) > 30

    def everything(x, y):
        x, y = td.sym.where(x == x, x, x), td.sym.where(x == x, y, y)  # one root, so that they all fuse
        return [getattr(td.sym, name)(*(x, y)[: UFUNCS[name].nin]) for name in expected]

    for (name, wanted), actual in zip(expected.items(), run(everything, a, b), strict=True):
        assert actual.dtype == wanted.dtype, name
        if wanted.dtype.kind == "f":
            info = np.finfo(wanted.dtype)
            np.testing.assert_allclose(actual, wanted, rtol=4 * info.eps, atol=info.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=name)


@pytest.mark.parametrize(
    ("name", "reference", "ulps"),
    [
        ("exp", np.exp, 1.5),
        ("log", np.log, 1.5),
        ("tanh", np.tanh, 2),
        ("erf", scipy.special.erf, 2),
        ("sin", np.sin, 2.5),
        ("cos", np.cos, 2.5),
        ("sigmoid", scipy.special.expit, 3),
    ],
)
def test_vector_functions_keep_their_stated_error(name, reference, ulps):
    x = np.arange(0, 2**32, 2039, dtype=np.uint64).astype(np.uint32).view(np.float32)
    actual = getattr(td.nd, name)(x).numpy()
    with np.errstate(all="ignore"):
        exact = reference(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    assert_same(actual[~finite], rounded[~finite])
    assert (np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= ulps


def test_gelu_keeps_its_stated_error():
    x = np.arange(0, 2**32, 2039, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = x[np.isfinite(x) & (np.abs(x) > 1e-30)]
    wide = x.astype(np.float64)
    assert np.abs((td.nd.gelu(x).numpy() - wide * scipy.special.ndtr(wide)) / wide).max() < 1.5e-7
    special = td.nd.gelu(np.array([np.inf, -np.inf, np.nan, 0], np.float32)).numpy()
    np.testing.assert_array_equal(special, [np.inf, np.nan, np.nan, 0])


def test_activations():
    x = np.linspace(-12, 12, 501, dtype=np.float32)
    wide = x.astype(np.float64)
    inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)
    cases = [
        (td.sym.relu, np.maximum(wide, 0)),
        (td.sym.gelu, wide * scipy.special.ndtr(wide)),
        (lambda v: td.sym.gelu(v, "tanh"), wide / 2 * (1 + np.tanh(inner))),
        (td.sym.softplus, np.log1p(np.exp(wide))),
        (lambda v: td.sym.leaky_relu(v, 0.2), np.maximum(wide, 0.2 * wide)),
        (lambda v: v.clip(-1, 2), wide.clip(-1, 2)),
        (lambda v: v**2 + abs(v) ** 0.5 + 2**v, wide**2 + abs(wide) ** 0.5 + 2**wide),
    ]
    for index, (function, expected) in enumerate(cases):
        is_gelu = index in (1, 2)  # x / 2 + x / 2 * curve, which cancels for negative x
        assert_close(run(function, x), expected, 1e-6, terms=abs(wide) * is_gelu)
    assert np.isnan(td.nd.relu(np.float32("nan")).item())


LAYOUTS = {
    "dense": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[..., ::-1].copy()[..., ::-1],
    "sliced": lambda a: np.repeat(a, 2, -1)[..., ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shapes",
    [
        ((70_001,), (1,)),
        ((300, 1, 130), (7, 1)),
        ((5, 3), (3,)),
        ((40_000, 3), (40_000, 1)),
        ((2, 0, 3), (3,)),
        ((2, 3, 4, 5, 6), (3, 1, 5, 1)),
    ],
)
def test_broadcasting_over_any_strides(shapes, layout):
    a, b = (LAYOUTS[layout](normal(*shape)) for shape in shapes)
    assert_same(run(lambda x, y: x - y, a, b), a - b)
    assert_same(td.asarray(a) - td.asarray(b), a - b)


@pytest.mark.parametrize("other", [2, 2.5, True, np.float64(2), np.int8(3), np.ones(3, np.int64)])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_promotion_is_numpys(dtype, other):
    a = np.arange(3).astype(dtype)
    assert_same(run(lambda x: other * x, a), other * a)
    assert_same(td.array(a) * other, a * other)


def test_numbers_out_of_range():
    a = np.array([1, 200], np.uint8)
    assert_same(run(lambda x: x < 300, a), a < 300)
    assert_same(td.array(a) > -1, a > -1)
    with pytest.raises(OverflowError, match=r"add.*300"):
        td.array(a) + 300
    big = np.array([2**63, 5], np.uint64)
    assert_same(run(lambda x, y: x > y, big, np.array([-1, 7])), [True, False])


def test_conversions_round_as_numpy_does():
    wide = np.array([1 + 2**-11 + 2**-40, 65519.99, 65520, -2.9, 2**-25 + 2**-60, 0.0])
    with np.errstate(over="ignore"):
        assert_same(run(lambda x: x.astype("float16"), wide), wide.astype("float16"))
    assert_same(run(lambda x: x.astype("int32"), wide), wide.astype("int32"))
    assert_same(run(lambda x: x.astype(bool), wide), wide.astype(bool))
    assert_same(run(lambda x: x.astype("uint64"), np.array([2.0**63, 3])), np.array([2**63, 3], np.uint64))


def test_errors_name_the_op_and_the_types():
    with pytest.raises(TypeError, match=r"bitwise_and.*expected integer or bool.*float32"):
        td.array(normal(3)) & 1
    with pytest.raises(ValueError, match=r"add.*\(3,\) and \(4,\)"):
        td.nd.add(normal(3), normal(4))
    with pytest.raises(ValueError, match="negative"):
        run(lambda x: x**-1, np.array([2]))
    with pytest.raises(TypeError, match="complex"):
        td.nd.relu(td.array([1j]))
