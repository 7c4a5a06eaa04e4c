"""The compiler refuses code that the simulator accepts, so every kind of kernel is compiled for sm_90."""

import os
import re
from importlib.util import find_spec

import numpy as np
import pytest
from cuda_cases import (
    DRAWS,
    DTYPES,
    REDUCTIONS,
    activations,
    bind,
    data_for,
    edge_values,
    every_cast,
    every_ufunc,
)
from support import normal

import treadle as td
from treadle.kernels.cuda import runtime as _runtime
from treadle.lowering.reductions import index_space as _reduce_space

pytestmark = pytest.mark.skipif(
    not find_spec("numba_cuda") or os.environ.get("NUMBA_ENABLE_CUDASIM") == "1",
    reason="needs the cuda extra, without the simulator",
)


@pytest.fixture
def compiled(monkeypatch):
    """Stand an H100 that can only compile in the place of the GPU. Return the PTX of what gets bound."""
    from numba import cuda

    from treadle.kernels.cuda.hardware import Gpu, python_function, signature

    found = {}

    class Compiler(Gpu):
        def _resident(self):
            return 132 * 2048

        def load(self, source):
            if source not in found:
                found[source], _ = cuda.compile_ptx(python_function(source), signature(source), cc=(9, 0))

    device = Compiler()
    monkeypatch.setattr(_runtime, "_find", lambda: device)
    yield found.values()
    assert found
    for ptx in found.values():
        assert ".target sm_90" in ptx and ".entry" in ptx
        assert not re.search(r"\btrap;|__assertfail|\.extern \.func", ptx)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_ufunc_and_cast_compiles(compiled, dtype):
    bind(every_ufunc(dtype)[0], *edge_values(dtype))
    bind(every_cast, edge_values(dtype)[0])
    assert len(compiled) >= 3


def test_float32_formulas_stay_in_float32(compiled):
    bind(activations, normal(300, 7).T[:, ::2])
    assert not any(".f64" in ptx for ptx in compiled)


@pytest.mark.parametrize(("op", "dtype"), REDUCTIONS)
def test_every_reduction_compiles_with_its_merge(compiled, op, dtype):
    bind(lambda x: getattr(td.sym, op)(x, axis=1), data_for(op, (2, 50_000), dtype))
    assert sum("bar.sync" in ptx for ptx in compiled) == 2


def test_reductions_index_in_32_bits(compiled, monkeypatch):
    monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", 30_000)
    bind(lambda x: (x * x).var(axis=(0, 2)), normal(400, 3, 100))
    bind(lambda x: x.var(axis=(0, 2)), normal(4, 3, 5, 6))
    assert len(compiled) == 4
    for ptx in compiled:
        assert not re.search(r"\b(div|rem)\.[su]64|\.local", ptx)


def test_layer_norm_compiles(compiled):
    bind(td.sym.layer_norm, normal(4, 64), normal(64), normal(64, seed=1))
    assert len(compiled) == 4


@pytest.mark.parametrize(("dtype", "replacement"), DRAWS)
def test_multinomial_compiles(compiled, dtype, replacement):
    bind(lambda w: td.sym.multinomial(w, 5000, replacement), np.ones(100_000, dtype))
    assert len(compiled) == 2 + replacement


def test_a_small_grid_is_configured_without_a_warning_or_a_change_of_filters(monkeypatch):
    from numba import cuda

    from treadle.kernels.cuda.hardware import configure

    kernel = cuda.jit(lambda: None)
    monkeypatch.delattr("warnings.catch_warnings")
    configurations = [configure(kernel, blocks, 64) for blocks in (1, 3, 500)]
    monkeypatch.undo()
    assert [each.griddim for each in configurations] == [(1, 1, 1), (3, 1, 1), (500, 1, 1)]
    assert {each.blockdim for each in configurations} == {(64, 1, 1)}
    assert kernel[128, 64].griddim == (128, 1, 1)
