import numpy as np
import pytest
import scipy.special
from cuda_cases import REDUCTIONS, bind, data_for, needs_gpu, on_gpu, steps
from reduction_helpers import scrambled
from support import assert_close, assert_same, normal

import treadle as td
from treadle.kernels.cuda import gpu
from treadle.lowering.reductions import index_space as _reduce_space

pytestmark = needs_gpu


def reference(op, x, axis):
    wide = x.astype("f8") if x.dtype.kind == "f" else x
    if op == "norm":
        return np.sqrt((wide**2).sum(axis))
    return getattr(np if hasattr(np, op) else scipy.special, op)(wide, axis=axis)


def terms_of(op, x, axis):
    """The sizes that an op's rounding is relative to, besides that of its result."""
    if op == "softmax":  # an exponent's rounding grows with it, and weights below the normal range may be 0
        limits = np.finfo(x.dtype)
        return reference(op, x, axis) * -reference("log_softmax", x, axis) + float(limits.tiny / limits.eps)
    if op == "log_softmax":  # the logarithm of a sum that is near 1
        return 1
    return reference(op, abs(x), axis) if op in ("sum", "mean") else 0


@pytest.mark.parametrize(("op", "dtype"), REDUCTIONS)
def test_every_reduction_matches_numpy_and_the_cpu(op, dtype):
    for shape, axis in ((2, 301), 1), ((70, 5), 0), ((3, 4), 1):
        x = data_for(op, shape, dtype)

        def function(v, axis=axis):
            return getattr(td.sym, op)(v, axis=axis)

        (actual,), (cpu,) = on_gpu(function, x), bind(function, x, backend="cpu").run()
        assert actual.dtype == cpu.dtype
        if actual.dtype.kind == "f":
            for wanted in cpu, reference(op, x, axis):
                assert_close(
                    actual,
                    wanted,
                    8 * np.finfo(actual.dtype).eps,
                    terms=terms_of(op, x, axis),
                )
        else:
            assert_same(actual, reference(op, x, axis))


@pytest.mark.parametrize("seed", range(6))
def test_any_axes_and_strides_with_forced_splits(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for cuts in (1, 2, 7):
        x = scrambled(rng)
        while not 1 < x.size < 600:
            x = scrambled(rng)
        monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", max(2, x.size // cuts) if cuts > 1 else 2**31 - 1)
        axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.6).tolist())
        axis = [None, *range(x.ndim)][rng.integers(x.ndim + 1)]
        total, variance, position = on_gpu(lambda v, a=axes, b=axis: [v.sum(a), v.var(a), v.argmax(b)], x)
        assert_same(total, x.sum(axes))
        assert_same(position, x.argmax(axis))
        np.testing.assert_allclose(variance, x.astype("f8").var(axes), 1e-6, 1e-12)


def test_states_are_carried_between_pieces_wider_than_the_output(monkeypatch):
    monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", 300)
    x = np.repeat(np.array([60000, -60000, 1], np.float16), 500)
    executor = bind(td.sym.sum, x)
    assert len(steps(executor)) > 10
    assert_same(executor.run()[0], np.float16(500))


@pytest.mark.parametrize(
    ("dtype", "offset", "scale"), [("f4", 1e6, 1), ("f4", 0, 1e30), ("f8", 1e12, 1), ("f8", 0, 1e300)]
)
def test_moments_neither_cancel_nor_overflow(dtype, offset, scale, monkeypatch):
    monkeypatch.setattr(_reduce_space, "OFFSET_LIMIT", 400)
    x = (normal(700, dtype="f8") * scale + offset).astype(dtype)
    expected = ((x.astype("f8") - offset) / scale).std() * scale
    np.testing.assert_allclose(on_gpu(td.sym.std, x)[0], expected, 4 * np.finfo(dtype).eps)


def test_nans_ties_and_empty_inputs():
    x = np.zeros((3, 200), np.float32)
    x[0, [150, 77]], x[1, [199, 31]], x[2, 100] = np.nan, 5, -np.inf
    ops = td.sym.argmax, td.sym.argmin, td.sym.max, td.sym.sum
    for op, actual in zip(ops, on_gpu(lambda v: [each(v, 1) for each in ops], x), strict=True):
        assert_same(actual, getattr(np, op.__name__)(x, 1))
    total, mean = on_gpu(lambda v: [v.sum(1), v.mean(1)], x[:, :0])
    assert_same(total, np.zeros(3, np.float32))
    assert np.isnan(mean).all()


def test_producers_are_computed_inside_the_reduction():
    x, y = normal(4, 50), normal(50)
    executor = bind(lambda a, b: td.sym.exp(a - b).mean(1), x, y)
    assert len(steps(executor)) == 2
    assert_close(executor.run()[0], np.exp(x - y).mean(1), 1e-6)


def test_softmax_over_several_axes_and_written_out():
    x = normal(4, 3, 5) * 100
    assert_close(on_gpu(lambda v: td.sym.softmax(v, (0, 2)), x)[0], scipy.special.softmax(x, (0, 2)), 1e-6)
    written = on_gpu(lambda v: (e := td.sym.exp(v)) / e.sum(-1, keepdims=True), x)[0]
    assert_close(written, scipy.special.softmax(x, -1), 1e-6)


def test_layer_norm():
    x, gamma, beta = normal(4, 40) + 100, normal(40), normal(40, seed=1)
    wide = x.astype("f8")
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(
        wide.var(1, keepdims=True) + 1e-5
    ) * gamma + beta
    assert_close(on_gpu(td.sym.layer_norm, x, gamma, beta)[0], expected, 1e-6, terms=abs(gamma) + abs(beta))


def test_rms_norm():
    x, gamma = normal(4, 40), normal(40)
    expected = x / np.sqrt((x.astype("f8") ** 2).mean(1, keepdims=True) + 1e-5) * gamma
    assert_close(on_gpu(td.sym.rms_norm, x, gamma)[0], expected, 1e-6)


@pytest.mark.parametrize(("shape", "axis"), [((1, 9000), 1), ((700, 33), 0), ((9, 300), 1)])
def test_blocks_of_the_hardwares_size(shape, axis, monkeypatch):
    monkeypatch.setattr(gpu(), "threads", 256)
    monkeypatch.setattr(gpu(), "resident", 1024)
    x = normal(*shape)
    assert_close(on_gpu(lambda v: v.var(axis), x)[0], x.astype("f8").var(axis), 1e-6)


def test_more_than_2_to_the_31_elements():
    if type(gpu()).__name__ == "Simulator":
        pytest.skip("needs hardware")
    x = np.zeros(2**31 + 2**20, np.uint8)
    x[::2], x[-3] = 2, 7
    total, variance, position = on_gpu(lambda v: [v.sum(), v.var(), v.argmax()], x)
    assert (total, position) == (x.size + 7, x.size - 3)
    np.testing.assert_allclose(variance, (2 * x.size + 49) / x.size - ((x.size + 7) / x.size) ** 2, 1e-12)
