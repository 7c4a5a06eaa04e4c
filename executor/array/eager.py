"""Running one op on arrays: a tiny program, kept for the next call with the same layouts."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from treadle.engine import Engine
from treadle.graph import (
    Op,
    Tensor,
    TensorType,
    as_scalar,
    blame,
    cached_property,
    result_types,
    scalar_dtypes,
)
from treadle.kernels import target
from treadle.lowering import Formula, Lowering, Source, View
from treadle.lowering.layout import dense_strides

from ..program.program import Program
from ..random import next_key
from ..recent import Recent

SMALL = 2**14  # elements: below this, one call of NumPy costs less than a replay
_BRIEF = 25_000  # nanoseconds: about what it takes to wake a worker
_KEPT = 2048  # programs remembered
_KEPT_ARENA = 2**16  # bytes that a remembered program may hold on to

# NumPy and the kernels round these alike, so which of them runs never shows.
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute, np.sqrt, np.square
_COMPARISONS = np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal
EXACT_UFUNCS: dict[str, np.ufunc] = {ufunc.__name__: ufunc for ufunc in _ARITHMETIC + _COMPARISONS}

_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")


def quietly(function: Callable[..., Any], *args: object) -> Any:
    """Call NumPy with its floating-point warnings off, as they are in kernels. `errstate` costs more."""
    return _quiet.copy().run(function, *args)


class Layout(NamedTuple):
    """What lowering needs to know of an array. The strides count elements."""

    type: TensorType
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: np.ndarray) -> "Layout":
        type = TensorType(array.dtype, array.shape)
        if not array.flags.aligned:  # kernels cannot address it where it lies, so a run takes a dense copy
            return cls(type, dense_strides(array.shape))
        return cls(type, tuple([stride // array.itemsize for stride in array.strides]))


class LoweredOp:
    """An op lowered for operands of given layouts, perhaps writing into a given one."""

    def __init__(
        self, op: Op, attrs: Mapping[str, Any], layouts: Sequence[Layout], into: Layout | None
    ) -> None:
        lowering = Lowering()
        views = [lowering.input(i, *layout, mutable=i in op.mutates) for i, layout in enumerate(layouts)]
        try:
            if into is None:
                results = op.results(lowering.apply(op, views, attrs))
            else:
                _write_into(lowering, op, views, lowering.input(len(views), *into))
                results = []
        except Exception as error:
            raise blame(error, op.name, None, [layout.type for layout in layouts], None) from None
        # Results that are windows on the operand need no work: the reference makes them without reading it.
        self.is_view = op.view and all(view.buffer is views[0].buffer for view in results)
        self.results = lowering.own(results, any_order=True)
        self._layouts = [
            (v.shape, v.dtype, tuple(n * v.dtype.itemsize for n in v.strides)) for v in self.results
        ]
        self._steps = lowering.steps
        self.is_brief = sum(step.cost if step.kernel else _BRIEF for step in self._steps) < _BRIEF

    @cached_property
    def _program(self) -> Program:
        return Program(self._steps, self.results, _KEPT_ARENA)

    def new_results(self) -> list[np.ndarray]:
        """Return arrays for the results, laid out as the op leaves them."""
        return [np.ndarray(shape, dtype, None, 0, strides) for shape, dtype, strides in self._layouts]

    def task(
        self, engine: Engine, operands: Sequence[np.ndarray]
    ) -> tuple[Callable[[], None], list[np.ndarray]]:
        """Return the work to push, and the arrays that it will fill."""
        results = self.new_results()
        sources = self._program.slots[: len(self._program.slots) - len(results)]
        arrays = [operands[b.origin] if b.source is Source.INPUT else next_key() for b in sources]
        return functools.partial(self._program.run_on_any, engine, (*arrays, *results)), results


def _write_into(lowering: Lowering, op: Op, views: Sequence[View], goal: View) -> None:
    """Emit `copy`, which converts freely, or an op that must fit `goal` as a ufunc must fit its `out`."""
    (type,) = result_types(op, [view.type for view in views], {})
    assert type.dtype is not None
    check_fit(type, goal, "unsafe" if op.name == "copy" else "same_kind")
    formula = Formula(views)
    if (number := formula.add(op, range(len(views)), {}, type.dtype)) is not None:
        formula.run(lowering, [(number, goal)])
    else:
        lowering.copy(views[0] if op.name == "copy" else lowering.apply(op, views, {}), goal)


def check_fit(value: Any, goal: Tensor | np.ndarray, casting: Literal["same_kind", "unsafe"]) -> None:
    """Raise unless something of `value`'s shape and dtype can be written over all of `goal`."""
    pairs = zip(value.shape[::-1], goal.shape[::-1], strict=False)
    if len(value.shape) > len(goal.shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"expected a value that broadcasts to shape {goal.shape}, got {value.shape}")
    if not np.can_cast(value.dtype, goal.dtype, casting):
        raise TypeError(f"expected a result that can be stored as {goal.dtype}, got {value.dtype}")


_lowered: Recent[LoweredOp] = Recent(_KEPT)


def lower_op(
    op: Op, attrs: Mapping[str, Any], operands: Sequence[np.ndarray], into: np.ndarray | None = None
) -> LoweredOp:
    """Return the op lowered for these arrays."""
    arrays = operands if into is None else [*operands, into]
    layouts = [(array.dtype, array.shape, array.strides, array.flags.aligned) for array in arrays]
    key: Any = (op, into is None, target(), repr(attrs), *attrs.values(), *layouts)  # repr tells 1 from 1.0
    try:
        if found := _lowered.get(key):
            return found
    except TypeError:  # a user's op may take any attribute
        key = None
    made = LoweredOp(op, attrs, [*map(Layout.of, operands)], None if into is None else Layout.of(into))
    if key is not None:
        _lowered.put(key, made)
    return made


def adapt_numbers(op: Op, operands: Sequence[Any]) -> list[np.ndarray]:
    """Turn the Python numbers among arrays into arrays of the dtype that they take on."""
    if all(type(operand) is np.ndarray for operand in operands):
        return list(operands)
    kinds = [getattr(operand, "dtype", operand) for operand in operands]
    try:
        pairs = zip(operands, scalar_dtypes(op, kinds), strict=True)
        return [x if type(x) is np.ndarray else as_scalar(x, dtype) for x, dtype in pairs]
    except Exception as error:
        raise blame(error, op.name, None, kinds, None) from None
