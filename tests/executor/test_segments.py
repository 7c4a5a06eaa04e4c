"""Executors of graphs that are cut where a size follows from values."""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close, assert_close_to_scale, assert_same, normal

import treadle as td
from treadle import sym
from treadle.executor.cutting import Segment, cut
from treadle.graph import bodies_of
from treadle.graph.sizes import Regime, Values
from treadle.graph.sizes.settings import setting_words, symbolic_setting

X, W = sym.Variable("x"), sym.Variable("w")


def filtered():
    hidden = sym.linear(X, W)
    return sym.linear(hidden[hidden[:, 0] > 0], W)


def expected(x, w):
    hidden = x @ w.T
    return hidden[hidden[:, 0] > 0] @ w.T


def test_cuts_that_do_not_depend_on_each_other_are_one():
    graph = sym.Group([X[limit < X].sum() for limit in range(5)])
    assert len(cut(graph, (), (), ())) == 2
    loop = sym.while_loop(lambda c: c.sum() < 9, lambda c: sym.concat([c, c]), X[X > 0] * 2) + 1
    pieces = cut(loop, (), [node.name for node in loop.nodes if bodies_of(node)], ())
    assert [isinstance(piece, Segment) for piece in pieces] == [True, True, False, True]


def test_new_values_need_no_new_plans():
    model = td.Model(filtered(), w=(w := normal(16, 16)))
    for seed in range(30):
        x = normal(100 + seed, 16, seed=seed)
        assert_close_to_scale(model.run(x)[0], expected(x, w))
    assert model.statistics().lowerings <= 4


def test_every_way_to_run_gives_the_same(any_engine):
    x, w = normal(40, 8, seed=1), normal(8, 8, seed=2)
    executor = filtered().bind(x=x, w=w)
    results = [executor.run()[0], executor.run(x=td.array(x))[0], executor.forward()[0].numpy()]
    results += [asyncio.run(executor.run_async(x=np.asfortranarray(x)))[0], copy.deepcopy(executor).run()[0]]
    for result in results:
        assert_close_to_scale(result, expected(x, w))
    assert executor.symbol.shape == (None, 8)
    assert executor.memory.arena_bytes > 0


def test_a_written_or_a_fed_parameter_reaches_every_segment():
    x, first, second = normal(40, 8), normal(8, 8, seed=1), normal(8, 8, seed=2)
    model = td.Model(filtered(), w=first)
    assert_close_to_scale(model.run(x)[0], expected(x, first))
    assert_close_to_scale(model.run(x=x, w=second)[0], expected(x, second))
    model.params["w"][...] = -first
    assert_close_to_scale(model.run(x)[0], expected(x, -first))


def test_a_bound_array_may_be_an_attribute():
    executor = X.reshape(sym.Variable("shape")).bind(x=normal(12), shape=np.array([3, 4]))
    assert executor.run()[0].shape == (3, 4)
    executor.arg_dict["shape"][...] = [6, 2]
    assert executor.run()[0].shape == (6, 2)
    assert executor.run(shape=np.array([-1, 2, 3]))[0].shape == (2, 2, 3)


def test_threads_run_a_cut_graph_at_once():
    model, inputs = (
        td.Model(filtered(), w=(w := normal(8, 8))),
        [normal(50 + n, 8, seed=n) for n in range(40)],
    )
    with ThreadPoolExecutor(4) as pool:
        for x, (result,) in zip(inputs, pool.map(model.run, inputs), strict=True):
            assert_close_to_scale(result, expected(x, w))


def test_shapes_that_cannot_fit_are_refused_at_bind():
    with pytest.raises(ValueError, match="linear"):
        filtered().bind(x=normal(4, 5), w=normal(8, 8))


def test_batch_norm_after_a_mask_updates_its_states_unless_the_run_fails():
    rows = X[X[:, 0] > 0]
    y = sym.batch_norm(rows, *map(sym.Variable, ("gamma", "beta", "mean", "var")), momentum=0.5)
    executor = y[y[:, 0] > 0][sym.Variable("index", dtype="int64")].simple_bind(x=(20, 3), index=())
    executor.copy_params_from(x=(x := normal(20, 3)), gamma=np.ones(3, "f4"))
    executor.forward(is_train=True)
    assert_close(mean := executor.aux_dict["mean"].numpy(), x[x[:, 0] > 0].mean(0) / 2)
    with pytest.raises(IndexError):
        executor.forward(is_train=True, index=99)
    assert_same(executor.aux_dict["mean"].numpy(), mean)


def test_one_array_under_two_names_has_two_gradients():
    shared = td.array(np.float32([1, -2, 3]))
    executor = (X * W * W)[X > 0].bind(x=shared, w=shared, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    assert [executor.grad_dict[name].tolist() for name in "xw"] == [[1, 0, 9], [2, 0, 18]]


@pytest.mark.parametrize(
    "array",
    [
        np.array([0, 1, -1, 7, -7, 2**40, 2**63 - 1, -(2**63)]),
        np.array([2**64 - 1, 5], np.uint64),
        np.float32([[0.5, -0.0], [np.nan, 3e38]]),
        np.float64(0.1),
        np.float16([2]),
        np.array([True, False]),
        np.arange(-50, 50),
    ],
)
@pytest.mark.parametrize("is_open", [False, True])
def test_a_setting_comes_back_from_its_words(array, is_open):
    regime = Regime(setting_words(array := np.asarray(array)))
    result = Values(regime, regime.inputs).of(symbolic_setting(regime, 0, "setting", array, is_open))
    assert (result.dtype, result.shape, result.tobytes()) == (array.dtype, array.shape, array.tobytes())
