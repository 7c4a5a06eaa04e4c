"""Rows on each side of the lengths at which the kernel reads them in another way."""

import numpy as np
import pytest
from support import assert_close, assert_same, run

import treadle as td
from treadle.lowering.reductions import index_space


@pytest.mark.parametrize("length", [2, 11, 12, 23, 24, 8191, 8192, 8269, 16383, 16384, 16384 + 8269])
def test_every_element_counts_once_and_keeps_its_position(length):
    data = np.random.default_rng(length).integers(-99, 99, (19, length)).astype("float32")
    for rows in (data, data[::-2], data[:1]):
        x = td.asarray(rows)
        assert_same(td.nd.sum(x, axis=1), rows.sum(1))
        assert_same(td.nd.argmax(x, axis=1), rows.argmax(1))
        assert_close(td.nd.var(x, axis=1), rows.var(1, dtype="float64"), 1e-7)


@pytest.mark.parametrize("op", ["sum", "max", "prod"])
def test_every_number_of_columns(op):
    data = np.random.default_rng(0).uniform(0.9, 1.1, (300, 400)).astype("float32")
    for count in *range(1, 70), 259, 399:
        for x in data[:, :count], data[:, :count].copy():
            result = getattr(td.nd, op)(td.asarray(x), 0).numpy()
            np.testing.assert_allclose(result, getattr(x.astype("float64"), op)(0), rtol=1e-7)


# Large enough for rows to be dealt out, with every remainder of rows
LARGE = [(17, 500_001), (18, 470_031), (2047, 4103), (32_003, 263), (3, 2001, 1409), (1409, 3, 2001)]


@pytest.mark.parametrize("shape", [*LARGE, (9, 300), (17, 512), (100, 777), (4, 65, 256)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_rows_that_are_dealt_out_count_once_and_keep_their_positions(shape, dtype):
    data = np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)  # so that there are ties
    for view in data, data[::-1, ..., 1:]:
        x = td.asarray(view)
        for axis in [*range(view.ndim), (0, view.ndim - 1)]:
            assert_same(td.nd.sum(x, axis), view.sum(axis))
            assert_same(td.nd.min(x, axis), view.min(axis))
        assert_same(td.nd.argmax(x, -2), view.argmax(-2))
        assert_close(td.nd.var(x, -2), view.var(-2, dtype="float64"), 1e-6)


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_a_formula_is_added_in_the_order_of_its_stored_result(shape):
    rng = np.random.default_rng(0)
    data = rng.choice(np.float32([-(2**60), 2**60, 1, 3]), shape)  # only another order gives another sum
    for axis in -1, -2:
        x = td.array(data)
        with td.profile() as profile:
            fused = td.nd.sum(x * 3, axis).numpy()
        assert "multiply+sum" in str(profile)
        assert_same(fused, td.nd.sum(td.array(data * 3), axis).numpy())


@pytest.mark.parametrize("axis", [0, 1])
def test_pieces_on_either_side_of_the_size_for_dealing_share_their_states(axis, monkeypatch):
    monkeypatch.setattr(index_space, "OFFSET_LIMIT", 2**23 + 100)
    data = np.random.default_rng(0).integers(-9, 9, (64, 2**18 - 1)).astype("float32")
    data = data if axis else data.reshape(-1, 657)
    assert_same(run(lambda x: x.sum(axis), data), data.sum(axis))


def test_one_plan_serves_sizes_with_and_without_dealing():
    x, rng = td.sym.Variable("x"), np.random.default_rng(0)
    model = td.Model(td.sym.Group([x.sum(0), x.sum(1)]))
    for shape in (300, 100), (301, 200), (303, 700), (8199, 1031), (7001, 255), (50, 90):
        data = rng.choice(np.float32([-(2**60), 2**60, 1, 3]), shape)
        for result, expected in zip(
            model.run({"x": data}), run(lambda x: [x.sum(0), x.sum(1)], data), strict=True
        ):
            assert_same(result, expected)
