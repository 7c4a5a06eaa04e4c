"""Rounding to small integers, judged by Python's own `round`."""

import numpy as np
import pytest
from guard_pages import fenced_copy
from support import assert_same, normal, run

from treadle import sym
from treadle.graph.registry import registry
from treadle.ops.quantized.rounding import SMALL_INTEGERS, round_saturating, uint8_range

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


def stored_sample_uint8_range():
    return sym.Group(uint8_range(sym.Variable("x"))), {"x": np.float32([[-1, 0.5], [3, 2]])}


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 50), (301, 333)])
@pytest.mark.parametrize("shift", [0, 9, -9])
def test_the_range_always_holds_zero(shape, shift):
    x = fenced_copy(np.asarray(normal(*shape) + shift)).T
    low, high = np.float32(min([0, *x.flat])), np.float32(max([0, *x.flat]))
    scale, zero = run(uint8_range, x)
    assert (scale, zero) == ((high - low) / 255 or 1, round(-low / scale))


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf, -np.inf, -0.0, -1e-45, -1e-43])
def test_the_range_of_odd_values_is_the_reference_s(odd):
    x = np.float32([0, odd, 0])
    with np.errstate(all="ignore"):
        expected = registry["uint8_range"].reference(x)
    for result, wanted in zip(run(uint8_range, x), expected, strict=True):
        assert_same(result, wanted)
