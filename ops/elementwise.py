"""Elementwise ops. Each is a NumPy reference and a scalar expression over `kernels/dsl/math.py`."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from treadle.graph import Op, add_op, apply, as_dtype, get, into, shown_as
from treadle.graph.checks import broadcast
from treadle.graph.registry import F
from treadle.lowering import Formula

__all__ = [
    "absolute",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "astype",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "clip",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_divide",
    "fmod",
    "greater",
    "greater_equal",
    "hypot",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "left_shift",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "positive",
    "power",
    "reciprocal",
    "remainder",
    "right_shift",
    "rint",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]  # fmt: skip

_BOOL = np.dtype(bool)


def lower_elementwise(op_name: str, lowering: Any, first: Any, *later: Any, **attrs: Any) -> Any:
    """The `lower` rule of an op with a scalar expression."""
    op, type = get(op_name), lowering.types[0]
    views = [first, *(op.arrange(lowering, first.ndim, *later, **attrs) if op.arrange else later)]
    formula = Formula(views)
    number = formula.add(op, range(len(views)), attrs, type.dtype)
    if number is None:
        return None
    result = lowering.output(order=lowering.natural_order(type.shape, views))
    formula.run(lowering, [(number, result)])
    return result


def elementwise(
    reference: Callable[..., Any],
    scalar: str | Mapping[str, str] | Callable[..., str | None],
    operands: Callable[..., Any],
    dtype: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Define the decorated function's op. `scalar` may map dtype kinds, such as "iu", to expressions."""

    def choose(computed: np.dtype, **attrs: Any) -> str | None:
        if isinstance(scalar, Mapping):
            return next((text for kinds, text in scalar.items() if computed.kind in kinds), None)
        return scalar if isinstance(scalar, str) else scalar(computed, **attrs)

    def decorate(function: F) -> F:
        record = Op(
            function.__name__,
            shape=lambda *shapes, **attrs: broadcast(*shapes),
            dtype=dtype or (lambda *dtypes, **attrs: operands(*dtypes)[-1]),
            reference=reference,
            lower=functools.partial(lower_elementwise, function.__name__),
            operands=operands,
            scalar=choose,
            function=function,
        )
        add_op(record)
        return function

    return decorate


def _unary(x: Any, /, out: Any = None, *, name: str | None = None) -> Any:
    """As NumPy's ufunc of this name, elementwise."""


def _binary(x1: Any, x2: Any, /, out: Any = None, *, name: str | None = None) -> Any:
    """As NumPy's ufunc of this name, elementwise, with its broadcasting and type promotion."""


def _ufunc(look: F, ufunc: np.ufunc, scalar: str | Mapping[str, str]) -> F:
    """Define the op of a NumPy ufunc, with that ufunc's own rules of promotion."""
    op = ufunc.__name__

    @functools.cache
    def loop(*kinds: Any) -> tuple[np.dtype, ...]:
        try:
            return ufunc.resolve_dtypes((*kinds, None))
        except TypeError:
            names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
            accepted = (
                "integer or bool" if "ff->f" not in ufunc.types and "f->f" not in ufunc.types else "numeric"
            )
            raise TypeError(f"expected {accepted} operands, got {names}") from None

    def operands(*given: Any) -> tuple[np.dtype, ...]:
        if not any(isinstance(x, np.dtype) for x in given):
            given = tuple(np.dtype(type(x)) for x in given)
        kinds: Any = [x if isinstance(x, np.dtype) else type(x) for x in given]
        *dtypes, result = loop(*kinds)
        for number, dtype in zip(given, dtypes, strict=True):
            fits = type(number) is not int or dtype.kind not in "iu" or _within(number, dtype)
            if not fits and result == _BOOL:  # a comparison with a number out of range still has an answer
                return (np.dtype(np.int64 if abs(number) < 2**63 and dtype != np.uint64 else np.float64),) * 2
        return tuple(dtypes)

    def unary(x: Any, /, out: Any = None, *, name: str | None = None) -> Any:
        return into(out, apply(op, x, name=name))

    def binary(x1: Any, x2: Any, /, out: Any = None, *, name: str | None = None) -> Any:
        return into(out, apply(op, x1, x2, name=name))

    function = shown_as(look, op, unary if ufunc.nin == 1 else binary)
    return elementwise(ufunc, scalar, operands, lambda *dtypes: loop(*dtypes)[-1])(function)


def _within(number: int, dtype: np.dtype) -> bool:
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _library(look: F, ufunc: np.ufunc, function: str) -> F:
    return _ufunc(look, ufunc, {"f": f"libm({function!r}, {'a' if ufunc.nin == 1 else 'a, b'})"})


add = _ufunc(_binary, np.add, {"b": "a | b", "iuf": "a + b"})
subtract = _ufunc(_binary, np.subtract, "a - b")
multiply = _ufunc(_binary, np.multiply, {"b": "a & b", "iuf": "a * b"})
divide = _ufunc(_binary, np.divide, "a / b")
floor_divide = _ufunc(_binary, np.floor_divide, "floor_divide(a, b)")
remainder = _ufunc(_binary, np.remainder, "remainder(a, b)")
fmod = _ufunc(_binary, np.fmod, "fmod(a, b)")
power = _library(_binary, np.power, "pow")
maximum = _ufunc(_binary, np.maximum, "maximum(a, b)")
minimum = _ufunc(_binary, np.minimum, "minimum(a, b)")
arctan2 = _library(_binary, np.arctan2, "atan2")
hypot = _library(_binary, np.hypot, "hypot")
copysign = _ufunc(_binary, np.copysign, "copysign(a, b)")
logaddexp = _ufunc(
    _binary,
    np.logaddexp,
    "where(a == b, a + 0.6931471805599453, maximum(a, b) + libm('log1p', exp(-abs(a - b))))",
)

equal = _ufunc(_binary, np.equal, "a == b")
not_equal = _ufunc(_binary, np.not_equal, "a != b")
less = _ufunc(_binary, np.less, "a < b")
less_equal = _ufunc(_binary, np.less_equal, "a <= b")
greater = _ufunc(_binary, np.greater, "a > b")
greater_equal = _ufunc(_binary, np.greater_equal, "a >= b")
logical_and = _ufunc(_binary, np.logical_and, "(a != 0) & (b != 0)")
logical_or = _ufunc(_binary, np.logical_or, "(a != 0) | (b != 0)")
logical_xor = _ufunc(_binary, np.logical_xor, "(a != 0) ^ (b != 0)")
logical_not = _ufunc(_unary, np.logical_not, "a == 0")
bitwise_and = _ufunc(_binary, np.bitwise_and, "a & b")
bitwise_or = _ufunc(_binary, np.bitwise_or, "a | b")
bitwise_xor = _ufunc(_binary, np.bitwise_xor, "a ^ b")
invert = _ufunc(_unary, np.invert, "~a")
left_shift = _ufunc(_binary, np.left_shift, "shift_left(a, b)")
right_shift = _ufunc(_binary, np.right_shift, "shift_right(a, b)")
isnan = _ufunc(_unary, np.isnan, "a != a")
isinf = _ufunc(_unary, np.isinf, {"f": "abs(a) == inf", "biu": "a != a"})
isfinite = _ufunc(_unary, np.isfinite, {"f": "abs(a) < inf", "biu": "a == a"})

negative = _ufunc(_unary, np.negative, "-a")
positive = _ufunc(_unary, np.positive, "a")
absolute = _ufunc(_unary, np.absolute, "abs(a)")
sign = _ufunc(_unary, np.sign, "sign(a)")
square = _ufunc(_unary, np.square, "a * a")
reciprocal = _ufunc(_unary, np.reciprocal, {"f": "1 / a"})
sqrt = _ufunc(_unary, np.sqrt, "sqrt(a)")
cbrt = _library(_unary, np.cbrt, "cbrt")
floor = _ufunc(_unary, np.floor, {"f": "floor(a)", "biu": "a"})
ceil = _ufunc(_unary, np.ceil, {"f": "ceil(a)", "biu": "a"})
trunc = _ufunc(_unary, np.trunc, {"f": "trunc(a)", "biu": "a"})
rint = _ufunc(_unary, np.rint, "rint(a)")
exp = _ufunc(_unary, np.exp, "exp(a)")
exp2 = _library(_unary, np.exp2, "exp2")
expm1 = _library(_unary, np.expm1, "expm1")
log = _ufunc(_unary, np.log, "log(a)")
log2 = _library(_unary, np.log2, "log2")
log10 = _library(_unary, np.log10, "log10")
log1p = _library(_unary, np.log1p, "log1p")
sin = _ufunc(_unary, np.sin, "sin(a)")
cos = _ufunc(_unary, np.cos, "cos(a)")
tan = _library(_unary, np.tan, "tan")
arcsin = _library(_unary, np.arcsin, "asin")
arccos = _library(_unary, np.arccos, "acos")
arctan = _library(_unary, np.arctan, "atan")
sinh = _library(_unary, np.sinh, "sinh")
cosh = _library(_unary, np.cosh, "cosh")
tanh = _ufunc(_unary, np.tanh, "tanh(a)")
arcsinh = _library(_unary, np.arcsinh, "asinh")
arccosh = _library(_unary, np.arccosh, "acosh")
arctanh = _library(_unary, np.arctanh, "atanh")


def _common(*given: Any) -> list[np.dtype]:
    return [np.result_type(*given)] * len(given)


def _floats(*given: Any) -> list[np.dtype]:
    """Integers become the float type that NumPy's `exp` gives them."""
    return [np.result_type(np.result_type(*given), np.float16)] * len(given)


def _in_float64(formula: Callable[..., Any]) -> Callable[..., Any]:
    def reference(*arrays: Any, **attrs: Any) -> Any:
        result = formula(*[np.asarray(array, np.float64) for array in arrays], **attrs)
        return np.asarray(result, _floats(*arrays)[0])

    return reference


_erf = np.vectorize(math.erf, otypes=[np.float64])


@elementwise(np.where, "where(a, b, c)", lambda condition, *choices: [_BOOL, *_common(*choices)])
def where(condition: Any, x: Any, y: Any, /, *, name: str | None = None) -> Any:
    """Choose from `x` where `condition` holds and from `y` elsewhere."""
    return apply("where", condition, x, y, name=name)


@elementwise(lambda x, low, high: np.minimum(np.maximum(x, low), high), "minimum(maximum(a, b), c)", _common)
def clip(x: Any, min: Any = None, max: Any = None, *, name: str | None = None) -> Any:
    """Limit `x` to the interval from `min` to `max`. Either may be None."""
    if isinstance(dtype := getattr(x, "dtype", None), np.dtype) and dtype.kind in "iu":
        # As in NumPy, a Python integer that no element can pass is no limit, even if the dtype lacks it.
        min = None if type(min) is int and min < np.iinfo(dtype).min else min
        max = None if type(max) is int and max > np.iinfo(dtype).max else max
    if max is None:
        return positive(x, name=name) if min is None else maximum(x, min, name=name)
    return minimum(x, max, name=name) if min is None else apply("clip", x, min, max, name=name)


@elementwise(
    lambda x, dtype: np.asarray(x).astype(dtype), "a", lambda x: [np.result_type(x)], lambda x, dtype: dtype
)
def astype(x: Any, dtype: Any, *, name: str | None = None) -> Any:
    """Convert to `dtype`."""
    return apply("astype", x, dtype=as_dtype(dtype).name, name=name)


@elementwise(_in_float64(_erf), "erf(a)", _floats)
def erf(x: Any, *, name: str | None = None) -> Any:
    """Return the error function of `x`."""
    return apply("erf", x, name=name)
