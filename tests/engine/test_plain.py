"""The short way of plain tasks, and each point at which the general way takes one over."""

import gc
import threading
import weakref

import pytest
from engine_helpers import PATIENCE, boom, eventually, nothing

from treadle.engine import CancelledError, NaiveEngine, Statistics, Task, ThreadedEngine, Var, lowlevel


@pytest.fixture
def paused():
    """Give an engine whose one worker is busy, and a function that lets it work through its queue."""
    started, resume = threading.Event(), threading.Event()

    def finish():
        resume.set()
        eventually(lambda: not engine.statistics().pending)  # a wait would itself end the short way

    with ThreadedEngine(1) as engine:
        engine.push(lambda: (started.set(), resume.wait(PATIENCE)))
        assert started.wait(PATIENCE)
        yield engine, finish
        resume.set()


def test_plain_tasks_keep_their_order_versions_and_counts(paused):
    (engine, finish), a, b, log = paused, Var(), Var(), []
    lists = [([], [a, a]), ([a], [b]), ([a, a], []), ([a, b], [a]), ((b,), (b,))]
    tasks = [engine.push(lambda n=n: log.append(n) or n, *each) for n, each in enumerate(lists)]
    assert all(type(task) is Task and task._is_plain for task in tasks)
    lists[0][1].clear()  # the engine has its own copy
    finish()
    assert log == [task.result() for task in tasks] == [0, 1, 2, 3, 4]
    assert (a.version, b.version, engine.statistics()) == (2, 2, Statistics(0, 0, 6, 0))


@pytest.mark.parametrize("cancels", [False, True])
def test_an_error_reaches_a_write_that_follows_only_reads(paused, cancels):
    (engine, finish), var, other = paused, Var(), Var()
    first = engine.push(boom, writes=[var])
    later = [engine.push(nothing, [var], [other]), engine.push(nothing, writes=[var])]
    unrelated = engine.push(lambda: 7, writes=[Var()])
    assert not cancels or first.cancel()
    finish()
    later.append(engine.push(nothing, reads=[other]))
    assert {type(task.exception()) for task in [first, *later]} == {CancelledError if cancels else ValueError}
    assert unrelated.result() == 7


def test_an_error_names_the_line_of_the_push(paused):
    engine, finish = paused
    task = engine.push(boom)
    finish()
    assert f"{__file__}:" in task.exception().__notes__[0]


def test_followers_of_other_kinds_and_engines_are_released(paused):
    (engine, finish), variables, log = paused, [Var() for _ in range(4)], []
    for var in variables:
        engine.push(nothing, writes=[var])
    engine.push(lambda: log.append("urgent"), [variables[0]], priority=1)
    engine.push(lambda: log.append("plain"))
    with ThreadedEngine(1) as other, NaiveEngine() as naive:
        tasks = [
            other.push(lambda: threading.current_thread() in other._threads, [variables[1]]),
            naive.push(lambda: True, [variables[2]]),
            lowlevel.submit(engine, lambda: True, (variables[3],), (), "op"),
        ]
        finish()
        assert [task.result(PATIENCE) for task in tasks] == [True] * 3
    assert log == ["urgent", "plain"]


@pytest.mark.parametrize("count", [1, 7, 8, 9, 30])
def test_any_number_of_followers_run_once_and_in_order(paused, count):
    (engine, finish), var, log = paused, Var(), []
    engine.push(nothing, writes=[var])
    for number in range(count):
        engine.push(lambda number=number: log.append(number), [var])
    engine.push(lambda: log.append("general"), [var], priority=-1)
    finish()
    assert log == [*range(count), "general"]


def test_followers_that_become_ready_together_run_side_by_side():
    with ThreadedEngine(3) as engine:
        var, pushed, barrier = Var(), threading.Event(), threading.Barrier(3)
        engine.push(lambda: pushed.wait(PATIENCE), writes=[var])
        tasks = [engine.push(lambda: barrier.wait(PATIENCE), [var]) for _ in range(3)]
        pushed.set()
        eventually(lambda: all(task.done() for task in tasks))
        assert sorted(task.result() for task in tasks) == [0, 1, 2]


def test_a_worker_keeps_no_result_while_it_runs_the_next_task(paused):
    (engine, finish), var, results = paused, Var(), weakref.WeakSet()

    def make():
        results.add(result := Var())
        return result

    engine.push(lambda: engine.push(nothing), writes=[var])
    engine.push(make, [var])
    engine.push(lambda: (gc.collect(), len(results))[1], writes=[Var()])
    last = engine.push(lambda: (gc.collect(), len(results))[1], writes=[var])
    finish()
    assert last.result() == 0


def test_a_pusher_gets_the_first_free_place_though_the_ready_tasks_are_stuck():
    started, resume, callbacks = threading.Event(), threading.Event(), []
    with ThreadedEngine(1, max_pending=64) as engine:
        engine.push_async(callbacks.append)
        engine.push(lambda: (started.set(), resume.wait(PATIENCE)))
        assert started.wait(PATIENCE)
        for _ in range(62):
            engine.push(nothing)
        threading.Timer(0.01, callbacks[0]).start()
        engine.push(nothing)
        assert engine.statistics().pending == 64
        resume.set()
