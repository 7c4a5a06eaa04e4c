"""Model.stream: pairs, first values, branches, failures and cancellation."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import trio
from support import assert_same, normal

import treadle as td
from treadle.graph import apply


def history(past="past_0", present="present_0"):
    """A model that appends `x`, and returns the entry that `at` names."""
    return td.load(
        onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            history (float[batch, count] x, int64 at, float[batch, length] "{past}")
                => (float[batch] entry, float[batch, total] "{present}") {{
                "{present}" = Concat<axis = 1>("{past}", x)
                entry = Gather<axis = 1>("{present}", at)
            }}""")
    )


def push(stream, *values, at=0):
    return stream.run(x=np.array([values], "f4"), at=at)[0].tolist()


def held(stream):
    (past,) = stream.state.values()
    return past[0].tolist()


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_0", "present_0"),
        ("past", "present"),
        ("past_key_3", "present_key_3"),
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.1.decoder.value", "present_key_values.1.decoder.value"),
    ],
)
def test_the_usual_names_are_paired_and_start_empty_with_the_first_steps_batch(past, present):
    stream = history(past, present).stream()
    assert (stream.input_names, stream.output_names) == (["x", "at"], ["entry"])
    assert stream.state[past].shape == (1, 0)
    assert_same(stream.run([normal(3, 2), 1])[0], normal(3, 2)[:, 1])
    assert_same(stream.state[past], normal(3, 2))
    stream.reset()
    assert push(stream, 7) == [7]


def test_a_recurrent_state_starts_as_zeros_of_the_batch_size():
    x, h = td.sym.Variable("x", (None, 4), "f4"), td.sym.Variable("h", (2, None, 4), "f4")
    stream = td.Model(td.sym.Group([h[0], td.sym.add(h, x, name="next")])).stream({"next": "h"})
    assert_same(stream.run(normal(3, 4))[0], np.zeros((3, 4), "f4"))
    assert_same(stream.run(td.array(normal(3, 4)) + 1)[0], normal(3, 4))
    assert_same(stream.state["h"][1], normal(3, 4) + (normal(3, 4) + 1))


def test_copies_and_first_values_share_nothing():
    first = np.array([[1.0, 2.0]])
    stream = history().stream(initial={"past_0": first})
    first[...] = 0
    push(stream, 3)
    stream.state["past_0"][...] = 0
    branches = [stream.copy(), copy.copy(stream), copy.deepcopy(stream), stream]
    for number, branch in enumerate(branches):
        push(branch, number)
    assert [held(branch) for branch in branches] == [[1, 2, 3, number] for number in range(4)]
    branches[0].reset()
    assert held(branches[0]) == held(branches[0].copy()) == [1, 2]
    with pytest.raises(TypeError, match="its state"):
        pickle.dumps(stream)


def test_a_failed_step_leaves_the_state_as_it_was():
    stream, expected = history().stream(), []
    for step in range(12):
        with pytest.raises(IndexError, match="99"):
            push(stream, *[-1] * (1 + step % 3), at=99)
        with pytest.raises(ValueError, match="shape"):
            stream.run(x=np.ones((2, 1, 1), "f4"), at=0)
        assert held(stream) == expected
        expected.append(step)
        assert push(stream, step, at=-1) == [step]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"carry": {"presnt_0": "past_0"}}, ValueError, "did you mean 'present_0'"),
        ({"carry": {"present_0": "past"}}, ValueError, "unknown input 'past'"),
        ({"carry": {"present_0": "past_0", "entry": "past_0"}}, ValueError, "from both"),
        ({"carry": {"entry": "past_0"}}, ValueError, "cannot be carried"),
        ({"carry": {"entry": "at"}}, TypeError, "cannot be carried"),
        ({"carry": ["present_0"]}, TypeError, "map outputs' names"),
        ({"initial": {"x": [[1.0]]}}, ValueError, "unknown carried input 'x'"),
        ({"initial": {"past_0": [1.0]}}, ValueError, "'past_0': expected shape"),
        ({"initial": {"past_0": [[1j]]}}, TypeError, "'past_0'"),
    ],
)
def test_bad_pairs_and_first_values_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        history().stream(**options)


def test_what_cannot_be_guessed_or_is_wrongly_given_is_named():
    with pytest.raises(ValueError, match="pass carry="):
        history("before", "after").stream()
    with pytest.raises(ValueError, match="no shape for input 'h'"):
        td.Model(td.sym.negative(td.sym.Variable("h"), name="next")).stream({"next": "h"})
    stream = history().stream()
    with pytest.raises(ValueError, match="missing input 'at'"):
        stream.run(x=normal(1, 1))
    with pytest.raises(ValueError, match="'past_0' is carried"):
        stream.run(x=normal(1, 1), at=0, past_0=normal(1, 1))
    with pytest.raises(TypeError, match="input 'at': expected int64"):
        stream.run(x=normal(1, 1), at=0.5)


def test_streams_on_threads_share_plans_and_one_stream_takes_its_steps_in_turn():
    model = history()
    common = model.stream()

    def generate(start):
        stream = model.stream()
        for value in range(start, start + 50):
            assert push(stream, value, at=-1) == push(common, value, at=-1) == [value]
        return held(stream)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(0, 200, 50))) == np.arange(200).reshape(4, 50).tolist()
    assert sorted(held(common)) == list(range(200))
    assert model.statistics().runs == 400
    assert model.statistics().lowerings <= 4


@pytest.mark.parametrize("is_next_awaited", [False, True])
async def test_a_cancelled_step_leaves_the_state_as_it_was(is_next_awaited):
    entered, go_on = threading.Event(), threading.Event()

    def pause(x):
        entered.set()
        assert go_on.wait(60)
        return x

    paused = td.ops.register(f"pause_{is_next_awaited}", pause)
    past, x = td.sym.Variable("past", (2, 1), "f4"), td.sym.Variable("x", (1, 1), "f4")
    at = td.sym.Variable("at", (1, 1), "int64")
    present = apply("scatter_tuples", past, at, x, reduction="add", name="present")
    with td.engine.ThreadedEngine(2):
        stream = td.Model(td.sym.Group([paused(present), present])).stream()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream.run_async, {"x": [[5.0]], "at": [[0]]})
            await trio.to_thread.run_sync(entered.wait)
            with pytest.raises(RuntimeError, match="middle of a step"):
                await stream.run_async(x=[[1.0]], at=[[0]])
            nursery.cancel_scope.cancel()
        go_on.set()
        feed = {"x": [[2.0]], "at": [[1]]}
        (result,) = await stream.run_async(feed) if is_next_awaited else stream.run(feed)
    assert result.tolist() == stream.state["past"].tolist() == [[0], [2]]
