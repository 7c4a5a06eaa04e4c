import operator
import pickle
import threading

import numpy as np
import pytest
from support import assert_close, assert_same, normal

import treadle as td


@pytest.fixture(params=["naive", "threaded"], autouse=True)
def engine(request):
    with td.engine.NaiveEngine() if request.param == "naive" else td.engine.ThreadedEngine(workers=2) as made:
        yield made


SIZES = [12, 60_000]  # NumPy serves the first, kernels the second


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"])
def test_in_place_operators(name, size):
    data, update = abs(normal(size)) + 1, getattr(operator, name)
    a = td.array(data)
    assert update(update(a, 2), td.array(data[:1])) is a
    assert_close(a, update(update(data.copy(), 2), data[:1]))
    assert (a.version, a.dtype) == (2, np.float32)


@pytest.mark.parametrize("size", SIZES)
def test_overlapping_operands_give_numpys_results(size):
    def program(a):
        a[1:] += a[:-1]
        a[...] = a[::-1]
        a[:-2] = a[2:]
        square = a[: int(size**0.5) ** 2].reshape(int(size**0.5), -1)
        square -= square.T
        a *= a[3]
        a[[0, 2]] = a[[2, 0]]
        a[a > 1] = 1
        return a

    assert_same(program(td.array(normal(size))), program(normal(size)))


def test_views_share_memory_and_version():
    a = td.array(np.zeros((3, 4)))
    row, element = a[1], a.T[0, 2, ...]
    row += 1
    element[...] = 5
    a[0, 1:3] += 2
    assert a.tolist() == [[0, 2, 2, 0], [1, 1, 1, 1], [5, 0, 0, 0]]
    assert a.version == row.version == 3
    assert a[a > 1].tolist() == [2, 2, 5]


def test_two_wrappers_of_one_memory_are_ordered_as_one(engine):
    data = np.zeros(8)
    wrappers = [
        td.asarray(data),
        td.asarray(data[2:]),
        td.from_dlpack(data[::2]),
        td.asarray(np.frombuffer(data.data)),
    ]
    for _ in range(200):
        for wrapper in wrappers:
            wrapper += 1
    engine.wait_for_all()
    assert {wrapper.version for wrapper in wrappers} == {800}
    assert data.tolist() == [600, 400, 800, 600, 800, 600, 800, 600]
    own = td.array([1.0])
    assert td.from_dlpack(np.from_dlpack(own))._var is own._var


def test_arrays_in_a_tasks_reads_and_writes(engine):
    source, goal = td.array([1.0, 2.0]), td.array([0.0, 0.0])
    source *= 3
    engine.push(lambda: np.add(source.numpy(), 1, out=np.asarray(goal)), reads=[source], writes=[goal])
    assert (goal * 2).tolist() == [8, 14]
    with pytest.raises(ValueError, match="read-only"):
        engine.push(lambda: source.numpy().fill(0), reads=[source]).result()


def test_a_bare_array_may_change_as_soon_as_the_call_returns():
    with td.engine.ThreadedEngine(workers=1) as engine:
        gate, a, bare = threading.Event(), td.array([1.0]), np.array([2.0])
        engine.push(gate.wait, writes=[a])
        total = a + bare
        a[...] = bare
        bare[0] = 100
        gate.set()
        assert (total.item(), a.item()) == (3, 2)


def test_values_that_were_read_do_not_change():
    a = td.array([1.0])
    first, second = a.numpy(), np.asarray(a)
    a += 1
    assert (a.item(), first[0], second[0]) == (2, 1, 1)


@pytest.mark.parametrize("size", SIZES)
def test_an_array_stays_failed_until_wholly_overwritten(engine, size):
    a = td.array(np.zeros(size))
    engine.push(lambda: 1 / 0, writes=[a])
    a[1:] = 1
    a += 1
    with pytest.raises(ZeroDivisionError):
        (a * 2).numpy()
    a[...] = 4
    assert a.sum().item() == 4 * size


def test_numpy_interchange():
    data = normal(2, 3)
    a = td.array(data)
    assert isinstance(np.sin(a), td.NDArray)
    assert isinstance(data + a, td.NDArray)
    assert_close(np.sum(a), data.sum())
    assert_same(np.add.accumulate(a), np.add.accumulate(data))
    assert_same(pickle.loads(pickle.dumps(a)), data)
    td.nd.multiply(a, 2, out=a)
    data += a
    assert_same(np.from_dlpack(a), 2 * normal(2, 3))
    assert_same(data, 3 * normal(2, 3))
    assert (len(a), bool(a[0, 0] == a[0, 0]), int(td.array(3))) == (2, True, 3)


@pytest.mark.parametrize("size", SIZES)
def test_memory_that_is_not_aligned(size):
    packed = np.zeros(size, [("pad", "u1"), ("x", "f4")])
    a = td.asarray(packed["x"])
    a += 1
    a[::2] = td.nd.exp(a[::2])
    assert_close(a, np.resize([np.e, 1], size))
    assert not packed["pad"].any()


def test_floating_point_trouble_raises_no_warning():
    assert (td.array([1.0, 0.0]) / 0).tolist()[0] == np.inf


async def test_await():
    assert (await (td.array([1.0]) + 1)).tolist() == [2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.__iadd__(0.5), TypeError, "add.*stored as int64, got float64"),
        (lambda a: a.__iadd__(np.ones((2, 3), int)), ValueError, r"shape \(3,\), got \(2, 3\)"),
        (lambda a: a.__setitem__(slice(2), [1, 2, 3]), ValueError, r"shape \(2,\), got \(3,\)"),
        (lambda a: a[3], IndexError, "out of bounds"),
        (lambda a: td.asarray(np.broadcast_to(1.0, 3)).__iadd__(1), ValueError, "read-only"),
        (lambda a: a + "1", TypeError, "<U1"),
    ],
)
def test_mistakes_are_refused_at_the_call(call, error, message):
    a = td.array([1, 2, 3])
    with pytest.raises(error, match=message):
        call(a)
    assert (a.tolist(), a.version) == ([1, 2, 3], 0)


def test_a_single_element_waits_like_any_other_view():
    with td.engine.ThreadedEngine(workers=1) as engine:
        gate, a = threading.Event(), td.array([1.0, 2.0])
        engine.push(gate.wait, writes=[a])
        a += 1
        elements = a[1], td.nd.getitem(a, 1), td.nd.flip(a[1])
        gate.set()
        assert [element.item() for element in elements] == [3, 3, 3]


def test_empty_lists_membership_and_formats_are_as_in_numpy():
    a = td.array([[1.0, 2.0], [3.0, 4.0]])
    a[[]] = 7
    assert a[[]].shape == (0, 2)
    assert 3 in a
    assert 7 not in a
    assert f"{a.sum():.2f}" == "10.00"


@pytest.mark.parametrize("make", [td.array, np.array])
@pytest.mark.parametrize(
    "name",
    [
        "sum",
        "prod",
        "mean",
        "min",
        "max",
        "argmin",
        "argmax",
        "any",
        "all",
        "var",
        "std",
        "cumsum",
        "cumprod",
    ],
)
def test_reductions_fill_out(name, make):
    data = normal(3, 4)
    expected = getattr(np, name)(data, axis=0)
    for function in (getattr(np, name), getattr(td.nd, name)):
        out = make(np.zeros_like(expected))
        assert function(td.array(data), axis=0, out=out) is out
        np.testing.assert_allclose(np.asarray(out), expected, rtol=1e-5, strict=True)


def test_out_may_be_a_part_of_the_operand():
    data = normal(3, 4)
    a = td.array(data)
    a.sum(axis=0, out=a[1])
    assert_close(a, [data[0], data.sum(axis=0), data[2]])


def test_an_out_that_does_not_fit():
    a, x = td.nd.ones((3, 4)), td.sym.Variable("x")
    with pytest.raises(ValueError, match=r"result's shape \(4,\), got \(3, 4\)"):
        a.sum(axis=0, out=a)
    with pytest.raises(TypeError, match="stored as int32"):
        a.mean(out=td.nd.zeros((), "int32"))
    for call in (lambda: a.sum(out=[0]), lambda: td.nd.sin(a, out=x), lambda: x.sum(out=a)):
        with pytest.raises(TypeError, match="out= takes an NDArray or a NumPy array"):
            call()


def test_small_habits_of_numpy_arrays():
    data = np.arange(1, 13, dtype="int16").reshape(2, 2, 3)
    for habit in [
        lambda a: (a.nbytes, a.itemsize),
        lambda a: a.mT,
        lambda a: divmod(a, 5),
        lambda a: divmod(50, a),
        lambda a: a.cumprod(axis=2),
        lambda a: a.astype("int16", copy=False) is a,
        lambda a: a.astype("int16") is a,
        lambda a: a.astype(float, copy=False),
        lambda a: list(range(a.argmax())),
        lambda a: a[: a.min()],
        lambda a: np.arange(20)[a],
        lambda a: round(a.mean() / 3, 2),
    ]:
        assert_same(habit(td.array(data)), np.asarray(habit(data)))
    with pytest.raises(TypeError, match="one integer"):
        range(td.array(2.0))


@pytest.mark.parametrize("data", [[1, 2], np.ones(2, np.dtype("f4").newbyteorder())])
def test_the_class_points_to_the_functions_that_make_arrays(data):
    with pytest.raises(TypeError, match=r"td\.array"):
        td.NDArray(data)


@pytest.mark.parametrize("size", SIZES)
def test_numpy_gives_up_only_memory_that_nothing_else_has(size):
    data = np.ones((2, size), "float32")
    x = td.asarray(data)
    for _ in range(4):  # until machine code knows the layout
        named = x.sum(0)
        base = x.sum(0)
        view = base[:]
        copies = [named.numpy(), base.numpy(), view[:].numpy(), td.asarray(data).numpy(), x.sum(0).numpy()]
        for copy in copies:
            assert copy.flags.writeable and copy.flags.owndata
            copy.fill(7)
        assert_same(named, data.sum(0))
        assert_same(view, data.sum(0))
        assert_same(data, np.ones((2, size), "float32"))


def test_a_repeated_reduction_tells_its_arguments_apart():
    data = np.arange(24).reshape(2, 3, 4)
    for _ in range(4):
        for values in data, data.astype("uint64"), data.astype("float64"), data.transpose(2, 1, 0):
            x = td.asarray(values)
            for axis in None, 0, 1, -1, (0, 1):
                for keepdims in False, True:
                    assert_same(x.sum(axis, keepdims=keepdims), values.sum(axis, keepdims=keepdims))
                    assert_same(x.max(axis, keepdims=keepdims), values.max(axis, keepdims=keepdims))
        for axis in 1.0, 3, 2**70:
            with pytest.raises((TypeError, ValueError, IndexError)):
                td.nd.sum(x, axis)
