"""What a task or a coroutine does with the arrays that it holds happens at its place in the order."""

import threading

import numpy as np
import pytest
import trio
from support import assert_same, held_back

import treadle as td
from treadle.sym import Variable


def integers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype("float32")


def program(x):
    x += 1
    before = x[3]
    x[...] = (x * 2 + 1)[::-1]
    x[x > 3] = -1
    x[[0, 1]] += before
    np.add(x, x, out=x)
    np.putmask(x, x == 2, 7)
    return float(x.sum())


@pytest.mark.parametrize("size", [8, 50_000])
def test_ops_take_effect_before_what_was_pushed_later(any_engine, size):
    expected = integers(size)
    x = td.array(expected)
    with held_back(x):
        task = any_engine.push(lambda: program(x), writes=[x])
        later = x * 3
        x -= 5
    assert task.result() == program(expected)
    assert_same(later, expected * 3)
    assert_same(x, expected - 5)


def test_a_task_reads_the_values_of_its_place(any_engine):
    x = td.array([1.0, 2.0])
    with held_back(x):
        task = any_engine.push(lambda: (x + 1) * x, reads=[x])
        x *= 0
    assert task.result().tolist() == [2, 6]


def test_ops_and_the_raw_memory_see_each_other(any_engine):
    x = td.array(np.zeros(50_000))

    def step():
        memory = x.numpy()
        memory += 1
        doubled = x * 2
        memory += 10
        x[...] += doubled
        return memory[0]

    assert any_engine.push(step, writes=[x]).result() == 13
    assert x.version == 2


def test_writing_what_the_task_only_reads_is_refused(any_engine):
    x = td.array([1.0])
    with pytest.raises(td.engine.DeadlockError, match=r"add writes an array.*list it among the writes"):
        any_engine.push(lambda: x.__iadd__(1), reads=[x]).result()
    assert (x.item(), x.version) == (1, 0)


def test_an_error_is_raised_in_the_task_only_if_it_reaches_a_held_array(any_engine):
    x = td.array([1.0, 2.0])

    def step():
        picked = x[td.array([5])]
        with pytest.raises(IndexError, match="index 5"):
            x[:1] = picked
        return picked

    picked = any_engine.push(step, writes=[x]).result()
    with pytest.raises(IndexError, match="index 5"):
        picked.numpy()
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("rows", [1, 16])
def test_a_run_sees_the_weights_as_the_task_has_left_them(any_engine, rows):
    x, first = integers(rows, 32), integers(32, 32, seed=1)
    weight = td.array(first)
    executor = (Variable("x") @ Variable("w")).bind(x=x, w=weight)

    def step():
        results = executor.run()
        weight[...] *= 2
        results += executor.forward()
        weight.numpy()[...] *= 2
        return results + executor.run()

    with held_back(weight):
        task = any_engine.push(step, writes=[weight])
        weight *= -1
    for result, factor in zip([*task.result(), *executor.run()], [1, 2, 4, -4], strict=True):
        assert_same(result + 0, x @ first * factor + 0)


def test_training_steps_as_tasks_equal_those_outside(any_engine):
    def train(wrap):
        weight = td.array(integers(3, 4))
        loss = td.sym.cross_entropy(td.sym.linear(Variable("x"), Variable("w")), Variable("y"))
        executor = loss.bind(x=integers(2, 4), w=weight, y=[0, 2], grad_req={"w": "write"})
        optimizer = td.optim.Adam(executor, lr=0.1)

        def step():
            executor.forward(is_train=True)
            executor.backward()
            optimizer.step()

        with held_back(weight):
            for _ in range(4):
                wrap(step, weight)
                weight *= 0.5
        return weight.numpy()

    assert_same(train(lambda step, w: any_engine.push(step, writes=[w])), train(lambda step, w: step()))


def test_backward_notices_a_write_inside_the_task(any_engine):
    weight = td.array([3.0])
    executor = (Variable("w") * Variable("w")).bind(w=weight, grad_req="write")

    def step():
        executor.forward(is_train=True)
        weight[...] = 1
        with pytest.raises(RuntimeError, match="'w' was changed"):
            executor.backward()

    any_engine.push(step, writes=[weight]).result()


async def test_a_coroutine_keeps_its_place_across_awaits(any_engine):
    x = td.array([1.0, 2.0])
    executor = (Variable("x") + 100).bind(x=np.zeros(2))

    async def step():
        x[...] *= 2
        await trio.lowlevel.checkpoint()
        (x[...],) = await executor.run_async(x=x)
        await trio.to_thread.run_sync(x.__iadd__, 1)
        return (await (x * 1)).tolist()

    async with td.aio.open_scope() as scope:
        task = scope.push(step, writes=[x])
        later = x * 10
    assert (task.result(), later.tolist()) == ([103, 105], [1030, 1050])


async def test_a_cancelled_coroutine_keeps_its_arrays_until_its_run_has_ended():
    started, log = threading.Event(), []

    def slow(data):
        started.set()
        threading.Event().wait(0.05)
        log.append(data[0])
        return data

    x = td.array([1.0])
    executor = td.ops.register("slow_copy", slow)(Variable("x")).bind(x=np.zeros(1))
    with td.engine.ThreadedEngine(2):
        with trio.CancelScope() as cancel_scope:
            async with td.aio.open_scope() as scope:
                scope.push(lambda: executor.run_async(x=x), reads=[x])
                x[...] = 2
                await trio.to_thread.run_sync(started.wait)
                cancel_scope.cancel()
        assert (x.item(), log) == (2, [1])


def test_a_task_may_bind_a_model_that_the_main_thread_is_binding():
    model, x, entered = td.Model(Variable("x") * 2), td.array(np.ones(2, "f4")), threading.Event()

    def step():
        entered.wait(30)
        threading.Event().wait(0.05)
        (x[...],) = model.run(x)

    with td.engine.ThreadedEngine(1) as engine:
        engine.push(step, writes=[x])
        entered.set()
        assert model.run(x)[0].tolist() == [4, 4]
