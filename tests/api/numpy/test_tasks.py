"""When NumPy's functions wait, what they are ordered with, and what they refuse."""

import inspect
import os
import subprocess
import sys

import numpy
import pytest
from support import assert_same, held_back

import treadle as td
import treadle.numpy as np


@pytest.fixture(autouse=True)
def engine():
    with td.engine.ThreadedEngine(workers=2) as made:
        yield made


@pytest.mark.parametrize("name", ["", "linalg", "fft", "random"])
def test_every_name_is_there(name):
    ours, numpys = (getattr(module, name, module) for module in (np, numpy))
    assert set(ours.__all__) == set(numpys.__all__)
    assert all(hasattr(ours, each) for each in numpys.__all__ if each != "f2py")


def test_signatures_and_defaults_are_numpys():
    assert inspect.signature(np.linalg.norm) == inspect.signature(numpy.linalg.norm)
    assert (np.zeros(1).dtype, td.nd.zeros(1).dtype) == ("float64", "float32")
    assert td.numpy is np is np.zeros(1).__array_namespace__(api_version="2023.12")
    with pytest.raises(ValueError, match="1999"):
        np.zeros(1).__array_namespace__(api_version="1999.12")


WITHOUT_WAITING = """
xp.where(a > 1, a, 0); xp.sum(a, 0); xp.dot(a, a); xp.clip(a, 1, 2); xp.concatenate([a, a]); xp.fabs(a)
xp.stack([a, a]); xp.roll(a, 1); xp.sort(a); xp.triu(a); xp.diff(a); xp.fft.rfft(a)
xp.median(a, 0); xp.copy(a); xp.broadcast_arrays(a, a[0])[1]
xp.transpose(a); xp.diagonal(a); xp.split(a, 2)[0]; xp.zeros_like(a); xp.reshape(a.T, -1); xp.add.outer(a, a)
a * 1j; (a * 1j).sum(); (a * 1j) @ a; (a * 1j).real; a.astype(complex); xp.modf(a)[1]; xp.fabs(a, out=a)
""".strip().replace("\n", "; ")


@pytest.mark.parametrize("xp", [np, numpy])
@pytest.mark.parametrize("call", WITHOUT_WAITING.split("; "))
def test_a_result_of_known_type_does_not_wait(call, xp):
    data = numpy.array([[4.0, 1], [2, 3]])
    a = td.array(data)
    with held_back(a):
        a += 1
        result = eval(call, {"xp": xp, "a": a})
    assert type(result) is td.NDArray
    assert_same(result, numpy.asarray(eval(call, {"xp": numpy, "a": data + 1})))


def test_a_bare_operand_may_change_after_the_call():
    a, bare, shifts = np.arange(3.0), numpy.ones(3), [1]
    with held_back(a):
        results = np.stack([a, bare]), np.roll(a, shifts)
        bare[0] = shifts[0] = 9
    assert [x.tolist() for x in results] == [[[0, 1, 2], [1, 1, 1]], [2, 0, 1]]


def test_views_share_the_variable():
    a = np.zeros((2, 2))
    first, second = np.array_split([1, 2, 3], 2)
    views = np.flip(a), np.einsum("ii->i", a), np.lib.stride_tricks.as_strided(a, (2,), (8,)), a.view("i8")
    before = a.version
    np.put(a, 0, 1)
    assert [view.version for view in views] == [before + 1] * 4
    first.fill(0)
    assert first.tolist() == [0, 0]
    assert second.version == first.version


def test_the_profiler_names_what_numpy_ran():
    a = np.eye(2)
    with td.profile() as profile:
        np.linalg.inv(a), numpy.sort(a), np.add.at(a, 0, 1), (a * 1j).numpy(), a.sort()
    for name in ("linalg.inv", "sort", "add.at", "multiply", "ndarray.sort"):
        assert f"numpy.{name}" in str(profile)


def test_errors_are_raised_at_the_call_and_spoil_nothing():
    a = np.zeros((2, 2))
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(a)
    for call in (lambda: np.stack([a, a[0]]), lambda: np.fmax(a, a, out=a[0]), lambda: np.sort(a, 2)):
        with pytest.raises(ValueError, match=r"shape|axis"):
            call()
    with pytest.raises(TypeError, match="complex"):
        a += 1j
    with pytest.raises(ValueError, match="read-only"):
        np.fabs(a, out=np.broadcast_to(a, (2, 2)))
    assert a.tolist() == [[0, 0], [0, 0]]


def test_a_failure_travels_until_the_array_is_overwritten(engine):
    z = np.zeros(2, complex)
    engine.push(lambda: 1 / 0, writes=[z])
    z += 1
    for call in (lambda: np.sort(z).numpy(), lambda: np.unique(z)):
        with pytest.raises(ZeroDivisionError):
            call()
    z[...] = 1j
    assert z.tolist() == [1j, 1j]


def test_functions_inside_a_task_are_part_of_it(engine):
    a = np.array([2.0, 1.0])

    def work():
        a[...] = np.sort(a)
        return np.unique(a * 1j).tolist()

    assert engine.push(work, writes=[a]).result() == [1j, 2j]


def test_repr_never_waits_or_raises(engine):
    a = td.array([[1, 2], [3, 4]], "int8")
    assert repr(a) == "NDArray([[1, 2],\n         [3, 4]], dtype=int8)"
    with held_back(a):
        assert repr(a) == "<NDArray int8[2, 2], pending>"
    with pytest.raises(ZeroDivisionError):
        engine.push(lambda: 1 / 0, writes=[a]).result()
    assert repr(a) == "<NDArray int8[2, 2], failed with ZeroDivisionError('division by zero')>"


def test_dropping_imaginary_parts_warns_at_the_call():
    a = np.zeros(2)
    with pytest.warns(numpy.exceptions.ComplexWarning):
        a[...] = np.array([1 + 2j, 3j])
    assert a.tolist() == [1, 0]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, z: (x * 2).bind(x=z),
        lambda x, z: (x * 2).bind(x=z.numpy()),
        lambda x, z: (x * 2).bind(x=z.real).run(x=z),
        lambda x, z: (x * 2).bind(x=z.real).run(x=z.numpy()),
        lambda x, z: td.Model(x * 2, x=z),
        lambda x, z: x * z,
        lambda x, z: td.nd.softmax(z),
    ],
)
def test_graphs_and_kernels_refuse_complex_numbers(call):
    with pytest.raises(TypeError, match="complex"):
        call(td.sym.Variable("x"), np.ones(2, complex))


JOBS = """
import numpy, scipy.cluster.vq, scipy.fft, scipy.special, scipy.stats, sklearn
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import MinMaxScaler
import treadle as td

sklearn.set_config(array_api_dispatch=True)
data = numpy.random.default_rng(0).normal(size=(40, 4))
for job in [
    lambda x: scipy.fft.fft(x),
    lambda x: scipy.special.logsumexp(x, axis=0),
    lambda x: scipy.stats.zscore(x),
    lambda x: scipy.stats.ttest_ind(x[:20], x[20:]).pvalue,
    lambda x: scipy.cluster.vq.whiten(x),
    lambda x: PCA(2, svd_solver="full").fit_transform(x),
    lambda x: Ridge(solver="svd").fit(x, x[:, 0] ** 2).predict(x),
    lambda x: LinearDiscriminantAnalysis().fit(x, (x[:, 0] > 0).astype(int)).predict_proba(x),
    lambda x: MinMaxScaler().fit_transform(x),
    lambda x: r2_score(x[:, :2], x[:, 2:], multioutput="raw_values"),
]:
    result = job(td.array(data))
    assert type(result) is td.NDArray, job.__code__.co_firstlineno
    numpy.testing.assert_allclose(result.numpy(), job(data), atol=1e-10)
"""


def test_scipy_and_scikit_learn_in_their_array_api_modes():
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}  # which SciPy reads when it is imported
    done = subprocess.run([sys.executable, "-c", JOBS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
