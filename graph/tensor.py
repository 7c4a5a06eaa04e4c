"""The operators and methods that symbols, arrays and views share."""

import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, Self, TypeVar, Union, cast

import numpy as np
from numpy.typing import DTypeLike

from .op import Op
from .registry import apply, get, registry

Plain = np.ndarray | np.generic | float | Sequence[Any]  # an operand that is not a tensor
Operand = Union["Tensor", Plain]
T = TypeVar("T", bound="Tensor")  # an op gives the kind of tensor that it is given
Axes = int | Sequence[int] | None

_SCIPYS = ("cbrt", "erf", "exp2", "expm1", "log1p")  # ufuncs of scipy.special that are ops, on floats
_NUMPYS_OWN = np.ndarray.__array_ufunc__
_op_methods: list[Any] = []


def op_of_ufunc(ufunc: np.ufunc, operands: Sequence[object]) -> str | None:
    """Return the op that computes just what this ufunc does. Its name proves nothing: anyone can make one."""
    name = ufunc.__name__
    if name in _SCIPYS and ufunc is getattr(sys.modules.get("scipy.special"), name, None):
        dtype = getattr(operands[0], "dtype", None)
        return name if dtype is None or dtype in (np.float32, np.float64) else None
    is_op = name in registry and (registry[name].reference is ufunc or ufunc is np.matmul)
    return name if is_op and ufunc is getattr(np, name, None) else None


def has_own_ufuncs(operand: object) -> bool:
    """Return whether an operand is another library's array that overrides or refuses NumPy's ufuncs."""
    handler = getattr(type(operand), "__array_ufunc__", _NUMPYS_OWN)
    return handler is not _NUMPYS_OWN and not isinstance(operand, Tensor)


def _forward(op: str, compute: Callable[[Any, Any], Any] | None = None) -> Callable[[T, Operand], T]:
    """Make an operator. As NumPy's do, it defers to another library's array on its right."""
    compute = compute or partial(apply, op)

    def operator(self: "Tensor", other: Any) -> Any:
        if type(other) in (int, float) or isinstance(other, Tensor):
            return compute(self, other)
        if has_own_ufuncs(other):
            return NotImplemented if other.__array_ufunc__ is None else getattr(np, op)(self, other)
        is_sparse = hasattr(other, "__array_priority__") and not hasattr(other, "__array__")
        if is_sparse or isinstance(other, np.matrix):  # whose operators mean something else
            return NotImplemented
        return compute(self, other)

    return operator


def _reflected(op: str) -> Callable[[T, Operand], T]:
    return lambda self, other: apply(op, other, self)


def _equality(op: str) -> Callable[[T, object], T]:
    compare: Callable[..., Any] = _forward(op)
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


class _Method(Protocol):
    """To a type checker, a method that returns its own kind of tensor."""

    def __get__(self, tensor: T, kind: type | None = None) -> Callable[..., T]: ...


def _method(op: str) -> _Method:
    def method(self: T, /, *args: object, **kwargs: object) -> T:
        # NumPy's functions call these methods with `out=None` and `dtype=None`.
        given = {
            key: value for key, value in kwargs.items() if value is not None or key not in ("out", "dtype")
        }
        return call(op, self, *args, **given)

    method.__name__ = method.__qualname__ = op
    _op_methods.append(method)
    return cast(_Method, method)


def describe_methods() -> None:
    """Give each method that is an op the signature and docstring of its function, once that is defined."""
    for method in _op_methods:
        function: Any = get(method.__name__).function
        # Without annotations, since `help` would spell out each alias, such as DTypeLike, over many lines.
        first, *others = (
            p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
        )
        method.__signature__ = inspect.Signature([first.replace(name="self"), *others])
        method.__doc__ = function.__doc__


def call(op: str, /, *args: object, **kwargs: object) -> Any:
    """Apply a built-in op through its public function, which fills in the defaults."""
    return get(op).function(*args, **kwargs)  # type: ignore[misc]


def _raised(x: T, exponent: Operand) -> T:
    """Return `x ** exponent`, by cheaper ops for the Python numbers that NumPy has them for."""
    kind = None if x.dtype is None else x.dtype.kind
    of_floats = type(exponent) is float and kind in ("f", "c")
    if kind == "c" and type(exponent) is int and exponent == -1:
        return apply("reciprocal", x)
    if (of_floats or type(exponent) is int) and exponent == 2:
        return apply("square", x)
    return apply("sqrt", x) if of_floats and exponent == 0.5 else apply("power", x, exponent)


def _packed(items: tuple[object, ...]) -> object:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    return items[0] if len(items) == 1 else items


class Tensor:
    """Something that ops apply to: a symbol, an array, or a view during lowering.

    A subclass says what applying an op means, by overriding `_apply`, `_constant` and `_precedence`. One
    whose elements can be overwritten also has `_receive`. Only this package calls them; their underscores
    keep them out of the public classes' completions.
    """

    __slots__ = ()
    _precedence = 0  # among mixed operands, the highest decides how the op is applied
    shape: Any
    dtype: Any
    _receive: Callable[..., None]  # stores an op's result in this tensor, for `out=`

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        raise NotImplementedError

    def _reduced(self, op: str, axis: object, keepdims: object) -> Any:
        """A subclass may have a quicker way than `_apply` for `reduced_at_once`."""
        return NotImplemented

    def _constant(self, data: np.ndarray) -> Any:
        """Return a tensor of this kind that holds a NumPy array."""
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Operand, **kwargs: object) -> Any:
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
        return call("transpose", self)

    @property
    def mT(self) -> Self:
        """The tensor with its last two axes exchanged."""
        return call("swapaxes", self, -1, -2)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _forward("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _forward("right_shift"), _reflected("right_shift")
    __pow__, __rpow__ = _forward("power", _raised), _reflected("power")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("absolute"), _method("invert")

    clip, copy, cumprod, dot = _method("clip"), _method("copy"), _method("cumprod"), _method("dot")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    take, repeat = _method("take"), _method("repeat")
    sum, prod, mean, cumsum = _method("sum"), _method("prod"), _method("mean"), _method("cumsum")
    min, max, argmin, argmax = _method("min"), _method("max"), _method("argmin"), _method("argmax")
    any, all, var, std = _method("any"), _method("all"), _method("var"), _method("std")

    def __getitem__(self, index: object) -> Self:
        return call("getitem", self, index)

    def __divmod__(self, other: Operand) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return other // self, other % self

    def astype(self, dtype: DTypeLike | None, *, copy: bool = True, name: str | None = None) -> Self:
        """Convert to `dtype`. Without `copy`, a tensor that has it already is returned itself."""
        if not copy and self.dtype is not None and self.dtype == dtype:
            return self
        return call("astype", self, dtype, name=name)

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Give the tensor a new shape. One size may be -1."""
        return call("reshape", self, _packed(shape))

    def transpose(self, *axes: Axes) -> Self:
        """Reorder the axes; by default, reverse them."""
        return call("transpose", self, _packed(axes) if axes else None)

    def ravel(self) -> Self:
        """Return the elements in one dimension."""
        return self.reshape(-1)

    def flatten(self) -> Self:
        """Return a copy of the elements in one dimension."""
        return self.copy().reshape(-1)


def constant_like(like: T, data: np.ndarray) -> T:
    """Return a tensor of the same kind as `like` that holds `data`."""
    return like._constant(data)


def apply_like(like: T, op: str, name: str | None = None, /, **attrs: object) -> T:
    """Apply an op that has no operands, giving a tensor of the same kind as `like`."""
    return like._apply(get(op), (), attrs, name)


def reduced_at_once(x: object, op: str, axis: object, keepdims: object) -> Any:
    """Return a reduction whose other attributes are the defaults by a quick way, or else NotImplemented."""
    return x._reduced(op, axis, keepdims) if isinstance(x, Tensor) else NotImplemented
