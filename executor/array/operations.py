"""Any op on NDArrays: by one of the quicker ways if it has one, and otherwise as a program of its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import engine as engines
from treadle.engine.lowlevel import BUSY, at_once
from treadle.graph import Op, freeze, get

from . import compiled
from .checks import checked, snapshot
from .eager import SizedOp, adapt_numbers, lower_op
from .elementwise.assignment import written
from .elementwise.recording import Recorded, applied, is_worth_fusing, updated
from .fusion.methods import Method, method_of
from .fusion.reductions import is_fused, lower_reduction
from .memory.access import Access, StaleError, push
from .memory.sharing import overlaps_elsewhere
from .numpy_calls import has_complex
from .products import multiplied
from .replays import replayed, table_of
from .storage import Storage

_NUMBERS = (int, float)
_ATOMS = frozenset([bool, int, float, str, type(None)])
_PRODUCTS = frozenset(["dot", "matmul"])
_KEEPS_KIND = frozenset(["astype", "copy"])  # in NumPy, a scalar from a scalar and an array from an array
_GIVES_ARRAY = frozenset(["broadcast_to", "full_like", "ones_like", "where", "zeros_like"])


def apply_op(
    kind: type[Storage], op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None
) -> Any:
    """Return an op's result, or the tuple of them, as arrays of `kind`."""
    if not _ATOMS.issuperset(map(type, attrs.values())):
        attrs = {key: freeze(a.numpy() if isinstance(a, Storage) else a) for key, a in attrs.items()}
    if (method := _method(op, attrs) if name is None else None) is not None:
        operands = [x if type(x) is kind else _as_operand(kind, x) for x in operands]
        if (result := (multiplied if op.name in _PRODUCTS else applied)(kind, method, operands)) is not None:
            return result
    if has_complex(operands, attrs):
        return kind._apply_in_numpy(op, operands, attrs)
    first = operands[0] if operands else None
    is_term = isinstance(first, Storage) and len(operands) == 1 and is_worth_fusing(first)
    if is_term and name is None and (result := _fused(op, operands[0], attrs)) is not None:
        return result
    if name is None and _is_replayable(kind, op, operands, attrs):
        table = table_of(op, attrs) if method is None else method.replays
        if (result := replayed(op, operands, attrs, table)) is not NotImplemented:
            return result
    given, arrays = _gather(kind, op, operands)
    lowered = lower_op(op, attrs, arrays)
    results = _views(kind, op, first, attrs) if lowered.is_view and isinstance(first, Storage) else None
    if results is None:
        results = _results(kind, op, operands, given, arrays, lowered, name)
    return tuple(results) if op.outputs else results[0]


def _is_replayable(kind: type[Storage], op: Op, operands: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
    """Return whether an op makes one new result of NDArrays alone, and has plain attributes."""
    if (
        not op.pure
        or op.view
        or op.mutates
        or op.outputs
        or op.name in _KEEPS_KIND
        or op.name in _GIVES_ARRAY
    ):
        return False
    parts = [part for x in attrs.values() for part in (x if type(x) is tuple else (x,))]
    return {kind} == set(map(type, operands)) and _ATOMS.issuperset(map(type, parts))


def _fused(op: Op, x: Storage, attrs: Mapping[str, Any]) -> Storage | None:
    """Return an op of an array's term, if that need not be stored first."""
    while (own := x._term) is not None and is_fused(op, own):
        try:
            term, _ = recorded = Recorded(own, [(x, own)]).alone()
            if (found := lower_reduction(op, attrs, term)) is None:
                return None
            (lowered, leaves), x._is_used = found, True
            work, (filled,) = lowered.task(engines.get(), leaves)
            result, name = x._of_pending(filled), f"{term.form.name}+{op.name}"
            is_brief = lowered.is_brief or term.is_brief(math.prod(term.shape))
            push(work, name, term.reads, [result._access], is_brief, check=recorded.check)
            return result
        except StaleError:
            continue
    return None


def _views(kind: type[Storage], op: Op, x: Storage, attrs: Mapping[str, Any]) -> list[Storage] | None:
    data = x._data
    windows = op.results(op.reference(data, **attrs)) if data.flags.aligned else [None]  # type: ignore[misc]
    # NumPy gives a single element as a copy, which would not wait for pending writes.
    if all(type(w) is np.ndarray and (not w.size or np.may_share_memory(w, data)) for w in windows):
        return [kind._of_memory(window, x._block) for window in windows]
    return None


def _results(
    kind: type[Storage], op: Op, operands: Sequence[Any], given: Sequence[Storage],
    arrays: Sequence[np.ndarray], lowered: SizedOp, name: str | None,
) -> list[Storage]:  # fmt: skip
    updates = _updated(op, operands)
    work, filled = lowered.task(engines.get(), arrays)
    if lowered.is_tiny and not updates and _ran_at_once(work, given):
        results = [kind._of_memory(data, None) for data in filled]
    else:
        results = [kind._of_pending(data) for data in filled]
        reads, own = [x._access for x in given], [x._access for x in results]
        push(work, name or op.name, reads, own, lowered.is_brief, updates=updates)
    for result in results:
        is_scalar = op.name not in _KEEPS_KIND or getattr(operands[0], "_is_scalar", False)
        result._is_scalar = is_scalar and not result._memory.ndim and op.name not in _GIVES_ARRAY
    return results


def _ran_at_once(work: Callable[[], None], reads: Sequence[Storage]) -> bool:
    try:
        return at_once(work, (), (x._variable for x in reads), None) is not BUSY
    except Exception:  # a task raises it where the result is read
        return False


def update_term(goal: Storage, op: Op, other: Any) -> bool:
    """Do an in-place op on an array that has a term without storing that, if it can be. Return whether."""
    return updated(goal, method_of(op), (goal, _as_operand(type(goal), other)))


def write_op(goal: Storage, op: Op, operands: Sequence[Any], is_unnamed: bool) -> None:
    """Do or push `goal[...] = op(*operands)`, with the result that NumPy gives when they overlap."""
    kind, data = type(goal), goal._data
    operands = [x if type(x) is kind else _as_operand(kind, x) for x in operands]
    compiled.count()
    if written(goal, method_of(op), operands, is_unnamed):
        return None
    if has_complex((goal, *operands), {}):
        return goal._write_in_numpy(op, operands)
    given, arrays = _gather(kind, op, operands)
    lowered = lower_op(op, {}, arrays, data)
    if any(overlaps_elsewhere(operand, data) for operand in arrays):
        return write_op(goal, get("copy"), [apply_op(kind, op, operands, {}, None)], False)
    work, _ = lowered.task(engines.get(), [*arrays, data])
    push(work, op.name, [x._access for x in given], [], lowered.is_brief, goal=goal._access)


def _method(op: Op, attrs: Mapping[str, Any]) -> Method | None:
    """Return an op's method, if it has quicker ways than a program of its own."""
    if (op.scalar is None or op.arrange is not None) and op.name != "copy" and op.name not in _PRODUCTS:
        return None
    try:
        return method_of(op, attrs)
    except TypeError:  # a user's op may take any attribute
        return None


def _copied(kind: type[Storage], x: Any) -> Storage:
    """Return a bare array, or the like, as an NDArray. It is copied, since its owner may change it."""
    array = kind._of_pending(snapshot(checked(x)))
    array._is_scalar = False
    return array


def _as_operand(kind: type[Storage], x: Any) -> Any:
    return _copied(kind, x) if type(x) is np.ndarray else np.bool_(x) if type(x) is bool else x


def _gather(kind: type[Storage], op: Op, operands: Sequence[Any]) -> tuple[list[Storage], list[np.ndarray]]:
    """Return the operands that are no Python numbers as NDArrays, and the memory of all."""
    given = [x if isinstance(x, Storage) or type(x) in _NUMBERS else _copied(kind, x) for x in operands]
    arrays = [x for x in given if isinstance(x, Storage)]
    memory = [x._data if isinstance(x, Storage) else x for x in given]
    return arrays, memory if len(arrays) == len(given) else adapt_numbers(op, memory)


def _updated(op: Op, operands: Sequence[Any]) -> list[Access]:
    for index in op.mutates:
        if not isinstance(operands[index], Storage) or not operands[index]._data.flags.writeable:
            raise TypeError(f"{op.name} updates operand {index}, so it must be a writable NDArray")
    return [operands[index]._access for index in op.mutates]
