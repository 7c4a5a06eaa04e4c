"""The environment, the default engine, and closing."""

import os
import threading

import pytest
from engine_helpers import PATIENCE, eventually, in_threads, nothing

from treadle.engine import NaiveEngine, ThreadedEngine, _blocks, get, lowlevel
from treadle.host.cores import cpu_quota


@pytest.fixture
def environment(monkeypatch):
    """Give a function that sets variables and returns a default engine made afresh."""
    for name in ("TREADLE_ENGINE", "MXNET_ENGINE_TYPE", "TREADLE_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(_blocks, "default", None)

    def make(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return get()

    return make


@pytest.mark.parametrize(
    ("variables", "kind"),
    [
        ({}, ThreadedEngine),
        ({"TREADLE_ENGINE": "NaIvE"}, NaiveEngine),
        ({"TREADLE_ENGINE": "NaiveEngine"}, NaiveEngine),
        ({"TREADLE_ENGINE": "ThreadedEnginePerDevice"}, ThreadedEngine),
        ({"TREADLE_ENGINE": "threaded", "MXNET_ENGINE_TYPE": "NaiveEngine"}, ThreadedEngine),
        ({"TREADLE_ENGINE": "", "MXNET_ENGINE_TYPE": "NaiveEngine"}, NaiveEngine),
        ({"MXNET_ENGINE_TYPE": "ThreadedEngine"}, ThreadedEngine),
    ],
)
def test_the_environment_picks_the_engine(environment, variables, kind):
    assert type(environment(**variables)) is kind
    assert get() is get()


def test_the_number_of_workers(environment):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert environment(TREADLE_NUM_THREADS="").workers == min(cores, cpu_quota() or cores)
    get().close()
    assert environment(TREADLE_NUM_THREADS="5").workers == 5


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("TREADLE_ENGINE", "fast", "threaded, naive"),
        ("MXNET_ENGINE_TYPE", "fast", "NaiveEngine"),
        *(("TREADLE_NUM_THREADS", value, "whole number from 1") for value in ("0", "-2", "two", "1.5")),
    ],
)
def test_a_wrong_value_names_the_variable_and_the_valid_ones(environment, name, value, valid):
    with pytest.raises(ValueError, match=f"{name}.*{valid}.*'{value}'"):
        environment(**{name: value})


@pytest.mark.parametrize("argument", ["workers", "max_pending"])
@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_a_bad_size(argument, value, error):
    with pytest.raises(error, match=f"{argument} must be"):
        ThreadedEngine(**{argument: value})


def test_a_block_sets_the_default_for_its_tasks_and_threads_too():
    before = get()
    with ThreadedEngine(1) as outer:
        with NaiveEngine() as inner:
            assert get() is inner
            assert in_threads(1, lambda _: get()) == [inner]
            assert outer.push(get).result() is outer
            with outer:
                assert get() is outer
        assert outer.push(get).result() is get() is outer
    assert get() is before


def test_threads_keep_to_their_own_blocks():
    barrier = threading.Barrier(4)

    def use(_):
        with NaiveEngine() as engine:
            barrier.wait(PATIENCE)
            return get() is engine

    assert in_threads(4, use) == [True] * 4


def test_closing_drains_stops_the_workers_and_refuses_more():
    with ThreadedEngine(3) as engine:
        tasks = [engine.push(threading.current_thread) for _ in range(100)]
    assert not any(task.result(timeout=0).is_alive() for task in tasks)
    for refused in (
        lambda: engine.push(nothing),
        lambda: lowlevel.call(engine, nothing, (), (), ""),
        engine.__enter__,
    ):
        with pytest.raises(RuntimeError, match="is closed"):
            refused()
    engine.close()


def test_a_system_out_of_threads(monkeypatch, capsys):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    with ThreadedEngine(2) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            task = engine.push(lambda: "late")
            eventually(lambda: "no worker: can't start" in capsys.readouterr().err)
        engine.push(nothing)
        assert task.result() == "late"
