"""ONNX Runtime's operators on weights that are quantised in blocks."""

from collections.abc import Sequence

import numpy as np

from treadle.graph import Expression
from treadle.graph.checks import expect_shape, integer, one_axis
from treadle.lowering.layout import ceil_div
from treadle.lowering.products.packing import pack_integers
from treadle.ops import functions as f
from treadle.ops.quantized.uses import packed_product
from treadle.ops.quantized.weights import is_block

from ...expressions import Slot, cast, typed
from ...loaded import ModelFileError
from ..quantized import dequantize
from ..weights import Weights
from .declaring import operator

_FLOATS = "float float16 bfloat16"
_INT8_LEVEL = 4  # the accuracy_level that lets activations be rounded to 8 bits


def _fixed(weights: Weights, x: Expression, what: str) -> np.ndarray:
    if (array := weights.array(weights.outermost(x))) is None:
        raise ModelFileError(
            f"expected {what} to be an initializer, and none that is an input of the model too"
        )
    return array


def _check_blocks(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise ModelFileError(f"expected 2, 4 or 8 bits, got {bits}")
    if block_size < 16 or not is_block(block_size):
        raise ModelFileError(f"expected a block_size that is a power of two from 16 on, got {block_size}")


def _rows(array: np.ndarray, rows: int, each: int, what: str) -> np.ndarray:
    """Return an array as a matrix. Older files have it flat."""
    if array.size != rows * each:
        raise ModelFileError(f"expected {what} to have {rows} x {each} elements, got shape {array.shape}")
    return array.reshape(rows, each)


def _codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes in the bytes along the last axis, the low bits first."""
    codes = np.empty((*packed.shape, 8 // bits), np.uint8)
    for index in range(8 // bits):
        codes[..., index] = packed >> index * bits & 2**bits - 1
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


@operator(
    "MatMulNBits",
    "A B:B scales zero_points?:Z g_idx?:G bias?",
    T=_FLOATS,
    B="uint8",
    Z=f"uint8 {_FLOATS}",
    G="int32",
    only={"weight_prepacked": 0},
)
def matmul_n_bits(
    x: Expression,
    b: Expression,
    scales: Expression,
    zero_points: Slot = None,
    g_idx: Slot = None,
    bias: Slot = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weights: Weights,
) -> Expression:
    _check_blocks(bits, block_size)
    blocks, dtype = ceil_div(integer(K, "K", 1), block_size), x.dtype
    codes = _codes(
        _rows(_fixed(weights, b, "B"), integer(N, "N", 1), blocks * block_size * bits // 8, "B"), bits
    )
    codes, factors = codes[:, :K], _rows(_fixed(weights, scales, "the scales"), N, blocks, "the scales")
    x = cast(x, np.float32)
    if g_idx is not None:  # it names each column's block, so sorting by it brings those of a block together
        groups = _rows(_fixed(weights, g_idx, "g_idx").reshape(-1)[:K], 1, K, "g_idx")[0]
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(K) // block_size):
            raise ModelFileError(f"expected g_idx to name each block {block_size} times")
        codes, x = codes[:, order], typed(f.take(x, order, -1), np.float32)
    given = None if zero_points is None else _fixed(weights, zero_points, "the zero points")
    zeros, rest = np.array(2 ** (bits - 1), np.uint8), None
    if given is not None and given.dtype == np.uint8:
        zeros = _codes(_rows(given, N, ceil_div(blocks * bits, 8), "the zero points"), bits)[:, :blocks]
    elif given is not None:  # these need not be whole, so each block's sum of x makes up the difference
        rest = (zeros - _rows(given, N, blocks, "the zero points").astype(np.float32)) * factors
    matrix = weights.packed(b, pack_integers(codes, bits, block_size, factors, zeros))
    y = packed_product(x, matrix, bias, rounds=accuracy_level == _INT8_LEVEL and block_size > 16)
    if rest is not None:
        members = (np.arange(K)[:, None] // block_size == np.arange(blocks)).astype(np.float32)
        y = typed(y + f.linear(x @ members, weights.derived(b, ".offsets", rest)), np.float32)
    return cast(y, dtype)


@operator(
    "GatherBlockQuantized",
    "data:Q indices:I scales zero_points?:Q",
    T=_FLOATS,
    Q="int4 uint4 uint8",
    I="int32 int64",
)
def gather_block_quantized(
    data: Expression,
    indices: Expression,
    scales: Expression,
    zero_points: Slot = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    dtypes: Sequence[np.dtype],
    weights: Weights,
) -> Expression:
    _check_blocks(bits, block_size)
    codes, factors = _fixed(weights, data, "the data"), _fixed(weights, scales, "the scales")
    axis, along = one_axis(gather_axis, codes.ndim), one_axis(quantize_axis, codes.ndim)
    zeros = None if zero_points is None else _fixed(weights, zero_points, "the zero points")
    if dtypes[0] == np.uint8:  # each byte has several codes
        codes = _codes(codes, bits)
        zeros = np.full(factors.shape, 2 ** (bits - 1), np.uint8) if zeros is None else _codes(zeros, bits)
        zeros = zeros[..., : factors.shape[-1]]
    else:
        bits, zeros = 4, np.zeros(factors.shape, codes.dtype) if zeros is None else zeros
    wanted = (*codes.shape[:along], ceil_div(codes.shape[along], block_size), *codes.shape[along + 1 :])
    expect_shape("scales", factors.shape, wanted)
    expect_shape("zero points", zeros.shape, wanted)
    if (codes.ndim, axis, along) == (2, 0, 1) and codes.size:
        table = weights.packed(data, pack_integers(codes, bits, block_size, factors, zeros))
    else:
        operands = weights.derived(data, ".codes", codes), scales, weights.derived(data, ".zeros", zeros)
        wide = [np.dtype(np.float32)] * 2
        table = dequantize(*operands, axis=along, block_size=block_size, dtypes=wide)  # type: ignore[assignment]
    return cast(typed(f.take(table, indices, axis), np.float32), scales.dtype)
