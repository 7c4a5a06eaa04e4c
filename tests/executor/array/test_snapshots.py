"""Saving, pickling and copying see one moment of all their arrays, and copies work on their own."""

import copy
import pickle
import threading
import time

import numpy as np
import pytest
from support import held_back

import treadle as td
from treadle.sym import Variable

SUM = Variable("a") + Variable("b")


def saved(model, executor, folder):
    model.save(folder / "model.safetensors")
    return td.load(folder / "model.safetensors").params


def copied_into(model, executor, folder):
    other = SUM.simple_bind(a=100_000, b=100_000)
    other.copy_params_from(model.params)
    return other.arg_dict


@pytest.mark.parametrize(
    "take",
    [
        saved,
        copied_into,
        lambda model, executor, folder: pickle.loads(pickle.dumps(model)).params,
        lambda model, executor, folder: copy.deepcopy(model).params,
        lambda model, executor, folder: copy.deepcopy(executor).arg_dict,
        lambda model, executor, folder: pickle.loads(pickle.dumps(executor.arg_dict)),
    ],
)
def test_no_write_falls_within_a_snapshot(take, tmp_path):
    model = td.Model(SUM, {name: np.zeros(100_000, "f4") for name in "ab"})
    executor, arrays, stop = model.bind(), list(model.params.values()), threading.Event()

    def increment():
        for array in arrays:
            for part in np.split(array.numpy(), 4):
                part += 1
                time.sleep(0)

    def write():
        while not stop.is_set():
            engine.push(increment, writes=arrays)

    with td.engine.ThreadedEngine(2, max_pending=4) as engine:
        (thread := threading.Thread(target=write)).start()
        try:
            for _ in range(10):
                taken = take(model, executor, tmp_path)
                assert len(np.unique([taken["a"].numpy(), taken["b"].numpy()])) == 1
        finally:
            stop.set()
            thread.join()


def test_new_parameters_arrive_all_at_once():
    executor = SUM.bind(a=[0.0], b=[0.0])
    with td.engine.ThreadedEngine(1) as engine:
        executor.copy_params_from(a=[1.0], b=[2.0])
        engine.wait_for_all()
        assert engine.statistics().completed == 1
    assert executor.run()[0].tolist() == [3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_arrays_that_are_shared_stay_shared(duplicate):
    weight = td.array([1.0])
    tied, other, alone = duplicate([td.Model(SUM, a=weight, b=weight), td.Model(SUM, a=weight), weight])
    assert tied.params["a"] is tied.params["b"] is other.params["a"] is alone is not weight
    assert copy.copy(tied).params["a"] is alone


def test_a_pickler_that_is_used_again_sees_new_values():
    first, second = td.array([1.0]), td.array([1.0])
    with pytest.raises((pickle.PicklingError, AttributeError)):
        pickle.dumps([first, td.Model(SUM, a=first, b=second), lambda: 0])
    first += 1
    assert pickle.loads(pickle.dumps(first)).item() == 2


def test_a_deep_copy_of_an_executor_trains_on_its_own():
    executor = (Variable("x") * Variable("w")).bind(x=[2.0], w=[3.0], grad_req={"w": "add"})

    def step(each):
        each.forward(is_train=True)
        each.backward()
        td.optim.SGD(each, lr=1).step()

    step(executor)
    twin = copy.deepcopy(executor)
    twin.arg_dict["x"][...] = 5
    step(twin)
    assert (twin.run()[0].tolist(), twin.grad_dict["w"].tolist()) == ([5 * (1 - 7)], [7])
    assert (executor.run()[0].tolist(), executor.grad_dict["w"].tolist()) == ([2], [2])


def test_what_cannot_be_copied_says_so(any_engine):
    executor = (Variable("w") * 2).bind(w=[1.0], grad_req="write")
    for call, message in [
        (lambda: pickle.dumps(executor), "executor cannot be pickled"),
        (lambda: copy.deepcopy(td.optim.Adam(executor)), "optimiser cannot be copied"),
        (lambda: copy.copy(any_engine.push(int)), "cannot be copied"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


def test_copies_of_engines_and_variables_work(any_engine):
    var = any_engine.new_var("v")
    with held_back(var):
        twins = [copy.copy(var), copy.deepcopy(var), pickle.loads(pickle.dumps(var))]
        assert any_engine.push(lambda: 7, writes=twins).result(30) == 7
    assert copy.deepcopy(any_engine) is any_engine
    with pickle.loads(pickle.dumps(any_engine)) as other:
        assert (type(other), other.workers, other.push(int).result()) == (
            type(any_engine),
            any_engine.workers,
            0,
        )
