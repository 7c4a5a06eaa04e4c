"""The functions that are written again on NDArrays equal NumPy's, and leave it their rarer arguments."""

import numpy
import pytest

import treadle as td
import treadle.numpy

FUSED = """
np.diff(a), np.diff(a * 2, 3, 0), np.diff(v, axis=-2), np.diff(i), np.diff(a.T + 1j)
np.gradient(a), np.gradient(a.T, 0.3), np.gradient(v, 0.5, a[0, 0], axis=(2, 0)), np.gradient(f, 3, axis=1)
np.pad(a, 2), np.pad(v * 2, (1, 0), constant_values=1.5), np.pad(i, [(0, 3), (2, 1)])
np.pad(a, 0), np.pad(m, 1)
*[np.pad(a, ((3, 0), (1, 5)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
*[np.pad(v, [[1]], mode=mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
np.stack([a * 2, a, a[::-1]]), np.stack((v, v + 1), -1), np.stack([m, ~m], axis=1), np.array([f, f * f])
np.meshgrid(a[0], i[:, 0]), np.meshgrid(a[0], a[:2, :3], f[:, 1], indexing="ij")
np.tile(a, 2), np.tile(a[0], (3, 1)), np.tile(v, [2, 1]), np.tile(i + 1, (2, 1, 3)), np.tile(a, 1)
np.cross(v, v[::-1]), np.cross(v[0, 0], v), np.cross(v[0, 0], v[1, 1]), np.cross(i[:, :3], i[:, 3:6])
np.round(a * 4), np.around(f * 4, 0), np.roll(a, 3, 1)
np.isclose(a, a + 1e-5 * a[::-1]), np.isclose(odd, odd[:, None]), np.isclose(f, a, 0, 1e-8)
np.isclose(a, 0.5, 1.0)
np.select([a > 1, a > 0, m], [a * 2, 5, a[0]]), np.select((m,), (1.5,), f), np.select([m[0]], [f], 0.1)
np.zeros_like(a.T * 2), np.ones_like(i + 1)
""".strip().splitlines()

LEFT_TO_NUMPY = """
np.diff(m), np.diff(a, 0), np.diff(a, 99), np.diff(a, prepend=0), np.diff([1, 3]), np.diff(a[:0])
np.gradient(i), np.gradient(a, edge_order=2), np.gradient(a[0], np.arange(38) ** 2), np.gradient(a[:2])
np.pad(a, 50, "wrap"), np.pad(a.T, 1), np.pad(a, 1, "mean"), np.pad(a, 1, constant_values=(1, 2))
np.pad(i, 1, constant_values=1.5), np.pad(a, 2, "reflect", reflect_type="odd"), np.pad(a[:2], 1, "reflect")
np.stack([a, f]), np.stack([a.T, a.T]), np.stack(v), np.stack([a, a], dtype="f"), np.array([a[0, 0], a[0, 1]])
np.meshgrid(a[0]), np.meshgrid(a[0], a[1], sparse=True), np.meshgrid(a[0], [1, 2])
np.tile(a, 0), np.tile(a.T, ())
np.cross(v, [1, 2, 3]), np.cross(a[:3], a[3:6], axis=0), np.cross(f[:, :3], a[:, :3])
np.round(a, 2), np.round(i), np.isclose(i, a), np.isclose(odd, odd, equal_nan=True), np.isclose(a, 1)
np.select([m, ~m], [a, f]), np.select([m], [1]), np.select([m], [i], 0.5), np.zeros_like(a * 2, int)
""".strip().splitlines()

MISTAKES = """
np.diff(a, axis=2)
np.diff(a, -1)
np.gradient(a, 1, 2, 3)
np.pad(a, -1)
np.pad(a, 1.5)
np.pad(a, [(1, 1)] * 3)
np.pad(a, 1, "edge", constant_values=1)
np.stack([a, a[1:]])
np.stack([a, a], 3)
np.meshgrid(a[0], a[1], indexing="z")
np.tile(a, -1)
np.cross(a, a)
np.select([a], [a])
np.select([m, m], [a])
np.isclose(a, a.T)
np.linalg.norm(a, axis=2)
""".strip().splitlines()


def run(program, np, array):
    rng = numpy.random.default_rng(0)
    a = rng.normal(size=(45, 38))
    given = {
        "a": a,
        "f": a.astype("f"),
        "i": (a * 9).astype("i2"),
        "m": a < 0.3,
        "v": rng.normal(size=(20, 30, 3)),
    }
    given["odd"] = numpy.array([0, 1e-9, 1, numpy.inf, -numpy.inf, numpy.nan])
    results = eval(f"[{program}]", {"np": np, **{name: array(x) for name, x in given.items()}})
    return [x for each in results for x in (each if isinstance(each, tuple) else [each])]


@pytest.mark.parametrize("np", [treadle.numpy, numpy], ids=["ours", "numpys"])
@pytest.mark.parametrize("program", FUSED + LEFT_TO_NUMPY)
def test_bits_dtypes_and_layouts_are_numpys(program, np, either_methods):
    for ours, theirs in zip(run(program, np, td.array), run(program, numpy, numpy.array), strict=True):
        numpy.testing.assert_array_equal(numpy.asarray(ours), theirs, strict=True)
        assert program in LEFT_TO_NUMPY or ours.flags.c_contiguous == theirs.flags.c_contiguous


@pytest.mark.parametrize("program", FUSED)
def test_numpy_runs_none_of_them(program):
    with td.profile() as profile:
        run(program, treadle.numpy, td.array)
    assert not [row.op for row in profile.rows() if row.op.startswith("numpy.")]


@pytest.mark.parametrize("program", MISTAKES)
def test_a_mistake_gets_numpys_error(program):
    with pytest.raises((TypeError, ValueError)) as expected:
        run(program, numpy, numpy.array)
    with pytest.raises(expected.type) as caught:
        run(program, treadle.numpy, td.array)
    assert str(caught.value) == str(expected.value)


def test_norms_and_closeness(either_methods):
    program = """np.linalg.norm(a), np.linalg.norm(v, axis=-1, keepdims=True), np.linalg.norm(f[0], 2),
        np.linalg.norm(a, 2), np.linalg.norm(i, axis=0), np.allclose(a, f), np.allclose(a, -a)"""
    expected = run(program, numpy, numpy.array)
    for np in treadle.numpy, numpy:
        results = run(program, np, td.array)
        for ours, theirs in zip(results[:-2], expected, strict=False):
            numpy.testing.assert_allclose(ours, theirs, rtol=4 * numpy.finfo(theirs.dtype).eps, strict=True)
        assert results[-2] is True and results[-1] is False
    assert type(results[0]) is numpy.float64


def test_a_result_is_an_array_of_its_own():
    x = td.array(numpy.arange(2000.0))
    results = [*treadle.numpy.meshgrid(x, x[:2]), treadle.numpy.tile(x, 1), treadle.numpy.stack([x])]
    x[...] = -1
    for result in results:
        result += 1
        assert result.min().item() == 1 and x.max().item() == -1


TRANSFORMS = """
fft(z), ifft(z, 200, 0, "ortho"), rfft(a, axis=1), irfft(z, 77), fft(a.T, norm="forward"), rfft(a > 0, 9, 0)
fft2(a), ifft2(z[:, ::-1]), fftn(z.T), ifftn(z, axes=(2, 0)), fft2(a, (3, 4))
fft2(z, (-1, 5)), fftn(z, axes=(1, 1)), fft2(a.astype("f"), axes=[0, 1])
irfft2(rfft2(a), a.shape[1:]), irfftn(rfftn(a)), irfftn(z, (5, 80), (0, 1))
fft(a.reshape(1, -1)), fft(a.reshape(3, -1), axis=0), fft(a.ravel()), fftn(z, axes=())
""".strip().splitlines()


@pytest.mark.parametrize("program", TRANSFORMS)
def test_large_transforms_equal_numpys(program):
    a = numpy.random.default_rng(0).normal(size=(27, 80, 61))
    ours, theirs = (
        eval(
            program,
            {
                "a": np.array(a),
                "z": np.array(a + 1j * a[::-1]),
                **{n: getattr(np.fft, n) for n in np.fft.__all__},
            },
        )
        for np in (treadle.numpy, numpy)
    )
    for x, y in zip(ours, theirs, strict=True):
        numpy.testing.assert_allclose(
            x.numpy(), y, 0, 20 * numpy.finfo(y.dtype).eps * abs(y).max(), strict=True
        )


def test_a_large_transform_waits_its_turn_and_raises_as_numpy_does():
    x = td.nd.zeros((400, 400), "float64")
    td.engine.get().push(lambda: x.numpy().fill(1), writes=[x])
    result = treadle.numpy.fft.fft2(x)
    x[...] = 0
    assert result[0, 0].item() == x.size
    with pytest.raises(ValueError, match="Invalid norm"):
        treadle.numpy.fft.fft2(x, norm="none")
    with pytest.raises(TypeError):
        treadle.numpy.fft.rfft2(result)
