"""Programs give on NDArrays what they give on NumPy's arrays, and NumPy's protocols are kept."""

import random
import sys
import warnings

import dask.array as da
import dask.sizeof
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from support import assert_same, held_back

import treadle as td
import treadle.numpy

# Each changes `a`, `v`, `i` or `u`, or sets `r`.
PROGRAMS = """
v[0], v[1] = v[1], v[0]
r = v[0]; r += v[1]
r = a[1, 2]; a *= 2
r = v[1, ...]; r += 1
r = list(v); v += 1
v[:] = sorted(v, reverse=True)
r = max(v); v *= 0
s = a.sum(); r = s; s += 1
s = v[0] * 2; r = s; s *= 2
s = v[1, ...].copy(); r = s; s *= 2
r = i[1]; r += 0.5
r = v[0]; r += v
r = v[i[1]]; s = r; s += 1
a[i[1]][0] = 9
r = a[a.sum(0).argmin()]; r += 1
r = a[np.array(1)]; r += 1
r = a[range(2)]
r = len(set(i % 2)) + {0: 10, 1: 20}[i[1]]
v[2] += 1; a[1] += 1; a[[0, 0]] += 1
a[[0, 1]] = [[[1, 2, 3, 4]]]
a[0], a[1] = a[1], a[0]
r = v[::2].ravel(); r += 1
r = a.ravel(); r += 1
r = a.T + 1; s = r.ravel(); s += 1
r = np.clip(u, -1, 300)
r = u.clip(-5, 100)
r = u.clip(max=300)
np.clip(a, 1, 5, out=a)
r = np.sum(a, axis=0, where=a > 3)
np.sum(a, axis=0, where=a > 3, out=v[:4])
r = a.max(1, initial=5, where=a > 2)
r = np.min(a[:0], initial=3)
r = np.prod(i + 1, initial=2)
r = np.mean(a, axis=1, where=a > 2)
r = np.var(a, axis=0, mean=a.mean(0, keepdims=True), ddof=1)
r = np.any(a > 9, where=a < 3)
r = np.add(np.ones(6), 1, out=np.zeros(6), where=v > 3)
np.add(a, 1, out=a, where=a > 3)
np.add.at(v, [0, 0, 1], 1)
np.add.reduce(a, out=v[:4])
r = np.divmod(v, 2, out=(v, None))
np.copyto(a, 1, where=a > 3)
np.put(a, [0, 5], [7, 8])
np.place(a, a > 3, [1, 2])
np.fill_diagonal(a, 9)
np.put_along_axis(a, np.array([[0], [1], [2]]), 0, 1)
v[0] = np.nan; np.nan_to_num(v, copy=False)
np.dot(a, a[0], out=v[3:])
r = np.shares_memory(a, a[1:]), np.may_share_memory(a, v)
r = np.ones(2, like=a)
r = np.median(a), np.ptp(a), np.linalg.norm(a[0, :2]), np.count_nonzero(a)
np.random.seed(0); np.random.shuffle(v); np.random.shuffle(a)
rng = np.random.default_rng(1); rng.shuffle(v); rng.shuffle(a); rng.shuffle(a.T)
random.Random(0).shuffle(v)
r = a[:, :3] * np.matrix(np.eye(3)[::-1])
r = a @ scipy.sparse.csr_array(np.eye(4)[::-1])
r = scipy.special.erf(i)
r = np.concatenate([v, da.ones(2)]).compute(), (np.ones(8) * v[0] + da.ones(8)).compute()
""".strip().splitlines()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_what_it_gives_in_numpy(program):
    def results(make):
        names = {"a": np.arange(12.0).reshape(3, 4), "v": np.arange(1.0, 7), "i": np.arange(3)}
        names = {name: make(data) for name, data in {**names, "u": np.array([0, 5, 255], "u1")}.items()}
        scope = {"np": np, "random": random, "scipy": scipy, "da": da, "r": 0, **names}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "you are shuffling|the matrix subclass")
            exec(program, scope)
        return [np.asarray(scope[name]) for name in ("r", *names)]

    for actual, expected in zip(results(td.array), results(np.array), strict=True):
        assert_same(actual, expected)


def test_an_element_is_taken_in_its_turn_without_waiting(any_engine):
    a = td.array([1.0, 2.0])
    with held_back(a):
        a += 1
        element = a[1]
        a += 1
    assert element.item() == 3


def test_writing_into_an_element_points_to_the_view():
    with pytest.raises(TypeError, match=r"a\[i, \.\.\.\]"):
        td.array([1.0])[0][...] = 2


def test_a_scalar_that_is_bound_or_held_is_updated_in_place():
    total = td.array([1.0, 2.0]).sum()
    td.engine.get().push(lambda: total.__iadd__(1), writes=[total])
    executor = (td.sym.Variable("w") * 2).bind(w=total)
    executor.arg_dict["w"] += 1
    assert executor.run()[0] == 10


def test_a_mistake_in_a_numpy_function_leaves_the_array_usable():
    a = td.array([1.0, 2.0])
    with pytest.raises(ValueError, match="broadcast"):
        np.copyto(a, np.ones(3))
    assert a.tolist() == [1, 2]


def test_a_ufunc_is_not_taken_for_the_op_of_its_name():
    td.ops.register("fabs", np.negative)
    assert np.asarray(np.fabs(td.array([1.0]))).tolist() == [1]
    numba = pytest.importorskip("numba")

    @numba.vectorize(["float64(float64)"])
    def sqrt(x):
        return x + 1

    assert np.asarray(sqrt(td.array([9.0]))).tolist() == [10]
    with pytest.raises(TypeError):
        sqrt.ufunc(td.sym.Variable("x"))
    assert scipy.special.erf(td.sym.Variable("x")).nodes[0].op == "erf"


class Overrides:
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return ufunc.__name__

    def __array_function__(self, func, types, args, kwargs):
        return func.__name__

    def __array__(self, dtype=None, copy=None):
        return np.ones(1)


class OptsOut:
    __array_ufunc__ = None

    def __radd__(self, other):
        return "radd"

    def __gt__(self, other):
        return "gt"


def test_other_libraries_arrays_have_their_say():
    a = td.array([1.0])
    assert (np.add(a, Overrides()), a * Overrides(), a ** Overrides()) == ("add", "multiply", "power")
    assert np.concatenate([a, Overrides()]) == "concatenate"
    assert (a + OptsOut(), a < OptsOut(), td.sym.Variable("x") + OptsOut()) == ("radd", "gt", "radd")


def test_to_numpy_is_there_for_matplotlib():
    assert_same(td.array([[1, 2]]).to_numpy(), np.array([[1, 2]]))


def test_sizes_count_the_elements():
    a = td.nd.zeros(10**6)
    for thing in (a, td.Model(td.sym.Variable("w") * 2, w=a)):
        assert 4e6 < sys.getsizeof(thing) == dask.sizeof.sizeof(thing) < 4.01e6


@pytest.mark.parametrize("function", [np.ravel, np.diagonal, np.atleast_2d, np.fliplr, np.real])
def test_numpys_own_names_give_no_view(function):
    a = td.array(np.ones((2, 2)))
    result = function(a)
    a += 1
    assert np.asarray(result).max() == 1


def test_an_integer_scalar_repeats_a_sequence():
    three = td.array([1, 2]).sum()
    assert ([0] * three, three * (1,), "-" * three) == ([0, 0, 0], (1, 1, 1), "---")
    assert ([1, 2] * td.array(3)).tolist() == [3, 6]


@pytest.mark.parametrize("exponent", [2, 2.0, 0.5, -1])
@pytest.mark.parametrize("size", [3, 3000])
def test_the_powers_that_numpy_has_other_ops_for_have_their_bits(exponent, size):
    values = np.resize([-4 + 0j, 0.1 - 3j, 5j], size)
    assert (td.array(values) ** exponent).numpy().tobytes() == (values**exponent).tobytes()


@pytest.mark.parametrize(("shift", "axis"), [(0, 0), (2, 0), (-1, 1), (13, -1)])
def test_roll(shift, axis):
    for values in np.arange(12.0).reshape(3, 4), np.arange(6000).reshape(20, 300).T:
        result, expected = treadle.numpy.roll(td.array(values), shift, axis), np.roll(values, shift, axis)
        np.testing.assert_array_equal(result.numpy(), expected, strict=True)
        assert result.strides == expected.strides
