"""What the array and executor layers use: blocking calls, held variables and invitations."""

import threading
from functools import partial

import pytest
from engine_helpers import PATIENCE, boom, eventually, in_threads, nothing

from treadle.engine import DeadlockError, NaiveEngine, ThreadedEngine, Var, lowlevel
from treadle.engine.lowlevel import holds


def test_a_call_runs_on_its_own_thread_in_its_turn(engine, hold):
    var, log = Var(), []
    release = hold(writes=[var])

    def call():
        return lowlevel.call(
            engine, lambda: (log.append("call"), threading.get_ident())[1], (var,), (), "call"
        )

    def push_behind_it():
        eventually(lambda: engine.statistics().pending == 2)
        engine.push(lambda: log.append("later write"), writes=[var])
        release()

    same_thread, _ = in_threads(
        2, lambda index: push_behind_it() if index else call() == threading.get_ident()
    )
    engine.wait_for_all()
    assert same_thread
    assert log == ["call", "later write"]


def test_a_call_raises_errors_which_then_count_as_seen(engine):
    bad, out = Var(), Var()
    engine.push(boom, writes=[bad])
    with pytest.raises(ValueError, match="boom"):
        lowlevel.call(engine, nothing, (bad,), (out,), "call")
    with pytest.raises(ZeroDivisionError):
        lowlevel.call(engine, lambda: 1 / 0, (), (), "call")
    assert lowlevel.call(engine, lambda: 7, (), (out,), "call", (out,)) == 7
    engine.wait_for_var(out)
    engine.wait_for_all()
    assert out.version == 2


def test_a_call_inside_a_task_uses_what_the_task_holds(engine, hold):
    read, written, other = Var(), Var(), Var()
    release = hold(writes=[read])

    def task():
        engine.push(nothing, writes=[other])
        look = lambda: (holds(read), holds(written), holds(other), other.version)  # noqa: E731
        return lowlevel.call(engine, look, (read, other), (written,), "call")

    outer = engine.push(task, [read], [written])
    engine.push(nothing, writes=[read, written])
    release()
    assert outer.result() == ("read", "write", "read", 1)


def test_a_call_cannot_write_what_its_task_only_reads(engine):
    var = Var()
    with pytest.raises(DeadlockError):
        engine.push(partial(lowlevel.call, engine, boom, (), (var,), "call"), reads=[var]).result()
    engine.wait_for_var(var)


def test_holds_is_about_the_running_task_only(engine):
    read, written = Var(), Var()
    look = lambda: [holds(read), holds(written)]  # noqa: E731
    assert engine.push(look, [read], [written]).result() == ["read", "write"]
    assert engine.push(lambda: engine.push(look).result(), [read], [written]).result() == [None, None]
    assert look() == [None, None]


def test_invitations_start_idle_workers_and_are_not_tasks():
    with ThreadedEngine(4) as engine:
        barrier = threading.Barrier(4)

        def replay():
            invited = lowlevel.invite(engine, partial(barrier.wait, PATIENCE), 99)
            barrier.wait(PATIENCE)
            return invited

        assert lowlevel.call(engine, replay, (), (), "replay") == 3
        assert engine.push(replay).result() == 3
        assert engine.statistics().completed == 2


def test_a_busy_pool_is_not_invited():
    with ThreadedEngine(2) as engine:
        go = threading.Event()
        engine.push(go.wait)
        assert lowlevel.call(engine, partial(lowlevel.invite, engine, nothing, 2), (), (), "replay") == 0
        go.set()
    with NaiveEngine() as naive:
        assert (naive.workers, lowlevel.invite(naive, nothing, 2)) == (1, 0)


def test_idle_workers_are_parked():
    with ThreadedEngine(3) as engine:
        assert not engine._threads
        for _ in range(50):
            engine.push(nothing)
            lowlevel.invite(engine, nothing, 3)
        eventually(lambda: 0 < engine._parked == len(engine._threads) + engine._launching)
        assert (engine._awake, engine._seeking, engine._helping, len(engine._invitations)) == (0, 0, 0, 0)
