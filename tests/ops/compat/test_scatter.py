"""The kernels of the scatters and of the gather by tuples, against plain loops."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close, assert_same, normal, run

import treadle as td
from treadle.graph import apply
from treadle.sym import Variable

COMBINE = {"none": lambda a, b: b, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def values(rng, shape, dtype):
    return fenced_copy(rng.integers(0, 2 if dtype == "bool" else 4, shape).astype(dtype))


def looped(x, places, updates, reduction):
    result = x.copy()
    for place, update in zip(places, updates, strict=True):
        result[place] = COMBINE[reduction](result[place], update)
    return result


def along(x, indices, updates, axis, reduction):
    places = [(*at[:axis], index, *at[axis + 1 :]) for at, index in np.ndenumerate(indices)]
    return looped(x, places, updates.ravel(), reduction)


def without_python(symbol, arrays):
    executor = symbol.bind({name: td.asarray(array) for name, array in arrays.items()})
    assert all(step.kernel for step in executor._planner.bound.program.steps)
    return executor.run()


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("reduction", COMBINE)
def test_scatters_apply_repeated_indices_in_order(reduction, dtype, monkeypatch):
    fence_working_memory(monkeypatch, True)
    rng, variables = np.random.default_rng(0), [*map(Variable, "xiu")]
    x = values(rng, (3, 5, 19), dtype)
    for axis, shape in [(0, (4, 5, 19)), (1, (2, 7, 18)), (2, (3, 5, 30)), (1, (3, 0, 19))]:
        indices, updates = rng.integers(-x.shape[axis], x.shape[axis], shape), values(rng, shape, dtype)
        symbol = apply("scatter_along_axis", *variables, axis=axis - 3, reduction=reduction)
        (result,) = without_python(symbol, {"x": x, "i": fenced_copy(indices), "u": updates})
        assert_same(result, along(x, indices, updates, axis, reduction))
    for width in range(4):
        indices = rng.integers(-3, 3, (2, 4, width)).astype(np.int32)
        updates = values(rng, (2, 4, *x.shape[width:]), dtype)
        symbol = apply("scatter_tuples", *variables, reduction=reduction)
        (result,) = without_python(symbol, {"x": x, "i": indices, "u": updates})
        places = map(tuple, indices.reshape(8, width))
        assert_same(result, looped(x, places, updates.reshape(8, *x.shape[width:]), reduction))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u1", "i4", "u4", "i8", "u8", "bool"])
def test_a_mean_is_that_of_exact_arithmetic_even_where_the_sum_overflows(dtype, monkeypatch):
    fence_working_memory(monkeypatch, True)
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        scales = np.finfo(dtype).max, -1, np.finfo(dtype).tiny
        numbers = (rng.uniform(0.5, 1, (19, 3)) * scales).astype(dtype)
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        spans = (low, high), (high - 1, high), (low, low + 1)
        numbers = np.stack([rng.integers(*span, 19, dtype, endpoint=True) for span in spans], 1)
    x, updates, rows = numbers[:5], numbers[5:], rng.integers(-4, 0, (14, 1))
    expected = np.empty_like(x)
    for row, column in np.ndindex(x.shape):
        terms = [x[row, column].item(), *updates[rows[:, 0] % 5 == row, column].tolist()]
        mean = sum(map(Fraction, terms)) / len(terms)
        expected[row, column] = float(mean) if dtype.kind == "f" else mean // 1
    for op, indices, attrs in [
        ("scatter_tuples", rows, {}),
        ("scatter_along_axis", rows.repeat(3, 1), {"axis": 0}),
    ]:
        symbol = apply(op, *map(Variable, "xiu"), reduction="mean", **attrs)
        (result,) = without_python(symbol, {"x": x, "i": indices, "u": updates})
        if dtype == np.float64:
            np.testing.assert_allclose(result, expected, 1e-15, strict=True)
        else:
            assert_same(result, expected)


@pytest.mark.parametrize(("shared", "width"), [(0, 0), (0, 1), (0, 4), (1, 2), (2, 1), (2, 2)])
def test_tuples_gather_within_each_item_of_a_batch(shared, width):
    x = normal(4, 6, 3, 2).T
    indices = np.random.default_rng(0).integers(-2, 2, (2, 3, 5, width))
    expected = [x[(*at[:shared], *indices[at])] for at in np.ndindex(2, 3, 5)]
    symbol = apply("gather_tuples", Variable("x"), Variable("i"), batch_axes=shared)
    (result,) = without_python(symbol, {"x": x, "i": indices})
    assert_same(result, np.reshape(expected, (2, 3, 5, *x.shape[shared + width :])))


@pytest.mark.parametrize("wrong", [5, -6, 2**62, np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_named(wrong):
    x, indices = normal(7, 5), np.array([[1, 1], [2, wrong]], np.asarray(wrong).dtype)
    for function in (
        lambda x, i: apply("scatter_along_axis", x, i, x[:2, :2], axis=1, reduction="add"),
        lambda x, i: apply("scatter_tuples", x, i, x[0, :2], reduction="none"),
        lambda x, i: apply("scatter_tuples", x, i, x[0, :2], reduction="mean"),
        lambda x, i: apply("gather_tuples", x, i, batch_axes=0),
        lambda x, i: apply("take_gradient", x[:2, :2], i, shape=(5,), axis=0),
    ):
        with pytest.raises(IndexError, match=f"index {wrong} is out of range for an axis of size 5"):
            run(function, x, indices)


@pytest.mark.parametrize("width", [1, 70, 390])
def test_an_embedding_s_gradient_is_one_plan_for_changing_batches(width, monkeypatch):
    fence_working_memory(monkeypatch, True)
    ids = Variable("ids", ("batch", "length"), "int64")
    bound = {"table": normal(50, width), "ids": np.zeros((2, 3), np.int64)}
    executor = td.sym.take(Variable("table"), ids, 0).bind(bound, grad_req={"table": "write"})
    before = executor.statistics().lowerings
    for batch, length in itertools.product([2, 9], [3, 120, 17]):
        ids, g = (
            np.random.default_rng(length).integers(-50, 50, (batch, length)),
            normal(batch, length, width),
        )
        executor.forward(ids=ids, is_train=True)
        executor.backward(g)
        expected = looped(np.zeros((50, width), "f4"), ids.ravel(), g.reshape(-1, width), "add")
        assert_close(executor.grad_dict["table"].numpy(), expected)
    assert executor.statistics().lowerings == before
