"""Disjoint views of one array are independent, and overlapping ones are ordered."""

import random
import threading

import numpy as np
import pytest

import treadle as td
from treadle.executor.array.memory.access import _Extent

PATIENCE = 30
PAIRS = {
    "rows": lambda a: (a[:3], a[3:]),
    "columns": lambda a: (a[:, :2], a[:, 2:]),
    "tiles": lambda a: (a[:3, 2:5], a[:3, 5:]),
    "interleaved": lambda a: (a[::2, ::2], a[::2, 1::2]),
    "reshaped": lambda a: (a.reshape(-1).reshape(4, 12)[:, :6], a.reshape(4, 12)[:, 6:]),
    "transposed": lambda a: (a.T[:2], a[::-1, 2:]),
    "diagonal": lambda a: (a.reshape(-1)[::9], a[0, 1:]),
}


def boom():
    raise ZeroDivisionError


def random_view(rng, array):
    slices = []
    for size in array.shape:
        start = rng.randrange(size)
        slices.append(slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2, 3])))
    index, flips, turns = tuple(slices), rng.random() < 0.3, rng.random() < 0.3

    def view(x):
        x = x[index][::-1] if flips else x[index]
        return x.T if turns else x

    return view


@pytest.mark.parametrize("pair", PAIRS)
def test_tasks_on_disjoint_views_run_side_by_side(pair):
    array, expected, both = td.nd.zeros((6, 8)), np.zeros((6, 8)), threading.Barrier(2, timeout=PATIENCE)
    with td.engine.ThreadedEngine(2) as engine:
        for number, (view, model) in enumerate(
            zip(PAIRS[pair](array), PAIRS[pair](expected), strict=True), 1
        ):
            engine.push(lambda x=view, n=number: (both.wait(), x.numpy().fill(n)), writes=[view])
            model[...] = number
        np.testing.assert_array_equal(array.numpy(), expected)
    assert array.version == 2


@pytest.mark.parametrize("size", [8, 600])
def test_ops_on_a_view_do_not_wait_for_a_task_on_another(size):
    array, go = td.nd.ones((size, size), "float64"), threading.Event()
    left, right = array[:, :4], array[:, 4:]
    with td.engine.ThreadedEngine(2) as engine:
        engine.push(lambda: (go.wait(PATIENCE), left.numpy().fill(7)), writes=[left])
        right *= right + 1
        right[0, 0] = right[1, 1] + 1
        engine.wait_for_var(right, timeout=PATIENCE)
        assert right.sum().item() == 2 * right.size + 1 and "pending" in repr(array)
        assert "pending" not in repr(right)
        with pytest.raises(TimeoutError):
            engine.wait_for_var(array, timeout=0.01)
        go.set()
        assert array[0, :5].tolist() == [7, 7, 7, 7, 3]


@pytest.mark.parametrize("pair", PAIRS)
def test_a_failed_view_leaves_the_other_alone_until_it_is_overwritten(any_engine, pair):
    array = td.nd.zeros((6, 8))
    failed, other = PAIRS[pair](array)
    any_engine.push(boom, writes=[failed])
    other += 1
    assert (other.numpy() == 1).all()
    for read in array.numpy, failed.numpy, array.sum().item, lambda: any_engine.wait_for_var(array):
        with pytest.raises(ZeroDivisionError):
            read()
    failed[...] = 2
    assert array.sum().item() == other.size + 2 * failed.size


def test_an_error_is_cleared_by_a_write_that_covers_it_or_by_a_reset(any_engine):
    array = td.nd.zeros((6, 8))
    assert any_engine.push(boom, writes=[array[1:3, 1:3]]).exception()
    array[:4, :4] = 1
    assert array.sum().item() == 16
    assert any_engine.push(boom, writes=[array[1:3, 1:3]]).exception()
    array[2:, 2:] = 1  # which covers only some of it, and so is skipped
    with pytest.raises(ZeroDivisionError):
        array[5, 5].item()
    assert array[0, 0].item() == 1
    any_engine.reset_var(array[2:3, 2:3])
    assert array.sum().item() == 16


def test_a_bound_graph_reads_a_good_view_of_an_array_with_a_failed_one(any_engine):
    batches = td.nd.ones((2, 5))
    assert any_engine.push(boom, writes=[batches[0]]).exception()
    executor = (td.sym.Variable("x") * 2).bind(x=batches[1])
    assert executor.forward()[0].tolist() == [2] * 5


def test_a_task_may_use_views_of_what_it_holds_and_waits_for_other_views(any_engine):
    array = td.nd.zeros((4, 4))
    any_engine.push(lambda: array[2:].numpy().fill(5), writes=[array[2:]])

    def task():
        array[0, 1:] += array[3, 0]
        array[1].numpy()[...] = 2
        return array[:2].sum().item()

    assert any_engine.push(task, writes=[array[:2]]).result() == 23


@pytest.mark.parametrize("seed", range(6))
def test_random_tasks_on_views_equal_their_serial_run(any_engine, seed):
    def mix(source, goal, number):
        goal[...] = (3 * goal + source.sum() + number) % 1009

    rng, expected = random.Random(seed), np.arange(6 * 7 * 5).reshape(6, 7, 5)
    array, go = td.array(expected), []
    any_engine.push_async(go.append, writes=[array])  # so that all are pending together, some in crowds
    for number in range(300):
        read, written = random_view(rng, expected), random_view(rng, expected)
        x, y = read(array), written(array)
        any_engine.push(lambda x=x, y=y, n=number: mix(x.numpy(), y.numpy(), n), [x], [y], rng.random())
        mix(read(expected), written(expected), number)
    while not go:
        threading.Event().wait(0.001)
    go[0]()
    np.testing.assert_array_equal(array.numpy(), expected)
    any_engine.wait_for_all()
    assert array.version == 301 and not array._block._parts.listed


def test_extents_meet_exactly_and_cover_only_what_they_do():
    rng, places = random.Random(0), np.arange(12 * 10).reshape(12, 10)
    for _ in range(3000):
        a, b = random_view(rng, places)(places), random_view(rng, places)(places)
        assert _Extent(a).meets(_Extent(b)) == (not set(a.flat).isdisjoint(b.flat))
        assert not _Extent(a).covers(_Extent(b)) or set(b.flat) <= set(a.flat)


def test_the_trace_shows_what_each_task_waited_for():
    array, go = td.nd.zeros((4, 4)), threading.Event()
    with td.engine.ThreadedEngine(2) as engine, td.profile() as profile:
        engine.push(lambda: go.wait(PATIENCE), writes=[array[:2]], name="top")
        engine.push(lambda: go.wait(PATIENCE), writes=[array[2:]], name="bottom")
        engine.push(int, reads=[array[0]], name="row")
        engine.push(int, reads=[array[:, 0]], name="column")
        go.set()
    events = profile.trace()["traceEvents"]
    tasks = {event["name"]: event for event in events if event["ph"] == "X"}
    waits = {name: sorted(event["args"].get("waited_for", [])) for name, event in tasks.items()}
    assert waits == {"top": [], "bottom": [], "row": ["top"], "column": ["bottom", "top"]}

    def task_at(point):
        on_track = [x for x in tasks.values() if x["tid"] == point["tid"]]
        return next(x["name"] for x in on_track if x["ts"] <= point["ts"] <= x["ts"] + x["dur"])

    starts = {event["id"]: task_at(event) for event in events if event["ph"] == "s"}
    arrows = {(starts[event["id"]], task_at(event)) for event in events if event["ph"] == "f"}
    assert arrows == {("top", "row"), ("top", "column"), ("bottom", "column")}


@pytest.mark.filterwarnings("ignore:Setting the strides")
def test_setting_strides_makes_a_view_that_is_ordered_with_its_block():
    a = td.nd.zeros((40, 40), "float64")
    before, diagonal = a + 1, a[0]
    diagonal.strides = (sum(a.strides),)
    diagonal[...] = 2
    np.testing.assert_array_equal([a.numpy(), before.numpy()], [2 * np.eye(40), np.ones((40, 40))])
    with pytest.raises(ValueError, match="strides"):
        diagonal.strides = (1000,)
