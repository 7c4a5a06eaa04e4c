import numpy as np
import pytest
from cuda_cases import DTYPES, activations, bind, edge_values, every_cast, every_ufunc, needs_gpu, on_gpu
from support import assert_same, normal

import treadle as td
from treadle.lowering.reductions import index_space as _reduce_space

pytestmark = needs_gpu


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_matches_numpy_on_edge_values(dtype):
    function, expected = every_ufunc(dtype)
    assert len(expected) > 30
    for (name, wanted), actual in zip(expected.items(), on_gpu(function, *edge_values(dtype)), strict=True):
        assert actual.dtype == wanted.dtype, name
        if wanted.dtype.kind == "f":
            info = np.finfo(wanted.dtype)
            np.testing.assert_allclose(actual, wanted, rtol=6 * info.eps, atol=info.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, wanted, err_msg=name)


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_give_the_cpus_results(dtype):
    x = np.unique(edge_values(dtype)[0])
    for actual, wanted in zip(on_gpu(every_cast, x), bind(every_cast, x, backend="cpu").run(), strict=True):
        assert_same(actual, wanted)


def test_activations_give_the_cpus_results():
    x = normal(77)
    for actual, wanted in zip(on_gpu(activations, x), bind(activations, x, backend="cpu").run(), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=3e-7)


@pytest.mark.parametrize("limit", [2**31 - 1, 37])
def test_any_strides_and_broadcasts(limit, monkeypatch):
    monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", limit)
    a, b, c = normal(6, 5, 8).transpose(2, 0, 1)[::-2], normal(6, 1)[::-1], np.float32(3)[...]
    assert_same(on_gpu(lambda x, y, z: (x - y) * z + 2, a, b, c)[0], (a - b) * c + 2)


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (33,), (1025,)])
def test_any_size(shape):
    x = normal(*shape, seed=0)
    assert_same(on_gpu(lambda v: v * v + v, x)[0], x * x + x)


def test_a_chain_is_one_kernel():
    executor = bind(lambda x: td.sym.tanh(x * 2 + 1) - x, normal(9))
    assert [node.attrs["by"] for node in executor.symbol.nodes] == ["cuda_elementwise"]
    assert len(executor._planner.bound.program.steps) == 2  # and the download
