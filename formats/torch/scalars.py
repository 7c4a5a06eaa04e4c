"""Arithmetic on sizes and other symbolic numbers, which a graph has as calls of Python's own functions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from treadle.graph import Expression
from treadle.ops import functions as f

from .table import Call, enter, translates
from .values import Int, Scalar, cast, is_fixed, product, reshaped, size_of, sizes_of

_OPERATORS = "add sub mul truediv floordiv mod neg pos abs lt le gt ge and_ or_ lshift rshift"


def _either(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> None:
    """Enter a function of numbers, which is itself called where all are fixed."""
    enter(plain, lambda *numbers: plain(*numbers) if is_fixed(*numbers) else symbolic(*numbers))


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if type(exponent) is int and 0 < exponent <= 4:  # a product of sizes stays a polynomial
        return functools.reduce(operator.mul, [base] * exponent)
    return f.power(cast(base, np.float64), exponent)


def _rounded(function: Callable[[Expression], Expression]) -> Callable[[Expression], Expression]:
    return lambda x: cast(function(x), np.int64) if x.dtype.kind == "f" else x


for _name in _OPERATORS.split():
    enter(getattr(operator, _name), getattr(operator, _name))
_either(operator.eq, f.equal)
_either(operator.ne, f.not_equal)
_either(operator.pow, _power)
_either(math.pow, _power)
_either(operator.not_, f.logical_not)
_either(torch.sym_not, f.logical_not)
_either(torch.sym_max, f.maximum)
_either(torch.sym_min, f.minimum)
_either(torch.sym_ite, f.where)
_either(torch.sym_float, lambda x: cast(x, np.float64))
_either(torch.sym_int, _rounded(f.trunc))
_either(torch._sym_sqrt, lambda x: f.sqrt(cast(x, np.float64)))
_either(math.trunc, _rounded(f.trunc))
_either(math.floor, _rounded(f.floor))
_either(math.ceil, _rounded(f.ceil))
_either(round, _rounded(f.rint))
translates("sym_size.int")(size_of)


def _total(*terms: Int | Sequence[Int]) -> Int:
    flat: list[Any] = [
        term for item in terms for term in (item if isinstance(item, list | tuple) else [item])
    ]
    return functools.reduce(operator.add, flat)


enter(torch.sym_sum, _total)


@translates("sym_numel")
def _count(x: Expression) -> Int:
    return product(sizes_of(x))


@translates("_local_scalar_dense item")
def _item(x: Expression, *, call: Call) -> Expression:
    return cast(reshaped(x, ()), call.dtype)


@translates("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def _assumption(*arguments: object) -> None:
    """These record what torch assumed while it traced, and have no result."""
