"""The line of plain tasks, and each point at which they get their places in the graph."""

import gc
import random
import threading
import time
import weakref
from functools import partial

import pytest
from engine_helpers import PATIENCE, boom, eventually, in_threads, nothing, run_script

from treadle.engine import (
    CancelledError,
    DeadlockError,
    NaiveEngine,
    Statistics,
    ThreadedEngine,
    Var,
    lowlevel,
    profile,
)


@pytest.fixture
def paused():
    """Give an engine whose one worker is busy, and a function that lets it work through its queue."""
    started, resume = threading.Event(), threading.Event()

    def finish(leaving=0):
        resume.set()
        eventually(lambda: engine.statistics().pending == leaving)  # a wait might link the line

    with ThreadedEngine(1) as engine:
        engine.push(lambda: (started.set(), resume.wait(PATIENCE)))
        assert started.wait(PATIENCE)
        yield engine, finish
        resume.set()


def test_plain_tasks_keep_their_order_versions_and_counts(paused):
    (engine, finish), a, b, log = paused, Var(), Var(), []
    lists = [([], [a, a]), ([a], [b]), ([a, a], []), ([a, b], [a]), ((b,), (b,))]
    tasks = [engine.push(lambda n=n: log.append(n) or n, *each) for n, each in enumerate(lists)]
    assert list(engine._line)[1:] == tasks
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


def test_followers_run_once_and_in_order(paused):
    (engine, finish), var, log, count = paused, Var(), [], 30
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


@pytest.mark.parametrize("workers", [2, 3, 16])
def test_a_line_spreads_over_all_workers_once_its_first_task_blocks(workers):
    with ThreadedEngine(workers) as engine:
        for _ in range(3):  # the workers are new, and then parked
            barrier = threading.Barrier(workers)
            for _ in range(50):
                engine.push(nothing, writes=[Var()])
            tasks = [engine.push(partial(barrier.wait, PATIENCE), writes=[Var()]) for _ in range(workers)]
            eventually(lambda: not engine.statistics().pending)
            assert sorted(task.result() for task in tasks) == [*range(workers)]


def test_a_task_passes_a_blocked_chain_that_stands_before_it():
    with ThreadedEngine(2) as engine:
        var, passed = Var(), threading.Event()
        chain = [engine.push(partial(passed.wait, PATIENCE), writes=[var]) for _ in range(5)]
        engine.push(passed.set)
        eventually(passed.is_set)
    assert [task.result() for task in chain] == [True] * 5


def test_an_urgent_task_that_becomes_ready_passes_the_line(paused):
    (engine, finish), gate, callbacks, log = paused, Var(), [], []
    with ThreadedEngine(1) as other:
        other.push_async(callbacks.append, writes=[gate])
        eventually(lambda: callbacks)
        engine.push(lambda: log.append("urgent"), [gate], priority=1)
        finish(leaving=1)
        pushed = threading.Event()
        engine.push(lambda: (pushed.wait(PATIENCE), callbacks[0](), log.append("first")))
        engine.push(lambda: log.append("second"))
        assert len(engine._line) == 2
        pushed.set()
        finish()
    assert log == ["first", "urgent", "second"]


def test_a_task_in_a_line_may_push_and_wait(paused):
    (engine, finish), a, b, log = paused, Var(), Var(), []

    def outer():
        engine.push(lambda: log.append("inner"), [b]).result()
        with pytest.raises(DeadlockError):
            follower.result()
        log.append("outer")

    first = engine.push(outer, writes=[a])
    engine.push(lambda: log.append("needed"), writes=[b])
    follower = engine.push(lambda: log.append("follower"), [a])
    finish()
    assert first.exception() is None
    assert log == ["needed", "inner", "outer", "follower"]


def test_waits_that_time_out_see_the_line(paused):
    engine, finish = paused
    engine.push(nothing, name="in line")
    with pytest.raises(TimeoutError, match="ready: 'in line'"):
        engine.wait_for_all(timeout=0)
    engine.push(nothing, writes=[var := Var()])
    with pytest.raises(TimeoutError):
        engine.wait_for_var(var, timeout=0)
    finish()


def test_a_profile_records_tasks_that_stood_in_line(paused):
    engine, finish = paused
    engine.push(nothing, name="early")
    with profile() as recorded:
        engine.push(nothing, name="late")
        finish()
    assert "early" in recorded.table() and "late" in recorded.table()


@pytest.mark.posix
def test_a_line_fails_in_a_forked_child_and_finishes_at_exit():
    source = """
        engine, var, resume = td.engine.ThreadedEngine(1), td.engine.Var(), threading.Event()
        engine.push(resume.wait)
        task = engine.push(lambda: print("parent"), writes=[var])
        if (child := os.fork()) == 0:
            assert "pending at fork" in str(task.exception())
            assert "pending at fork" in str(engine.push(int, [var]).exception())
            assert engine.push(lambda: 7).result() == 7
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        resume.set()
    """
    result = run_script(source)
    assert (result.stdout, result.stderr) == ("parent\n", "")


@pytest.mark.parametrize(("workers", "pushers"), [(1, 1), (2, 1), (2, 3), (8, 2)])
def test_random_programs_equal_their_serial_runs(frequent_switches, workers, pushers):
    """Lines form, and are linked by tasks that sleep or fail, by waits, priorities and a second engine."""

    def step(cells, number, reads, writes, chance):
        if chance < 0.02:
            time.sleep(1e-5)
        if chance > 0.995:
            raise ValueError(number)
        for index in writes:
            cells[index] = hash((number, cells[index], *(cells[each] for each in reads)))

    def run(seed, engines):
        rng, cells, variables, tasks = random.Random(seed), [*range(30)], [Var() for _ in range(30)], []
        log = []
        for number in range(3000):
            reads, writes = (rng.choices(range(30), k=rng.randrange(3)) for _ in range(2))
            lists = [variables[each] for each in reads], [variables[each] for each in writes]
            engine, priority = engines[rng.random() < 0.01], int(rng.random() < 0.01)
            tasks.append(
                engine.push(partial(step, cells, number, reads, writes, rng.random()), *lists, priority)
            )
            if rng.random() < 0.02:
                log += [task.exception() is None for task in tasks], [var.version for var in variables]
                variables, tasks = [Var() for _ in variables], []  # those that have failed are not plain
        return log, [task.exception() is None for task in tasks], cells

    with NaiveEngine() as naive:
        expected = [run(seed, [naive, naive]) for seed in range(pushers)]
    with ThreadedEngine(workers) as first, ThreadedEngine(workers) as second:
        assert in_threads(pushers, partial(run, engines=[first, second])) == expected
