import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import assert_same, normal, run

import treadle as td

INDICES = np.array([[2, -1], [0, 0]])
CASES = {
    "reshape": lambda m, x: m.reshape(x, (4, -1)),
    "reshape of a transpose": lambda m, x: x.T.reshape(6, 10),
    "split of an axis": lambda m, x: x.T.reshape(5, 2, 2, 3),
    "transpose": lambda m, x: m.transpose(x, (1, -1, 0)),
    "swapaxes": lambda m, x: m.swapaxes(x, 0, -1),
    "moveaxis": lambda m, x: m.moveaxis(x, (0, 1), (2, 0)),
    "squeeze": lambda m, x: m.squeeze(m.expand_dims(x, (0, -1))),
    "broadcast_to": lambda m, x: m.broadcast_to(x[:, :1], (2, 3, 7, 5)),
    "flip": lambda m, x: m.flip(x, (0, 2)),
    "concatenate": lambda m, x: m.concatenate([x, x[:, :0], x[:, ::-2].astype("float64")], 1),
    "concatenate flat": lambda m, x: m.concatenate([x, x.T], None),
    "stack": lambda m, x: m.stack([x, -x], -1),
    "split": lambda m, x: m.split(x, 2, 1)[1],
    "split at": lambda m, x: m.split(x, [1, -1, 9], 2)[1],
    "tile": lambda m, x: m.tile(x, (2, 1, 3, 2)),
    "repeat": lambda m, x: m.repeat(x, 3, 1),
    "repeat flat": lambda m, x: m.repeat(x, 2),
    "take": lambda m, x: m.take(x, INDICES, 1),
    "take last": lambda m, x: m.take(x, INDICES[0], -1),
    "take flat": lambda m, x: m.take(x, 17),
    "index array": lambda m, x: x[INDICES],
    "take_along_axis": lambda m, x: m.take_along_axis(x, INDICES.reshape(1, 4, 1), 1),
    "pad": lambda m, x: m.pad(x, ((0, 1), (2, 0), (1, 3)), constant_values=1.5),
    "pad reflect": lambda m, x: m.pad(x, 5, "reflect"),
    "pad edge": lambda m, x: m.pad(x, (1, 2), "edge"),
    "pad wrap": lambda m, x: m.pad(x, 2, "wrap"),
    "full_like": lambda m, x: m.full_like(x, 3) + m.zeros_like(x, "int8"),
    "copy": lambda m, x: x.flatten(),
}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", CASES)
def test_matches_numpy(name, order):
    x = np.asarray(normal(3, 4, 5), order=order)
    expected = np.asarray(CASES[name](np, x))
    assert_same(run(lambda v: CASES[name](td.sym, v), x), expected)
    assert_same(CASES[name](td.nd, td.asarray(x)), expected)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_basic_indices_then_reshape(data):
    shape = data.draw(arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=5))
    index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    x = normal(*shape)
    expected = np.asarray(x[index])
    flipped = expected.shape[::-1]
    assert_same(run(lambda v: v[index].reshape(flipped), x), expected.reshape(flipped))


@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [
        ((1, 10**6), (10**6, 1), 1),  # repeating the operand would take terabytes
        ((1, 3, 5, 2, 1), (4, 3, 6, 1, 7), 2),
        ((5, 2, 1), (1, 2, 3), -3),
    ],
)
def test_take_along_axis_shares_a_broadcast_operand(shape, index_shape, axis):
    x = normal(*shape)
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], index_shape)
    symbol = td.sym.take_along_axis(td.sym.Variable("x"), td.sym.Variable("i"), axis)
    executor = symbol.bind({"x": x, "i": indices}, grad_req={"x": "write"})
    assert_same(executor.forward(is_train=True)[0], np.take_along_axis(x, indices, axis))
    executor.backward()
    places = np.take_along_axis(np.arange(x.size).reshape(shape), indices, axis)
    uses = np.bincount(places.ravel(), minlength=x.size)
    assert_same(executor.grad_dict["x"], uses.reshape(shape).astype(x.dtype))


@pytest.mark.parametrize("index", [3, -4, 2**40, np.uint64(2**64 - 1)])
def test_an_index_out_of_range_is_an_error(index):
    indices = np.array([0, index], getattr(index, "dtype", np.int64))
    with pytest.raises(IndexError, match=f"index {index} is out of range for an axis of size 3"):
        run(lambda x, i: td.sym.take(x, i, 0), normal(3, 40), indices)
    with pytest.raises(IndexError, match="out of range"):
        td.nd.take_along_axis(normal(3), indices, 0).numpy()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x.reshape(5, -1), ValueError, "reshape.*12 elements"),
        (lambda x: x.reshape(-1, -1), ValueError, "at most one"),
        (lambda x: x.transpose(0, 0), ValueError, "distinct axes"),
        (lambda x: x.squeeze(2), IndexError, "axis 2"),
        (lambda x: x[5], IndexError, "index 5"),
        (lambda x: x[::0], ValueError, "step"),
        (lambda x: td.sym.concatenate([x, x.T]), ValueError, r"concatenate.*\(4, 3\)"),
        (lambda x: td.sym.split(x, 2), ValueError, "2 sections"),
        (lambda x: td.sym.take(x, x), TypeError, "integer indices"),
        (lambda x: td.sym.pad(x, -1), ValueError, "at least 0"),
        (lambda x: td.sym.broadcast_to(x, (2**40, 2**40, 3, 4)), ValueError, r"2\*\*48"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        run(function, normal(3, 4))


def test_take_reads_a_transposed_weight_without_copying_it():
    weight, indices = normal(24, 500), np.array([[3, 499], [0, -2]])
    taken = td.sym.take(td.sym.Variable("weight").T, td.sym.Variable("indices", dtype="int64"), 0)
    model = td.Model(taken, {"weight": weight})
    assert_same(model.run(indices=indices)[0], weight.T[indices])
    assert model.statistics().arena_bytes < weight.nbytes / 4
