"""Statements on large arrays that run together, updates of results that are put off, and rolls."""

import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
import treadle.numpy as tnp
from treadle.executor.array import installing
from treadle.executor.array.elementwise import recording
from treadle.executor.array.fusion import routines, windows

SHAPE = 70, 90


@pytest.fixture(autouse=True)
def small_arrays_have_windows(monkeypatch, either_methods):
    monkeypatch.setattr(recording, "WINDOWED", 2**12)
    if either_methods == "compiled":
        installing.uninstall()
        installing.install(td.NDArray, may_compile=True)


@pytest.fixture(params=["op by op", "partitioned"])
def either_way(request, monkeypatch):
    if request.param == "partitioned":
        monkeypatch.setattr(routines, "_HOT", 0)
    windows._window.cache_clear()


@pytest.fixture
def values():
    return np.random.default_rng(0).uniform(0.5, 2, SHAPE)


def tasks_of(profile):
    return [row.op for row in profile.rows() if row.category == "task" for _ in range(row.calls)]


def with_shared_parts(x, y):
    a = (x + y) * (x - y) + 1
    b = a * a / (y + 3) - x
    c = (a + b) * (a - b) + 0.5
    return (c > b) * c + a * b


def logistic(x, rounds):
    for i in range(rounds):
        x = (3.5 + i / 1000) * x * (1 - x)
    return x


def test_temporaries_with_several_uses_are_never_stored(values, either_way):
    x, y = td.array(values), td.array(values[::-1])
    with td.profile() as profile:
        result = with_shared_parts(x, y)
    assert len(tasks_of(profile)) == 1
    np.testing.assert_array_equal(result.numpy(), with_shared_parts(values, values[::-1]), strict=True)


def test_a_window_goes_into_an_assignment_and_a_reduction(values, monkeypatch):
    monkeypatch.setattr("treadle.executor.array.fusion.reductions.LEAST", 2**12)
    x, goal = td.array(values), td.nd.zeros(SHAPE, "float32")
    with td.profile() as profile:
        goal[...] = with_shared_parts(x, 0.25)
        largest = with_shared_parts(x, 0.5).max(axis=0)
    assert len(tasks_of(profile)) == 2
    np.testing.assert_array_equal(goal.numpy(), with_shared_parts(values, 0.25).astype("float32"))
    np.testing.assert_array_equal(largest.numpy(), with_shared_parts(values, 0.5).max(axis=0))


def test_one_plan_serves_every_shape_and_number():
    windows._window.cache_clear()
    for size in range(5000, 5020):
        x = np.linspace(0, 1, size)
        result = with_shared_parts(td.array(x), 1 / size).numpy()
        np.testing.assert_array_equal(result, with_shared_parts(x, 1 / size))
    assert windows._window.cache_info().misses == 1


def test_a_long_window_is_cut_into_regions(values, monkeypatch):
    monkeypatch.setattr(routines, "_HOT", 0)
    monkeypatch.setattr(windows, "REGION", 80)
    windows._window.cache_clear()
    cuts, partition = [], windows.Window._partition
    monkeypatch.setattr(windows.Window, "_partition", lambda self: cuts.append(partition(self)) or cuts[-1])
    np.testing.assert_array_equal(logistic(td.array(values / 3), 55).numpy(), logistic(values / 3, 55))
    assert len(cuts[0]) > 1 and all(len(region) == 80 for regions in cuts for region in regions[:-1])


def test_a_chain_of_statements_may_have_any_length(values):
    np.testing.assert_array_equal(logistic(td.array(values / 3), 490).numpy(), logistic(values / 3, 490))


def test_a_window_may_read_any_number_of_arrays(values):
    def run(arrays):
        total = arrays[0]
        for x in arrays:
            total = (total * 0.5 + x) / (total + 1)
        return total

    arrays = [values + n for n in range(250)]
    np.testing.assert_array_equal(run([*map(td.array, arrays)]).numpy(), run(arrays))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex64"])
def test_a_window_has_numpys_bits_in_other_dtypes(values, dtype, either_way):
    def run(x):
        a = (x + 1) * (x - 2) + 3
        b = (a * a - x) * np.float32(0.25)
        return (a + b) * (a != x) - b

    x = (values * 3).astype(dtype).T
    result = run(td.array(x))
    np.testing.assert_array_equal(result.numpy(), run(x), strict=True)
    assert result.strides == run(x).strides


def test_a_statement_that_is_needed_again_comes_to_be_stored_by_the_same_loop(values, either_way):
    def run(x):
        shared = (x * x - 7) / (x + 11)
        first = np.asarray(shared * shared + shared)
        return first, np.asarray(shared - 1 / shared), np.asarray(shared)

    for _ in range(3):
        with td.profile() as profile:
            results = run(td.array(values))
        np.testing.assert_array_equal(results, run(values))
    assert sum("multiply" in name for name in tasks_of(profile)) == 1


def test_a_statement_is_not_changed_by_later_writes(values):
    x = td.array(values)
    shared = (x + 1) * (x + 2)
    first, second = shared * shared, shared - 1
    shared += 1
    shared[0] = 0
    x[...] = 0
    expected = (values + 1) * (values + 2)
    np.testing.assert_array_equal(first.numpy(), expected * expected)
    np.testing.assert_array_equal(second.numpy(), expected - 1)
    np.testing.assert_array_equal(shared.numpy()[1:], expected[1:] + 1)
    assert (first.version, shared.version) == (1, 3)


@pytest.mark.parametrize("fails", [False, True])
def test_a_statement_neither_waits_nor_fails_with_another_of_its_window(values, fails):
    with td.engine.ThreadedEngine(2) as engine:
        for is_held_up in False, False, True:  # by then the statement is one that is stored
            x, y, may_end = td.array(values), td.array(values), threading.Event()
            if is_held_up:
                task = engine.push(lambda event=may_end: event.wait(30) and 1 / (not fails), writes=[y])
            shared = (x - 5) * (x - 6)
            result = shared * shared + shared * y
            result[0]
            np.testing.assert_array_equal(shared.numpy(), (values - 5) * (values - 6))
        assert not task.done()
        may_end.set()
        if fails:
            with pytest.raises(ZeroDivisionError):
                result.numpy()
        else:
            np.testing.assert_array_equal(result.numpy(), shared.numpy() ** 2 + shared.numpy() * values)


def test_threads_may_share_statements_while_one_overwrites_what_those_read(any_engine, values):
    def parts(x):
        a = (x + 1) * (x - 3) / 7
        b = (a * a + x) * (a - 2)
        return a, b, (a + b) * b - a

    def use(turn, x, a, b, c):
        if turn == 0:
            x[...] = 0
        return np.asarray([c * 1, a * b + c * a, (b - a) * (b + c) * b, a][turn])

    expected = [use(turn, values.copy(), *parts(values)) for turn in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            for _ in range(40):
                arrays = (x := td.array(values)), *parts(x)
                results = pool.map(lambda turn, arrays=arrays: use(turn, *arrays), range(4))
                np.testing.assert_array_equal([*results], expected)
                assert [each.version for each in arrays] == [1] * 4
    finally:
        sys.setswitchinterval(interval)


def test_statements_do_not_keep_many_arrays_alive():
    def run():
        total = td.nd.zeros(2**18)
        for n in range(60):
            x = td.nd.full(2**18, n)
            part = (x + 1) * (x - 1) + 1
            total = total + part / (part + 1) * (part + 1)
        return total.numpy()

    run()
    tracemalloc.start()
    total, peak = run(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(total, sum(n * n for n in range(60)), rtol=1e-5)
    assert peak < 12 * total.nbytes


def test_updates_of_a_result_that_is_put_off_join_its_formula(values):
    def run(x):
        y = x * 2
        before = y + 0
        y += x[0]
        y *= y
        y -= 1
        return y, before

    x = td.array(values)
    run(x)  # so that compiled methods know the forms
    for y, before in run(x), run(x):
        np.testing.assert_array_equal([y.numpy(), before.numpy()], run(values))
        assert (y[1:].version, before.version) == (4, 1)
    with td.profile() as profile:
        y = run(x)[0]
    assert tasks_of(profile) == ["multiply+add+subtract"]


def test_such_an_update_keeps_the_dtype_and_shape(values):
    y = td.array(values, "float32") * 2
    y += td.array(values)
    np.testing.assert_array_equal(y.numpy(), (values.astype("f") * 2 + values).astype("f"), strict=True)
    y = td.array(values) * 2
    with pytest.raises(ValueError, match="broadcast"):
        y += td.array(values[None])


def test_a_stencil_of_rolls_is_one_task(values):
    def laplacian(np, u):
        return (
            np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, axis=1) + np.roll(u * 2, -1, axis=1) - 4 * u
        )

    u = td.array(values)
    with td.profile() as profile:
        result = laplacian(tnp, u)
    assert tasks_of(profile) == ["add+multiply+subtract"]
    np.testing.assert_array_equal(result.numpy(), laplacian(np, values))


@pytest.mark.parametrize("seed", range(4))
def test_rolls_equal_numpys(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        shape = rng.choice([1, 2, 3, 9, 40, 130], rng.integers(1, 4))
        x = rng.uniform(1, 99, shape).astype(rng.choice(["uint8", "float64", "complex128"]))
        order, steps = (
            rng.permutation(x.ndim),
            tuple([slice(None, None, rng.choice([1, 1, -1, 2])) for _ in shape]),
        )
        axes = tuple(rng.integers(-x.ndim, x.ndim, rng.integers(1, 4)))
        shifts = tuple(rng.integers(-150, 150, len(axes)))
        results = []
        for module in tnp, np:
            u = module.array(x)[steps].transpose(order)
            plain = module.roll(u, shifts, axes)
            nested = module.roll(module.roll(u, 1, -1) + u[:1], shift=shifts[0], axis=axes) + plain
            u[...] = module.roll(u, shifts, axes) + u
            results.append((plain, nested, u))
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)


def test_a_roll_that_is_no_term_is_numpys(values):
    x = td.array(values)
    for arguments in (5,), (1.0, 0), (td.array(2), 1), ((), ()):
        np.testing.assert_array_equal(tnp.roll(x, *arguments).numpy(), np.roll(values, *arguments))
    assert tnp.roll(x[:0], 1, 0).shape == (0, 90)
    with pytest.raises(np.exceptions.AxisError):
        tnp.roll(x, 1, 2)
    with pytest.raises(ValueError, match="broadcast"):
        tnp.roll(x, (1, 2, 3), (0, 1))
