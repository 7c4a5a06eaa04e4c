"""A finished task keeps nothing alive."""

import gc
import sys
import threading
import time
import weakref
from functools import partial

import pytest
from engine_helpers import eventually, nothing

from treadle.engine import ThreadedEngine, Var


class Payload:
    pass


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_finished_task_drops_its_function_and_variables(engine, no_collector):
    payload, read, written = Payload(), Var(), Var()
    references = [weakref.ref(each) for each in (payload, read, written)]
    task = engine.push(partial(id, payload), [read], [written])
    del payload, read, written
    task.result()
    assert [reference() for reference in references] == [None, None, None]


def test_nothing_keeps_a_finished_task_or_its_result(engine, no_collector):
    read, written = Var(), Var()
    tasks = [engine.push(Payload, [read], [written]), engine.push_async(lambda done: done(), [read])]
    references = [weakref.ref(each) for each in (*tasks, tasks[0].result())]
    del tasks
    eventually(lambda: not any(reference() for reference in references))
    assert written.version == 1


@pytest.mark.parametrize("access", ["reads", "writes"])
def test_memory_stays_flat(access, no_collector):
    with ThreadedEngine(2) as engine:
        operator = engine.new_operator(nothing, **{access: [Var()]})

        def blocks_after(count):
            for _ in range(count):
                operator.push()
            engine.wait_for_all()
            return sys.getallocatedblocks()

        before = blocks_after(5000)
        assert blocks_after(100_000) - before < 1000


def test_a_loop_that_never_waits_holds_a_bounded_number_of_inputs():
    alive, most = weakref.WeakSet(), 0
    with ThreadedEngine(2, max_pending=8) as engine:
        for _ in range(300):
            payload = Payload()
            alive.add(payload)
            engine.push(lambda payload=payload: time.sleep(2e-4))
            most = max(most, len(alive))
    assert most <= 8


def test_finalizers_may_use_the_engine_wherever_the_collector_strikes(engine):
    deleted = []

    class Buffer:
        def __init__(self):
            self.var, self.cycle = Var(), self

        def __del__(self):
            engine.delete_var(self.var, partial(deleted.append, threading.get_ident()))

    shared, thresholds = Var(), gc.get_threshold()
    gc.set_threshold(7, 2, 10**6)
    try:
        for _ in range(1000):
            buffer = Buffer()
            engine.push(nothing, reads=[buffer.var], writes=[shared])
            del buffer
    finally:
        gc.set_threshold(*thresholds)
    eventually(lambda: gc.collect() >= 0 and len(deleted) == 1000)
    engine.wait_for_all()
    assert shared.version == 1000
