"""What the default backend makes of integer products, and of products of dequantised operands."""

import numpy as np
import pytest
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle.graph import apply
from treadle.ops.quantized.rounding import round_saturating

rng = np.random.default_rng(0)


def any_bytes(dtype, *shape):
    return rng.integers(0, 256, shape).astype(dtype)


def both_ways(function, x, *params):
    """Return the results with and without the backend, and the ops or properties that the backend ran."""
    named = {f"p{i}": array for i, array in enumerate(params)}
    variables = [td.sym.Variable(name, dtype=array.dtype) for name, array in {"x": x, **named}.items()]
    symbol = td.sym.Group(function(*variables))
    fused, plain = (td.Model(symbol, named, backend=backend) for backend in ("cpu", "none"))
    ran = [node.attrs.get("by", node.op) for node in fused.bind(x=x.shape).symbol.nodes]
    return fused.run(x=x), plain.run(x=x), ran


def dequantised(x, zero, scale):
    return (x.astype("float32") - zero) * scale


def test_an_epilogue_with_a_residual_of_bytes_is_one_step_and_changes_no_bit():
    def block(x, w, scale):
        window = {"stride": 1, "padding": 1, "dilation": 1, "groups": 1}
        sums = apply("integer_conv", x, w, np.uint8(120), np.int8(0), **window)
        y = td.sym.relu(sums.astype("float32") * scale + dequantised(x, 120, 0.02))
        return [round_saturating(y / 0.1, np.uint8(3), "uint8")]

    x, w = any_bytes("u1", 2, 20, 5, 7), any_bytes("i1", 20, 20, 3, 3)
    (fused,), (plain,), ran = both_ways(block, x, w, normal(20, 1, 1) / 9999)
    assert ran == ["integer_product"] and len(np.unique(plain)) > 99
    assert_same(fused, plain)


def test_values_that_others_need_are_still_made():
    def layer(x, w, per_row):
        sums = apply("integer_matmul", x, w, np.uint8(9), np.int8(1))
        y = apply("integer_matmul", x, w, np.uint8(8), np.int8(1)) * per_row
        return [sums, sums + 1, y, y + 1]

    fused, plain, _ = both_ways(layer, any_bytes("u1", 2, 3, 8), any_bytes("i1", 8, 5), any_bytes("i4", 3, 1))
    for pair in zip(fused, plain, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(
    ("x_zero", "x_scale", "w_scale", "is_integer"),
    [
        (120, (), (6, 1), True),
        (0, (1, 1), (), True),
        (120.5, (), (), False),  # no zero point of bytes
        (300, (), (), False),
        (120, (8,), (), False),  # scales that differ within a sum
        (120, (), (8,), False),
    ],
)
def test_dequantised_operands_are_multiplied_as_integers_where_that_holds(
    x_zero, x_scale, w_scale, is_integer
):
    def layer(x, w, x_scale, w_scale, w_zero, bias):
        left = dequantised(x, x_zero, x_scale)
        return [td.sym.linear(left, dequantised(w, w_zero.astype("float32"), w_scale), bias), left]

    params = any_bytes("i1", 6, 8), normal(*x_scale), normal(*w_scale), any_bytes("i1", 6, 1), normal(6)
    fused, plain, ran = both_ways(layer, any_bytes("u1", 4, 8), *params)
    assert ("integer_product" in ran) == is_integer
    for pair in zip(fused, plain, strict=True):
        assert_close_to_scale(*pair, 1e-6)


def test_a_sum_that_could_wrap_stays_in_floats():
    x, w = np.full((2, 34000), 255, np.uint8), np.full((34000, 2), 255, np.uint8)
    (y,), _, _ = both_ways(lambda x, w: [dequantised(x, 0, 0.5) @ dequantised(w, 0, 2.0)], x, w)
    np.testing.assert_allclose(y, 34000 * 255**2, rtol=1e-3)
