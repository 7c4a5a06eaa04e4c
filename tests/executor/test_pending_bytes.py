"""Loops that never wait keep a bounded amount of memory alive, and the bound deadlocks nothing."""

import time
import tracemalloc

import numpy as np
import pytest
import trio
from support import held_back

import treadle as td
from treadle.engine import NaiveEngine, ThreadedEngine, _backlog
from treadle.executor.array.eager import _replay_memory
from treadle.sym import Variable

SIZE, ROUNDS = 2**15, 150
BYTES = 8 * SIZE

slowly = td.ops.register("slowly", lambda x: (time.sleep(0.001), x)[1], gradient=lambda g, y, x: [g])


def temporaries():
    total = td.nd.zeros(SIZE, "float64")
    for _ in range(ROUNDS):
        total += slowly(total * 0 + 1)
    return total[0]


def made_faster_than_used():
    total = td.array(0.0)
    for _ in range(ROUNDS):
        total = slowly(total) + (td.random.normal(size=SIZE, dtype="float64") * 0 + total * 0 + 1).max()
    return total


def fresh_inputs(wrap):
    def loop():
        total = td.nd.zeros(SIZE, "float64")
        for _ in range(ROUNDS):
            td.engine.get().push(lambda: time.sleep(0.001), writes=[total])
            total += wrap(np.ones(SIZE))
        return total[0]

    return loop


def indices():
    x = td.array([0.0])
    for number in range(ROUNDS):
        td.engine.get().push(lambda: time.sleep(0.001), writes=[x])
        x[np.zeros(SIZE, "int64")] = number + 1
    return x[0]


def users_tasks():
    total = td.array(0.0)
    for _ in range(ROUNDS):
        x = td.array(np.ones(SIZE))
        td.engine.get().push(lambda x=x: (time.sleep(0.001), total.__iadd__(x[0])), [x], [total])
    return total


def forwards():
    executor = slowly(Variable("x").max()).bind(x=np.ones(SIZE))
    return sum([executor.forward(x=np.ones(SIZE))[0] for _ in range(ROUNDS)])


def training():
    loss = Variable("x").max() * slowly(Variable("w"))
    executor = loss.bind(x=np.ones(SIZE), w=np.zeros(()), grad_req={"w": "write"})
    optimizer = td.optim.SGD(executor, lr=1)
    for _ in range(ROUNDS):
        executor.forward(x=-np.ones(SIZE), is_train=True)
        executor.backward()
        optimizer.step()
    return executor.arg_dict["w"]


def in_a_task():
    return td.engine.get().push(temporaries).result()


def in_a_scope():
    async def main():
        async with td.aio.open_scope():
            return temporaries()

    return trio.run(main)


def awaited_pushes():
    async def main():
        total = td.array(0.0)
        for _ in range(ROUNDS):
            x = td.array(np.ones(SIZE))
            await td.aio.push(lambda x=x: (time.sleep(0.001), total.__iadd__(x[0])), [x], [total])
        return total

    return trio.run(main)


LOOPS = [temporaries, made_faster_than_used, *map(fresh_inputs, [td.array, td.asarray, np.asarray]), indices]
LOOPS += [users_tasks, forwards, training, in_a_task, in_a_scope, awaited_pushes]


@pytest.mark.parametrize(
    ("loop", "kind"), [*((loop, ThreadedEngine) for loop in LOOPS), (in_a_task, NaiveEngine)]
)
def test_a_loop_that_never_waits_stays_near_the_bound(loop, kind):
    with kind(max_pending_bytes=4 * BYTES):
        loop().item()  # so that compiling is not counted
        _replay_memory()  # nor this, which the process makes once, when an op first finds its operands ready
        tracemalloc.start()
        try:
            assert loop().item() == ROUNDS
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 16 * BYTES


@pytest.fixture
def endless_patience(monkeypatch):
    monkeypatch.setattr(_backlog, "_PATIENCE", 1000)


@pytest.mark.parametrize("workers", [1, 4])
def test_tasks_larger_than_the_bound_run(workers, endless_patience):
    with ThreadedEngine(workers, max_pending_bytes=1):
        assert temporaries().item() == in_a_task().item() == ROUNDS


def test_updating_old_memory_never_waits(endless_patience):
    with ThreadedEngine(2, max_pending_bytes=1) as engine:
        x = td.nd.zeros(SIZE)
        with held_back(x):
            for _ in range(50):
                x += 1
            assert engine.statistics().pending == 51
        assert x[0].item() == 50


def test_a_task_does_not_wait_for_work_that_follows_it(endless_patience):
    with ThreadedEngine(1, max_pending_bytes=1) as engine:
        x, y = td.nd.zeros(SIZE), td.nd.zeros(SIZE)
        with held_back(x):
            task = engine.push(lambda: [y + number for number in range(5)], writes=[x])
            y += x
        assert [each[0].item() for each in task.result()] == [0, 1, 2, 3, 4]


async def test_a_scope_does_not_wait_for_its_own_coroutine(endless_patience):
    with ThreadedEngine(1, max_pending_bytes=1):
        x = td.nd.zeros(SIZE)
        async with td.aio.open_scope() as scope:
            scope.push(trio.lowlevel.checkpoint, writes=[x])
            results = [x + number for number in range(5)]
        assert [each[0].item() for each in results] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", [NaiveEngine, ThreadedEngine])
def test_a_pusher_that_holds_its_own_work_up_is_let_through(kind, monkeypatch):
    monkeypatch.setattr(_backlog, "_PATIENCE", 0.005)
    with kind(max_pending_bytes=BYTES):
        x = td.nd.zeros(SIZE, "float64")
        with held_back(x):
            results = [x + number for number in range(10)]
        assert [each[0].item() for each in results] == list(range(10))


def test_a_slow_producer_does_not_lift_the_bound_for_good(monkeypatch):
    monkeypatch.setattr(_backlog, "_PATIENCE", 0.004)
    with ThreadedEngine(2, max_pending_bytes=BYTES) as engine:
        x, most = td.nd.zeros(SIZE, "float64"), 0
        for _ in range(60):
            engine.push(lambda: time.sleep(0.015), writes=[x])
            td.nd.add(x, 1, name="pushed at once")
            most = max(most, engine.statistics().pending)
    assert most < 60


@pytest.mark.parametrize("kind", [NaiveEngine, ThreadedEngine])
def test_a_bad_bound(kind):
    with pytest.raises(ValueError, match="max_pending_bytes must be at least 1"):
        kind(max_pending_bytes=0)
