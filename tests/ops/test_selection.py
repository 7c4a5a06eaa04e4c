"""Ops whose sizes follow from values."""

import numpy as np
import pytest
from support import assert_close, assert_same, normal

import treadle as td
from treadle import sym
from treadle.graph import apply, get

X, N = sym.Variable("x"), sym.Variable("n", dtype="int64")


def stored_sample_selection():
    boxes, scores = abs(X).reshape(1, -1, 4), X.reshape(1, 4, -1)
    cases = [X[X > 0], sym.argwhere(X > 1), *sym.unique(sym.rint(X), True, True, True)]
    return sym.Group([*cases, sym.non_max_suppression(boxes, scores, 0.1, -1.0, 3)]), {
        "x": normal(6, 4, seed=1)
    }


def coarse(*shape):
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype("f4")


CASES = {
    "mask": lambda m, x: [x[x > 0]],
    "mask of rows": lambda m, x: [x[x.sum(1) > 0]],
    "mask of columns": lambda m, x: [x[:, (x.sum(0) > 0) & ~(x.sum(0) > 2)]],
    "transposed": lambda m, x: [x.T[x.T != 1]],
    "nonzero": lambda m, x: [m.nonzero(x)[0], m.nonzero(x)[1]],
    "argwhere": lambda m, x: [m.argwhere(x[None, :, :, None])],
    "flatnonzero": lambda m, x: [m.flatnonzero(x < 0)],
    "count_nonzero": lambda m, x: [m.count_nonzero(x, axis=0)],
    "compress": lambda m, x: [m.compress(x.sum(0) > 0, x, 1), m.compress(x.sum(1), x.T)],
    "unique": lambda m, x: list(m.unique(x, True, True, True)),
    "unique rows": lambda m, x: list(m.unique(x > 0, return_counts=True, axis=0)),
    "chained": lambda m, x: [m.unique((y := x[x != 0] * 2)[y < 3]) + y.sum()],
}


@pytest.mark.parametrize("case", CASES)
def test_symbols_and_arrays_agree_with_numpy(case):
    model = td.Model(sym.Group(CASES[case](sym, X)))
    for x in (coarse(5, 4), coarse(70, 9), coarse(1, 1), np.zeros((3, 2), "f4"), coarse(0, 3)):
        expected, eager = CASES[case](np, x), CASES[case](td.nd, td.array(x))
        for result, array, wanted in zip(model.run(x=x), eager, expected, strict=True):
            assert_same(result, wanted)
            assert_same(array.numpy(), wanted)


def test_what_is_known_of_the_results_before_a_run():
    x = sym.Variable("x", (5, 3), "float32")
    rows, columns = sym.nonzero(x)
    assert (rows.shape, columns.dtype, x[x[:, 0] > 0].shape) == ((None,), np.int64, (None, 3))
    assert sym.linear(x[x[:, 0] > 0], sym.Variable("w", (2, None))).infer_shape()[0][1] == (2, 3)


def test_scalar_symbols_serve_as_sizes():
    cases = [
        X[:N],
        X[N, ...],
        X[-N::2],
        X.reshape(N, -1),
        sym.topk(X, N)[0],
        sym.arange(1, N),
        sym.zeros((N, 2)),
    ]
    model, x = td.Model(sym.Group(cases)), normal(360)
    for n in (10, 12, 15, 18, 20, 1):
        expected = [
            x[:n],
            x[n],
            x[-n::2],
            x.reshape(n, -1),
            -np.sort(-x)[:n],
            np.arange(1, n),
            np.zeros((n, 2), "f4"),
        ]
        for result, wanted in zip(model.run(x=x, n=n), expected, strict=True):
            assert_same(result, wanted)
    assert model.statistics().lowerings <= 4
    with pytest.raises(ValueError, match="reshape"):
        model.run(x=x, n=7)


def test_a_range_of_floats_needs_no_plan_for_each_limit():
    model = td.Model(sym.arange(0.5, X, 0.25))
    for stop in np.float32([2, 3.1, 7.75, 40]):
        assert_close(model.run(x=stop)[0], np.arange(0.5, stop, 0.25, dtype="f4"))
    assert model.statistics().lowerings == 1


def test_a_mask_may_follow_from_a_random_draw():
    draws = sym.normal(size=(100,))
    all_of_them, kept = sym.Group([draws, draws[draws > 0]]).bind().run()
    assert_same(kept, all_of_them[all_of_them > 0])


def test_gradients_flow_through_a_mask_that_training_makes():
    dropped = sym.dropout(X, 0.5)
    executor = sym.Group([dropped, dropped[dropped > 0] ** 2]).bind(x=normal(5, 8), grad_req="write")
    y, squares = (output.numpy() for output in executor.forward(is_train=True))
    executor.backward([0, None])
    assert_close(squares, y[y > 0] ** 2)
    assert_close(executor.grad_dict["x"].numpy(), np.where(y > 0, 4 * y, 0))


def test_suppression_needs_no_plan_for_each_number_of_boxes():
    scores = sym.Variable("scores")
    model = td.Model(sym.non_max_suppression(X[scores > 0][None], scores[scores > 0][None, None]))
    for count in range(100, 130):
        assert model.run(x=normal(count, 4), scores=normal(count))[0].shape[1] == 3
    assert model.statistics().lowerings <= 6


def test_the_indices_of_an_unknown_rank_are_no_index():
    with pytest.raises(IndexError, match="declare its shape"):
        X[sym.nonzero(X)]


def test_a_mask_of_the_wrong_shape_is_refused():
    with pytest.raises(IndexError, match=r"a mask with the sizes of \(4, 3\)"):
        X[sym.Variable("mask", dtype="bool")].bind(x=normal(4, 3), mask=np.ones(3, bool))


@pytest.mark.parametrize("count", [1, 3])
def test_a_wrong_count_in_a_file_writes_nothing_out_of_bounds(count):
    with pytest.raises(ValueError, match="as many true elements as were counted"):
        apply("true_indices", X, count=count).bind(x=np.array([True, False, True, False])).run()


@pytest.mark.parametrize("floor", [None, 0.0])
@pytest.mark.parametrize("overlap", [-1.0, 0.0, 0.4])
def test_suppression_agrees_with_its_reference_on_ties_and_odd_numbers(overlap, floor):
    boxes, scores = coarse(2, 90, 4), coarse(2, 3, 90)
    scores[0, 0, ::7], scores[0, 1, ::5], scores[1, 0, 3], boxes[0, 4, 1] = np.nan, -0.0, -np.inf, np.nan
    limits = [np.float32(x) for x in (overlap, floor) if x is not None]
    with np.errstate(all="ignore"):
        kept = get("survivors").reference(boxes, scores, *limits, centred=False, most=None)
    expected = np.column_stack([*np.nonzero(kept >= 0)[:2], kept[kept >= 0]])
    assert_same(td.nd.non_max_suppression(boxes, scores, overlap, floor).numpy(), expected)
