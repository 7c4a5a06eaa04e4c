"""Attention as exporters write it becomes one node, and gives what its nodes would."""

import numpy as np
import pytest
from support import assert_close_to_scale, normal

import treadle as td
from treadle import sym

LOWEST = float(np.finfo("f4").min)
SEEN = np.tri(6, 9, 2, bool)
SEEN[1] = False  # a query that sees no key
ARRAYS = {
    "q": normal(2, 4, 6, 8),
    "k": normal(2, 4, 9, 8, seed=1),
    "v": normal(2, 4, 9, 8, seed=2),
    "bias": normal(2, 1, 6, 9),
    "seen": SEEN,
}
q, k, v, bias, seen = map(sym.Variable, ARRAYS)


def turned(x):
    return x.swapaxes(-1, -2)


def repeated(x):
    """Two heads, each twice in a row."""
    return sym.broadcast_to(sym.expand_dims(x[:, :2], 2), (2, 2, 2, 9, 8)).reshape(2, 4, 9, 8)


def cycled(x):
    """Two heads in turn, which is no grouping."""
    return sym.broadcast_to(sym.expand_dims(x[:, :2], 1), (2, 2, 2, 9, 8)).reshape(2, 4, 9, 8)


def guarded(weights):
    return sym.where(sym.isnan(weights), 0, weights)


def additive(low):
    return sym.where(seen, np.float32(0), np.float32(low))


def flat(x):
    return x.reshape(8, -1, 8)


def bound(symbol, backend=None, **changed):
    arrays = ARRAYS | changed
    return symbol.bind({name: arrays[name] for name in symbol.list_arguments()}, backend=backend)


def found(symbol, **changed):
    """Return the attention nodes of the bound graph, having compared its results with the plain ones."""
    executor = bound(symbol, **changed)
    for result, expected in zip(executor.run(), bound(symbol, "none", **changed).run(), strict=True):
        assert result.dtype == expected.dtype
        assert_close_to_scale(result, expected)
    return [node for node in executor.symbol.nodes if node.op == "attention"]


SCORES = q @ turned(k)
SPELLINGS = {  # with the number of heads that the op's keys have
    "bert": (sym.softmax(SCORES / 8**0.5 + bias) @ v, 4),
    "plain, with NaN for a hidden row": (sym.softmax(additive(-np.inf) + SCORES) @ v, 4),
    "split scale and guard": (guarded(sym.softmax((q * 0.6) @ (0.6 * turned(k)) + additive(-np.inf))) @ v, 4),
    "lowest number": (guarded(sym.softmax(SCORES + additive(LOWEST))) @ v, 4),
    "chosen, then added": (sym.softmax(sym.where(seen, SCORES * 0.3, LOWEST) + bias) @ v, 4),
    "added, then filled": (sym.softmax(sym.where(~seen, -np.inf, SCORES + bias)) @ v, 4),
    "repeated heads": (sym.softmax(q @ turned(repeated(k))) @ repeated(v), 2),
    "repeat": (sym.softmax(q @ turned(sym.repeat(k[:, :2], 2, 1))) @ sym.repeat(v[:, :2], 2, 1), 2),
    "only keys repeated": (sym.softmax(q @ turned(repeated(k))) @ v, 4),
    "cycled heads": (sym.softmax(q @ turned(cycled(k))) @ cycled(v), 4),
    "joined while turned": (sym.softmax(q @ turned(flat(repeated(k))).reshape(2, 4, 8, 9)) @ repeated(v), 2),
    "one transposition": (sym.softmax(q @ k.reshape(2, 9, 4, 8).transpose(0, 2, 3, 1)) @ v, 4),
    "three axes": (
        sym.softmax(((flat(q) @ turned(flat(k))).reshape(2, 4, 6, 9) + bias).reshape(8, 6, 9)) @ flat(v),
        4,
    ),
    "wider softmax": (sym.softmax(SCORES.astype("f8")).astype("f4") @ v, 4),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_node(name):
    symbol, heads = SPELLINGS[name]
    (node,) = found(symbol)
    assert node.inputs[1].shape[1] == heads


WEIGHTS = sym.softmax(SCORES)
LOOK_ALIKES = {
    "weights are an output": sym.Group([WEIGHTS @ v, WEIGHTS]),
    "another axis": sym.softmax(SCORES, -2) @ v,
    "scaled mask": sym.softmax((SCORES + bias) * 0.5) @ v,
    "mild fill": sym.softmax(sym.where(seen, SCORES, -3.0)) @ v,
    "mask adds rows": sym.softmax(q[:1] @ turned(k[:1]) + bias) @ v,
    "one head of queries": sym.softmax(q[:, :1] @ turned(k)) @ v,
    "guard gives ones": sym.where(sym.isnan(WEIGHTS), 1, WEIGHTS) @ v,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay_as_written(name):
    assert not [node for node in bound(LOOK_ALIKES[name]).symbol.nodes if node.op == "attention"]


@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.parametrize("guard", [guarded, lambda weights: weights])
def test_scores_that_are_not_finite_give_what_they_gave(guard, queries):
    spoilt = ARRAYS["bias"].copy()
    spoilt[0, 0, 0, 3], spoilt[1, 0, 0, 0], spoilt[1, 0, 2] = np.nan, np.inf, -np.inf
    changed = {"q": ARRAYS["q"][:, :, :queries], "bias": spoilt[:, :, :queries]}
    assert found(guard(sym.softmax(SCORES + bias)) @ v, **changed)


def test_a_scale_that_follows_the_length_pins_nothing():
    x = sym.Variable("x", ("batch", 2, "length", 8), "f4")
    model = td.Model(sym.softmax(x @ turned(x) / sym.sqrt(sym.shape(x)[2].astype("f4"))) @ x)
    for batch, length in [(2, 5), (3, 17), (2, 70)]:
        data = normal(batch, 2, length, 8)
        weights = np.exp(data.astype(float) @ turned(data) / length**0.5)
        assert_close_to_scale(model.run(data)[0], weights / weights.sum(-1, keepdims=True) @ data)
    assert model.statistics().lowerings == 1
    assert "attention" in [node.op for node in model.bind({"x": (2, 2, 5, 8)}).symbol.nodes]
