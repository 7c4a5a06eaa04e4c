"""The operators and methods that symbols, arrays and views share."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from .op import Op
from .registry import apply, get, registry

Plain = np.ndarray | np.generic | float | Sequence[Any]  # an operand that is not a tensor
Axes = int | Sequence[int] | None

_SCIPYS = ("cbrt", "erf", "exp2", "expm1", "log1p")  # ufuncs of scipy.special that are ops, on floats
_NUMPYS_OWN = np.ndarray.__array_ufunc__


def op_of_ufunc(ufunc: Any, operands: Sequence[Any]) -> str | None:
    """Return the op that computes just what this ufunc does. Its name proves nothing: anyone can make one."""
    name = ufunc.__name__
    if name in _SCIPYS and ufunc is getattr(sys.modules.get("scipy.special"), name, None):
        dtype = getattr(operands[0], "dtype", None)
        return name if dtype is None or dtype in (np.float32, np.float64) else None
    is_op = name in registry and (registry[name].reference is ufunc or ufunc is np.matmul)
    return name if is_op and ufunc is getattr(np, name, None) else None


def has_own_ufuncs(operand: Any) -> bool:
    """Return whether an operand is another library's array that overrides or refuses NumPy's ufuncs."""
    handler = getattr(type(operand), "__array_ufunc__", _NUMPYS_OWN)
    return handler is not _NUMPYS_OWN and not isinstance(operand, Tensor)


def _forward(op: str, compute: Callable[[Any, Any], Any] | None = None) -> Callable[[Any, Any], Any]:
    """Make an operator that gives the other operand its say, as NumPy's do."""
    compute = compute or partial(apply, op)

    def operator(self: Any, other: Any) -> Any:
        if type(other) in (int, float) or isinstance(other, Tensor):
            return compute(self, other)
        if has_own_ufuncs(other):
            return NotImplemented if other.__array_ufunc__ is None else getattr(np, op)(self, other)
        is_sparse = hasattr(other, "__array_priority__") and not hasattr(other, "__array__")
        if is_sparse or isinstance(other, np.matrix):  # whose operators mean something else
            return NotImplemented
        return compute(self, other)

    return operator


def _operator(op: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _forward(op), lambda self, other: apply(op, other, self)


def _comparison(op: str) -> Any:
    compare = _forward(op)
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


def _method(op: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # NumPy's functions call these methods with `out=None` and `dtype=None`.
        given = {
            key: value for key, value in kwargs.items() if value is not None or key not in ("out", "dtype")
        }
        return _call(op, self, *args, **given)

    method.__name__, method.__doc__ = op, f"As the function `{op}`."
    return method


def _call(op: str, *args: Any, **kwargs: Any) -> Any:
    """Call a built-in op's public function."""
    return get(op).function(*args, **kwargs)  # type: ignore[misc]


def _raised(x: Any, exponent: Any) -> Any:
    """Return `x ** exponent`, by cheaper ops where the exponent is the Python number 2 or 0.5."""
    of_floats = type(exponent) is float and x.dtype is not None and x.dtype.kind == "f"
    if (of_floats or type(exponent) is int) and exponent == 2:
        return apply("square", x)
    return apply("sqrt", x) if of_floats and exponent == 0.5 else apply("power", x, exponent)


def _packed(items: tuple[Any, ...]) -> Any:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return items[0] if len(items) == 1 else items


class Tensor:
    """Something that ops apply to. A subclass says how, in `_apply`."""

    __slots__ = ()
    _precedence = 0  # among mixed operands, the highest decides how the op is applied
    shape: Any
    dtype: Any

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        raise NotImplementedError

    def _constant(self, data: Any) -> Any:
        """Return a tensor of this kind that holds a NumPy array."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        op = op_of_ufunc(ufunc, inputs) if method == "__call__" and not kwargs else None
        return NotImplemented if op is None else apply(op, *inputs)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._known_shape())

    @property
    def size(self) -> int:
        """The number of elements."""
        if None in self._known_shape():
            raise TypeError(f"the size is not known yet: the shape so far is {self.shape}")
        return math.prod(self.shape)

    def _known_shape(self) -> Any:
        if self.shape is None:
            raise TypeError("the shape is not known yet: declare the variables' shapes, or use infer_shape")
        return self.shape

    @property
    def T(self) -> Self:
        """The tensor with its axes reversed."""
        return _call("transpose", self)

    @property
    def mT(self) -> Self:
        """The tensor with its last two axes exchanged."""
        return _call("swapaxes", self, -1, -2)

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift")
    __pow__, __rpow__ = _forward("power", _raised), _operator("power")[1]
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __hash__ = object.__hash__
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("absolute"), _method("invert")

    clip, copy, cumprod, dot = _method("clip"), _method("copy"), _method("cumprod"), _method("dot")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    take, repeat = _method("take"), _method("repeat")
    sum, prod, mean, cumsum = _method("sum"), _method("prod"), _method("mean"), _method("cumsum")
    min, max, argmin, argmax = _method("min"), _method("max"), _method("argmin"), _method("argmax")
    any, all, var, std = _method("any"), _method("all"), _method("var"), _method("std")

    def __getitem__(self, index: Any) -> Self:
        return _call("getitem", self, index)

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return other // self, other % self

    def astype(self, dtype: Any, *, copy: bool = True, name: str | None = None) -> Self:
        """Convert to `dtype`. Without `copy`, a tensor that has it already is returned itself."""
        if not copy and self.dtype is not None and self.dtype == dtype:
            return self
        return _call("astype", self, dtype, name=name)

    def reshape(self, *shape: Any) -> Self:
        """Give the tensor a new shape. One size may be -1."""
        return _call("reshape", self, _packed(shape))

    def transpose(self, *axes: Any) -> Self:
        """Reorder the axes; by default, reverse them."""
        return _call("transpose", self, _packed(axes) if axes else None)

    def ravel(self) -> Self:
        """Return the elements in one dimension."""
        return self.reshape(-1)

    def flatten(self) -> Self:
        """Return a copy of the elements in one dimension."""
        return self.copy().reshape(-1)


T = TypeVar("T", bound=Tensor)  # an op gives the kind of tensor that it is given


def constant_like(like: T, data: np.ndarray) -> T:
    """Return a tensor of the same kind as `like` that holds `data`."""
    return like._constant(data)


def apply_like(like: T, op: str, name: str | None = None, /, **attrs: Any) -> T:
    """Apply an op that has no operands, giving a tensor of the same kind as `like`."""
    return like._apply(get(op), (), attrs, name)
