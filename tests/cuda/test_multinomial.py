import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.stats
from cuda_cases import DRAWS, bind, needs_gpu, on_gpu
from support import assert_same, normal

import treadle as td

pytestmark = needs_gpu


def draw(weights, count, replacement, backend="cuda"):
    td.random.seed(7)
    return bind(lambda w: td.sym.multinomial(w, count, replacement), weights, backend=backend).run()[0]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize(("shape", "count"), [((1,), 2), ((6, 17), 3), ((2, 700), 1), ((5000,), 100)])
def test_with_replacement_a_seed_gives_the_cpus_draws(shape, count, dtype):
    weights = np.maximum(normal(*shape) + 0.9, 0).astype(dtype)[..., ::-1]
    weights[..., 0] = 1
    assert_same(draw(weights, count, True), draw(weights, count, True, "cpu"))


def test_draws_follow_the_weights():
    weights = np.zeros(300, np.float32)
    weights[[0, 15, 16, 255, 299]] = 1, 2, 3, 4, 10
    counts = np.bincount(draw(weights, 1500, True), minlength=300)
    assert not counts[weights == 0].any()
    assert scipy.stats.chisquare(counts[weights > 0], 75 * weights[weights > 0]).pvalue > 1e-3


def test_without_replacement_each_order_has_its_probability():
    weights, rows = np.array([5, 0, 3, 1, 1], np.float32), 500
    found = Counter(map(tuple, draw(np.tile(weights, (rows, 1)), 3, False).tolist()))
    orders = list(itertools.permutations([0, 2, 3, 4], 3))
    chances = [
        np.prod(w / (10 - np.cumsum([0, *w[:2]]))) for w in (weights[list(o)].astype("f8") for o in orders)
    ]
    assert set(found) <= set(orders)
    assert scipy.stats.chisquare([found[o] for o in orders], rows * np.array(chances)).pvalue > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_without_replacement_every_positive_weight_can_be_drawn_once(dtype):
    weights = np.zeros((2, 600), dtype)
    weights[:, ::13] = np.abs(normal(2, 47)) ** 3 + 0.001
    assert_same(np.sort(draw(weights, 47, False)), np.tile(np.arange(0, 600, 13), (2, 1)))


def test_weights_at_both_ends_of_float64():
    assert draw(np.array([5e-324, 1e308, 0, 1e-200, 1]), 4, False).tolist() == [1, 4, 3, 0]
    for size in 1.7e308, 5e-324:
        assert set(draw(np.array([size, 0, size, size]), 60, True).tolist()) == {0, 2, 3}


@pytest.mark.parametrize(("dtype", "replacement"), DRAWS)
@pytest.mark.parametrize("row", [[1, -1, 2], [1, np.nan, 1], [np.inf, 1, 1], [0, 0, 0], [0, 3, 0]])
def test_bad_weights_give_the_cpus_error(row, dtype, replacement):
    weights = np.array([[1, 1, 1], row], dtype)
    count = 40 if replacement else 2
    if replacement and row == [0, 3, 0]:
        assert (draw(weights, count, True)[1] == 1).all()
        return
    with pytest.raises(ValueError) as on_cpu:
        draw(weights, count, replacement, "cpu")
    with pytest.raises(ValueError, match="row 1") as on_device:
        draw(weights, count, replacement)
    assert str(on_device.value) == str(on_cpu.value)


def test_each_run_and_each_node_draws_afresh():
    executor = bind(lambda w: [td.sym.multinomial(w, 12, True) for _ in range(2)], np.ones(1000, np.float32))
    assert len({picks.tobytes() for _ in range(2) for picks in executor.run()}) == 4


def test_sampling_from_logits_never_leaves_the_device():
    logits = normal(3, 40)
    logits[[0, 1, 2], [5, 39, 0]] = 200
    assert on_gpu(lambda x: td.sym.multinomial(td.sym.softmax(x / 0.7), 1), logits)[0].tolist() == [
        [5],
        [39],
        [0],
    ]
