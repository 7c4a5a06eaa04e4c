"""Finding the nodes of a graph that read a matrix of weights, and making them read a packed one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from treadle.graph import Expression, Node, Shape, TensorType, Value, apply, value_of
from treadle.lowering.products.packing import PackedArrays

from ..nn.convolution import CONVOLUTIONS
from .weights import round_to_int8, unpack_weights

PRODUCTS = "linear", "matmul", "dot"

_SUFFIXES = ".codes", ".scales", ".zeros"


class Use(NamedTuple):
    """How a node reads weights: as rows that it sums along or looks up.

    Those rows are the `source`'s, or its columns if it is `transposed`. The `chain` lies between.
    """

    source: Value
    transposed: bool
    chain: tuple[Node, ...]


def _swaps(node: Node) -> bool | None:
    """Return whether a node transposes a matrix, or None if it does more than that or a cast to float32."""
    if node.op == "astype":
        return False if node.attrs["dtype"] == "float32" else None
    if node.op == "transpose":
        return {None: True, (1, 0): True, (0, 1): False}.get(node.attrs["axes"])
    return None


def use_of(node: Node) -> Use | None:
    """Return how a product, a convolution or a look-up of rows reads what may be its weights."""
    if node.op == "take" and node.attrs["axis"] == 0 and len(node.inputs) == 2:
        return traced_back(node.inputs[0], False)
    if node.op in (*PRODUCTS, *CONVOLUTIONS):
        return traced_back(node.inputs[1], node.op in ("matmul", "dot"))
    return None


def traced_back(source: Value, transposed: bool) -> Use:
    """Return the use of a matrix, as one of what it is a transpose or a float32 copy of."""
    chain: list[Node] = []
    while source.node is not None and len(chain) < 4 and (swaps := _swaps(source.node)) is not None:
        chain.append(source.node)
        source, transposed = source.node.inputs[0], transposed != swaps
    return Use(source, transposed, tuple(chain))


def _as(x: Expression, dtype: np.dtype) -> Expression:
    """Return `x` in a dtype that is stated, as readers of files need it to be."""
    result = x if x.dtype is not None and x.dtype == dtype else x.astype(dtype)
    return _stated(result, dtype)


def _stated(x: Expression, dtype: np.dtype | type) -> Expression:
    value_of(x).type = TensorType(np.dtype(dtype), value_of(x).shape)
    return x


def packed_matrix(packed: PackedArrays, parameter: Callable[[str, np.ndarray], Expression]) -> Expression:
    """Return the expression of a packed matrix. `parameter(suffix, array)` makes a variable of each array."""
    operands = map(parameter, _SUFFIXES, packed.arrays)
    matrix = unpack_weights(*operands, format=packed.format.name, shape=packed.shape, block=packed.block)
    return _stated(matrix, np.float32)


def as_source(matrix: Expression, transposed: bool, type: TensorType) -> Value:
    """Return a packed matrix in the shape and dtype of the weights that it stands for."""
    weights = _stated(matrix.T if transposed else matrix, np.float32)
    if type.shape is not None and weights.shape != type.shape:
        weights = _stated(weights.reshape(cast(Shape, type.shape)), np.float32)
    return value_of(_as(weights, np.dtype(type.dtype)))


def packed_product(x: Expression, matrix: Expression, bias: Expression | None, rounds: bool) -> Expression:
    """Return `x @ matrix.T + bias`. If it `rounds`, then `x` is first rounded to 8 bits."""
    x = _stated(round_to_int8(x), np.float32) if rounds else x
    result, dtypes = apply("linear", x, matrix, bias), [each.dtype for each in (x, bias) if each is not None]
    return result if any(each is None for each in dtypes) else _stated(result, np.result_type("f4", *dtypes))


def on_packed(
    node: Node, inputs: Sequence[Value], dtype: np.dtype, matrix: Expression, rounds: bool
) -> Value:
    """Return the result of a product or a look-up with `matrix` for its weights, which were of `dtype`."""
    first, second, *bias = (Expression([value]) for value in inputs)
    if node.op == "take":
        result = _stated(apply("take", matrix, second, axis=0), np.float32)
    else:
        result = packed_product(first, matrix, bias[0] if bias else None, rounds)
    known = [value.dtype for value in inputs[: 1 if node.op == "take" else 3] if value.dtype is not None]
    wanted = np.result_type(dtype, *known)
    value = value_of(result if result.dtype is None and wanted == np.float32 else _as(result, wanted))
    assert value.node is not None
    value.node.name, value.node.origin = node.name, node.origin
    return value
