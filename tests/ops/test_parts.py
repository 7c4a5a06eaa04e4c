"""The gradients of slices and gathers: their values, and that their cost follows what was taken."""

import numpy as np
import pytest
from support import assert_close, normal

import treadle as td
from treadle import sym as s
from treadle.executor.train.plan import TrainingPlan
from treadle.graph import apply

X, ROWS = s.Variable("x"), np.array([[3, -1], [0, 3]])
PLACES = (("slice", (1, (None, None, 2))), ("take", 0, 2), ("along", 1))


def stored_sample_sum_of_parts():
    operands = X[0, :2], X[:2, :2], ROWS, X[:2, :1], np.array([[2], [0]])
    return apply("sum_of_parts", *operands, shape=(2, 3), places=PLACES), {"x": normal(4, 3)}


def gradient(symbol, x, request="write", **others):
    executor = symbol.bind(x=x, **others, grad_req={"x": request})
    for _ in range(2):
        executor.forward(is_train=True)
        executor.backward()
    return executor.grad_dict["x"].numpy(), executor


def elements_written(executor):
    """Return how many elements the loops of the backward pass store."""
    plan = executor._planner.bound_training
    steps = plan.program.steps[plan.program.pause :]
    return sum(step.args.length * step.args.count for step in steps if step.kernel.key[0] == "elementwise")


@pytest.mark.parametrize(("request_", "times"), [("write", 1), ("add", 2)])
@pytest.mark.parametrize("dense", [0, 1])
def test_overlapping_parts_of_every_kind_add_up(request_, times, dense):
    x, expected = normal(4, 3), np.zeros((4, 3), "f4")
    taken = [X[1], X[::-2, 1:], X[:0], X[ROWS], s.take(X, [2, 2], 1), s.take(X, [7, 0])]
    taken += [s.take_along_axis(X, ROWS[:, :1], 0), apply("gather_tuples", X, ROWS[:1], batch_axes=0)]
    places = [1, np.s_[::-2, 1:], np.s_[:0], ROWS, np.s_[:, [2, 2]], ([2, 0], [1, 0])]
    places += [(ROWS[:, :1], np.arange(3)), (3, -1)]
    for place in places:
        np.add.at(expected, place, 2 * x[place])
    loss = sum((part * part).sum() for part in taken + [X] * dense)
    assert_close(gradient(loss, x, request_)[0], times * (expected + dense * 2 * x))


@pytest.mark.parametrize("row", [lambda t: X[t], lambda t: X.T[:, t], lambda t: s.take(X, [t], 0)])
def test_a_loop_over_slices_writes_the_whole_gradient_once(row):
    x = normal(40, 500)
    found, executor = gradient(sum((row(t) ** 2).sum() for t in range(len(x))), x)
    assert_close(found, 2 * x)
    assert elements_written(executor) < 12 * x.size
    assert executor.memory.unshared_bytes < 12 * x.nbytes


def test_rows_of_a_table_are_added_to_its_gradient_where_it_lies():
    table, expected = normal(5000, 8), np.zeros((5000, 8), "f4")
    found, executor = gradient(X[s.Variable("rows")], table, "add", rows=ROWS)
    np.add.at(expected, ROWS, 2)
    assert_close(found, expected)
    assert elements_written(executor) + executor.memory.arena_bytes < len(table)


def test_a_loop_that_reads_a_row_in_each_round_adds_only_that():
    def body(t, total):
        return t + 1, total + (s.take(X, t, 0) ** 2).sum()

    x = normal(6, 2000)
    _, total = s.while_loop(lambda t, total: t < 5, body, (np.int64(0), np.float32(0)))
    found, executor = gradient(total, x)
    assert_close(found, 2 * x * (np.arange(6) < 5)[:, None].astype("f4"))
    plans = [plan for plan in executor._planner.parts.plans() if isinstance(plan, TrainingPlan)]
    assert 0 < max(plan.sizing.arena_bytes for plan in plans) < x.nbytes


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ((("slice", (5,)),), "out of range"),
        ((("slice", (0,)),), "expected values"),
        ((("take", 0, 1),), "expected places"),
        (((),), "expected places"),
    ],
)
def test_places_that_do_not_fit_are_refused(places, message):
    with pytest.raises((ValueError, IndexError), match=message):
        apply("sum_of_parts", td.array(normal(4)), shape=(2, 3), places=places)
