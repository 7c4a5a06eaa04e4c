"""einsum, cumprod and det against NumPy, and the checks of the ops that serve model readers."""

import numpy as np
import pytest

import treadle as td
from treadle.graph import apply, evaluate, infer

rng = np.random.default_rng(0)


def computed(function, *arrays):
    """Build on variables, expand as bind would, and run the ops' references."""
    variables = [td.sym.Variable(str(i), x.shape, x.dtype) for i, x in enumerate(arrays)]
    return evaluate(infer(function(*variables)).outputs, lambda name: arrays[int(name)])[0]


EQUATIONS = [
    ("ij,jk", (2, 3), (3, 4)),
    ("ba", (2, 3)),
    ("ii", (3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("iii->i", (3, 3, 3)),
    ("i,j->ij", (2,), (3,)),
    (",i->", (), (3,)),
    ("bhqd, bhkd -> bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
    ("...ij,...jk", (5, 1, 2, 3), (4, 3, 2)),
    ("i...,...i->...", (3, 2), (4, 2, 3)),
    ("ab,bc,ca,d->db", (2, 3), (3, 4), (4, 2), (5,)),
    ("ij,ij->i", (2, 1), (2, 3)),
    ("ij,jk->ik", (2, 0), (0, 3)),
    ("aB,Bc", (2, 3), (3, 4)),
]


@pytest.mark.parametrize("dtype", [np.float64, np.int32])
@pytest.mark.parametrize("equation", EQUATIONS, ids=lambda equation: equation[0])
def test_einsum(equation, dtype):
    subscripts, *shapes = equation
    arrays = [np.asarray(rng.uniform(-9, 9, shape)).astype(dtype) for shape in shapes]
    result = computed(lambda *symbols: td.sym.einsum(subscripts, *symbols), *arrays)
    np.testing.assert_allclose(result, np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize(
    "subscripts", ["i", "ijk", "i1", "ii", "ij->k", "ij->ii", "ij,jk", "......", "ij->i->"]
)
def test_einsum_refuses(subscripts):
    with pytest.raises(ValueError, match=r"einsum.*expected"):
        computed(lambda x: td.sym.einsum(subscripts, x), np.ones((2, 3)))


def test_on_arrays():
    x = rng.standard_normal((2, 3, 3)).astype(np.float32)
    for result, expected in [
        (td.nd.einsum("bij,bkj->ik", x, x), np.einsum("bij,bkj->ik", x, x)),
        (td.nd.det(x), np.linalg.det(x)),
        (td.nd.cumprod(x, 1), np.cumprod(x, 1)),
        (td.nd.cumprod(np.int8([100, 2, 3])), np.cumprod(np.int8([100, 2, 3]))),
    ]:
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint64", "bool"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 40, 19), (700, 1, 130), (2, 0, 3)])
def test_cumprod_has_numpy_s_bits(shape, dtype):
    x = np.random.default_rng(0).uniform(0.5, 1.6 if "float" in dtype else 9, shape).astype(dtype)
    for array in (x, x.T, x[::-1, :, ::2]):
        for axis in (0, 1, -1, None):
            with np.errstate(all="ignore"):
                expected = np.cumprod(array, axis)
            np.testing.assert_array_equal(
                td.nd.cumprod(td.asarray(array), axis).numpy(), expected, strict=True
            )


@pytest.mark.parametrize("index", [3, -4, 2**63 - 1])
def test_scatters_and_gathers_check_their_indices(index):
    x, indices, updates = np.zeros((3, 2)), np.array([[index]]), np.ones((1, 2))
    for function in (
        lambda x, i, u: apply("scatter_tuples", x, i, u, reduction="add"),
        lambda x, i, u: apply("scatter_along_axis", x, i, u[:, :1], axis=0, reduction="none"),
        lambda x, i, u: apply("gather_tuples", x, i, batch_axes=0) + u,
    ):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            computed(lambda x, i, u, function=function: function(x, i, u), x, indices, updates)


@pytest.mark.parametrize(
    ("op", "attrs", "cause"),
    [
        ("reshape_keeping", {"shape": (1, 1, 0)}, "size of 0 only on the first 2 axes"),
        ("split_sizes", {"sizes": (1, 1), "count": 2, "axis": 1}, "add up to 3"),
        ("slice_axes", {"starts": (0,), "stops": (1,), "axes": None, "steps": (0,)}, "steps other than 0"),
        (
            "pad_or_crop",
            {"pads": (-3, 0), "axes": (0,), "mode": "constant", "value": 0},
            "at most 2 elements",
        ),
        ("reduce_axes", {"op": "exp", "axes": None, "keepdims": True, "none_is_all": True}, "an op among"),
        ("range_like", {"start": 0, "stop": 1, "step": 0}, "a step other than 0"),
        ("range_like", {"start": 0, "stop": 1e30, "step": 1}, r"at most 2\*\*48 elements"),
        ("bitcast", {"dtype": "int8"}, "a dtype of 8 bytes"),
        ("det", {}, "square matrices"),
    ],
)
def test_bad_attributes_are_refused(op, attrs, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        computed(lambda x: apply(op, x, **attrs), np.ones((2, 3)))


@pytest.mark.parametrize("name", ["tril", "triu"])
@pytest.mark.parametrize("k", [-1, 0, 2])
def test_triangles(name, k):
    x = np.arange(1, 25, dtype="float32").reshape(2, 3, 4)
    np.testing.assert_array_equal(getattr(td.nd, name)(x, k).numpy(), getattr(np, name)(x, k), strict=True)
