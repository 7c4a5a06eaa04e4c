"""The op that holds a traced model to what its tracer assumed."""

import numpy as np
import pytest
from support import normal

import treadle as td
from treadle.graph import apply


def stored_sample_assuming():
    x = td.sym.Variable("x", ("rows", 3), "float32")
    is_even = td.sym.shape(x)[0] % 2 == 0
    return apply("assuming", x + 1, holds=is_even, message="expected even rows"), {"x": normal(4, 3)}


def test_each_new_shape_is_checked():
    model = td.Model(stored_sample_assuming()[0])
    assert model.output_types[model.output_names[0]].shape == ("rows", 3)
    for rows in (4, 6, 10):
        np.testing.assert_array_equal(model.run(np.zeros((rows, 3), "f4"))[0], np.ones((rows, 3)))
        with pytest.raises(ValueError, match="expected even rows"):
            model.run(np.zeros((rows + 1, 3), "f4"))
