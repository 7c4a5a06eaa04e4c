"""The types of a node whose operands follow from named sizes."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.graph import UNKNOWN, FromInput, NotKnown, Op, TensorType, Value, as_shape, freeze, is_number
from treadle.graph.names import Formula, NamedShape, Term, larger, smaller, unnamed
from treadle.graph.op import Attrs
from treadle.graph.registry import registry
from treadle.graph.rules import result_dtypes

from .probes import Terms, probed
from .rules import NEEDED, RULES

_MOST_CONTENTS = 64  # elements of a value whose formulas are followed: a pair of widths for each axis

# What computes the elements of a result that is made of sizes, on arrays of terms. None is the reference.
_ON_TERMS: dict[str, Callable[..., Any] | None] = {
    **dict.fromkeys(["getitem", "expand_dims", "concatenate", "add", "subtract", "multiply", "negative"]),
    **dict.fromkeys(["floor_divide", "remainder"]),
    "minimum": np.frompyfunc(smaller, 2, 1),
    "maximum": np.frompyfunc(larger, 2, 1),
}


def named_types(
    op: Op, inputs: Sequence[Value], attrs: Attrs, plain: Sequence[TensorType]
) -> list[TensorType]:
    """Add to a node's `plain` types what follows from the names of its operands' sizes."""
    linked = {key: inputs[attr.index] for key, attr in attrs.items() if type(attr) is FromInput}
    operands = inputs[: len(inputs) - len(linked)]
    dtypes = [type.dtype for type in plain]
    if op.expand or linked:
        dtypes = _deferred_dtypes(op, operands, attrs) or dtypes
    shapes = [_terms_of(value) for value in operands]
    found: Sequence[Sequence[Term | None] | None] | None = None
    if registry.get(op.name) is op and op.name in RULES:
        if None not in shapes[: NEEDED.get(op.name)]:
            with contextlib.suppress(NotKnown):
                settled = {key: _as_attribute(value) for key, value in linked.items()}
                found = op.results(RULES[op.name](*shapes, **{**attrs, **settled}))
    elif all(type.shape is not None for type in plain) and not op.expand and not linked:
        found = probed(op, [shape or () for shape in shapes], attrs)
    contents = None if linked else _contents(op, operands, attrs, dtypes[0])
    triples = zip(dtypes, plain, found or [None] * len(plain), strict=True)
    return [TensorType(dtype, _joined(type.shape, terms, contents)) for dtype, type, terms in triples]


def _deferred_dtypes(op: Op, operands: Sequence[Value], attrs: Attrs) -> list[np.dtype | None] | None:
    if op is registry["shape"]:
        return [np.dtype(np.int64)]
    if registry.get(op.name) is not op or op.name not in RULES:  # its dtype may depend on an attribute
        return None
    return result_dtypes(op, [value.data if is_number(value) else value.dtype for value in operands], attrs)


def _terms_of(value: Value) -> Terms | None:
    if isinstance(shape := value.shape, NamedShape) and shape.promised:
        return shape.terms
    return shape and tuple(unnamed() if n is None or n is UNKNOWN else n for n in shape)


def _elements(value: Value) -> np.ndarray | None:
    """Return the terms that a small value of integers holds, as an array of objects."""
    if not value.type.known or value.dtype.kind != "i" or math.prod(value.shape) > _MOST_CONTENTS:
        return None
    if value.data is not None:
        return np.asarray(value.data).astype(object)
    if (contents := getattr(value.shape, "contents", None)) is None:
        contents = [unnamed(signed=True) for _ in range(math.prod(value.shape))]
    return np.array(contents, object).reshape(value.shape)


def _as_attribute(value: Value) -> object:
    """Return what an attribute will be at bind. A rule that reads one of floats refuses it."""
    if value.shape == () and (value.dtype is None or value.dtype.kind != "i"):
        return unnamed(signed=True)
    if (elements := _elements(value)) is None:
        raise NotKnown
    return freeze(elements)


def _contents(op: Op, operands: Sequence[Value], attrs: Attrs, dtype: np.dtype | None) -> object:
    """Return the elements of a result that is made of sizes, or None."""
    if op is registry["shape"]:
        return _terms_of(operands[0])
    if registry.get(op.name) is not op or op.name not in _ON_TERMS or dtype is None or dtype != np.int64:
        return None
    arrays = [_elements(value) for value in operands]
    compute = _ON_TERMS[op.name] or op.reference
    if compute is None or any(array is None for array in arrays):
        return None
    try:
        result = np.array(compute(*arrays, **attrs), object)
    except ZeroDivisionError:
        return None
    return freeze(result) if result.size <= _MOST_CONTENTS else None


def _joined(plain: Sequence[int | None] | None, terms: Sequence[Term | None] | None, contents: object) -> Any:
    """Return the shape that has the numbers of `plain`, and elsewhere those of `terms` or their formulas."""
    if plain is not None and terms is not None and len(plain) == len(terms):
        terms = [term if size is None else size for size, term in zip(plain, terms, strict=True)]
    elif plain is not None or terms is None:
        terms = plain
    if terms is None:
        return None
    sizes = as_shape([None if isinstance(term, Formula) else term for term in terms])
    return NamedShape(terms, contents=contents) if None in sizes or contents is not None else sizes
