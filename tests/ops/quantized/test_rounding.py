"""Rounding to small integers, judged by Python's own `round`."""

import numpy as np
import pytest
from support import assert_same, run

from treadle import sym
from treadle.graph.registry import registry
from treadle.ops.quantized.rounding import SMALL_INTEGERS, round_saturating

VALUES = np.float32([*np.arange(-300, 300) / 2, 0.49999997, 32766.5, 65534.5, 3e9, -3e9, 1e38])


def stored_sample_round_saturating():
    y = round_saturating(sym.Variable("x"), sym.Variable("zero", dtype="int8"), "int8")
    return y, {"x": np.float32([-200, -0.5, 1.5, 2.5, 126]), "zero": np.int8(3)}


@pytest.mark.parametrize("dtype", SMALL_INTEGERS)
def test_ties_go_to_even_before_the_zero_point_is_added(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, zeros = np.float32([*VALUES, np.inf, -np.inf, np.nan]), np.array([[low], [7], [high]], dtype)
    rows = [[min(max(round(v) + z, low), high) for v in VALUES.tolist()] for (z,) in zeros.tolist()]
    expected = np.array([[*row, high, low, low] for row in rows], dtype)
    assert_same(run(lambda x, zero: round_saturating(x, zero, dtype), x, zeros), expected)
    assert_same(registry["round_saturating"].reference(x, zeros, dtype), expected)


def test_other_dtypes_are_refused():
    x, zero = sym.Variable("x", (2,), "float32"), sym.Variable("zero", (), "int8")
    for operands, error in [((x, zero, "uint8"), TypeError), ((x, zero, "exit()"), ValueError)]:
        with pytest.raises(error, match="expected"):
            round_saturating(*operands)
