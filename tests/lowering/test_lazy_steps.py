"""Work becomes a step only when something needs it, and keeps its place in the program's order."""

import numpy as np
import pytest
from lowering_helpers import assert_all_run_and_are_needed, steps_made
from support import assert_close_to_scale, normal

import treadle as td
from treadle.graph import TensorType
from treadle.lowering import Lowering

VECTOR = TensorType(np.dtype("float32"), (4,)), (1,)


def conv_batch_norm(**options):
    arrays = {"x": normal(2, 3, 6, 6), "w": normal(5, 3, 3, 3)}
    arrays |= {name: 1 + abs(normal(5, seed=n)) for n, name in enumerate(["gamma", "beta", "mean", "var"])}
    x, w, *statistics = map(td.sym.Variable, arrays)
    return td.sym.relu(td.sym.batch_norm(td.sym.conv2d(x, w), *statistics)).bind(arrays, **options)


def test_folding_and_packing_weights_make_no_steps():
    with steps_made() as made:
        executor = conv_batch_norm()
    assert_all_run_and_are_needed(made, executor)
    assert [step.kernel.key[0] for step in made].count("products.matmul") == 1
    assert not any(step.kernel.key[1] == "rows" for step in made)  # the rest only rearrange the image
    assert_close_to_scale(executor.run()[0], conv_batch_norm(backend="none").run()[0])


def test_a_training_plan_makes_only_steps_that_run():
    with steps_made() as made:
        executor = conv_batch_norm(grad_req={"w": "write", "gamma": "add"})
    assert_all_run_and_are_needed(made, executor)
    assert {step.block for step in made} == {0, 1}


@pytest.mark.parametrize(
    "function",
    [
        td.sym.softmax,
        lambda x: td.sym.var_mean(x, 1)[1],
        lambda x: td.sym.concatenate([td.sym.exp(x)[:0], x]),
    ],
    ids=["a second form", "an unused result", "an empty slice"],
)
def test_other_work_that_nobody_reads_makes_no_steps(function):
    with steps_made() as made:
        executor = function(td.sym.Variable("x")).bind(x=normal(3, 8))
    assert_all_run_and_are_needed(made, executor)


def test_work_that_is_needed_late_stays_before_an_update_and_the_pause():
    lowering = Lowering()
    state = lowering.input("state", *VECTOR, mutable=True)
    before = state * 2
    lowering.copy(lowering.constant(0, "float32"), state)
    lowering.require([])
    assert [step.writes for step in lowering.steps] == [(state.buffer,)]
    lowering.pause()
    (after,) = lowering.own([before + state])
    found = [(*step.writes, bool(step.block)) for step in lowering.steps]
    assert found == [(before.buffer, False), (state.buffer, False), (after.buffer, True)]


def test_a_buffer_that_is_filled_in_parts_needs_every_part():
    lowering = Lowering()
    x, joined = lowering.input("x", *VECTOR), lowering.empty((8,), "float32")
    lowering.copy(x, joined[:4])
    lowering.copy(x, joined[4:])
    lowering.require([])
    assert not lowering.steps
    lowering.own([joined])
    assert len(lowering.steps) == 2


def test_a_long_chain_is_emitted_without_recursion():
    lowering = Lowering()
    x = lowering.input("x", *VECTOR)
    for _ in range(1500):
        x = -x
    lowering.own([x])
    assert len(lowering.steps) == 1500


def test_a_view_outside_its_buffer_is_refused_even_if_nobody_reads_the_result():
    x = Lowering().input("x", *VECTOR)
    with pytest.raises(ValueError, match="reaches outside its buffer"):
        x.restride((5,), (1,)).copy()
