"""Brief ops and reductions on layouts that come again. They run at once, and without Python if it can be."""

import array
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine import Engine
from treadle.engine.lowlevel import BUSY, LOCK, are_idle, at_once, call, in_task, is_unused
from treadle.graph import Axes, Op, Tensor, get

from . import compiled
from .eager import REFUSED, SizedOp, is_for_caller, lower_op
from .fusion.reductions import REDUCTIONS
from .memory.access import InUseError
from .memory.ordered import Ordered, variable_in

_KINDS, _LAYOUTS = 128, 64  # of op that are remembered, and for each of those

# The words of each operand's dtype, rank, shape and strides give what `SizedOp.as_replay` is; or else the op,
# if Python is to run it; or None if neither can.
Table = dict[bytes, Any]

_tables: dict[tuple[Op, str], Table] = {}  # by the op and its attributes, spelled out
_block_of = operator.attrgetter("_block")


def table_of(op: Op, attrs: Mapping[str, Any]) -> Table:
    """Return the table of an op with plain attributes."""
    if (key := (op, repr(attrs))) not in _tables and len(_tables) >= _KINDS:
        _tables.clear()
    return _tables.setdefault(key, {})


def replayed(op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], table: Table) -> Any:
    """Return the result of a pure op, or NotImplemented for the general way. With no axes, it is a scalar."""
    native = compiled.replay(table, tuple(operands))
    if native is not None and native is not NotImplemented:
        return native
    words = array.array("q")
    arrays = []
    for x in operands:
        if (memory := x._memory) is None or not memory.flags.aligned:
            return NotImplemented
        words.extend((memory.dtype.num, memory.ndim, *memory.shape, *memory.strides))
        arrays.append(memory)
    if (found := table.get(key := words.tobytes(), False)) is False:
        if len(table) >= _LAYOUTS:
            table.clear()
        found = table[key] = _suitable(op, attrs, arrays)
    elif native is None and type(found) is SizedOp:
        table[key] = found.as_replay or found
    if found is None:
        return NotImplemented
    lowered, engine = found[2] if type(found) is tuple else found, engines.get()
    if lowered.is_tiny:
        result = at_once(lowered.result, (engine, arrays), map(variable_in, operands), None)
    elif is_for_caller(lowered.cost):
        result = _as_task(engine, op.name, lowered, operands, arrays)
    else:
        result = BUSY
    if result is BUSY:
        return NotImplemented
    made = operands[0]._of_memory(result, None)
    made._is_scalar = not result.ndim
    return made


def _suitable(op: Op, attrs: Mapping[str, Any], arrays: Sequence[np.ndarray]) -> SizedOp | None:
    try:
        lowered = lower_op(op, attrs, arrays)
    except REFUSED:
        return None
    may_run_here = lowered.is_brief or op.name in REDUCTIONS
    return lowered if may_run_here and lowered.sources is not None else None


def _as_task(
    engine: Engine, name: str, lowered: SizedOp, operands: Sequence[Any], arrays: Sequence[np.ndarray]
) -> Any:
    """Run an op on this thread, with any workers' help, if nothing is in its way. Otherwise return BUSY."""
    reads = tuple(map(_block_of, operands))

    def check() -> None:
        if not all(map(is_unused, reads)):
            raise InUseError

    if in_task() or LOCK._is_owned():
        return BUSY
    try:
        result = call(engine, functools.partial(lowered.result, engine, arrays), reads, (), name, (), check)
    except InUseError:
        return BUSY
    are_idle(reads)  # so that the compiled methods may take over again
    return result


class _Probe(Tensor):
    """Finds out which attributes an op's function makes of its arguments."""

    _precedence = 1

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        return op, attrs, table_of(op, attrs)


@functools.lru_cache(_KINDS)
def _reduction(name: str, axis: Axes, keepdims: bool) -> tuple[Op, Mapping[str, Any], Table]:
    return get(name).function(_Probe(), axis=axis, keepdims=keepdims)  # type: ignore[misc, call-arg]


def reduced_plainly(x: Tensor, op: str, axis: Any, keepdims: object) -> Any:
    """As `replayed`, for a reduction whose other attributes have their defaults."""
    is_one = axis is None or type(axis) is int
    if not (is_one or (type(axis) is tuple and {int} >= {*map(type, axis)})) or type(keepdims) is not bool:
        return NotImplemented
    record, attrs, table = _reduction(op, axis, keepdims)
    result = replayed(record, (x,), attrs, table)
    if is_one and result is not NotImplemented:  # so the axis is valid, and there are few of those
        compiled.by_axis.setdefault(op, ({}, {}))[keepdims][axis] = table
    return result


def reduced(x: Ordered, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """As `reduced_plainly`, given the arguments of a call of NumPy's."""
    axis, keepdims = args[0] if args else kwargs.get("axis"), kwargs.get("keepdims", False)
    if len(args) + len(kwargs) != (bool(args) or "axis" in kwargs) + ("keepdims" in kwargs):
        return NotImplemented
    return x._reduced(name, axis, keepdims)
