"""Numbers that follow from the inputs' sizes, and stand in for ints and floats while a graph is lowered.

Arithmetic gives more of them. A comparison is answered from the present values, and leaves a guard. Any other
use, such as `range(size)`, `hash` or `str`, gets the plain number and pins it: the guard is that it stays so.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from .polynomial import Terms

Function = Callable[..., Any]


class Algebra(Protocol):
    """What a number needs of its `Regime`."""

    is_open: bool
    has_values: bool
    atoms: list["Atom"]

    def apply(self, function: Function, first: Any, second: Any) -> Any: ...
    def atom(self, function: Function, args: tuple[Any, ...], low: int = ..., high: int = ...) -> Any: ...
    def real(self, function: Function, args: tuple[Any, ...]) -> Any: ...
    def bounds(self, size: Any) -> tuple[int, int]: ...
    def resolved(self, number: Any) -> Any: ...
    def pin(self, number: Any) -> Any: ...
    def spell(self, number: Any, spec: str) -> str: ...


class Atom(NamedTuple):
    """An unknown of the polynomials: `function(*args)`. With no function, it is input number `args[0]`."""

    function: Function | None
    args: tuple[Any, ...]
    value: int
    name: str = ""


def _operator(function: Function, reflected: bool = False) -> Function:
    """Make an operator that remembers its answers, since each layer of a model asks the same again."""
    tag = object()

    def method(self: "Symbolic", other: Any) -> Any:
        kind = type(other)
        if kind is int:
            key: object = tag, other
        elif kind is Size or kind is Real:
            key = tag, other.token
        elif kind is float:
            key = tag, other, float
        elif kind is bool or issubclass(kind, np.integer):
            return method(self, int(other))
        elif issubclass(kind, np.floating | complex):
            return _pinning(function, reflected)(self, other)
        else:
            return NotImplemented
        result = self.answers.get(key)
        if result is None:
            result = self.regime.apply(function, *((other, self) if reflected else (self, other)))
            if self.regime.is_open:
                self.answers[key] = result
        return result

    return method


def _pinning(function: Function, reflected: bool = False) -> Function:
    def method(self: "Symbolic", *others: Any) -> Any:
        number = self.regime.pin(self)
        return function(*others, number) if reflected else function(number, *others)

    return method


def _both(make: Callable[[Function, bool], Function], function: Function) -> tuple[Function, Function]:
    return make(function, False), make(function, True)


class Symbolic:
    """A Size or a Real. `value` is what it is for the sizes being lowered, and reading it leaves no guard."""

    __slots__ = ("answers", "regime", "token", "value")
    is_symbolic = True

    def __init__(self, regime: Algebra, value: Any) -> None:
        self.regime, self.value = regime, value
        self.token = object()  # stands for it in keys, since hashing pins
        self.answers: dict[object, Any] = {}

    __add__, __radd__ = _both(_operator, operator.add)
    __sub__, __rsub__ = _both(_operator, operator.sub)
    __mul__, __rmul__ = _both(_operator, operator.mul)
    __truediv__, __rtruediv__ = _both(_operator, operator.truediv)
    __floordiv__, __rfloordiv__ = _both(_operator, operator.floordiv)
    __mod__, __rmod__ = _both(_operator, operator.mod)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)

    __pow__, __rpow__ = _both(_pinning, pow)
    __hash__, __int__, __float__ = _pinning(hash), _pinning(int), _pinning(float)
    __round__ = _pinning(round)

    def __format__(self, spec: str = "") -> str:
        return self.regime.spell(self, spec)

    __repr__ = __format__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return self != 0

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.regime.pin(self), dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self.value), (self.regime.pin(self),)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.regime.pin(self), name)


class Size(Symbolic):
    """An integer: a polynomial in the regime's atoms. Equal polynomials are one object."""

    __slots__ = ("terms",)

    # A subclass of int would let C code read the value unguarded. This only makes `isinstance` agree.
    __class__ = int  # type: ignore[assignment]

    def __init__(self, regime: Algebra, value: int, terms: Terms) -> None:
        Symbolic.__init__(self, regime, value)
        self.terms = terms

    __index__, __invert__ = _pinning(int), _pinning(operator.invert)
    __and__, __rand__ = _both(_pinning, operator.and_)
    __or__, __ror__ = _both(_pinning, operator.or_)
    __xor__, __rxor__ = _both(_pinning, operator.xor)
    __lshift__, __rlshift__ = _both(_pinning, operator.lshift)
    __rshift__, __rrshift__ = _both(_pinning, operator.rshift)
    __ceil__ = __floor__ = __trunc__ = Symbolic.__pos__


class Real(Symbolic):
    """A float, such as a cost: `function(*args)`, which is never simplified, so that it rounds as written."""

    __slots__ = ("args", "function")
    __class__ = float  # type: ignore[assignment]

    def __init__(self, regime: Algebra, value: float, function: Function, args: tuple[Any, ...]) -> None:
        Symbolic.__init__(self, regime, value)
        self.function, self.args = function, args
