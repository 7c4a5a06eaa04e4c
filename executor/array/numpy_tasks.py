"""Running any function of NumPy's as an engine task, on the arrays' own memory and in its turn."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import BUSY, MemoryVar, Vars, are_idle, at_once, call, share
from treadle.graph import Shape

from .checks import is_supported, snapshot
from .eager import quietly
from .memory.access import push
from .memory.ordered import BRIEF_ELEMENTS, Ordered
from .memory.recycling import recycler
from .memory.sharing import outermost, variable_of
from .numpy_results import hollow, shape_rule, tiny

Args = Sequence[Any]
Keywords = Mapping[str, Any]
Function = Callable[..., Any]

_INLINE = 2**21  # elements for which the caller runs NumPy itself, since a worker would copy the result
_AT_ONCE = 2**15  # and those for which it is not worth a task
_ATOMS = frozenset([bool, int, float, complex, str, type(None), type])
_IMMUTABLE = (np.generic, np.dtype, range)


def replaced(item: Any, replace: Callable[[Any], object]) -> Any:
    """Return nested arguments with `replace(x)` for each `x` among them but Python's numbers and strings."""
    kind = type(item)
    if kind in _ATOMS:
        return item
    if kind is tuple or kind is list:
        is_flat = _ATOMS.issuperset(map(type, item))
        return kind(item if is_flat else [replaced(each, replace) for each in item])
    if kind is dict:
        return {key: replaced(each, replace) for key, each in item.items()}
    if kind is slice:
        return slice(*replaced((item.start, item.stop, item.step), replace))
    return replace(item)


class NumPyCall:
    """One call of a function of NumPy's, whose array results become arrays of `kind`.

    Attributes:
        arrays: The NDArrays among the arguments, at any depth of lists and tuples.
        others: The other arguments that their owner could change, such as NumPy's arrays.
    """

    def __init__(self, kind: type[Ordered], function: Function, args: Args, kwargs: Keywords) -> None:
        self._kind, self._function, self._given = kind, function, (tuple(args), dict(kwargs))
        self.arrays: list[Ordered] = []
        self.others: list[Any] = []
        self._args, self._kwargs = replaced(self._given, self._note)
        self._new: dict[int, MemoryVar] = {}  # by the id of a new block, which several results may view

    def _note(self, x: object) -> object:
        if isinstance(x, Ordered):
            self.arrays.append(x)
            return x._data
        if not isinstance(x, _IMMUTABLE):
            self.others.append(x)
        return x

    def run(self, goals: Args = (), wraps_scalars: bool = True, name: str | None = None) -> Any:
        """Return the result of a function that writes to `goals`. Wait only if its type is not known.

        Without `wraps_scalars`, a result that NumPy gives as a scalar is waited for and stays NumPy's.
        """
        if not self.arrays:
            return self._adopted(self._function(*self._args, **self._kwargs), goals, False)
        if not goals and (result := self._at_once()) is not BUSY:
            return result
        name = name or _name_of(self._function)
        if (expected := self._expected(goals)) and (expected[0] or wraps_scalars):
            return self._push(name, goals, *expected)
        result, error = call(engines.get(), lambda: self._attempt(goals), *self._variables(goals), name)
        if error is not None:
            raise error
        return self._adopted(result, goals, wraps_scalars)

    def without_values(self, views: bool) -> Any:
        """Return the result of a function that reads only layouts. With `views`, None if it made a copy."""
        if views and any(x._is_scalar for x in self.arrays):
            return None
        result = self._function(*self._args, **self._kwargs)
        parts = result if isinstance(result, tuple | list) else [result]
        if views and not all(type(x) is np.ndarray and self._owner(x) is not None for x in parts):
            return None
        return self._adopted(result, (), False)

    def _at_once(self) -> Any:
        """Return what `_push` would, but without a copy, if the operands are ready and not too large."""
        if self.others or shape_rule(self._function) is None or self._may_drop_imaginary_parts():
            return BUSY
        sizes = [0 if x._is_scalar else x._data.size for x in self.arrays]
        if not 0 < min(sizes) <= max(sizes) <= _INLINE:
            return BUSY
        work = functools.partial(self._function, *self._args, **self._kwargs)
        try:
            if max(sizes) <= _AT_ONCE:
                result = at_once(quietly, (work,), (x._variable for x in self.arrays), None)
            elif are_idle([x._block for x in self.arrays]):
                attempt = functools.partial(_or_none, work)
                result = call(engines.get(), attempt, *self._variables(()), _name_of(self._function))
            else:
                return BUSY
        except Exception:  # for the call that waits to raise
            return BUSY
        if type(result) is not np.ndarray or not (
            result.ndim and result.flags.owndata and is_supported(result)
        ):
            return BUSY
        if any(result is x._data for x in self.arrays):
            return BUSY
        if (wanted := self._new_like(result.shape, result.dtype)).strides != result.strides:
            np.copyto(wanted, result)
            result = wanted
        return self._kind._of_memory(result, None)

    def _variables(self, goals: Args) -> tuple[Vars, Vars]:
        writes = {x._var: None for x in goals if isinstance(x, Ordered)}
        return tuple({x._var: None for x in self.arrays if x._var not in writes}), tuple(writes)

    def _attempt(self, goals: Args) -> tuple[Any, Exception | None]:
        def value(x: object) -> object:
            if not isinstance(x, Ordered):
                return x
            return x._data[()] if x._is_scalar and not any(x is goal for goal in goals) else x._data

        args, kwargs = self._args, self._kwargs
        if any(x._is_scalar for x in self.arrays):
            args, kwargs = replaced(self._given, value)
        try:
            return self._function(*args, **kwargs), None
        except Exception as error:  # as in NumPy, a mistake leaves the arrays usable
            return None, error

    def _expected(self, goals: Args) -> tuple[Shape, Any] | None:
        """Return the results' shape and what the function gives for tiny operands, or None if in doubt."""
        if (rule := shape_rule(self._function)) is None or not all(x.size for x in self.arrays):
            return None
        if not all(type(x) is np.ndarray and is_supported(x) for x in self.others):
            return None
        if goals and not (isinstance(self._function, np.ufunc) and all(map(_is_writable, goals))):
            return None
        if self._may_drop_imaginary_parts():
            return None
        try:
            shape = self._on(rule, hollow)
            sample = quietly(self._on, self._function, tiny)
        except Exception:
            return None  # NumPy will raise in its own words, or knows better
        parts = sample if type(sample) is tuple else (sample,)
        return (shape, sample) if all(is_supported(x) and x.ndim == len(shape) for x in parts) else None

    def _may_drop_imaginary_parts(self) -> bool:
        """NumPy warns of that, and the warning belongs to the caller's thread."""
        if self._kwargs.get("dtype") is None and self._kwargs.get("casting") is None:
            return False
        return any(x.dtype.kind == "c" for x in (*self.arrays, *self.others))

    def _on(self, function: Function, change: Callable[[np.ndarray], np.ndarray]) -> Any:
        given = self._args, self._kwargs
        args, kwargs = replaced(given, lambda x: change(x) if type(x) is np.ndarray else x)
        return function(*args, **kwargs)

    def _push(self, name: str, goals: Args, shape: Shape, sample: Any) -> Any:
        function, reads = self._function, [x._access for x in self.arrays]
        args, kwargs = self._args, self._kwargs
        if self.others:
            copies = {id(x): snapshot(x) for x in self.others}
            args, kwargs = replaced((args, kwargs), lambda x: copies.get(id(x), x))
            reads.append((MemoryVar(sum(x.nbytes for x in self.others)), np.empty(0)))
        parts = sample if type(sample) is tuple else (sample,)
        results = goals or [self._unfilled(shape, x) for x in parts]
        memory = tuple(x._data for x in results)

        def work() -> None:
            if isinstance(function, np.ufunc):
                function(*args, **{**kwargs, "out": memory})
            else:
                np.copyto(memory[0], function(*args, **kwargs))

        is_brief, own = (
            max(x.size for x in (*results, *self.arrays)) <= BRIEF_ELEMENTS,
            [x._access for x in results],
        )
        quiet_work = functools.partial(quietly, work)
        if not goals:
            push(quiet_work, name, reads, own, is_brief)
        elif len(goals) > 1 or "where" in kwargs:  # what a mask spares keeps its contents
            push(quiet_work, name, reads, [], is_brief, updates=own)
        else:
            del reads[next(i for i, x in enumerate(self.arrays) if x is goals[0])]
            push(quiet_work, name, reads, [], is_brief, goal=own[0])
        return tuple(results) if type(sample) is tuple else results[0]

    def _unfilled(self, shape: Shape, sample: np.ndarray) -> Ordered:
        result: Any = self._kind(self._new_like(shape, sample.dtype))
        result._is_scalar = isinstance(sample, np.generic)
        return result

    def _new_like(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Return an array for a result, laid out as an operand of its shape if there is one."""
        like = next((x._data for x in self.arrays if x.shape == shape), np.empty(()))
        return np.empty_like(like, dtype, self._kwargs.get("order", "K"), shape=shape)

    def _owner(self, data: np.ndarray) -> Ordered | None:
        return next((x for x in self.arrays if x._data is data or np.may_share_memory(x._data, data)), None)

    def _adopted(self, result: Any, goals: Args, wraps_scalars: bool) -> Any:
        """Return a result with NDArrays for its arrays. A view of an operand gets that operand's variable."""
        if isinstance(result, np.ndarray):
            return result if any(result is goal for goal in goals) else self._array(result)
        if isinstance(result, np.generic) and wraps_scalars and is_supported(result):
            return self._kind._of_result(result)
        if type(result) is list or isinstance(result, tuple):
            parts = [self._adopted(part, goals, wraps_scalars) for part in result]
            return getattr(result, "_make", type(result))(parts)
        return result

    def _array(self, data: np.ndarray) -> Any:
        for x in self.arrays:
            if x._data is data:
                return x
        root, is_plain = outermost(data), type(data) is np.ndarray and is_supported(data)
        if is_plain and 0 in data.strides and data.data.readonly:
            data = data.view()
            data.flags.writeable = False  # `broadcast_arrays` leaves that open, and warns whoever asks
        if (owner := self._owner(data)) is not None:
            if not is_plain or root is not outermost(owner._data):
                variable_of(owner._data, owner._block)
            if not is_plain:
                share(owner._block)
            return self._kind(data, owner._block) if is_plain else data
        if not is_plain:
            return data
        if root.flags.owndata and not any(_may_hold(x, data) for x in self.others):
            return self._kind(data, self._new.setdefault(id(root), MemoryVar(root.nbytes)))
        var = variable_of(data, MemoryVar(data.nbytes))
        if root.flags.writeable:
            share(var)
        return self._kind(data.view(), var)


def _or_none(work: Callable[[], object]) -> object:
    """Call NumPy quietly, with the pool's memory for all that it makes. An error gives None."""
    with contextlib.suppress(Exception):
        return recycler().quiet.copy().run(work)
    return None


def _may_hold(argument: object, data: np.ndarray) -> bool:
    if isinstance(argument, np.ndarray):
        return np.may_share_memory(argument, data)
    return hasattr(argument, "__array__")


def _is_writable(goal: object) -> bool:
    return isinstance(goal, Ordered) and goal._data.flags.writeable


def _name_of(function: Function) -> str:
    """Return a task's name in the profiler, such as `numpy.linalg.solve` or `numpy.add.at`."""
    name, owner = getattr(function, "__name__", "function"), getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"numpy.{owner.__name__}.{name}"
    package = (getattr(function, "__module__", None) or "").split(".")[:2]
    is_inner = package[1:] in (["fft"], ["linalg"], ["random"])
    return ".".join([*package, name] if is_inner else ["numpy", name])


def real_part(x: Any) -> Any:
    """Return the real part of a complex array, with the warning that NumPy's casts give."""
    warnings.warn("a cast to a real dtype drops the imaginary part", np.exceptions.ComplexWarning, 4)
    return x.real
