"""MXNet's arithmetic: unary, scalar, elementwise and broadcasting operators, reductions and products.

A result has its first operand's dtype, so comparisons give 0 or 1 and indices are floats.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

from treadle.graph import Expression, apply
from treadle.graph.tensor import call
from treadle.ops import functions as f

from ..expressions import Unary, cast, constant, scalar_of, typed, widened
from ..loaded import ModelFileError
from .table import Axis, DType, Ints, Results, deferred, operator, size_of

Binary = Callable[[Expression, Expression], Expression]


def _round(x: Expression) -> Expression:
    """Halves go away from zero."""
    whole = f.trunc(x)
    return f.where(abs(x - whole) >= 0.5, whole + f.sign(x), whole)


def _rint(x: Expression) -> Expression:
    """Halves go down."""
    return f.where(x - f.floor(x) <= f.ceil(x) - x, f.floor(x), f.ceil(x))


_SAME_NAME = (
    "abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh erf exp expm1 floor log log10 log1p "
    "log2 logical_not negative reciprocal relu sigmoid sign sin sinh sqrt square tan tanh trunc"
)
_UNARY: dict[str, Unary] = {
    **{name: getattr(f, name) for name in _SAME_NAME.split()},
    "fix": f.trunc,
    "round": _round,
    "_contrib_round_ste": lambda x: apply("mx_straight_through", x, _round(x)),
    "rint": _rint,
    "_contrib_sign_ste": lambda x: apply("mx_straight_through", x, f.sign(x)),
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "rcbrt": lambda x: 1 / f.cbrt(x),
    "degrees": lambda x: x * (180 / math.pi),
    "radians": lambda x: x * (math.pi / 180),
    "softsign": lambda x: x / (1 + abs(x)),
    "_copy identity _CrossDeviceCopy": lambda x: x[...],  # a view, so that the result has its own name
    "BlockGrad stop_gradient": f.stop_gradient,
    "Flatten flatten": f.flatten,
    "zeros_like": lambda x: typed(f.zeros_like(x), x.dtype),
    "ones_like": lambda x: typed(f.ones_like(x), x.dtype),
    "_contrib_div_sqrt_dim": lambda x: x / cast(f.sqrt(size_of(x, -1)), x.dtype),
}


def _unary(function: Unary) -> Unary:
    return lambda x: cast(function(x), x.dtype)


for _names, _function in _UNARY.items():
    operator(_names)(_unary(_function))


def _divide(a: Expression, b: Expression) -> Expression:
    """Integers divide towards zero."""
    return a / b if a.dtype.kind == "f" else (a - f.fmod(a, b)) // b


def _mod(a: Expression, b: Expression) -> Expression:
    return f.where(b == 0, 0, a % b)


def _power(a: Expression, b: Expression) -> Expression:
    if a.dtype.kind != "f":
        return f.power(cast(a, "float64"), b)
    return f.square(a) if scalar_of(b) == 2 else f.power(a, b)


_SAME_WORD = "equal greater greater_equal hypot logical_and logical_or logical_xor not_equal"
# MXNet's word for the operation: its function, and its names beyond those that follow from the word.
_BINARY: dict[str, tuple[Binary, str]] = {
    "plus": (f.add, "_add _grad_add elemwise_add broadcast_add"),
    "minus": (f.subtract, "_sub elemwise_sub broadcast_sub"),
    "mul": (f.multiply, "elemwise_mul"),
    "div": (_divide, "elemwise_div"),
    "mod": (_mod, ""),
    "power": (_power, ""),
    "maximum": (functools.partial(apply, "mx_maximum"), ""),
    "minimum": (functools.partial(apply, "mx_minimum"), ""),
    "lesser": (f.less, ""),
    "lesser_equal": (f.less_equal, ""),
    **{word: (getattr(f, word), "") for word in _SAME_WORD.split()},
}


def _define_binary(word: str, function: Binary, aliases: str) -> None:
    joined = word.title().replace("_", "")

    @operator(f"_{word} _{word.title()} broadcast_{word} {aliases}")
    def both(a: Expression, b: Expression) -> Expression:
        return cast(function(a, b), a.dtype)

    @operator(f"_{word}_scalar _{joined}Scalar", unused="is_int")
    def scalar_second(x: Expression, *, scalar: float = 1.0) -> Expression:
        return cast(function(x, constant(scalar, x.dtype)), x.dtype)

    def scalar_first(x: Expression, *, scalar: float = 1.0) -> Expression:
        return cast(function(constant(scalar, x.dtype), x), x.dtype)

    if word in ("minus", "div", "mod", "power"):
        operator(f"_r{word}_scalar _R{joined}Scalar", unused="is_int")(scalar_first)


for _word, _entry in _BINARY.items():
    _define_binary(_word, *_entry)


@operator("add_n ElementWiseSum", unused="num_args")
def add_n(first: Expression, *others: Expression) -> Expression:
    return functools.reduce(f.add, others, first) if others else first[...]


@operator("clip")
def clip(x: Expression, *, a_min: float, a_max: float) -> Expression:
    return cast(f.clip(x, a_min, a_max), x.dtype)


@operator("hard_sigmoid")
def hard_sigmoid(x: Expression, *, alpha: float = 0.2, beta: float = 0.5) -> Expression:
    return apply("mx_open_clip", x * alpha + beta, 0, 1)


@operator("smooth_l1", unused="is_int")
def smooth_l1(x: Expression, *, scalar: float = 1.0) -> Expression:
    square = scalar * scalar
    if square == 0:
        raise ModelFileError(f"expected a scalar whose square is not 0, got {scalar}")
    return f.where(abs(x) > 1 / square, abs(x) - 0.5 / square, x * x * (0.5 * square))


@operator("Cast cast")
def cast_to(x: Expression, *, dtype: DType) -> Expression:
    return x.astype(dtype)


@operator("amp_cast")
def amp_cast(x: Expression, *, dtype: DType) -> Expression:
    return x.astype(dtype if x.dtype.kind == "f" else x.dtype)


@operator("amp_multicast", unused="num_outputs", output="output{}")
def amp_multicast(*inputs: Expression, cast_narrow: bool = False) -> list[Expression]:
    floats = [x.dtype for x in inputs if x.dtype.kind == "f"]
    dtype = (min if cast_narrow else max)(floats, default=None)
    return [x.astype(dtype if x.dtype.kind == "f" else x.dtype) for x in inputs]


def _vector(x: Expression, keepdims: bool = False) -> Expression:
    return x if keepdims else deferred("mx_at_least_1d", x)


def _reduce(op: str, x: Expression, axis: Ints | None, keepdims: bool, exclude: bool = False) -> Expression:
    wide = x if x.dtype.kind == "f" else cast(x, "float64" if op == "mean" else "int64")
    if exclude and axis:
        y = deferred("mx_reduce_others", wide, op=op, kept=axis, keepdims=keepdims)
    else:
        y = getattr(wide, op)(axis=axis or None, keepdims=keepdims)
    y = apply("mx_ties", y, winners="all") if op in ("max", "min") else y
    return _vector(cast(y, x.dtype), keepdims)


def _define_reduction(names: str, op: str, for_nan: int | None = None) -> None:
    @operator(names)
    def reduction(
        x: Expression, *, axis: Ints | None = None, keepdims: bool = False, exclude: bool = False
    ) -> Expression:
        return _reduce(op, x if for_nan is None else f.where(f.isnan(x), for_nan, x), axis, keepdims, exclude)


for _op in ("sum", "max", "min"):
    _define_reduction(f"{_op} {_op}_axis", _op)
_define_reduction("mean", "mean")
_define_reduction("prod", "prod")
_define_reduction("nansum", "sum", 0)
_define_reduction("nanprod", "prod", 1)


@operator("norm")
def norm(
    x: Expression,
    *,
    ord: Literal["1", "2"] = "2",
    axis: Ints | None = None,
    out_dtype: DType | None = None,
    keepdims: bool = False,
) -> Expression:
    wide = widened(x)
    y = _reduce("sum", abs(wide) if ord == "1" else wide * wide, axis, keepdims)
    return cast(y if ord == "1" else f.sqrt(y), out_dtype or x.dtype)


@operator("moments")
def moments(x: Expression, *, axes: Ints | None = None, keepdims: bool = False) -> list[Expression]:
    return [_reduce(op, x, axes, keepdims) for op in ("mean", "var")]


@operator("cumsum _np_cumsum")
def cumsum(x: Expression, *, axis: Axis | None = None, dtype: DType | None = None) -> Expression:
    return f.cumsum(x, axis, dtype or x.dtype)


def _position(op: str, x: Expression, *, axis: Axis | None = None, keepdims: bool = False) -> Expression:
    return _vector(cast(call(op, x, axis, keepdims), x.dtype), keepdims)


operator("argmax")(functools.partial(_position, "argmax"))
operator("argmin")(functools.partial(_position, "argmin"))
operator("argmax_channel")(lambda x: _position("argmax", x, axis=1))


@operator("topk")
def topk(
    x: Expression,
    *,
    axis: Axis | None = -1,
    k: int = 1,
    ret_typ: Literal["indices", "value", "both", "mask"] = "indices",
    is_ascend: bool = False,
    dtype: DType = "float32",
) -> Results:
    source, along = (x.ravel(), 0) if axis is None else (x, axis)
    count = k if k > 0 and ret_typ != "mask" else size_of(source, along)
    values, indices = call("topk", source, count, along, largest=not is_ascend)
    values, indices = typed(values, x.dtype), typed(indices, "int64")
    if ret_typ == "mask":
        _, ranks = call("topk", indices, count, along, largest=False)
        return deferred("mx_reshape_like", cast(typed(ranks, "int64") < (k if k > 0 else count), x.dtype), x)
    # With "value", the indices are a hidden second result, which shows in the name of the first.
    return cast(indices, dtype) if ret_typ == "indices" else [values, cast(indices, dtype)]


@operator("sort")
def sort(x: Expression, *, axis: Axis | None = -1, is_ascend: bool = True) -> Results:
    return topk(x, axis=axis, k=0, ret_typ="value", is_ascend=is_ascend)


@operator("argsort")
def argsort(
    x: Expression, *, axis: Axis | None = -1, is_ascend: bool = True, dtype: DType = "float32"
) -> Results:
    return topk(x, axis=axis, k=0, is_ascend=is_ascend, dtype=dtype)


@operator("dot", unused="forward_stype")
def dot(a: Expression, b: Expression, *, transpose_a: bool = False, transpose_b: bool = False) -> Expression:
    a, b = f.moveaxis(a, 0, -1) if transpose_a else a, f.moveaxis(b, -1, 0) if transpose_b else b
    return _vector(deferred("mx_dot", a, b))


@operator("batch_dot", unused="forward_stype")
def batch_dot(
    a: Expression, b: Expression, *, transpose_a: bool = False, transpose_b: bool = False
) -> Expression:
    return (a.swapaxes(-1, -2) if transpose_a else a) @ (b.swapaxes(-1, -2) if transpose_b else b)


@operator("_linalg_gemm2 linalg_gemm2")
def gemm2(
    a: Expression,
    b: Expression,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: Literal["-2"] = "-2",
) -> Expression:
    product = batch_dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    return product if alpha == 1 else product * alpha
