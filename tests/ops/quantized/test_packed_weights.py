"""Packed weights and rounded activations, judged by float64 arithmetic on the codes themselves."""

import ml_dtypes
import numpy as np
import pytest
from guard_pages import fence_working_memory, fenced_copy
from support import assert_close, assert_same, normal, run

import treadle as td
from treadle import sym
from treadle.kernels.weight_formats import FORMATS
from treadle.lowering.products.packing import pack, pack_codes, pack_integers
from treadle.ops.quantized.weights import round_to_int8, unpack_weights


def made(kind, rows, depth, block=32):
    """Return a packed matrix of random codes, and the weights that it should stand for."""
    rng = np.random.default_rng([rows, depth])
    if kind in ("bfloat16", "float16"):
        weights = normal(rows, depth).astype(ml_dtypes.bfloat16 if kind == "bfloat16" else np.float16)
        return pack_codes(FORMATS[kind], weights.view(np.uint16)), weights.astype(np.float32)
    bits, blocks = int(kind[3]), (rows, -(-depth // block))
    codes = rng.integers(0, 2**bits, (rows, depth), np.uint8)
    scales = (rng.normal(size=blocks) / 2**bits).astype("f4" if "zeros" in kind else "f2")
    zeros = (
        rng.integers(0, 2**bits, blocks, np.uint8)
        if "zeros" in kind
        else np.full(blocks, 2 ** (bits - 1), "u1")
    )
    zero, scale = (each.astype("f4").repeat(block, 1)[:, :depth] for each in (zeros, scales))
    return pack_integers(codes, bits, block, scales, zeros), (codes - zero) * scale


def matrix(packed, *operands):
    return unpack_weights(*operands, format=packed.format.name, shape=packed.shape, block=packed.block)


def rounded(x):
    return run(round_to_int8, x)


def stored_sample_packed_weights():
    outputs, arrays = [], {"x": normal(3, 40), "rows": np.int64([17, 0])}
    for kind in ("int8", "int4", "int4 with zeros", "bfloat16", "float16"):
        packed = made(kind, 18, 40)[0]
        own = {f"{kind} {index}": array for index, array in enumerate(packed.arrays)}
        weights = matrix(packed, *[sym.Variable(name, dtype=x.dtype) for name, x in own.items()])
        outputs += [sym.linear(round_to_int8(sym.Variable("x")), weights), weights[sym.Variable("rows")]]
        arrays |= own
    return sym.Group(outputs), arrays


KINDS = [
    ("int8", True), ("int4", True), ("int4 with zeros", True), ("int4 with zeros", False),
    ("bfloat16", False), ("float16", False),
]  # fmt: skip


def check_products(kind, rounds, shapes, monkeypatch):
    for number, (rows, columns, depth, block) in enumerate(shapes):
        fence_working_memory(monkeypatch, at_end := number % 2 == 0)
        packed, weights = made(kind, columns, depth, block)
        x, bias, residual = normal(rows, depth), normal(columns), normal(rows, columns, seed=1)

        def layer(x, bias, residual, *operands, packed=packed):
            y = sym.linear(round_to_int8(x) if rounds else x, matrix(packed, *operands), bias)
            return sym.relu(y + residual)

        result = run(layer, *[fenced_copy(each, at_end) for each in (x, bias, residual, *packed.arrays)])
        x = (rounded(x) if rounds else x).astype("f8")
        assert_close(
            result, np.maximum(x @ weights.T + bias + residual, 0), terms=abs(x) @ abs(weights.T) + 1
        )


@pytest.mark.parametrize(("kind", "rounds"), KINDS)
def test_products_of_all_shapes_stay_within_their_memory(kind, rounds, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = [
        (rows, *map(int, rng.integers(1, 150, 2)), int(rng.choice([16, 32, 64, 256])))
        for rows in range(1, 20)
    ]
    check_products(
        kind, rounds, [*shapes, (1, 1, 1, 32), (2, 700, 96, 32), (130, 40, 2000, 128)], monkeypatch
    )


@pytest.mark.parametrize(
    ("vectors", "kind", "rounds"), [("sse", "int8", True), ("neon", "int4", True), ("neon", "int4", False)]
)
def test_products_on_other_vector_units(vectors, kind, rounds, monkeypatch):
    monkeypatch.setenv("TREADLE_VECTORS", vectors)
    check_products(kind, rounds, [(1, 70, 45, 32), (11, 37, 130, 64)], monkeypatch)


@pytest.mark.parametrize("code", [0, 255])
def test_the_largest_products_do_not_saturate(code):
    packed = pack_integers(np.full((16, 64), code, "u1"), 8, 32, np.float16(1), np.array(128, "u1"))
    x = np.float32([[1, 1], [-1, -1], [1, 0], [1, -1], [0.5, 0.5]]).repeat(32, 0).reshape(5, 64)
    result = run(lambda x, *rest: sym.linear(round_to_int8(x), matrix(packed, *rest)), x, *packed.arrays)
    assert_close(result, np.tile(rounded(x).sum(1, "f8", keepdims=True) * (code - 128), 16), terms=1)


def test_a_row_has_the_same_bits_in_any_batch_and_all_batches_share_a_lowering():
    packed, x = made("int4", 100, 70)[0], normal(23, 70)
    names = dict(zip(["codes", "scales"], packed.arrays, strict=True))
    model = td.Model(
        sym.linear(round_to_int8(sym.Variable("x")), matrix(packed, *map(sym.Variable, names))), names
    )
    (whole,) = model.run(x)
    for rows in (22, 9, 6, 3, 2):
        assert_same(model.run(x[:rows])[0], whole[:rows])
    assert model.statistics().lowerings <= 2
    assert_same(model.run(x[:1])[0], whole[:1])


@pytest.mark.parametrize("kind", ["int8", "int4 with zeros", "bfloat16", "float16"])
def test_rows_are_looked_up_and_any_other_op_sees_the_whole_matrix(kind):
    packed, weights = made(kind, 37, 45, 16)
    rows = np.int32([[36, 0], [-1, -37]])

    def uses(rows, *operands):
        return matrix(packed, *operands)[rows], matrix(packed, *operands).T[1:]

    for backend in (None, "none"):
        taken, rest = run(uses, rows, *map(fenced_copy, packed.arrays), backend=backend)
        assert_same(taken, weights[rows])
        assert_same(rest, weights.T[1:])
    for wrong in (37, -38):
        with pytest.raises(IndexError, match=f"index {wrong} is out of range"):
            run(uses, np.int32([[0, wrong]] * 2), *packed.arrays)


def test_rounding_keeps_each_value_within_half_a_step_and_spoils_only_its_group():
    x = normal(4, 70) * np.float32([[1], [1e-20], [1e20], [0]])
    steps = abs(np.pad(x, [(0, 0), (0, 26)])).reshape(4, 3, 32).max(2).repeat(32, 1)[:, :70] * 2 / 127
    assert (abs(rounded(x) - x) <= steps / 2).all()
    assert len(np.unique(rounded(np.linspace(0, 1, 32, dtype="f4") ** 9))) < 20
    x[0, 3], x[1, 40] = np.nan, np.inf
    assert np.isnan(rounded(x)).sum(1).tolist() == [32, 32, 0, 0]
    packed = made("int8", 20, 70)[0]
    result = run(lambda x, *rest: sym.linear(round_to_int8(x), matrix(packed, *rest)), x, *packed.arrays)
    assert np.isnan(result).sum(1).tolist() == [20, 20, 0, 0]


def test_the_gradient_passes_through_rounding_and_packed_weights():
    packed, weights = made("int8", 20, 40)
    arrays = dict(zip(["x", "codes", "scales"], [normal(3, 40), *packed.arrays], strict=True))
    x, *operands = map(sym.Variable, arrays)
    executor = (
        sym.linear(round_to_int8(x), matrix(packed, *operands)).sum().bind(arrays, grad_req={"x": "write"})
    )
    executor.forward(is_train=True)
    executor.backward()
    assert_close(
        executor.grad_dict["x"].numpy(), np.tile(weights.sum(0, "f8"), (3, 1)), terms=abs(weights).sum(0)
    )


@pytest.mark.parametrize(("name", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("float16", np.float16)])
def test_floats_are_rounded_to_the_nearest(name, dtype):
    weights = np.random.default_rng(0).integers(0, 2**32, (16, 512), np.uint32).view(np.float32)
    weights[0, :4] = 1 + 2.0**-8, 1 + 3 * 2.0**-8, np.inf, -0.0
    with np.errstate(all="ignore"):
        packed, expected = pack(FORMATS[name], weights, 0), weights.astype(dtype).astype("f4")
    assert_same(run(lambda codes: matrix(packed, codes), *packed.arrays), expected)


@pytest.mark.parametrize("size", [1, 1e-12, 1e12])
@pytest.mark.parametrize(("name", "error"), [("int8", 0.006), ("int4", 0.083)])
def test_integers_are_as_accurate_at_any_magnitude(name, error, size):
    weights = normal(64, 200) * np.float32(size)
    weights[3] = 0
    packed = pack(FORMATS[name], weights, 32)
    result = run(lambda *operands: matrix(packed, *operands), *packed.arrays).astype("f8")
    assert np.linalg.norm(result - weights) < error * np.linalg.norm(weights.astype("f8"))
    assert not result[3].any()


@pytest.mark.parametrize(
    ("attrs", "change", "message"),
    [
        ({"shape": (40, 64)}, None, "codes"),
        ({"shape": (20, 200)}, None, "codes"),
        ({"shape": (20,)}, None, "a matrix"),
        ({"block": 16}, None, "scales"),
        ({"block": 48}, None, "power of two"),
        ({"format": "int3"}, None, "format"),
        ({"format": "bfloat16"}, None, "integers only"),
        ({}, lambda codes, scales: (codes,), "expected scales"),
        ({}, lambda codes, scales: (codes.astype("u1"), scales), "codes of uint32"),
        ({}, lambda codes, scales: (codes, scales, scales), "zeros of uint8"),
    ],
)
def test_operands_that_do_not_fit_are_refused(attrs, change, message):
    arrays = made("int8", 20, 64)[0].arrays
    attrs = {"format": "int8", "shape": (20, 64), "block": 32} | attrs
    with pytest.raises((TypeError, ValueError), match=message):
        run(lambda *operands: unpack_weights(*operands, **attrs), *(change(*arrays) if change else arrays))
