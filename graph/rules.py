"""Applying one op's type rules, and saying where they failed."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .ir import Origin
from .op import Attrs, Op
from .registry import registry
from .types import UNKNOWN, NotKnown, PartialShape, TensorType, as_dtype, as_shape, has_unknown

_BLAMED = (TypeError, OverflowError, NotImplementedError, IndexError, ValueError)


def for_rule(shape: PartialShape | None) -> Any:
    """Return `shape` with its unknown sizes in the form that shape rules can compute with."""
    return tuple(UNKNOWN if n is None else n for n in shape) if shape and has_unknown(shape) else shape


def count_outputs(op: Op, attrs: Attrs) -> int:
    """Return how many results a node has."""
    return op.outputs(**attrs) if op.outputs else 1


def result_types(op: Op, types: Sequence[TensorType], attrs: Attrs) -> list[TensorType]:
    """Return as much of the results' types as follows from the operands' types."""
    dtypes = shapes = [None] * count_outputs(op, attrs)
    given = [for_rule(type.shape) for type in types]
    if None not in given:
        with contextlib.suppress(NotKnown):
            shapes = [*map(as_shape, op.results(op.shape(*given, **attrs)))]
    kinds = [type.dtype for type in types if type.dtype is not None]
    if len(kinds) == len(types):
        dtypes = [as_dtype(dtype) for dtype in op.results(op.dtype(*kinds, **attrs))]  # type: ignore[misc]
    return [TensorType(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]


def result_dtypes(op: Op, operands: Sequence[np.dtype | float | None], attrs: Attrs) -> list[np.dtype | None]:
    """Return the results' dtypes from the operands', or from Python numbers. None is an unknown dtype."""
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands):
        return [None] * count_outputs(op, attrs)
    if not all(isinstance(operand, np.dtype) for operand in known):
        pairs = zip(known, scalar_dtypes(op, known), strict=True)
        known = [given if isinstance(given, np.dtype) else adapted for given, adapted in pairs]
    return [None if dtype is None else as_dtype(dtype) for dtype in op.results(op.dtype(*known, **attrs))]


def scalar_dtypes(op: Op, operands: Sequence[np.dtype | float]) -> Sequence[np.dtype]:
    """Return the dtype that each operand, a dtype or a Python number, is computed in."""
    if op.operands:
        return op.operands(*operands)
    typed = [operand for operand in operands if isinstance(operand, np.dtype)][:1]
    return [
        np.result_type(*([op.expects[index]] if index in op.expects else typed), operand)
        for index, operand in enumerate(operands)
    ]


def as_scalar(number: float, dtype: np.dtype) -> np.ndarray:
    """Return a Python number in `dtype`; a float too large for it becomes infinite."""
    with np.errstate(over="ignore"):
        return np.asarray(number, dtype)


def is_blamed(error: Exception) -> bool:
    """Return whether an error is one that a node's rules raised."""
    return getattr(error, "_blamed", False)


def blame(error: Exception, op: str, name: str | None, types: Sequence[object], origin: Origin) -> Exception:
    """Return `error` reworded to name the op, its node, its operands' types and the line that made it."""
    if is_blamed(error) or not isinstance(error, _BLAMED):
        return error
    subject = op if name is None else f"{op} (node {name!r})"
    hidden = registry[op].hidden if op in registry else ()
    listed = [str(x) for i, x in enumerate(types) if i not in hidden or getattr(x, "shape", None) != ()]
    message = f"{subject}: {error}; operands: {', '.join(listed) or 'none'}"
    if origin:
        message += f"; made at {origin[0]}, line {origin[1]}"
    kind = next(kind for kind in (np.exceptions.AxisError, *_BLAMED) if isinstance(error, kind))
    blamed = kind(message)
    blamed._blamed = True  # type: ignore[union-attr]
    return blamed.with_traceback(error.__traceback__)


@contextlib.contextmanager
def about(subject: str) -> Iterator[None]:
    """Put `subject` in front of the message of a TypeError or ValueError raised inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{subject}: {error}") from None
