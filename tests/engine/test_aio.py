"""Awaiting under trio and asyncio, and coroutines as tasks."""

import asyncio
import threading
from functools import partial

import pytest
import trio
import trio.testing
from engine_helpers import boom, nothing

from treadle import aio
from treadle.engine import CancelledError, DeadlockError, NaiveEngine, ThreadedEngine, Var
from treadle.engine.lowlevel import holds


async def use_plain_awaits(engine):
    var, bad = Var(), Var()
    task = await aio.push(lambda: 42, writes=[var])
    assert await task == await task == 42
    await aio.wait_for_var(var)
    engine.push_async(lambda done: threading.Timer(0.01, done, [KeyError("late")]).start(), writes=[bad])
    for _ in range(2):
        with pytest.raises(KeyError, match="late"):
            await aio.wait_for_var(bad)
    await aio.push(boom)
    with pytest.raises(ValueError, match="boom") as caught:
        await aio.wait_for_all()
    assert "use_plain_awaits" in caught.value.__notes__[0]
    await aio.wait_for_all()


async def test_plain_awaits_under_trio(engine):
    await use_plain_awaits(engine)


def test_plain_awaits_under_asyncio(engine):
    asyncio.run(use_plain_awaits(engine))


def test_asyncio_gathers_and_times_out(engine, hold):
    var = Var()
    release = hold(writes=[var])
    tasks = [engine.push(partial(int, number), reads=[var]) for number in range(5)]

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(tasks[0], 0.01)
        asyncio.get_running_loop().call_soon(release)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("make", [NaiveEngine, partial(ThreadedEngine, 1)])
async def test_a_thousand_waiters_add_no_thread(make):
    with make(max_pending=2000) as engine:
        var, callbacks, results = Var(), [], []
        engine.push_async(callbacks.append, writes=[var])
        await engine.push(nothing)
        threads = set(threading.enumerate())

        async def wait(number):
            results.append(await engine.push(lambda: number, reads=[var]))

        async with trio.open_nursery() as nursery:
            for number in range(1000):
                nursery.start_soon(wait, number)
            await trio.testing.wait_all_tasks_blocked()  # which takes a loop that still turns
            assert set(threading.enumerate()) <= threads and not results
            callbacks[0]()
    assert sorted(results) == list(range(1000))


async def test_cancelling_a_wait_leaves_the_task_alone(engine, hold):
    var = Var()
    release = hold(writes=[var])
    task = engine.push(lambda: "ran", writes=[var])
    for wait in (lambda: task, partial(aio.wait_for_var, var), aio.wait_for_all):
        with trio.move_on_after(0.005) as scope:
            await wait()
        assert scope.cancelled_caught
    assert not task._wakers
    release()
    assert await task == "ran"


async def test_every_await_is_a_checkpoint(engine):
    task = engine.push(nothing)
    task.result()
    for wait in (
        lambda: task,
        partial(aio.wait_for_var, Var()),
        aio.wait_for_all,
        partial(aio.push, nothing),
    ):
        with trio.testing.assert_checkpoints():
            await wait()


@pytest.mark.parametrize("kind", [NaiveEngine, ThreadedEngine])
async def test_push_waits_for_room_without_blocking_the_loop(kind):
    with kind(max_pending=1) as engine:
        callbacks, log = [], []
        engine.push_async(callbacks.append)
        async with trio.open_nursery() as nursery:
            for number in range(5):
                nursery.start_soon(aio.push, partial(log.append, number))
            await trio.testing.wait_all_tasks_blocked()
            while not callbacks:
                await trio.sleep(0.001)
            assert (log, engine.statistics().pending) == ([], 1)
            callbacks[0]()
    assert sorted(log) == [0, 1, 2, 3, 4]


async def test_coroutines_and_functions_are_ordered_by_the_same_variables(engine):
    var, log = Var(), []

    async def slowly(number):
        await trio.sleep(0.001)
        log.append(number)
        return holds(var)

    async with aio.open_scope() as scope:
        for number in range(0, 20, 2):
            task = scope.push(partial(slowly, number), writes=[var])
            engine.push(partial(log.append, number + 1), writes=[var])
        assert holds(var) is None
    await aio.wait_for_var(var)
    assert (log, var.version, task.result()) == (list(range(20)), 20, "write")


async def test_coroutines_that_only_read_overlap(engine):
    var, first, second = Var(), trio.Event(), trio.Event()

    async def meet(mine, theirs):
        mine.set()
        await theirs.wait()
        return await engine.push(lambda: "met", reads=[var])

    async with aio.open_scope() as scope:
        tasks = [scope.push(partial(meet, *pair), reads=[var]) for pair in [(first, second), (second, first)]]
    assert [task.result() for task in tasks] == ["met", "met"]


async def test_errors_pass_through_coroutines(engine):
    var, out = Var(), Var()

    async def fail():
        boom()

    async with aio.open_scope() as scope:
        scope.push(fail, writes=[var])
        scope.push(trio.sleep_forever, reads=[var], writes=[out])
        plain = scope.push(nothing)
    with pytest.raises(ValueError, match="boom") as caught:
        await aio.wait_for_var(out)
    assert __file__ in caught.value.__notes__[0]
    assert "runs async functions" in str(plain.exception())


async def test_cancelling_a_scope_cancels_its_tasks_and_keeps_the_order(engine, hold):
    var, held = Var(), Var()
    release = hold(writes=[held])
    with trio.CancelScope() as cancel_scope:
        async with aio.open_scope() as scope:
            running = scope.push(trio.sleep_forever, writes=[var])
            waiting = scope.push(trio.sleep_forever, writes=[held])
            await trio.testing.wait_all_tasks_blocked()
            cancel_scope.cancel()
    assert [type(task.exception()) for task in (running, waiting)] == [CancelledError] * 2
    assert (var.version, held.version) == (1, 0)
    release()
    await aio.wait_for_all()
    assert held.version == 2


async def test_a_cancelled_coroutine_never_starts(engine):
    async with aio.open_scope() as scope:
        assert scope.push(trio.sleep_forever).cancel()
    await aio.wait_for_all()


async def test_an_error_in_the_block_comes_out_as_it_is(engine):
    with pytest.raises(ValueError, match="boom"):
        async with aio.open_scope() as scope:
            task = scope.push(trio.sleep_forever)
            boom()
    assert task.cancelled()
    with pytest.raises(RuntimeError, match="scope is closed"):
        scope.push(trio.sleep_forever)


async def test_waits_that_a_scope_makes_endless_raise(engine):
    var = Var()
    async with aio.open_scope() as scope:
        own = scope.push(partial(aio.wait_for_var, var), writes=[var])
        with pytest.raises(DeadlockError, match="would block the event loop"):
            engine.push(nothing, reads=[var]).result()
        with pytest.raises(RuntimeError, match="only from the thread of its event loop"):
            await trio.to_thread.run_sync(scope.push, trio.sleep_forever)
    assert isinstance(own.exception(), DeadlockError)


@pytest.mark.parametrize("kind", [NaiveEngine, ThreadedEngine])
async def test_a_full_queue_does_not_block_the_loop_that_must_empty_it(kind):
    with kind(max_pending=2) as engine:
        var = Var()
        async with aio.open_scope() as scope:
            scope.push(trio.lowlevel.checkpoint, writes=[var])
            for _ in range(10):
                engine.push(nothing, writes=[var])
    assert var.version == 11
