"""A deep model's layers are typed and partitioned once, and nothing but the time to plan shows it."""

import numpy as np
import pytest
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle import sym
from treadle.subgraph import repeats

WIDTH, LAYERS = 16, 6


def decoder(hidden=(24,) * LAYERS, eps=(1e-3,) * LAYERS, hoists=False):
    """Return a model whose norms and attention are written out, and whose layers each give their keys."""
    shapes, keys = {}, []

    def weight(name, *shape):
        shapes[name] = shape
        return sym.Variable(name, dtype="float32")

    x, mask = sym.Variable("x", ("length", WIDTH)), sym.Variable("mask", ("length", "total"), "bool")
    hoisted = [-weight(f"down{n}", size, WIDTH) for n, size in enumerate(hidden)] if hoists else []
    for n, size in enumerate(hidden):
        scaled = x / sym.sqrt((x * x).mean(-1, keepdims=True) + eps[n]) * weight(f"gamma{n}", WIDTH)
        q, k, v = (sym.matmul(scaled, weight(f"{w}{n}", WIDTH, WIDTH), name=f"to_{w}{n}") for w in "qkv")
        keys.append(sym.concatenate([sym.Variable(f"past{n}", ("past", WIDTH)), k]))
        values = sym.concatenate([sym.Variable(f"past{n}", ("past", WIDTH)), v])
        x = x + sym.softmax(q @ keys[-1].T * 0.25 + sym.where(mask, np.float32(0), np.float32(-1e9))) @ values
        up = sym.matmul(sym.tanh(x), weight(f"up{n}", WIDTH, size), name=f"widen{n}")
        x = x + (up * sym.sigmoid(up)) @ (hoisted[n] if hoists else -weight(f"down{n}", size, WIDTH))
    arrays = {name: normal(*shape, seed=n) / 4 for n, (name, shape) in enumerate(shapes.items())}
    return td.Model(sym.Group([x, *keys]), **arrays)


def inputs(length, past):
    pasts = {f"past{n}": normal(past, WIDTH, seed=n) for n in range(LAYERS)}
    return {"x": normal(length, WIDTH), "mask": np.tri(length, past + length, past, bool), **pasts}


@pytest.fixture
def partitions(monkeypatch):
    """The numbers of nodes in the pieces that have been partitioned."""
    sizes, optimize = [], repeats.optimize
    monkeypatch.setattr(
        repeats, "optimize", lambda *args: sizes.append(len(args[0].nodes)) or optimize(*args)
    )
    return sizes


def by_references(model, feed):
    return model.symbol.bind({**model.params, **feed}, backend="none").run()


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 3), ({"hidden": (24, 24, 40, 24, 40, 40)}, 4), ({"eps": (1e-3, 1e-3, 1e-3, 0.5, 1e-3, 1e-3)}, 4)],
    ids=["alike", "other shapes", "another constant"],
)
def test_layers_share_their_planning_only_where_they_are_alike(partitions, monkeypatch, options, most):
    model, feeds = decoder(**options), [inputs(*sizes) for sizes in [(5, 0), (1, 5), (1, 6), (7, 7), (9, 3)]]
    results = [model.run(feed) for feed in feeds]
    assert 0 < len(partitions) <= most * model.statistics().lowerings
    monkeypatch.setattr(repeats, "_LEAST_COPIES", 1000)
    for feed, found in zip(feeds, results, strict=True):
        pairs = zip(decoder(**options).run(feed), by_references(model, feed), strict=True)
        for result, (whole, expected) in zip(found, pairs, strict=True):
            assert_same(result, whole)
            assert_close_to_scale(result, expected, 1e-4)


def test_each_layer_keeps_its_names_and_what_they_all_compute_runs_once(partitions):
    model = decoder()
    with td.engine.profile() as profile:
        model.run(inputs(5, 2))
    names = {row.node for row in profile.rows("node")}
    assert partitions and all(any(f"to_q{n}" in name for name in names) for n in range(LAYERS))
    assert sum(name.startswith("where") for name in names) <= 2


def test_an_error_names_the_node_of_its_own_layer(partitions):
    model = decoder()
    broken = {**model.params, "up4": normal(WIDTH + 1, 24)}
    with pytest.raises(ValueError, match=r"widen4.*inner sizes"):
        model.symbol.bind({**broken, **inputs(5, 2)})
    assert partitions


def test_a_stream_carries_each_layers_state(partitions):
    model, feed = decoder(), inputs(1, 3)
    states = {f"past{n}": name for n, name in enumerate(model.output_names[1:])}
    stream = model.stream({output: name for name, output in states.items()}, {n: feed[n] for n in states})
    for total in range(4, 8):
        feed["mask"] = np.ones((1, total), bool)
        result, *keys = model.run(feed)
        assert_same(stream.run(x=feed["x"], mask=feed["mask"])[0], result)
        feed.update(zip(states, keys, strict=True))
    assert partitions


def test_a_graph_that_makes_every_layers_weights_first_is_left_whole(partitions):
    model, feed = decoder(hoists=True), inputs(5, 2)
    assert_close_to_scale(model.run(feed)[0], by_references(model, feed)[0], 1e-4)
    assert partitions == []
