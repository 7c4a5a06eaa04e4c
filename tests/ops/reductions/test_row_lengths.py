"""Rows on each side of the lengths at which the kernel reads them in another way."""

import numpy as np
import pytest
from support import assert_close, assert_same

import treadle as td


@pytest.mark.parametrize("length", [2, 11, 12, 23, 24, 8191, 8192, 8269, 16384 + 8269])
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
