"""Python's arithmetic on the numbers of a kernel's loops.

Integers are computed in 64 bits, signed if either is, and divide towards minus infinity. A divisor of 0 gives
0. Floats are promoted as NumPy's arrays are, and a Python float is a float64. Python computes constants.
"""

import ast
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .record import Array
from .simd import Vec, builders, constant, intrinsic, where

_BOOL, _SIGNED, _UNSIGNED, _DOUBLE = (np.dtype(name) for name in ("bool", "int64", "uint64", "float64"))
_WITHOUT_OVERFLOW = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_BITWISE, _SHIFTS = (operator.and_, operator.or_, operator.xor), (operator.lshift, operator.rshift)
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, **_COMPARISONS,
}  # fmt: skip


def is_constant(value: object) -> bool:
    """Whether Python can compute with a value now. NumPy's scalars keep their dtypes, as traced ones do."""
    return not isinstance(value, Vec | np.generic)


def dtype_of(number: Any) -> np.dtype:
    """Return the dtype of a scalar, traced or not. Raise TypeError for anything else."""
    if isinstance(number, np.generic) or (isinstance(number, Vec) and not number.lanes):
        return number.dtype
    if isinstance(number, int):
        return _BOOL if isinstance(number, bool) else _SIGNED if number < 2**63 else _UNSIGNED
    if isinstance(number, float):
        return _DOUBLE
    raise TypeError(f"expected a number, got {type(number).__name__}; vectors belong in a traced function")


def scalar(number: Any, dtype: np.dtype | None = None) -> Vec:
    """Return a number as a traced scalar, of its own dtype unless another is given."""
    own = dtype_of(number)
    return (number if isinstance(number, Vec) else constant(number, own)).astype(dtype or own)


def truth(value: Any) -> Vec | bool:
    """Return `bool(value)`."""
    return bool(value) if is_constant(value) else scalar(value, _BOOL)


def _computed_in(*dtypes: np.dtype) -> np.dtype:
    if any(dtype.kind == "f" for dtype in dtypes):
        return np.result_type(*dtypes)
    return _UNSIGNED if all(dtype.kind == "u" for dtype in dtypes) else _SIGNED


def _divmod(first: Any, second: Any) -> tuple[Any, Any]:
    if is_constant(first) and is_constant(second):
        return divmod(first, second)
    if (dtype := _computed_in(dtype_of(first), dtype_of(second))) != _SIGNED:
        raise TypeError(f"expected signed integers for //, % and divmod, got {dtype}")
    a, b = scalar(first, dtype), scalar(second, dtype)
    if type(second) is int and second > 0 and second.bit_count() == 1:
        return a >> (second.bit_length() - 1), a & (second - 1)
    traps = (b + 1).astype(_UNSIGNED) <= 1  # the processor would, for 0 and perhaps for -1
    safe = where(traps, 1, b)
    quotient, rest = a // safe, a % safe
    rounded_up = (rest != 0) & ((rest ^ b) < 0)
    return where(traps, a * b, quotient - rounded_up), where(rounded_up, rest + b, rest)


def binary(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """Apply one of `OPERATORS`."""
    if is_constant(first) and is_constant(second):
        return function(first, second)
    if function is operator.floordiv or function is operator.mod:
        return _divmod(first, second)[function is operator.mod]
    dtypes = dtype_of(first), dtype_of(second)
    dtype = _computed_in(*dtypes[: 1 if function in _SHIFTS else 2])
    if function is operator.truediv and dtype.kind != "f":
        dtype = _DOUBLE
    elif function in _BITWISE and dtypes == (_BOOL, _BOOL):
        dtype = _BOOL
    elif function in _COMPARISONS.values() and dtype == _SIGNED and _UNSIGNED in dtypes:
        bits = [scalar(number, _UNSIGNED) for number in (first, second)]
        is_plain = scalar(first if dtypes[1] == _UNSIGNED else second, _SIGNED) >= 0
        return where(is_plain, function(*bits), function(*[int(each == _UNSIGNED) for each in dtypes]))
    a, b = scalar(first, dtype), scalar(second, dtype)
    if dtype == _SIGNED and (name := _WITHOUT_OVERFLOW.get(function)):  # which lets LLVM simplify loops
        return a.like(getattr(builders[-1], name)(a.value, b.value, flags=["nsw"]))
    return function(a, b)


def unary(kind: type[ast.unaryop], value: Any) -> Any:
    """Apply `not`, `-` or `~`."""
    if kind is ast.Not:
        return not value if is_constant(value) else ~scalar(value, _BOOL)
    function: Any = {ast.USub: operator.neg, ast.Invert: operator.invert}[kind]
    return function(value if is_constant(value) else scalar(value, _computed_in(dtype_of(value))))


def _extreme(beats: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return `min` or `max`, which give the first number unless the second beats it."""

    def extreme(first: Any, second: Any) -> Any:
        if is_constant(first) and is_constant(second):
            return second if beats(second, first) else first
        dtype = np.result_type(dtype_of(first), dtype_of(second))
        a, b = scalar(first, dtype), scalar(second, dtype)
        return where(beats(b, a), b, a)

    return extreme


def _rounding(name: str) -> Callable[[Any], Vec]:
    return lambda number: intrinsic(name, scalar(number))


def _conversion(kind: type) -> Callable[[Any], Vec]:
    return lambda number: scalar(number, np.dtype(kind))


BUILT_INS: dict[object, Callable[..., Any]] = {
    min: _extreme(operator.lt),
    max: _extreme(operator.gt),
    abs: abs,
    divmod: _divmod,
    len: lambda items: items.length if isinstance(items, Array) else len(items),
    enumerate: lambda items: tuple(enumerate(items)),
    **{getattr(np, name): _rounding(name) for name in ("floor", "ceil", "rint")},
    **{kind: _conversion(kind) for kind in (np.int32, np.int64, np.uint64, np.float32, np.float64)},
}
