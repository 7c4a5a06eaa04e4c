"""Elementwise ops on NDArrays, each in the cheapest way that nobody can tell from a task of its own.

Scalars and small arrays go straight to NumPy if nothing is pending on them. Large ones are deferred.
"""

import contextvars
import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import (
    BUSY,
    MemoryVar,
    at_once,
    in_task,
    submit,
)
from treadle.graph import Op, Shape, Tensor, get
from treadle.ops import functions

from .assignment import assign
from .deferred import MOST_STEPS, Stored, Term
from .eager import EXACT_UFUNCS, SMALL, quiet, quietly
from .results import REFUSED, Attributes, Typing, broadcast, is_in_order, strides_like, typing_of
from .storage import Storage

DEFERRED = SMALL  # elements from which recording an op costs less than running it
_MODERATE = 65504.0  # a number that every float dtype holds
_SERIAL_BLAS = 2**13  # multiplications that OpenBLAS gives to one thread, so that its bits never vary
_DOUBLE = np.dtype("float64")
_CONVERT = get(functions.astype.__name__)
_variable = operator.attrgetter("_variable")

# One serves all threads, as NumPy's scalars keep the GIL. Entering it twice would raise RuntimeError.
_for_numbers: contextvars.Context = quiet.copy()

# An op's typing, its result's shape and strides (None for C order), and what stands for each operand: a NumPy
# array, a number or a term. Last come the NDArrays among the operands.
_Survey = tuple[Typing, Shape, Shape | None, list[Any], list[Storage]]


def _survey(op: Op, attrs: Attributes, operands: Sequence[Any]) -> _Survey | None:
    """Return what an op comes to, or None if it needs the general path, if only for an error's words."""
    kinds: list[Any] = []
    contents, arrays, is_plain = [], [], True
    shape: Shape = ()
    try:
        for x in operands:
            if (kind := type(x)) is float or kind is int:
                kinds.append(kind)
            elif isinstance(x, Storage):
                arrays.append(x)
                x = x._described if x._memory is None else x._memory
                kinds.append(x.dtype)
                if own := x.shape:
                    shape = own if own == shape or not shape else broadcast(shape, own)
                    if len(own) > 1 and (strides := x.strides) and not is_in_order(strides):
                        is_plain = False
            elif isinstance(x, np.generic):
                kinds.append(x.dtype)
            else:
                return None
            contents.append(x)
        typing = typing_of(op, attrs, *kinds)
    except REFUSED:
        return None
    if typing is None or 0 in shape:
        return None
    if is_plain:
        return typing, shape, None, contents, arrays
    layouts = [(x.shape, x.strides or (1,) * len(x.shape)) for x in contents if getattr(x, "shape", ())]
    return typing, shape, strides_like(shape, typing.dtype.itemsize, *layouts), contents, arrays


def _recorded(survey: _Survey, operands: Sequence[Any]) -> tuple[Term, bool] | None:
    """Return an op as a term, and whether that reads shared memory; or None if a number needs more care."""
    typing, shape, strides, contents, _ = survey
    recorded: list[Term | Stored] = []
    steps, is_shared = 1, False
    for x, content, dtype in zip(operands, contents, typing.operands, strict=True):
        if (kind := type(content)) is Term:
            # A term that is broadcast, or that is costly and has another use, is worth storing.
            room = MOST_STEPS - steps
            if content.shape == shape and content.steps <= (min(room, 2) if content.is_fused else room):
                recorded.append(content)
                steps += content.steps
                content.is_fused = True
                continue
            content = x._data
        elif kind is not np.ndarray:
            if dtype.itemsize < 8 and dtype.kind == "f" and not -_MODERATE <= float(content) <= _MODERATE:
                return None
            if x is content or x._variable is None:
                try:
                    recorded.append((np.array(content, dtype), None, None))
                except OverflowError:
                    return None
                continue
            content = x._data
        var = x._variable or x._var
        is_shared |= var.shared
        recorded.append((content, var, weakref.ref(x) if content.base is None else None))
    return Term(engines.get(), typing, recorded, steps, shape, strides), is_shared


def applied(kind: type[Storage], op: Op, operands: Sequence[Any], attrs: Attributes = ()) -> Any:
    """Return the result of an elementwise op, or None to leave it to the general path."""
    if (survey := _survey(op, attrs, operands)) is None:
        return None
    typing, shape, strides, contents, arrays = survey
    if (size := math.prod(shape)) >= DEFERRED:
        if (found := _recorded(survey, operands)) is None:
            return None
        array = kind._of_memory(None, None)
        array._term = found[0]
        # Nothing would tell of a write to shared memory, and an op inside a task belongs to that task.
        if found[1] or in_task():
            array._settle()
        else:
            found[0].put_off(array, size)
        return array
    if typing.ufunc is None:
        return None
    out = () if strides is None else (np.ndarray(shape, typing.dtype, None, 0, strides),)
    try:
        memory = at_once(quiet.copy().run, (typing.ufunc, *contents, *out), map(_variable, arrays), None)
        if memory is not BUSY:
            return kind._of_memory(memory, None) if shape else kind._of_number(memory)
        pairs = zip(contents, typing.operands, strict=True)
        contents = [quietly(np.array, x, dtype) if type(x) in (int, float) else x for x, dtype in pairs]
    except REFUSED:
        return None
    return _pushed(kind, typing.ufunc, contents, arrays, out[0] if out else np.empty(shape, typing.dtype))


def _pushed(
    kind: type[Storage], ufunc: np.ufunc, contents: Sequence[Any], arrays: Sequence[Storage], out: np.ndarray
) -> Storage:
    """Push the call of NumPy that could not be made at once."""
    array, reads = kind._of_memory(out, MemoryVar(out.nbytes)), tuple({x._var: None for x in arrays})
    work, array._is_scalar = functools.partial(quietly, ufunc, *contents, out), not out.shape
    submit(engines.get(), work, reads, (array._var,), ufunc.__name__, (), None, True)
    return array


def multiplied(kind: type[Storage], operands: Sequence[Any]) -> Any:
    """Return NumPy's product of small float64 vectors or matrices, and None for other operands."""
    a, b = operands
    if type(a) is not kind or type(b) is not kind:
        return None
    x, y = a._data, b._data
    if not (0 < x.ndim <= 2 and 0 < y.ndim <= 2 and x.dtype == y.dtype == _DOUBLE):
        return None
    if x.shape[-1] != len(y) or max(len(y), 1) * math.prod(x.shape[:-1] + y.shape[1:]) > _SERIAL_BLAS:
        return None
    memory = at_once(quiet.copy().run, (np.matmul, x, y), map(_variable, operands), None)
    if memory is BUSY:
        return _pushed(kind, np.matmul, (x, y), operands, np.empty(x.shape[:-1] + y.shape[1:]))
    return kind._of_memory(memory, None) if memory.shape else kind._of_number(memory)


def written(goal: Storage, op: Op, operands: Sequence[Any], is_unnamed: bool = False) -> bool:
    """Do or push `goal[...] = op(*operands)`, where the op may be `copy`. Return False to leave it.

    `is_unnamed` says that nothing else seems to refer to the operand of a copy.
    """
    data, is_copy = goal._data, op.name == "copy"
    attrs = (("dtype", data.dtype, ""),) if is_copy else ()
    if (survey := _survey(_CONVERT if is_copy else op, attrs, operands)) is None:
        return False
    typing, shape, _, contents, arrays = survey
    try:
        if shape != data.shape and broadcast(shape, data.shape) != data.shape:
            return False
        if typing.dtype != data.dtype and not np.can_cast(typing.dtype, data.dtype, "same_kind"):
            return False
        if 0 < data.size < DEFERRED:
            call = (np.copyto, data, *contents, "unsafe") if is_copy else (typing.ufunc, *contents, data)
            reads = map(_variable, arrays)
            return call[0] is not None and at_once(quiet.copy().run, call, reads, goal._var) is not BUSY
    except REFUSED:
        return False
    if not data.size or Term not in map(type, contents):
        return False
    is_unnamed = is_unnamed and not contents[0].is_fused and contents[0].dtype == data.dtype
    found = _recorded((typing, data.shape, None, contents, arrays), operands)
    return found is not None and assign(data, goal._var, found[0], is_unnamed)


def _binary(name: str, function: Callable[[Any, Any], Any], method: str) -> Callable[..., Any]:
    """Make an operator that tries the quick ways before the one that all tensors have."""
    op, general, is_reflected = get(name), getattr(Tensor, method), method.startswith("__r")
    run, new, ufunc = _for_numbers.run, object.__new__, EXACT_UFUNCS[name]

    def apply(self: Storage, other: Any) -> Any:
        kind = type(other)
        if kind is type(self):
            second = other._number
            y = other._memory if second is None else second
            reads: tuple[Storage, ...] = self, other
        elif kind is float or kind is int or isinstance(other, np.floating | np.integer):
            y = second = other
            reads = (self,)
        else:
            return general(self, other)
        if (first := self._number) is not None and second is not None:
            try:
                number = run(function, second, first) if is_reflected else run(function, first, second)
            except (*REFUSED, RuntimeError):
                return general(self, other)
            array = new(type(self))  # as `_of_number`, without the call
            array._memory = array._variable = array._term = None
            array._number, array._is_scalar = number, True
            return array
        # As `applied`, at half the cost: a small array of floats, with a number or one of its own layout.
        if (x := self._memory) is not None and 0 < x.size < DEFERRED and x.dtype.kind == "f" and x.ndim:
            is_alike = type(y) is np.ndarray and y.shape == x.shape and y.dtype is x.dtype
            is_plain = type(y) is float or type(y) is x.dtype.type or is_alike
            if is_plain and (
                x.ndim == 1 or (is_in_order(x.strides) and (not is_alike or is_in_order(y.strides)))
            ):
                call = (ufunc, y, x) if is_reflected else (ufunc, x, y)
                if (memory := at_once(quiet.copy().run, call, map(_variable, reads), None)) is not BUSY:
                    return self._of_memory(memory, None)
        result = applied(type(self), op, (other, self) if is_reflected else (self, other))
        return general(self, other) if result is None else result

    return functools.wraps(general)(apply)


class Arithmetic(Storage):
    """The operators for which NumPy and the kernels round alike."""

    __slots__ = ()
    __add__, __radd__ = (_binary("add", operator.add, name) for name in ("__add__", "__radd__"))
    __sub__, __rsub__ = (_binary("subtract", operator.sub, name) for name in ("__sub__", "__rsub__"))
    __mul__, __rmul__ = (_binary("multiply", operator.mul, name) for name in ("__mul__", "__rmul__"))
    __truediv__ = _binary("divide", operator.truediv, "__truediv__")
    __rtruediv__ = _binary("divide", operator.truediv, "__rtruediv__")
    __lt__, __le__ = _binary("less", operator.lt, "__lt__"), _binary("less_equal", operator.le, "__le__")
    __gt__, __ge__ = (
        _binary("greater", operator.gt, "__gt__"),
        _binary("greater_equal", operator.ge, "__ge__"),
    )
    __eq__, __ne__ = _binary("equal", operator.eq, "__eq__"), _binary("not_equal", operator.ne, "__ne__")
    __hash__ = object.__hash__
