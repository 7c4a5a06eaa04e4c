"""The kernel of recurrent layers, against their NumPy reference in float64."""

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_same, normal

import treadle as td
from treadle.graph import apply, get
from treadle.ops.compat.recurrent import CELLS
from treadle.sym import Variable

ORDER = ("x", "weight", "bias", "peepholes", "lengths", "h", "c")
UNUSUAL = [
    ("relu",), ("softsign",), ("softplus",), ("affine", 0.5, 0.1), ("scaledtanh", 0.9, 1.2),
    ("hardsigmoid", 0.2, 0.5), ("leakyrelu", 0.1), ("thresholdedrelu", 0.3), ("elu", 0.7),
]  # fmt: skip


def attributes(cell, **others):
    usual = (("sigmoid",), ("tanh",), ("tanh",))[: CELLS[cell][1]]
    return {"cell": cell, "activations": usual, "clip": None, "reverse": False} | others


def operands(cell, steps, batch, hidden, dtype="float32"):
    width = CELLS[cell][0] * hidden
    shapes = {
        "x": (steps, batch, width),
        "weight": (width, hidden),
        "bias": (width,),
        "peepholes": (3 * hidden,),
    }
    shapes |= dict.fromkeys("hc", (batch, hidden))
    arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    arrays["weight"] /= 2 * hidden**0.5
    arrays = {name: fenced_copy(array.astype(dtype)) for name, array in arrays.items()}
    return arrays | {"lengths": np.resize(np.int32([steps, 0, steps // 2]), batch)}


def bind(arrays, attrs):
    return td.sym.Group(apply("recur", *map(Variable, ORDER), **attrs)).bind(arrays)


def check(results, arrays, attrs):
    dtype = arrays["x"].dtype
    wide = [arrays[name] if name == "lengths" else arrays[name].astype(np.float64) for name in ORDER]
    for result, expected in zip(results, get("recur").reference(*wide, **attrs), strict=True):
        tolerance = np.finfo(dtype).eps * (1 if dtype == np.float16 else 40)
        np.testing.assert_allclose(result, expected.astype(dtype), tolerance, tolerance, strict=True)


@pytest.mark.parametrize("hidden", [1, 16, 37])
@pytest.mark.parametrize("cell", CELLS)
def test_a_kept_plan_serves_other_lengths_and_batches_with_the_bits_of_a_fresh_one(cell, hidden, monkeypatch):
    fence_working_memory(monkeypatch, hidden != 16)
    attrs = attributes(cell, reverse=hidden == 37, clip=2.0 if hidden == 16 else None)
    executor = bind(operands(cell, 3, 2, hidden), attrs)
    assert all(step.kernel for step in executor._planner.bound.program.steps)
    for steps, batch in [(4, 3), (9, 101), (2, 7), (30, 14), (5, 1), (12, 1), (1, 1), (0, 2), (3, 0)]:
        arrays = operands(cell, steps, batch, hidden)
        if not batch:
            assert executor.statistics().lowerings <= 5
        results = executor.run({name: arrays[name] for name in ("x", "lengths", "h", "c")})
        check(results, arrays, attrs)
        for kept, fresh in zip(results, bind(arrays, attrs).run(), strict=True):
            assert_same(kept, fresh)


@pytest.mark.parametrize("activation", UNUSUAL, ids=lambda activation: activation[0])
def test_each_activation(activation):
    arrays, attrs = operands("plain", 4, 3, 20), attributes("plain", activations=(activation,))
    check(bind(arrays, attrs).run(), arrays, attrs)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("batch", [1, 5])
def test_absent_operands_and_weights_that_are_given_to_the_run(dtype, batch):
    arrays, attrs = operands("lstm", 6, batch, 300, dtype), attributes("lstm")
    arrays |= {name: np.zeros((), arrays[name].dtype) for name in ORDER[2:]}
    executor = bind(arrays, attrs)
    check(executor.run(), arrays, attrs)
    arrays["weight"] = np.asfortranarray(-arrays["weight"])
    check(executor.run(weight=arrays["weight"]), arrays, attrs)


def test_two_directions_share_no_memory_so_that_neither_waits_for_the_other():
    arrays, (x, *others) = operands("lstm", 40, 1, 32), map(Variable, ORDER)
    ways = [apply("recur", x * way, *others, **attributes("lstm", reverse=way < 0))[0] for way in (1.5, -1.5)]
    executor = (ways[0] + ways[1]).bind(arrays)
    assert executor.memory.lower_bound_bytes >= 2 * (arrays["x"].nbytes + arrays["x"].nbytes // 4)
    arrays |= {name: array.astype(np.float64) for name, array in arrays.items() if name != "lengths"}
    x, *others = (arrays[name] for name in ORDER)
    forward, backward = (
        get("recur").reference(x * way, *others, **attributes("lstm", reverse=way < 0))[0]
        for way in (1.5, -1.5)
    )
    np.testing.assert_allclose(executor.run()[0], forward + backward, atol=1e-5)


@pytest.mark.parametrize("wrong", [-1, 8])
def test_a_length_out_of_range_is_refused_with_the_steps_of_its_own_run(wrong):
    executor = bind(operands("gru", 3, 2, 4), attributes("gru"))
    for steps in (9, 7):
        x = operands("gru", steps, 2, 4)["x"]
        executor.run(x=x, lengths=np.int32([2, steps]))
    with pytest.raises(ValueError, match="expected lengths from 0 to 7, got"):
        executor.run(x=x, lengths=np.int32([2, wrong]))
