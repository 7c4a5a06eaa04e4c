"""Recognising layers that exporters spell out in arithmetic, so that each runs as one op."""

import math
from typing import Any

from treadle.graph import Expression, Value, apply, value_of
from treadle.ops import functions as f

from ..dtypes import typed
from .table import Tensor

# A pattern is a name, which stands for one value throughout; a number, for a scalar constant close to it;
# or a tuple of an op and its operands' patterns.
_CENTRED = ("subtract", "x", ("mean", "x"))
_NORMALISED = ("divide", _CENTRED, ("sqrt", ("add", ("mean", ("square", _CENTRED)), "eps")))
_LAYER_NORM = ("add", ("multiply", _NORMALISED, "gamma"), "beta")
_GATES = [("add", ("erf", (op, "x", 2**power)), 1.0) for op, power in (("divide", 0.5), ("multiply", -0.5))]
_GELUS = [
    pattern
    for gate in _GATES
    for pattern in (
        ("multiply", ("multiply", "x", gate), 0.5),
        ("multiply", ("multiply", "x", 0.5), gate),
        ("multiply", "x", ("multiply", gate, 0.5)),
    )
]
_SHIFTED = ("subtract", "x", ("reduce_axes", "x"))
_LOG_SOFTMAX = ("subtract", _SHIFTED, ("log", ("sum", ("exp", _SHIFTED))))

# The attributes that an op must have. _AXES stands for any fixed axes, the same throughout.
_AXES = "axes"
_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "mean": {"axis": (-1,), "keepdims": True, "dtype": None},
    "sum": {"axis": _AXES, "keepdims": True, "dtype": None},
    "reduce_axes": {"axes": _AXES, "keepdims": True, "op": "max", "none_is_all": True},
}


def _is_scalar(value: Value) -> bool:
    return value.data is not None and value.shape == ()


def _match(pattern: Any, value: Value, found: dict[str, Any]) -> dict[str, Any] | None:
    """Return `found` with the names that make `value` fit `pattern`, or None."""
    if isinstance(pattern, str):
        return {**found, pattern: value} if found.get(pattern, value) is value else None
    if isinstance(pattern, float):
        tolerance = 1e-15 if value.dtype == "float64" else 1e-7
        return found if _is_scalar(value) and math.isclose(value.data, pattern, rel_tol=tolerance) else None
    node, (op, *operands) = value.node, pattern
    if node is None or node.op != op or node.attrs.keys() != _ATTRIBUTES.get(op, {}).keys():
        return None
    for key, expected in _ATTRIBUTES.get(op, {}).items():
        if expected is _AXES and isinstance(node.attrs[key], tuple):
            found = {_AXES: node.attrs[key], **found}
        if node.attrs[key] != (found.get(_AXES, ()) if expected is _AXES else expected):
            return None
    for inputs in (node.inputs, node.inputs[::-1])[: 2 if op in ("add", "multiply") else 1]:
        attempt: Any = found
        for operand, source in zip(operands, inputs, strict=True):
            attempt = None if attempt is None else _match(operand, source, attempt)
        if attempt is not None:
            return attempt
    return None


def as_layer_norm(total: Tensor) -> Tensor:
    """Return a sum as `layer_norm` if it ends one over the last axis."""
    found = _match(_LAYER_NORM, value_of(total), {})
    if not found or not _is_scalar(found["eps"]) or not found["eps"].data >= 0:
        return total
    x, gamma, beta = (Expression([found[name]]) for name in ("x", "gamma", "beta"))
    vectors = gamma.shape == beta.shape and gamma.shape and gamma.ndim == 1 and (gamma.shape[0] or 0) > 1
    if not vectors or x.dtype.kind != "f" or (x.shape and x.shape[-1] == 1):
        return total
    op = "layer_norm" if x.shape and x.shape[-1] is not None else "broadcast_layer_norm"
    return typed(apply(op, x, gamma, beta, eps=float(found["eps"].data)), x.dtype)


def log_softmax_parts(difference: Tensor) -> tuple[Tensor, Any] | None:
    """Return the operand and the axes if a difference ends a log-softmax."""
    found = _match(_LOG_SOFTMAX, value_of(difference), {})
    return (Expression([found["x"]]), found[_AXES]) if found and found[_AXES] else None


def as_gelu(product: Tensor) -> Tensor:
    """Return a product as `gelu` if it ends one."""
    for pattern in _GELUS:
        if found := _match(pattern, value_of(product), {}):
            return f.gelu(Expression([found["x"]]))
    return product
