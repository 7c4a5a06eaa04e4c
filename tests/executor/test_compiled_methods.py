"""NDArray's operators as machine code: the same outcomes as in Python, no leaks, and no stray accesses."""

import contextlib
import gc
import itertools
import operator
import sys
import sysconfig
import warnings

import numpy as np
import pytest
from guard_pages import fenced_copy
from support import python

import treadle as td
import treadle.numpy
from treadle.executor.array import compiled, installing, replays
from treadle.executor.array.fusion.methods import method_of
from treadle.graph import get

BINARY = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "pow", "and_", "rshift", "lt", "eq", "matmul"]
]
IN_PLACE = [operator.iadd, operator.itruediv, operator.ixor]
NUMBERS = [2, -1, 300, 2**70, 0.5, 1e300, 1j, True, np.float32(3), np.int8(-2), None, "a"]
STATEMENTS = [
    "a[3]", "A[3, 4]", "A[s, 2:]", "A[None, ..., ::-2]", "A[s:k]", "A[99]", "A[1.0]", "A[i]", "A[i, i]",
    "A[i + 99]", "A[A > 0]", "A[m]", "A[m[0]]", "a[m]", "A[:, m[0]]", "A.T[m.T]", "A[()]", "A[1, 2, 3]",
    "s[()]", "A[True]", "A[1, 2] = 3", "A[1, 2] = s", "A[1, 2] = 1j", "A[1, 2] = a", "A[1] = a",
    "A[1] = A[2]", "A[:] = a[:3]", "A[1:] = A[:-1]", "A[1:] = A[:-1] * 2", "A[:] = A * A[0]",
    "A[:] = A[:, :1] + A[:1]", "A[:] = A.T + 1", "A[:] = A + 1j", "A[m] = 1", "A[m] = A[m] * 2", "A[m] = a",
    "A[A > 0] = s", "A[i] = 0.5", "A[i, i] = a[i]", "A[i + 99] = 0", "I[0] = 2**40", "I[:] = A * 3",
    "I[:] = 1.5", "I[m] = 2**40", "I += A", "A[2] += a", "A += A[0]", "A += A.T", "A[:, 0] -= A[:, 1] * 2",
    "s += 1", "del A[0]", "-m", "~m", "~A", "abs(Z)", "pow(A, 2, 3)", "2 ** a", "np.sqrt(a)", "np.exp(s)",
    "np.exp(a, a)", "np.add(A, 1, out=A)", "np.add(A, 1, out=I)", "np.add(A, 1, a)",
    "np.maximum(a, 0, out=a)", "np.multiply(Z, Z, Z)", "np.where(m, A, 0)", "np.where(m)",
    "np.clip(I, 0, 2**40)", "np.dot(a, a)", "np.dot(A, a, a)", "np.dot(a, 2)", "np.hstack([a, a])",
    "np.roll(A, 1, 0)", "np.stack((a, A))", "np.triu(A, k=1)", "np.round(s)", "np.sort(A.T)", "np.flip(a)",
    "np.zeros_like(A.T)", "A.copy()", "A.T.copy()", "s.copy()", "A.sum()", "A.sum(0)",
    "np.max(A * 2, axis=(0, 1), keepdims=True)", "A.mean(axis=5)", "a[:0].max()", "A.sum(axis=True)",
    "m.any(1)", "np.float64(2) * a", "Z.sum()", "A.T + 1", "A.T * A.T - a", "A.T + A", "np.exp(A.T)[1:]",
    "A.T[:] = A.T * 2 + Z.T.real", "A.T[:1] + a[:, None]", "Z ** -1", "Z ** 0.5", "[0] * s",
    "np.roll(A.T, -3, axis=1)", "np.roll(a, 2)", "np.take(A, i, 1)", "np.take(a, i + 99)", "I @ I",
    "np.cumsum(A, 1)",
]  # fmt: skip


@pytest.fixture(autouse=True)
def only_on_request(monkeypatch):
    monkeypatch.setattr(compiled, "install", [])
    installing.uninstall()
    yield
    installing.uninstall()


def in_both_ways(make):
    """Return what `make` gives in Python, and with machine code once that has had its chance to take over."""
    first = make()
    installing.install(td.NDArray, may_compile=True)
    return first, [make() for _ in range(3)][-1]


def outcome(function, *args):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return described(function(*args))
    except Exception as error:
        return type(error), str(error)


def described(x):
    if not isinstance(x, td.NDArray):
        return tuple(map(described, x)) if isinstance(x, tuple) else repr(x)
    values, strides = x.numpy(), [step for step, size in zip(x.strides, x.shape, strict=True) if size > 1]
    return values.dtype, values.shape, strides, repr(values.tolist()), x.version, treadle.numpy.isscalar(x)


def names(side):
    values = np.random.default_rng(side).normal(size=(side, side))
    arrays = {"A": values, "a": values[0], "m": values > 0, "I": np.int32(values * 9), "Z": values * 1j + 1}
    arrays = {name: td.array(x) for name, x in {**arrays, "i": np.array([2, 0, -1])}.items()}
    return {**arrays, "s": arrays["i"][0], "k": arrays["i"][2], "np": treadle.numpy}


def run(statement, given):
    try:
        code = compile(statement, "statement", "eval")
    except SyntaxError:
        code = compile(statement, "statement", "exec")
    return eval(code, given)


@pytest.mark.parametrize("side", [6, 40])
def test_statements_have_the_same_outcomes(side):
    def outcomes():
        found = {}
        for statement in STATEMENTS:
            result = outcome(run, statement, given := names(side))
            found[statement] = result, [outcome(given.get, name) for name in "AaIZs"]
        return found

    in_python, as_code = in_both_ways(outcomes)
    assert [statement for statement in STATEMENTS if in_python[statement] != as_code[statement]] == []


@pytest.mark.parametrize(("shape", "dtypes"), [((), "?bLfdD"), ((3,), "?bfD"), ((0,), "d"), ((33, 33), "d")])
def test_operators_have_the_same_outcomes(shape, dtypes):
    def operand(code):
        values = td.array((np.arange(np.prod(shape, dtype=int)) % 5 + 1).astype(code))
        return values.reshape(shape) if shape else values[0]

    def outcomes():
        found = {}
        for function, code in itertools.product(BINARY + IN_PLACE, dtypes):
            for other in [*NUMBERS, *map(operand, dtypes[-2:])]:
                key = (
                    function.__name__,
                    code,
                    repr(getattr(other, "dtype", None)),
                    type(other),
                    str(other)[:9],
                )
                found[key] = outcome(function, operand(code), other), outcome(function, other, operand(code))
        return found

    in_python, as_code = in_both_ways(outcomes)
    assert [key for key in in_python if in_python[key] != as_code[key]] == []


@pytest.mark.parametrize("side", [6, 40])
def test_no_reference_is_lost_or_kept(side):
    installing.install(td.NDArray, may_compile=True)
    given, engine = names(side), td.engine.get()
    watched = [*given.values(), given["A"]._data, given["A"]._block, td.NDArray]

    def counts(rounds):
        for _, statement in itertools.product(range(rounds), STATEMENTS):
            if "99" not in statement:  # which would leave the array failed
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    run(statement, dict(given))
        engine.wait_for_all()
        gc.collect()
        return np.array([sys.getallocatedblocks(), sys.getrefcount(None), *map(sys.getrefcount, watched)])

    counts(10)
    before = counts(10)
    first, second = counts(150), counts(150)
    assert (np.minimum(abs(first - before), abs(second - first)) < 100).all()


@pytest.mark.parametrize("at_end", [False, True])
def test_loops_and_masks_stay_inside_their_arrays(at_end):
    installing.install(td.NDArray, may_compile=True)
    rng = np.random.default_rng(0)
    for dtype, shape in itertools.product(
        "bfdD", [(1027,), (35, 33), (3, 401), (401, 3), (9, 11, 13), (300, 77)]
    ):
        x, y = (rng.integers(1, 9, shape).astype(dtype) for _ in range(2))
        picks = rng.random(shape) < rng.choice([0.02, 0.5, 1])
        for _ in range(2):
            a, b, mask = (td.asarray(fenced_copy(each, at_end)) for each in (x, y, picks))
            packed = td.asarray(fenced_copy(y[picks], at_end))
            for p, q, m, values in (a, b, mask, packed), (x, y, picks, y[picks]):
                p += q[::-1]
                p[..., ::-2] -= q[..., :1]
                p[m] = values
                q[...] = p.T.T * q[-1]
            np.testing.assert_array_equal(b.numpy(), y)
            np.testing.assert_array_equal(a[mask].numpy(), x[picks])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a: a.sum(0), [(251, 1009)]),
        (lambda a: a.var(0), [(40001, 3)]),
        (lambda a: np.mean(a, -1) if type(a) is np.ndarray else td.nd.mean(a, -1), [(251, 1009)]),
        (lambda a: a.argmax(1), [(300, 700)]),
        (lambda a: a.var(0), [(30, 2048)]),
        (operator.matmul, [(700, 600), (600,)]),
        (operator.matmul, [(300001,), (300001,)]),
        (operator.matmul, [(100, 130), (130, 90)]),
    ],
)
def test_programs_that_are_shared_at_the_board_give_the_same_bits(function, shapes):
    rng = np.random.default_rng(0)
    rounds = [[rng.standard_normal(shape, np.float32) for shape in shapes] for _ in range(3)]
    operands = [[*map(td.array, arrays)] for arrays in rounds]
    in_python = [function(*arrays).numpy() for arrays in operands]
    for result, arrays in zip(in_python, rounds, strict=True):
        np.testing.assert_allclose(result, function(*[x.astype(np.float64) for x in arrays]), atol=2e-3)
    installing.install(td.NDArray, may_compile=True)
    replays._tables.clear()
    (products := method_of(get("matmul")).replays).clear()
    replays._reduction.cache_clear()
    results = [function(*operands[n % 3]) for n in range(300)]  # enough in a row for workers to be invited
    assert all(x.numpy().tobytes() == in_python[n % 3].tobytes() for n, x in enumerate(results))
    tables = [*replays._tables.values(), products]
    assert [type(found) for table in tables for found in table.values()] == [tuple]


def test_a_subclass_keeps_its_own_operators():
    class Tagged(td.NDArray):
        def __radd__(self, other):
            return "tagged"

    installing.install(td.NDArray, may_compile=True)
    plain, tagged = td.nd.ones(3), Tagged(np.ones(3))
    assert plain + tagged == 1 + tagged == "tagged"
    assert (tagged * plain)[1:].tolist() == (plain * tagged)[1:].tolist() == [1, 1]


@pytest.mark.skipif(sysconfig.get_config_var("Py_GIL_DISABLED") == 1, reason="the code relies on the GIL")
def test_the_code_takes_over_by_itself_and_outlives_a_fork_and_the_interpreter():
    installing.install(td.NDArray, may_compile=True)  # so that the cache has it
    script = """
        import inspect, os, numba.core.registry, treadle as td

        numba.core.registry.cpu_target.target_context.refresh()  # which defines symbols of its own

        class Late:
            def __del__(self, a=td.nd.ones(2**16), write=os.write):
                write(1, b"late" * int((a + a)[0]))

        a = td.nd.ones(2**16)
        was_python = inspect.isfunction(td.NDArray.__add__)
        for _ in range(600):
            a[1:] = a[:-1] * 0.5 + 0.5
        try:
            a[2**20]
        except IndexError:
            pass
        if os.name == "posix" and not os.fork():
            os._exit(int((a * 3 + 1)[-1]))
        last = os.wait()[1] >> 8 if os.name == "posix" else int((a * 3 + 1)[-1])
        print(was_python, inspect.isfunction(td.NDArray.__add__), last, flush=True)
        Late()
        late = Late()
    """
    assert python(script, PYTHONWARNINGS="ignore").split() == ["True", "False", "4", "late" * 4]
