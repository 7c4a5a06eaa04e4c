"""Elementwise ops on NDArrays, each in the cheapest way that nobody can tell from a task of its own.

Scalars and small arrays go straight to NumPy if nothing is pending on them. Large ones are deferred.
"""

import contextvars
import functools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import BUSY, MemoryVar, Recovery, at_once, in_task, release, submit
from treadle.graph import Op, Tensor, get, scalar_dtypes
from treadle.lowering import expression
from treadle.ops import functions

from ..recent import Recent
from .deferred import MOST_STEPS, Result, Stored, Term, name_of, variables_of
from .eager import EXACT_UFUNCS, KEPT, check_fit, lower_op, quiet
from .formulas import lower_formula
from .sharing import is_all_of, overlaps_elsewhere
from .storage import Storage

DEFERRED = 2**13  # elements from which recording an op costs less than running it
_REFUSED = TypeError, ValueError, OverflowError, IndexError  # the general path raises these in its own words
_MODERATE = 65504.0  # a number that every float dtype holds
_IDENTITY = get(functions.astype.__name__)
_variable = operator.attrgetter("_variable")

# One serves all threads, as NumPy's scalars keep the GIL. Entering it twice would raise RuntimeError.
_for_numbers: contextvars.Context = quiet.copy()

# By an op and its operands' layouts: its result, and the dtype that each Python number takes
_Typing = tuple[Result | None, Sequence[np.dtype]]
_typings: Recent[_Typing] = Recent(KEPT)


def _typing(op: Op, attrs: tuple[Any, ...], layouts: Sequence[Any]) -> _Typing:
    """Return an op's result for operands that are Python's int or float, or (dtype, shape, strides)."""
    if (found := _typings.get(key := (op, attrs, *layouts))) is None:
        try:
            dtypes = scalar_dtypes(op, [x(1) if isinstance(x, type) else x[0] for x in layouts])
            given = [(t, (), ()) if isinstance(x, type) else x for x, t in zip(layouts, dtypes, strict=True)]
            # Only their layouts are read, and they stand for no more memory than one element.
            arrays = [np.lib.stride_tricks.as_strided(np.empty(1, x[0]), *x[1:]) for x in given]
            ((shape, dtype, strides),) = lower_op(op, dict(attrs), arrays).results
            has_kernel = expression(op, [x.dtype for x in arrays], dict(attrs)) is not None
            found = Result(dtype, shape, strides, math.prod(shape)) if has_kernel else None, dtypes
        except _REFUSED:
            found = None, ()
        _typings.put(key, found)
    return found


def _layouts(operands: Sequence[Any]) -> list[Any] | None:
    layouts: list[Any] = []
    for x in operands:
        if (kind := type(x)) is float or kind is int:
            layouts.append(kind)
            continue
        if isinstance(x, Storage):
            if (term := x._term) is not None:
                layouts.append(term.result[:3])
                continue
            x = x._described
        elif not isinstance(x, np.generic):
            return None
        layouts.append((x.dtype, x.shape, x.strides))
    return layouts


def _recorded(operands: Sequence[Any], dtypes: Sequence[np.dtype], size: int) -> list[Term | Stored] | None:
    """Return operands as a term holds them, or None if a number needs the general path's care."""
    recorded: list[Term | Stored] = []
    room = MOST_STEPS - 1
    for x, dtype in zip(operands, dtypes, strict=True):
        if not isinstance(x, Storage):
            if isinstance(x, np.generic):
                dtype = x.dtype
            elif not -_MODERATE <= x <= _MODERATE and (dtype.kind == "f" and dtype.itemsize < 8):
                return None
            try:
                recorded.append(Stored(np.array(x, dtype), None))
            except OverflowError:
                return None
            continue
        term = x._term
        # A term that is broadcast, or that is costly and has another use, is worth storing.
        if term and term.result.size == size and term.steps <= (min(room, 2) if term.is_fused else room):
            recorded.append(term)
            room -= term.steps
            continue
        memory = x._data
        recorded.append(Stored(memory, x._var, weakref.ref(x) if memory.base is None else None))
    return recorded


def applied(kind: type[Storage], op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """Return the result of an elementwise op, or None to leave it to the general path."""
    if (layouts := _layouts(operands)) is None:
        return None
    result, dtypes = _typing(op, pairs := tuple(attrs.items()), layouts)
    if result is None:
        return None
    if result.size < DEFERRED:
        return _in_numpy(kind, ufunc, operands, result) if (ufunc := EXACT_UFUNCS.get(op.name)) else None
    if (recorded := _recorded(operands, dtypes, result.size)) is None:
        return None
    array = kind._of_memory(None, None)
    array._term = term = Term(engines.get(), op, pairs, recorded, result)
    # Nothing would tell of a write to shared memory, and an op inside a task belongs to that task.
    if in_task() or any(type(x) is Stored and x.var is not None and x.var.shared for x in recorded):
        array._settle()
    else:
        term.put_off(array)
    return array


def _contents(operands: Sequence[Any]) -> tuple[list[Any], Iterator[MemoryVar]]:
    """Return operands as NumPy takes them, and the variables that they have when the engine looks."""
    contents, arrays = [], []
    for x in operands:
        if not isinstance(x, Storage):
            contents.append(x)
        else:
            contents.append(x._data if (number := x._number) is None else number)
            arrays.append(x)
    return contents, filter(None, map(_variable, arrays))


def _in_numpy(kind: type[Storage], ufunc: np.ufunc, operands: Sequence[Any], result: Result) -> Any:
    contents, reads = _contents(operands)
    contents += [result.empty()] if len(result.shape) > 1 else []
    try:
        memory = at_once(quiet.copy().run, (ufunc, *contents), reads, None)
    except _REFUSED:
        return None
    return (
        None if memory is BUSY else kind._of_memory(memory, None) if result.shape else kind._of_number(memory)
    )


def written(goal: Storage, op: Op, operands: Sequence[Any]) -> bool:
    """Do or push `goal[...] = op(*operands)`, where the op may be `copy`. Return False to leave it."""
    data, is_copy = goal._data, op.name == "copy"
    if (layouts := _layouts(operands)) is None:
        return False
    attrs = (("dtype", data.dtype.name),) if is_copy else ()
    result, dtypes = _typing(op := _IDENTITY if is_copy else op, attrs, layouts)
    if result is None:
        return False
    if result.shape != data.shape or result.dtype != data.dtype:
        try:
            check_fit(result, data, "same_kind")
        except _REFUSED:
            return False
    if data.size < DEFERRED:
        contents, reads = _contents(operands)
        call = (
            (np.copyto, data, *contents, "unsafe")
            if is_copy
            else (EXACT_UFUNCS.get(op.name), *contents, data)
        )
        try:
            return call[0] is not None and at_once(quiet.copy().run, call, reads, goal._var) is not BUSY
        except _REFUSED:
            return False
    if not any(isinstance(x, Storage) and x._term is not None for x in operands):
        return False
    recorded = _recorded(operands, dtypes, data.size)
    return recorded is not None and _store(goal, Term(engines.get(), op, attrs, recorded, result))


def _store(goal: Storage, term: Term) -> bool:
    """Push a formula that ends in a write to `goal`, unless that overlaps what the formula reads."""
    data, var = goal._data, goal._var
    terms = [x for x in term.operands if type(x) is Term]
    for each in terms:
        each.is_spared = not any(
            x.var is var and np.may_share_memory(x.memory, data) for x in each.flattened()[1]
        )
    try:
        release((var,))
        steps, leaves = term.flattened()
        if any(leaf.var is var and overlaps_elsewhere(leaf.memory, data) for leaf in leaves):
            return False
        work, is_brief = lower_formula(term.engine, steps, [leaf.memory for leaf in leaves], data)
        reads, own = variables_of(leaves), (var,)
        replaced = own if var not in reads and is_all_of(data) else ()
        reads = tuple(each for each in reads if each is not var)
        submit(term.engine, work, reads, own, name_of(steps), replaced, Recovery(own), is_brief)
        return True
    finally:
        for each in terms:
            each.is_spared = False


def _binary(name: str, function: Callable[[Any, Any], Any], method: str) -> Callable[..., Any]:
    """Make an operator that tries the quick ways before the one that all tensors have."""
    op, general, is_reflected = get(name), getattr(Tensor, method), method.startswith("__r")
    run, new = _for_numbers.run, object.__new__

    def apply(self: Storage, other: Any) -> Any:
        kind = type(other)
        if kind is type(self):
            second = other._number
        elif kind is float or kind is int or isinstance(other, np.floating | np.integer):
            second = other
        else:
            return general(self, other)
        if (first := self._number) is not None and second is not None:
            try:
                number = run(function, second, first) if is_reflected else run(function, first, second)
            except (*_REFUSED, RuntimeError):
                return general(self, other)
            array = new(type(self))  # as `_of_number`, without the call
            array._memory = array._variable = array._term = None
            array._number, array._is_scalar = number, True
            return array
        result = applied(type(self), op, (other, self) if is_reflected else (self, other), {})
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
