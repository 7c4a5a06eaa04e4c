"""A stream's state is renewed where it lies, and gives the bits of feeding it back by hand."""

import gc
import tracemalloc

import numpy as np
import pytest
from support import assert_close, assert_same, normal

import treadle as td
from treadle.graph import apply
from treadle.lowering.carrying import Way

sym = td.sym


def variable(name, *shape, dtype="float32"):
    return sym.Variable(name, shape, dtype)


def model_of(result, present, **params):
    return td.Model(sym.Group([result, present]), params)


def follow(model, first, feeds):
    """Step a stream beside plain runs, on a model whose last output goes to `past`. Return the stream."""
    stream, past = model.stream({model.output_names[-1]: "past"}, {"past": first}), first
    for feed in feeds:
        *expected, past = model.run({**feed, "past": past})
        for actual, wanted in zip(stream.run(feed), expected, strict=True):
            assert_same(actual, wanted)
        assert_same(stream.state["past"], past)
    return stream


def bytes_allocated(step):
    """The most that a step allocates, in the middle one of several."""
    peaks = []
    for _ in range(7):
        tracemalloc.start()
        step()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return sorted(peaks)[3]


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_appending_along_any_axis_leaves_the_order_of_sums_alone(axis):
    def shape(size):
        sizes = [3, 5, 4]
        sizes[axis] = size
        return sizes

    past, x = variable("past", *shape("length")), variable("x", *shape("count"))
    present = sym.concatenate([past, x, -x], axis)
    model = td.Model(
        sym.Group([present.sum(), past.sum((0, 1)), present[::2].T + 1, present.ravel(), present])
    )
    feeds = [{"x": normal(*shape(count), seed=seed)} for seed, count in enumerate([3, 1, 1, 0, 1, 20, 1, 1])]
    stream = follow(model, normal(*shape(0)), feeds)
    pieces = [sign * feed["x"] for feed in feeds for sign in (1, -1)]
    assert_same(stream.state["past"], np.concatenate(pieces, axis))


def attending(attend):
    past, x = variable("past", "batch", 2, "length", 16), variable("x", "batch", 2, "count", 16)
    present = sym.concatenate([past, x], 2)
    return model_of(attend(x, present), present)


ATTENTIONS = {
    "products": lambda q, cache: (q @ cache.swapaxes(-1, -2)) @ cache,
    "op": lambda q, cache: sym.attention(q, cache, cache),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_reads_the_cache_where_it_lies(name):
    model = attending(ATTENTIONS[name])
    feeds = [{"x": normal(2, 2, count, 16, seed=seed)} for seed, count in enumerate([5, *[1] * 12, 4, 1])]
    stream = follow(model, normal(2, 2, 0, 16), feeds)
    ops = [step.op for step in stream._carrying._planner.plans[0].program.steps]
    assert "append" in ops
    assert "concatenate" not in ops


def test_a_long_stream_neither_copies_its_cache_nor_lowers_nor_keeps_more_plans():
    past, x = variable("past", 2, "length", 256), variable("x", 2, 1, 256)
    present = sym.concatenate([past, x], 1)
    model = model_of(present[:, -2] + 1, present)
    stream = model.stream({model.output_names[1]: "past"}, {"past": normal(2, 2, 256)})

    def go_on(count):
        for _ in range(count):
            stream.run(normal(2, 1, 256))
        gc.collect()
        return model.statistics().lowerings, len(gc.get_objects())

    (lowerings, objects), (later, more) = go_on(200), go_on(1000)
    assert later == lowerings == 1
    assert more < objects + 200
    assert bytes_allocated(lambda: stream.run(normal(2, 1, 256))) < stream.state["past"].nbytes / 50
    assert model.statistics().arena_bytes < 10_000


def scattering(op, reduction, size=6):
    """A model that writes a row of a fixed cache, and then looks something up."""
    past, x = variable("past", size, 8), variable("x", "count", 8)
    at, row = variable("at", "count", 1, dtype="int64"), variable("row", 1, dtype="int64")
    if op == "scatter_tuples":
        present = apply(op, past, at, x, reduction=reduction)
    else:
        present = apply(op, past, at + np.zeros(8, np.int64), x, axis=0, reduction=reduction)
    return model_of(sym.take(present, row, 0), present)


def writing(at, row=0):
    return {
        "x": normal(len(at), 8, seed=abs(sum(at))),
        "at": np.array(at, int)[:, None],
        "row": np.array([row]),
    }


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("op", ["scatter_tuples", "scatter_along_axis"])
def test_a_scatter_is_done_in_place_and_undone_if_the_step_fails(op, reduction):
    model = scattering(op, reduction, 4000)
    stream = follow(model, normal(4000, 8), [writing(at, 2) for at in ([2], [3], [], [2, -1, 2], [0])])
    before = stream.state["past"]
    for bad in writing([1, 1, 5], row=4000), writing([4, 4000]), writing([3], row=-4001):
        with pytest.raises(IndexError, match="out of range"):
            stream.run(bad)
        assert_same(stream.state["past"], before)
    with pytest.raises(IndexError):
        stream.run(writing([1], row=4000))
    assert_same(stream.run(writing([2], row=1))[0], before[1:2])
    assert bytes_allocated(lambda: stream.run(writing([7]))) < before.nbytes / 8
    assert stream._carrying._planner.plans[0].states["past"].way is Way.UPDATED


@pytest.mark.parametrize("axes", [(2, 0, 1, 3), (2, 3, 1, 0)])
def test_a_scatter_between_transposes_as_pytorch_exports_it_is_done_in_place(axes):
    past, x = variable("past", "batch", 3, 2000, 8), variable("x", "batch", 3, "count", 8)
    at, row = variable("at", "count", 1, dtype="int64"), variable("row", 1, dtype="int64")
    turned = apply("scatter_tuples", past.transpose(axes), at, x.transpose(axes), reduction="none")
    model = model_of(sym.take(turned.transpose(np.argsort(axes)), row, 2), turned.transpose(np.argsort(axes)))
    expected = normal(2, 3, 2000, 8)
    feeds = [writing(at, 2) | {"x": normal(2, 3, len(at), 8)} for at in ([2, -5, 7], [3])]
    stream = follow(model, expected, feeds)
    for feed in feeds:
        expected[:, :, feed["at"][:, 0]] = feed["x"]
    with pytest.raises(IndexError, match="2000"):
        stream.run(writing([1, 9, 8], 2000) | {"x": normal(2, 3, 3, 8)})
    assert_same(stream.state["past"], expected)
    assert bytes_allocated(lambda: stream.run(feeds[1])) < expected.nbytes / 8
    assert stream._carrying._planner.plans[0].states["past"].way is Way.UPDATED


def test_a_cache_that_is_also_read_before_its_update_keeps_its_old_values():
    past, x, at = variable("past", 6, 8), variable("x", 1, 8), variable("at", 1, 1, dtype="int64")
    present = apply("scatter_tuples", past, at, x, reduction="none")
    feeds = [{"x": normal(1, 8, seed=at), "at": np.array([[at]])} for at in range(3)]
    follow(model_of(present - past[::-1], present), normal(6, 8), feeds)


def test_a_step_that_starts_again_without_a_shortcut_updates_the_state_once():
    past, image = variable("past", 3, 32), variable("image", 1, 32, 16, 16)
    present = apply(
        "scatter_tuples", past, variable("at", 1, 1, dtype="int64"), image[:, :, 0, 0], reduction="add"
    )
    result = sym.conv2d(image + present[1].reshape(32, 1, 1), sym.Variable("w"), padding=1)
    model = model_of(result, present, w=normal(32, 32, 3, 3))
    feeds = [{"image": normal(1, 32, 16, 16, seed=seed), "at": np.array([[1]])} for seed in range(4)]
    feeds[2]["image"][0, 3, 5, 5] = np.inf
    follow(model, normal(3, 32), feeds)
    assert sum("shortcut" in reason for reason in model.statistics().reasons) == 2


def test_states_that_trade_places_or_stay_as_they_are(any_engine):
    a, b, fixed = (variable(name, 5000) for name in ("a", "b", "fixed"))
    model = td.Model(sym.Group([a[:2] + 0, b, a + b + fixed, fixed]))
    carry = dict(zip(model.output_names[1:], ["a", "b", "fixed"], strict=True))
    stream = model.stream(carry, {"fixed": np.ones(5000)})
    results = [stream.run()[0] for _ in range(8)]
    assert [result[0] for result in results] == [0, 0, 1, 2, 4, 7, 12, 20]
    assert bytes_allocated(stream.run) < 10_000


def test_a_window_that_fills_and_then_slides():
    past, x = variable("past", 2, "length"), variable("x", 2, "count")
    present = sym.concatenate([past, x], 1)[:, -4:]
    feeds = [{"x": normal(2, 1, seed=seed)} for seed in range(8)]
    follow(model_of(present + 1, present), normal(2, 0), feeds)


def test_a_state_whose_size_follows_from_values():
    past, x = variable("past", "length"), variable("x", "count")
    present = sym.concatenate([past, x[x > 0]])
    stream = follow(model_of(present + 1, present), normal(0), [{"x": normal(5, seed=n)} for n in range(4)])
    values = np.concatenate([normal(5, seed=n) for n in range(4)])
    assert_same(stream.state["past"], values[values > 0])


def test_a_write_to_a_parameter_shows_in_the_next_step():
    past, x = variable("past", 1, 8), variable("x", 1, 8)
    weights = {f"w{n}": normal(8, 8, seed=n) / 3 for n in range(20)}
    present = past + x
    for name in weights:
        present = present @ sym.Variable(name)
    model = model_of(present + 1, present, **weights)
    stream, state = model.stream({model.output_names[1]: "past"}), np.zeros((1, 8))
    for step in range(9):
        if step == 3:
            model.params["w7"][...] = weights["w7"] = normal(8, 8, seed=100) / 3
        if step == 5:
            shared = np.asarray(model.params["w9"], copy=False)
        if step >= 5:
            shared[...] = weights["w9"] = normal(8, 8, seed=100 + step) / 3
        state = np.linalg.multi_dot([state + 1, *weights.values()])
        assert_close(stream.run(np.ones((1, 8), "f4"))[0], state + 1, 1e-4, terms=np.inf)


def test_a_table_of_positions_is_made_by_steps_and_not_by_numpy():
    past, x = variable("past", "length", 4), variable("x", 1, 4)
    speeds = np.float32([1, 0.1, 0.01, 0.001])
    angles = sym.arange(past.shape[0], past.shape[0] + 1).astype("float32")[:, None] * speeds
    model = model_of(sym.cos(angles) + x, sym.concatenate([past, x]))
    stream = follow(model, normal(2, 4), [{"x": normal(1, 4)}] * 3)
    assert_close(stream.run(np.zeros((1, 4), "f4"))[0], np.cos(5 * speeds)[None])
    assert not stream._now[0]._sizing.kept


def test_threads_share_steps_that_follow_each_other_closely_and_fail_in_between():
    past, row = variable("past", 48, 256), variable("row", 1, dtype="int64")
    present = sym.linear(sym.linear(past, w := sym.Variable("w"))[::-1], w)
    model = model_of(sym.take(present, row, 0), present, w=np.linalg.qr(normal(256, 256))[0])

    def results(engine):
        with engine:
            stream = model.stream({model.output_names[1]: "past"}, {"past": normal(48, 256)})
            for step in range(300):
                if step % 7 == 0:
                    with pytest.raises(IndexError):
                        stream.run(row=[48])
                yield stream.run(row=[step % 48])[0]

    assert_same([*results(td.engine.ThreadedEngine(3))], np.array([*results(td.engine.NaiveEngine())]))
