"""Errors follow the data."""

import inspect
import traceback
from dataclasses import dataclass

import pytest
from engine_helpers import boom, nothing

from treadle.engine import NaiveEngine, ThreadedEngine, lowlevel


def test_an_unread_failure_skips_dependants_and_spares_the_rest(engine):
    first, second, other = (engine.new_var() for _ in range(3))
    ran = []
    engine.push(boom, reads=[other], writes=[first])
    engine.push(lambda: ran.append("reader"), reads=[first], writes=[second])
    engine.push(lambda: ran.append("writer"), writes=[second])
    engine.push(lambda: ran.append("unrelated"), writes=[other])
    with pytest.raises(ValueError, match="boom"):
        engine.wait_for_all()
    engine.wait_for_all()
    assert ran == ["unrelated"]
    assert [var.version for var in (first, second, other)] == [1, 2, 1]


def test_the_original_error_names_the_line_that_pushed_it(engine):
    var, out = engine.new_var(), engine.new_var()
    line = inspect.currentframe().f_lineno + 1
    task = engine.push(boom, writes=[var])
    engine.push(nothing, reads=[var], writes=[out])
    depths = set()
    for _ in range(3):
        with pytest.raises(ValueError, match="boom") as caught:
            engine.wait_for_var(out)
        depths.add(len(caught.traceback))
    assert len(depths) == 1
    assert caught.value is task.exception()
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "boom"
    (note,) = caught.value.__notes__
    assert f"'boom', pushed at {__file__}:{line} in test_the_original" in note


def test_the_line_is_the_first_outside_the_package(engine):
    layer = {"__name__": "treadle.layer", "lowlevel": lowlevel}
    exec("def add(engine, fn): return lowlevel.submit(engine, fn, (), (), 'add')", layer)
    line = inspect.currentframe().f_lineno + 1
    tasks = layer["add"](engine, boom), engine.new_operator(boom).push(), engine.push_async(lambda _: boom())
    for task in tasks:
        assert f"{__file__}:{line} " in task.exception().__notes__[0]


def test_a_variable_stays_failed_until_it_is_reset(engine):
    var = engine.new_var()
    engine.push(boom, writes=[var])
    skipped = engine.push(nothing, writes=[var])
    engine.reset_var(var)
    after = engine.push(lambda: "ran", writes=[var])
    engine.wait_for_var(var)
    assert isinstance(skipped.exception(), ValueError)
    assert (after.result(), var.version) == ("ran", 3)


def test_an_overwrite_clears_a_failure_unless_its_input_has_failed(engine):
    var, bad = engine.new_var(), engine.new_var()
    engine.push(boom, writes=[var, bad])
    assert lowlevel.submit(engine, lambda: "ran", (), (var,), "fill", (var,)).result() == "ran"
    engine.wait_for_var(var)
    lowlevel.submit(engine, nothing, (bad,), (var,), "copy", (var,))
    with pytest.raises(ValueError, match="boom"):
        engine.wait_for_var(var)


def test_wait_for_all_raises_the_earliest_unseen_error_and_lists_the_rest(engine):
    engine.push(lambda: [][0]).exception()
    engine.push(lambda: 1 / 0, priority=-1)
    for _ in range(12):
        engine.push(boom)
    with pytest.raises(ZeroDivisionError) as caught:
        engine.wait_for_all()
    notes = caught.value.__notes__
    assert notes[1].startswith("also failed: ValueError('boom') (in task 'boom', pushed at")
    assert (len(notes), notes[-1]) == (12, "and 2 more tasks failed")
    engine.wait_for_all()


@dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("make", [SystemExit, GeneratorExit, StopIteration, FrozenError])
def test_any_exception_stays_on_its_task(engine, make):
    error = make(3)

    def fail():
        raise error

    assert engine.push(fail).exception() is error
    assert engine.push(lambda: "alive").result() == "alive"


def test_push_async_fails_by_its_callback_or_by_raising(engine, hold):
    var, other = engine.new_var(), engine.new_var()
    hold(writes=[var])(KeyError("lost"))
    engine.push_async(lambda done: boom(), writes=[other])
    with pytest.raises(KeyError, match="lost"):
        engine.wait_for_var(var)
    with pytest.raises(ValueError, match="boom"):
        engine.wait_for_var(other)


def test_an_error_after_done_is_still_reported():
    with NaiveEngine() as engine:
        assert engine.push_async(lambda done: (done(), boom())).result() is None
        with pytest.raises(ValueError, match="boom"):
            engine.wait_for_all()


@pytest.mark.parametrize("kind", [NaiveEngine, ThreadedEngine])
def test_the_end_of_a_block_raises_what_is_unseen_but_hides_no_other_error(kind):
    with pytest.raises(ValueError, match="boom"), kind() as engine:
        engine.push(boom)
    with pytest.raises(KeyError) as caught, kind() as engine:
        engine.push(boom)
        raise KeyError("mine")
    assert caught.value.__notes__ == ["a task also failed: ValueError('boom')"]
