"""Order, versions, priorities, operators, deletion and cancellation."""

import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from engine_helpers import PATIENCE, boom, eventually, in_threads, nothing

from treadle.engine import CancelledError, NaiveEngine, Statistics, ThreadedEngine, Var, lowlevel


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_equals_its_serial_run(engine, seed):
    def step(cells, number, reads, writes):
        for index in writes:
            cells[index] = hash((number, cells[index], *(cells[each] for each in reads)))

    rng = random.Random(seed)
    variables = [engine.new_var() for _ in range(12)]
    cells, expected, versions = list(range(12)), list(range(12)), [0] * 12
    for number in range(2000):
        reads, writes = rng.choices(range(12), k=rng.randrange(5)), rng.choices(range(12), k=rng.randrange(3))
        lists = [variables[each] for each in reads], [variables[each] for each in writes]
        engine.push(partial(step, cells, number, reads, writes), *lists, priority=rng.randint(-2, 2))
        step(expected, number, reads, writes)
        for index in set(writes):
            versions[index] += 1
    engine.wait_for_all()
    assert cells == expected
    assert [var.version for var in variables] == versions


def test_readers_run_together_and_a_writer_waits_for_them_all():
    with ThreadedEngine(4) as engine:
        var, barrier, log = engine.new_var(), threading.Barrier(3), []
        for _ in range(3):
            engine.push(lambda: (barrier.wait(PATIENCE), log.append("read")), reads=[var])
        engine.push(lambda: log.append("write"), writes=[var])
    assert log == ["read", "read", "read", "write"]


@pytest.mark.parametrize("workers", [1, 2, 8])
def test_every_worker_is_used_when_one_task_releases_many(workers):
    with ThreadedEngine(workers) as engine:
        var, barrier, go = engine.new_var(), threading.Barrier(workers), threading.Event()
        engine.push(go.wait, writes=[var])
        meet = lambda: (barrier.wait(PATIENCE), threading.get_ident())[1]  # noqa: E731
        tasks = [engine.push(meet, reads=[var]) for _ in range(3 * workers)]
        go.set()
    assert len({task.result() for task in tasks}) == workers


def test_a_version_rises_as_a_write_ends(engine, hold):
    var = engine.new_var("v")
    release = hold(writes=[var])
    engine.push(nothing, reads=[var, var], writes=[var, var])
    during = engine.push(lambda: var.version, writes=[var])
    engine.push(nothing, reads=[var])
    assert var.version == 0
    release()
    engine.wait_for_all()
    assert (during.result(), var.version) == (2, 3)
    assert repr(var) == "<Var 'v', version 3>"


@pytest.mark.parametrize("make", [NaiveEngine, partial(ThreadedEngine, 1)])
def test_a_higher_priority_goes_first_among_ready_tasks(make):
    order = []
    with make() as engine:

        def push_all():
            for label, priority in zip("abcdefg", [0, -1, 5, 0, 1.5, 5, -3], strict=True):
                engine.push(partial(order.append, label), priority=priority)

        engine.push(push_all)
    assert "".join(order) == "cfeadbg"


def test_the_naive_engine_runs_a_task_at_its_push_on_that_thread():
    with NaiveEngine() as engine:
        task = engine.push(threading.get_ident)
        assert task.done()
        assert task.result() == threading.get_ident()


def test_push_async_holds_its_variables_until_another_thread_is_done(engine, hold):
    var = engine.new_var()
    release = hold(writes=[var])
    follower = engine.push(lambda: var.version, reads=[var])
    assert engine.push(lambda: "unrelated").result() == "unrelated"
    assert not follower.done()
    in_threads(1, lambda _: release())
    assert follower.result() == 1


def test_done_may_be_called_at_once_but_only_once(engine):
    callbacks = []
    task = engine.push_async(lambda done: (callbacks.append(done), done()))
    assert task.result() is None
    with pytest.raises(RuntimeError, match="called twice"):
        callbacks[0]()
    with pytest.raises(TypeError, match="an exception or nothing, got int"):
        callbacks[0](3)


def test_an_operator_is_pushed_often(engine):
    var, log = engine.new_var(), []
    operator = engine.new_operator(lambda: log.append(var.version), reads=[var], writes=iter([var]))
    for _ in range(50):
        operator.push()
    operator.push(priority=9).result()
    assert log == list(range(51))


def test_delete_var_comes_after_the_last_task_and_refuses_more(engine, hold):
    var, log = engine.new_var("gone"), []
    operator = engine.new_operator(nothing, reads=[var])
    release = hold(reads=[var])
    deletion = engine.delete_var(var, lambda: log.append("deleted"))
    for refused in (operator.push, partial(engine.push, nothing, [var]), partial(engine.delete_var, var)):
        with pytest.raises(ValueError, match=r"'gone'.*has been deleted"):
            refused()
    assert log == []
    release()
    deletion.result()
    assert (log, var.version) == (["deleted"], 0)


def test_delete_var_calls_back_on_a_failed_variable(engine):
    var, log = engine.new_var(), []
    engine.push(boom, writes=[var])
    engine.delete_var(var, on_delete=lambda: log.append("deleted"))
    with pytest.raises(ValueError, match="boom"):
        engine.wait_for_all()
    assert log == ["deleted"]


def test_a_cancelled_task_never_runs_but_keeps_its_place(engine, hold):
    var, ran = engine.new_var(), []
    release = hold(writes=[var])
    task = engine.push(lambda: ran.append("cancelled"), writes=[var])
    follower = engine.push(lambda: ran.append("follower"), reads=[var])
    assert task.cancel() and task.cancel() and task.done() and task.cancelled()
    with pytest.raises(CancelledError):
        task.result()
    assert not follower.done() and var.version == 0
    release()
    engine.wait_for_all()  # a cancellation is no unseen error
    assert isinstance(follower.exception(), CancelledError) and not follower.cancelled()
    assert (ran, var.version) == ([], 2)


def test_cancelling_a_reader_harms_nothing(engine, hold):
    var = engine.new_var()
    release = hold(writes=[var])
    assert engine.push(boom, reads=[var]).cancel()
    writer = engine.push(lambda: "written", writes=[var])
    release()
    assert writer.result() == "written"


def test_cancel_wakes_a_waiter(engine, hold):
    var = engine.new_var()
    hold(writes=[var])
    task = engine.push(nothing, reads=[var])
    cancel = lambda: (eventually(lambda: task._wakers), task.cancel())[1]  # noqa: E731
    error, cancelled = in_threads(2, lambda index: cancel() if index else task.exception())
    assert cancelled and isinstance(error, CancelledError)


def test_only_a_task_that_has_not_started_can_be_cancelled():
    with ThreadedEngine(1) as engine:
        started, go = threading.Event(), threading.Event()
        running = engine.push(lambda: (started.set(), go.wait())[1])
        ready = engine.push(boom)
        assert started.wait(PATIENCE)
        assert (running.cancel(), ready.cancel()) == (False, True)
        assert engine.statistics() == Statistics(pending=1, running=1, completed=0, failed=1)
        go.set()
        assert running.result() is True
        assert not running.cancel()


def test_statistics(engine, hold):
    var, bad = engine.new_var(), engine.new_var()
    engine.push(boom, writes=[bad]).exception()
    engine.push(nothing, reads=[bad]).exception()
    engine.push(nothing).result()
    release = hold(writes=[var])
    engine.push(nothing, reads=[var])
    assert engine.statistics() == Statistics(pending=2, running=1, completed=1, failed=2)
    release()
    engine.wait_for_all()
    assert engine.statistics() == Statistics(pending=0, running=0, completed=3, failed=2)


def test_threads_that_list_variables_in_opposite_orders(engine, frequent_switches):
    variables, total = [engine.new_var() for _ in range(5)], [0]

    def add():
        value = total[0]
        nothing()
        total[0] = value + 1

    def push(index):
        for _ in range(300):
            engine.push(add, writes=variables[:: 1 if index % 2 else -1])
            lowlevel.call(
                engine,
                add,
                (),
                (variables[index % 5], variables[(index + 1) % 5], variables[(index + 2) % 5]),
                "",
            )

    in_threads(6, push)
    engine.wait_for_all()
    assert total == [3600]


def test_a_variable_is_shared_between_engines_and_outlives_them(frequent_switches):
    var, log = Var(), []
    with ThreadedEngine(2) as first, NaiveEngine() as second, ThreadedEngine(1) as third:
        for number in range(600):
            (first, second, third)[number % 3].push(partial(log.append, number), writes=[var])
        second.wait_for_var(var)
        assert log == list(range(600))
    with NaiveEngine() as engine:
        assert engine.push(lambda: var.version, reads=[var]).result() == 600


def test_an_object_stands_for_its_variable(engine):
    array = SimpleNamespace(_var=Var())
    engine.push(nothing, reads=[array._var], writes=[array])
    engine.wait_for_var(array)
    assert array._var.version == 1


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": None}, "must be a function, got NoneType"),
        ({"fn": coroutine}, "async function.*open_scope"),
        ({"reads": Var()}, "reads must be a list.*got Var"),
        ({"writes": None}, "writes must be a list.*got NoneType"),
        ({"writes": ["v"]}, "expected a variable.*got str"),
        ({"reads": [np.zeros(2)]}, "got ndarray.*asarray"),
        ({"priority": "high"}, "priority must be a number, got 'high'"),
        ({"priority": float("nan")}, "priority must be a number, got nan"),
        ({"name": 3}, "name must be a string"),
    ],
)
def test_a_bad_push_is_refused_and_leaves_no_trace(arguments, message):
    with ThreadedEngine(1) as engine:
        for method in (engine.push, engine.push_async, engine.new_operator):
            with pytest.raises(TypeError, match=message):
                method(**{"fn": nothing, **arguments})
        assert engine.statistics() == Statistics(0, 0, 0, 0)
