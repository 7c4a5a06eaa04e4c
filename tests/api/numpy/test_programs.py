"""A program gives with `treadle.numpy` what it gives with NumPy, and so do NumPy's functions on NDArrays."""

import pickle

import numpy
import pytest

import treadle as td
import treadle.numpy

# Each sets `r`, or changes one of the arrays of `results`.
ON_ARRAYS = """
r = np.sqrt(a) + np.maximum(a, 2) - np.fabs(a), np.add(a, [1, 2, 3, 4]), np.isnan(a)
r = np.modf(a / 3), np.divmod(i, 2), np.frexp(v), np.gcd(i, 4), np.signbit(a[0, 0])
r = np.add.outer(v, v), np.gcd.outer(i, i), np.add.reduce(a), np.multiply.accumulate(v)
np.multiply(a, a, a); np.fabs(v, out=v); np.negative(i, out=i, where=i > 0)
np.fmax(v[1:], v[:-1] * 3, out=v[1:]); np.add.at(v, i, 1); np.add.reduce(a, 0, None, v[:4])
r = np.sum(a, 0, None, None, True), np.max(a, 1, None, True), np.std(a, 0, None, None, 1)
r = np.sum(a, axis=(0, 1), dtype="f4"), np.argmax(a, keepdims=True), np.cumprod(i, dtype=float)
r = np.where(a > 3, a, 0), np.where(a > 3), np.clip(a, 2, None), np.clip(a, a_min=1, a_max=3)
r = np.dot(a, a.T), np.dot(v, v), np.dot(a, 2), np.outer(a, v), np.einsum("ij,kj->ik", a, a)
r = np.concatenate([a, a], 1), np.concatenate([a, v], None), np.stack([v, v], 1), np.hstack([v, i, [1]])
r = np.vstack([a, v[:4]]), np.tile(v, (2, 2)), np.append(a, 1), np.column_stack([v, v]), np.block([[a], [a]])
r = np.roll(a, 1, 0), np.roll(v, i[1]), np.diff(a), np.diff(v, 9), np.diff(v, prepend=0), np.pad(a, 1)
r = np.sort(-a, None), np.argsort(-a, axis=0), np.triu(a, 1), np.tril(v), np.round(a / 7, 2)
r = np.unique(i % 2, return_counts=True), np.unique_counts(i).counts, np.nonzero(a), np.histogram(a, 3)
r = np.median(a, 0), np.median(a), np.percentile(a, [5, 50]), np.count_nonzero(a, axis=0), np.cov(a)
r = np.linalg.solve(a @ a.T + np.eye(3), v[:3]), np.linalg.svd(a[:2]).S, np.linalg.norm(a)
r = np.fft.fft(v), np.fft.rfft(a, 7, 0), np.fft.irfft(np.fft.rfft(v)), np.fft.ifft2(z), np.fft.fft2(a, (2, 2))
r = np.take(a, i, 1), np.take(v, [9], mode="wrap"), np.repeat(v, 2), np.repeat(i, i), np.copy(a.T)
r = np.zeros_like(a), np.ones_like(i, float), np.full_like(a, v[1]), np.empty_like(a).shape
r = np.shape(a), np.ndim(a), np.size(a, 1), np.iscomplexobj(z), np.result_type(a, z) == complex
np.transpose(a)[0] = 1; np.flip(v)[0] = 2; np.split(i, 3)[1][:] = 3; np.ravel(a)[5] = 4
np.reshape(a, (2, 6))[1] = 0; np.atleast_2d(v)[0, 0] = 7; np.split(v, i[1:])[1][:] = 9
np.einsum("ii->i", a[:, :3])[:] = 0; np.real(z)[0] = 5; np.moveaxis(a, 0, 1)[3] = 1
r = np.reshape(a.T, -1); r += 1
r = np.lib.stride_tricks.sliding_window_view(v, 2); v += 1
r = np.diagonal(a), np.broadcast_arrays(v, v[:1])[0], np.diag(a); a += 1; v += 1
np.cumsum(a, 0, None, a); np.take(v, i, 0, v[3:]); np.round(z / 3, 1, z)
np.copyto(v, 2, where=v > 3); np.fill_diagonal(a, -1); np.putmask(i, i > 0, 8)
r = numpy.zeros(6); assert np.add(v, 1, out=r) is r and np.cumsum(v, out=r) is r
r = np.apply_along_axis(lambda row: np.sum(row) + v[0], 1, a)
a = -a; a.sort(0); v.fill(3); i.put([0], [9]); r = a.argsort(), a.trace(), a.nonzero(), a.round(1)
r = a.diagonal(1), v.searchsorted(2.5), v.compress(v > 2), i.choose([7, 8, 9]), a.tobytes() == b""
r = i.repeat(i), v.repeat(2), z.clip(1), v.clip(2, out=v)
r = a.flatten("F"), a.reshape(4, 3, order="F"), a.copy("F").strides, a.T.flags.f_contiguous, a.ravel("F")
a.view("i8")[0] = 0; v.flat[::2] = 9; a.T.flat[1] = 5; r = list(a.T.flat), a.flat[3], a[1:].base
r = v[:]; r.shape = 2, 3; r[1] = 0
r = z * z + 1j, abs(z), -z / a[1:, :2], z**2, 2**z, z == z.T, np.exp(z), np.angle(z), z @ z
r = a * 1j, v * [1j], np.sum(a, dtype=complex), complex(z[0, 0])
r = z.sum(), z.mean(0), z.var(), z.cumsum(), z.conj().T, z.dot(z), z.real, z.imag, v.imag
r = z[0, 1], z[abs(z) > 2], z[[1, 0]], z.T.reshape(-1), z.copy(), z.flatten(), z.mT, z[:1].squeeze()
z += 1; z *= z.T; z[0] = 2j; z[1, 1] = v[0]; z[abs(z) > 9] = 0; z.imag = 4; z.real += 1; z @= z
r = a.astype(complex), z.astype("c8"), z.astype(bool), np.where(abs(z) > 2, z, 0), np.concatenate([z, z])
s = z[0, 0]; r = s; s += 1; z[...] = 0
s = v[0].astype(complex); r = s; s += 1
""".strip().splitlines()

FROM_NOTHING = """
r = np.zeros(3), np.ones((2, 2), int), np.full(2, 1j), np.eye(2), np.arange(3.0)
r = np.linspace(0, 1, 3, retstep=True)
r = np.ndarray((2, 3), dtype=np.float32); r[:] = 1
r = np.mgrid[0:2, 0:3], np.ogrid[0:1:3j, 0:2], np.r_[v, 0, 1:3], np.c_[v, v], np.mgrid[: i[2]]
r = np.fromfunction(lambda p, q: np.sin(p) * q, (2, 3)), np.meshgrid(v, i), np.indices((2, 2))
r = np.array([v, v]), np.array([[v[0], 1]]), np.array(a, "f4", ndmin=3), np.array(v[0]), np.exp([1, 2])
np.asarray(a)[0] = 1; np.array(v)[0] = 5; np.asarray(i, float)[0] = 5; np.ascontiguousarray(z)[0] = 0
r = numpy.zeros(3); np.asarray(r)[1] = 2; r = np.asarray(r)
r = [isinstance(x, np.ndarray) for x in (a, a[0, 0], 1)], np.isscalar(a.sum()), np.isscalar(a), np.pi
r = np.finfo(a.dtype).eps, np.sqrt(2), np.add.nin, isinstance(np.add, np.ufunc), np.abs is np.absolute
r = np.vectorize(lambda x: x + 1)(a), np.emath.sqrt(-v), np.lib.stride_tricks.as_strided(v, (2,), (16,))
for x in np.nditer(v, op_flags=["readwrite"]): x[...] = 2 * x
g = np.random.default_rng(1); r = g.random(3), g.choice(v, 2, p=v / v.sum()), g.normal(v)
r = np.random.default_rng(1).spawn(1)[0].random(2)
g = np.random.default_rng(1); g.shuffle(a); g.random(out=v)
g = np.random.default_rng(1); g.random(); r = pickle.loads(pickle.dumps(g)).integers(9, size=3)
np.random.seed(3); np.random.shuffle(a); r = np.random.rand(2), np.random.RandomState(4).randn(3)
r = pickle.loads(pickle.dumps(np.sin))(v), pickle.loads(pickle.dumps(np.linalg.norm))(v)
r = np.array(["x", "y"])[i[:2]] == "x", v.astype(str) == "1.0", np.array([None, 1]).shape
""".strip().splitlines()


@pytest.fixture(params=["naive", "threaded"], autouse=True)
def engine(request):
    with td.engine.NaiveEngine() if request.param == "naive" else td.engine.ThreadedEngine(workers=2):
        yield


def flattened(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in flattened(part)]
    return [result]


def results(program, np, make):
    arrays = {"a": numpy.arange(12.0).reshape(3, 4), "v": numpy.arange(1.0, 7), "i": numpy.arange(3)}
    arrays["z"] = numpy.array([[1 + 2j, 3], [-1j, 2 - 1j]])
    scope = {"np": np, "numpy": numpy, "pickle": pickle, "r": 0}
    scope |= {name: make(data) for name, data in arrays.items()}
    exec(program, scope)
    return flattened([scope[name] for name in ("r", *arrays)])


def check(program, np):
    pairs = zip(results(program, np, td.array), results(program, numpy, numpy.array), strict=True)
    for actual, expected in pairs:
        if expected.__class__ is numpy.ndarray and "numpy.zeros" not in program and "==" not in program:
            assert type(actual) is td.NDArray
        numpy.testing.assert_allclose(numpy.asarray(actual), expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("program", ON_ARRAYS + FROM_NOTHING)
def test_only_the_import_changes(program):
    check(program, treadle.numpy)


# Under NumPy's own names, these do not dispatch or give no view.
NO_VIEWS = "stride_tricks", "np.ravel(a)[", "np.atleast_2d(v)[", "np.real(z)[", "np.diagonal(a), np.broadcast"


@pytest.mark.parametrize("program", [x for x in ON_ARRAYS if not any(call in x for call in NO_VIEWS)])
def test_numpys_own_functions_dispatch(program):
    check(program, numpy)
