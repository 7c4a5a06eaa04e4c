"""What deferral saves, and the cases that random programs are unlikely to meet."""

import contextlib
import operator
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from treadle.executor.array import installing
from treadle.executor.array.fusion import forms, reductions, routines, terms

SHAPE = 200, 150


@pytest.fixture
def values():
    return np.random.default_rng(0).uniform(0.5, 2, SHAPE)


def tasks_of(profile):
    return [row.op for row in profile.rows() if row.category == "task" for _ in range(row.calls)]


def test_a_stencil_is_one_task(values):
    u, v = td.array(values), td.array(values)
    with td.profile() as profile:
        v[1:-1] = 0.5 * (u[2:] + u[:-2]) - u[1:-1]
    assert len(tasks_of(profile)) == 1
    np.testing.assert_array_equal(v.numpy()[1:-1], 0.5 * (values[2:] + values[:-2]) - values[1:-1])


def test_a_right_side_in_a_local_variable_is_stored_before_its_goal_is_written():
    a = td.array(np.ones(5000))
    with td.profile() as profile:
        named = a * 2 + 1
        a[...] = named
        a += 1
    assert {"multiply+add", "copy"} <= set(tasks_of(profile))
    assert (named.numpy() == 3).all() and (a.numpy() == 4).all()


def test_an_assignment_that_reads_its_goal_is_one_task(values):
    u = td.array(values)
    with td.profile() as profile:
        u[1:] = u[1:] * 3 + 1
    assert len(tasks_of(profile)) == 1
    np.testing.assert_array_equal(u.numpy()[1:], values[1:] * 3 + 1)


def test_an_assignment_reads_all_of_a_shifted_goal_first(values):
    u = td.array(values)
    u[1:] = u[:-1] * 3 + 1
    np.testing.assert_array_equal(u.numpy()[1:], values[:-1] * 3 + 1)


def test_a_right_side_that_only_seems_unnamed_keeps_its_value(values, monkeypatch):
    monkeypatch.setattr("treadle.executor.array.indexing._UNNAMED", 99)
    u = td.array(values)
    u[:] = held = u * 3 + 1
    u += 1
    np.testing.assert_array_equal(held.numpy(), values * 3 + 1)
    np.testing.assert_array_equal(u.numpy(), values * 3 + 1 + 1)


def test_a_result_that_is_dropped_is_never_computed(values):
    u = td.array(values)
    with td.profile() as profile:
        operator.mul(u, 2)
    assert tasks_of(profile) == []


@pytest.mark.parametrize("add", [operator.add, operator.iadd])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: td.nd.full(2**18, n),
        lambda n: td.numpy.random.default_rng(0).uniform(n, n, 2**18),  # as NumPy's own function gives it
        lambda n: td.asarray(np.frombuffer(np.full(2**18, n, float).tobytes())),
    ],
)
def test_a_long_sum_does_not_keep_its_terms_alive(make, add):
    def run():
        total = make(0) * 1
        for n in range(40):
            total = add(total, make(n))
        return total.numpy()

    run()
    tracemalloc.start()
    total, peak = run(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total == 780).all() and peak < 8 * total.nbytes


def test_a_chain_may_have_any_length(values):
    x = td.array(values)
    for _ in range(3000):
        x, values = x + 0.1, values + 0.1
    np.testing.assert_array_equal(x.numpy(), values)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_strips_and_the_compiled_loop_have_the_same_bits(values, dtype, monkeypatch):
    def formula():
        x = td.array(values, dtype).T[:, ::-1]
        return (td.nd.where(x > 1, td.nd.exp(x * 0.3), x / 7) * x + x[0]).numpy()

    with monkeypatch.context() as patch:
        patch.setattr("treadle.kernels.Kernel.is_at_hand", False)
        by_strips = formula()
    monkeypatch.setattr(routines, "_HOT", 0)
    np.testing.assert_array_equal(formula(), by_strips, strict=True)
    x = values.T[:, ::-1]
    expected = np.where(x.astype(dtype) > 1, np.exp(x * 0.3), x / 7) * x + x[0]
    np.testing.assert_allclose(by_strips, expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("shape", [(5, 4), SHAPE])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x.T[::2]])
def test_a_result_is_laid_out_as_numpy_would(shape, view):
    values = np.ones(shape)
    result = np.asarray(view(td.array(values)) * 2 + 1, copy=False)
    assert result.strides == (view(values) * 2 + 1).strides


def test_small_results_are_the_same_when_they_have_to_wait(values):
    def results(x, mask):
        x[mask] = 3.0
        return [x * 0.1, x.T + 1, x @ x[0], x[1] @ x[0], x[mask], x[1, 2] / 3, x[[2, 0]]]

    small = values[:6, :5]
    at_once = results(td.array(small), td.array(small > 1))
    with td.profile():  # in which every op is a task
        by_tasks = results(td.array(small), td.array(small > 1))
    for a, b, expected in zip(at_once, by_tasks, results(small.copy(), small > 1), strict=True):
        np.testing.assert_array_equal(a.numpy(), expected, strict=True)
        np.testing.assert_array_equal(b.numpy(), expected, strict=True)
        assert a.version == b.version == 1


def test_an_op_keeps_its_place_after_a_running_task_and_before_what_that_pushes(values):
    with td.engine.ThreadedEngine(2) as engine:
        a, recorded = td.array(values), threading.Event()

        def task():
            recorded.wait()
            a[...] += 1
            engine.push(lambda: a.numpy().fill(0), writes=[a])
            a[...] += 1

        pushed = engine.push(task, writes=[a])
        doubled = a * 2
        recorded.set()
        pushed.result()
        np.testing.assert_array_equal(doubled.numpy(), (values + 1 + 1) * 2)


@pytest.mark.parametrize("error", [None, KeyError])
def test_a_result_outlives_its_engine(values, error):
    with contextlib.suppress(KeyError), td.engine.ThreadedEngine(2):
        doubled = td.array(values) * 2
        if error:
            raise error
    np.testing.assert_array_equal(doubled.numpy(), values * 2)


def test_another_threads_write_cannot_overtake_an_assignment(any_engine, values, monkeypatch):
    a, b = td.array(values), td.array(values)
    prepare, writer = forms.Form.prepare, threading.Thread(target=a.fill, args=[0])

    def prepare_slowly(form):
        if writer.ident is None:
            writer.start()
            writer.join()
        return prepare(form)

    installing.uninstall()  # compiled methods keep the GIL throughout
    monkeypatch.setattr(forms.Form, "prepare", prepare_slowly)
    doubled = a * 2
    b += doubled + 1
    np.testing.assert_array_equal(b.numpy(), values + (values * 2 + 1))
    assert not a.numpy().any()


def test_threads_may_update_their_own_rows_of_one_array(any_engine):
    def update(row):
        for _ in range(150):
            old = row * 1.0
            row[...] = row * 2.0 + 1.0
            row -= old * 1.0

    shared, interval = td.nd.zeros((4, 20_000)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(update, shared))
    finally:
        sys.setswitchinterval(interval)
    assert (shared.numpy() == 150).all() and shared.version == 4 * 300


REDUCED = [(300, 500), (7, 30_000), (30_000, 7), (40, 50, 70), (150_001,)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", REDUCED)
def test_a_reduction_has_the_same_bits_whether_its_operand_was_stored_or_not(shape, dtype, monkeypatch):
    monkeypatch.setattr(reductions, "LEAST", 2**17)
    installing.uninstall()
    rng = np.random.default_rng(1)
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(-15, 15, shape)).astype(dtype)
    for x in td.array(values), td.array(values).T:
        for axis in None, 0, -1:
            for name in "sum", "var":
                stored = x * x[-1] - x
                stored.numpy()
                fused = getattr(x * x[-1] - x, name)(axis)
                np.testing.assert_array_equal(fused.numpy(), getattr(stored, name)(axis).numpy(), strict=True)
                assert fused.strides == getattr(stored, name)(axis).strides


@pytest.mark.parametrize("name", ["sum", "mean", "max", "argmin", "std", "any"])
def test_the_operand_of_a_reduction_is_never_stored(name):
    values = np.random.default_rng(0).normal(size=1500)
    x = td.array(values)
    with td.profile() as profile:
        result = getattr((x[:, None] - x) ** 2 + x, name)(axis=1)
    assert tasks_of(profile) == [f"subtract+square+add+{name}"]
    np.testing.assert_allclose(
        result.numpy(), getattr((values[:, None] - values) ** 2 + values, name)(axis=1)
    )


def test_what_a_mask_picks_and_puts_back_is_one_pass():
    values = np.random.default_rng(0).normal(size=(1100, 1000))
    a, b, mask = td.array(values), td.array(values[::-1]), td.array(values > 0)
    with td.profile() as profile:
        a[mask] = a[mask] * 2 + b[mask]
    assert [name for name in tasks_of(profile) if name != "numpy"] == ["multiply+add+where"]
    np.testing.assert_array_equal(a.numpy(), np.where(values > 0, values * 2 + values[::-1], values))


def test_what_a_mask_picked_is_not_changed_by_later_writes_or_mixed_up_with_another():
    values = np.random.default_rng(0).normal(size=2**20 + 2)
    order = np.arange(len(values))
    a, even, low = td.array(values), td.array(order % 2 == 0), td.array(order < len(values) // 2)
    doubled, mixed = a[even] * 2, a[even] + a[low]
    a[low] = a[even] - 1
    even[...] = False
    np.testing.assert_array_equal(doubled.numpy(), values[::2] * 2)
    np.testing.assert_array_equal(mixed.numpy(), values[::2] + values[: len(values) // 2])
    np.testing.assert_array_equal(a.numpy(), np.r_[values[::2] - 1, values[len(values) // 2 :]])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_complex_formula_is_one_task_with_numpys_bits(values, dtype):
    def formula(z, x, module):
        return module.where(abs(z) > 2, z * z[::-1] + x * 1j, module.exp(z / 3) - 2)

    z, x = (values + 1j * values[::-1]).astype(dtype), (values * 9).astype("int8")
    with td.profile() as profile:
        result = formula(td.array(z), td.array(x), td.nd)
    assert len(tasks_of(profile)) == 1
    np.testing.assert_array_equal(result.numpy(), formula(z, x, np), strict=True)


def test_many_live_results_are_each_stored_before_a_write_to_what_they_read(values):
    arrays = [td.array(values[:10] + n) for n in range(300)]
    results = [x * 2 for x in arrays]
    for x in arrays:
        x[...] = 0
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result.numpy(), (values[:10] + n) * 2)


def test_memory_is_used_again_only_once_its_array_has_gone():
    x = td.nd.ones(2**16, "float64")
    first = np.asarray(x + 1, copy=False)
    address, second = first.ctypes.data, (x + 2).numpy()
    assert (first == 2).all() and (second == 3).all()
    del first
    third = np.asarray(x + 3, copy=False)
    assert third.ctypes.data == address and (third == 4).all()


@pytest.mark.parametrize("is_done", [False, True])
def test_ctrl_c_in_an_assignment_leaves_the_old_values_or_the_new(values, is_done, monkeypatch):
    def interrupted(*args):
        if is_done:
            terms.evaluate(*args)
        raise KeyboardInterrupt

    installing.uninstall()
    with td.engine.ThreadedEngine(2):
        u = td.array(values)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("treadle.executor.array.elementwise.assignment.evaluate", interrupted)
            u[...] = td.array(values) * 2
        np.testing.assert_array_equal(u.numpy(), values * (1 + is_done))


@pytest.mark.parametrize("sample", [lambda u: u[7].copy(), lambda u: u[::16] - u[1::16], lambda u: u > 9])
def test_a_history_does_not_keep_every_state_alive(sample):
    def run():
        u, history = td.nd.zeros((512, 1024), "float64"), []
        for _ in range(60):
            u = u[::-1] + 1
            u[0]
            history.append(sample(u))
        return history

    run()
    tracemalloc.start()
    history, peak = run(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(x.nbytes for x in history) + 80 * 2**20  # all the states would take 240 MiB
    for step, x in enumerate(history, 1):
        np.testing.assert_array_equal(x.numpy(), sample(np.full((512, 1024), float(step))))
