"""Timeouts, backpressure, and waiting or pushing from inside a task."""

import threading
from functools import partial

import pytest
from engine_helpers import PATIENCE, eventually, in_threads, nothing

from treadle.engine import DeadlockError, NaiveEngine, ThreadedEngine


def test_a_timeout_says_what_it_is_still_waiting_for(engine, hold):
    var, out, other = engine.new_var(), engine.new_var("out"), engine.new_var()
    release = hold(writes=[var], name="download")
    hold(writes=[other], name="unrelated")
    task = engine.push(lambda: "parsed", reads=[var], writes=[out], name="parse")
    for wait in (task.result, task.exception, partial(engine.wait_for_var, out)):
        with pytest.raises(
            TimeoutError, match=r"running: 'download', pushed at .*\n.*waiting: 'parse'"
        ) as caught:
            wait(timeout=0.01)
        assert "unrelated" not in str(caught.value)
    for _ in range(20):
        engine.push(nothing, reads=[out])
    with pytest.raises(TimeoutError, match=r"(?s)'download'.*'unrelated'.*and 13 more"):
        engine.wait_for_all(timeout=0)
    assert not task._wakers
    release()
    assert task.result(timeout=float("inf")) == "parsed"


@pytest.mark.parametrize(("timeout", "error"), [("1", TypeError), (float("nan"), ValueError)])
def test_a_bad_timeout(engine, timeout, error):
    with pytest.raises(error, match="timeout must be a number"):
        engine.wait_for_all(timeout)


def test_wait_for_var_waits_for_writes_only(engine, hold):
    var = engine.new_var()
    engine.push(nothing, writes=[var])
    hold(reads=[var])
    engine.wait_for_var(var)
    assert var.version == 1


def test_wait_for_all_includes_what_tasks_push(engine):
    left = [5000]

    def again():
        left[0] -= 1
        if left[0]:
            engine.push(again)

    engine.push(again)
    engine.wait_for_all()
    assert left == [0]


@pytest.mark.parametrize("kind", [NaiveEngine, ThreadedEngine])
def test_push_waits_for_exactly_one_free_place(kind):
    with kind(max_pending=3) as engine:
        callbacks = []
        for _ in range(3):
            engine.push_async(callbacks.append)
        pusher = threading.Thread(target=engine.push_async, args=(callbacks.append,))
        pusher.start()
        eventually(lambda: engine._wakers and len(callbacks) == 3)
        assert engine.statistics().pending == 3
        callbacks.pop()()
        pusher.join(PATIENCE)
        eventually(lambda: len(callbacks) == 3)
        for done in callbacks:
            done()


def test_many_pushers_never_exceed_the_limit():
    with ThreadedEngine(2, max_pending=4) as engine:
        counts = []
        look = lambda: counts.append(engine.statistics().pending)  # noqa: E731
        in_threads(6, lambda _: [engine.push(look) for _ in range(200)])
    assert len(counts) == 1200
    assert max(counts) <= 4


@pytest.mark.parametrize("make", [NaiveEngine, partial(ThreadedEngine, 1), partial(ThreadedEngine, 4)])
def test_a_task_pushes_while_the_queue_is_full(make):
    with make(max_pending=2) as engine:
        var = engine.new_var()
        for _ in range(5):
            engine.push(lambda: [engine.push(nothing, writes=[var]) for _ in range(20)], writes=[var])
    assert var.version == 105


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_a_task_pushes_work_and_waits_for_it(engine, timeout):
    def parent():
        var, log = engine.new_var(), []
        for number in range(5):
            engine.push(partial(log.append, number), writes=[var])
        engine.wait_for_var(var, timeout)
        return engine.push(log.copy, reads=[var]).result(timeout)

    assert [task.result() for task in [engine.push(parent) for _ in range(10)]] == [[0, 1, 2, 3, 4]] * 10


def test_fork_and_join(engine):
    def fibonacci(n):
        if n < 2:
            return n
        return sum(task.result() for task in [engine.push(partial(fibonacci, n - each)) for each in (1, 2)])

    assert engine.push(partial(fibonacci, 13)).result() == 233


def test_waits_nest_deeper_than_the_recursion_limit(engine):
    def descend(depth):
        return depth and engine.push(partial(descend, depth - 1)).result() + 1

    assert engine.push(partial(descend, 500)).result() == 500


def test_a_waiting_task_does_not_pick_up_work_that_waits_for_it(engine):
    var = engine.new_var()

    def parent():
        observer = engine.push(lambda: (engine.wait_for_var(var), var.version)[1], priority=9)
        engine.push(nothing).result()
        return observer

    assert engine.push(parent, writes=[var]).result().result() == 1


def test_a_waiting_task_does_not_starve_the_task_that_would_free_it(engine):
    def parent():
        return engine.push_async(lambda done: engine.push(done)).result() or "freed"

    assert engine.push(parent).result() == "freed"


def test_the_pool_shrinks_back_after_waits():
    with ThreadedEngine(2) as engine:
        callbacks = []
        gate = engine.push_async(callbacks.append)
        tasks = [engine.push(gate.result) for _ in range(20)]
        eventually(lambda: engine.statistics().running == 21)
        callbacks[0]()
        assert [task.result() for task in tasks] == [None] * 20
        eventually(lambda: len(engine._threads) == 2)


def test_a_wait_that_can_never_end_raises(engine):
    var, inner = engine.new_var(), []

    def through_another_task():
        inner.append(engine.push(partial(engine.wait_for_var, var)))
        inner[0].result()

    waits = [
        partial(engine.wait_for_var, var),
        partial(engine.wait_for_var, var, PATIENCE),
        engine.wait_for_all,
        engine.close,
        lambda: engine.push(nothing, reads=[var]).result(),
        through_another_task,
    ]
    for wait in waits:
        with pytest.raises(DeadlockError, match="would wait forever"):
            engine.push(wait, writes=[var]).result()
        for task in inner:  # it fails too, whichever of the two was the second to wait
            with pytest.raises(DeadlockError, match="would wait forever"):
                task.result()
        engine.reset_var(var).result()


def test_two_tasks_that_wait_for_each_other(engine, hold):
    gate, tasks = engine.new_var(), []
    release = hold(writes=[gate])
    for other in (1, 0):
        tasks.append(engine.push(lambda other=other: tasks[other].result(), reads=[gate]))
    release()
    assert [type(task.exception()) for task in tasks] == [DeadlockError, DeadlockError]


def test_a_task_may_wait_for_what_it_reads_with_a_writer_behind_it(engine, hold):
    var = engine.new_var()
    release = hold(writes=[var])
    reader = engine.push(lambda: (engine.wait_for_var(var), var.version)[1], reads=[var])
    engine.push(nothing, writes=[var])
    release()
    assert reader.result() == 1


def test_a_timeout_that_is_all_but_over_still_ends_the_wait(engine, hold):
    var = engine.new_var()
    hold(writes=[var])
    for number in range(3000):
        with pytest.raises(TimeoutError):
            engine.wait_for_var(var, timeout=number % 30 * 1e-6)
