"""The dtype rules of composite ops whose definitions do not state them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.graph import get
from treadle.graph.checks import floating, promoted
from treadle.graph.rules import count_outputs, result_dtypes

from . import control, functions  # noqa: F401 (importing them defines the ops)
from .composite import number

Operand = np.dtype | float | None  # a dtype, a Python number, or None where the dtype is not known


def _body_dtypes(body: Any, operands: Sequence[Operand]) -> list[np.dtype | None]:
    """Apply the dtype rules of a body's steps. One with an attribute from a slot is typed only at bind."""
    steps, results = body
    slots = list(operands)
    for name, _, inputs, plain, linked in steps:
        op, attrs = get(name), dict(plain)
        if linked:
            slots += [None] * count_outputs(op, attrs | dict(linked))
        else:
            slots += result_dtypes(op, [slots[slot] for slot in inputs], attrs)
    return [None if (result := slots[slot]) is None else np.result_type(result) for slot in results]


def _branch_dtypes(*operands: Operand, condition: Any, then: Any, otherwise: Any, **_: object) -> Any:
    while isinstance(condition, tuple) and len(condition) == 1:
        condition = condition[0]
    return _body_dtypes(then if number(condition, "the condition") else otherwise, operands)


def _loop_dtypes(*operands: Operand, body: Any, carried: int, **_: object) -> Any:
    return _body_dtypes(body, [*operands[:carried], np.dtype(np.int64), *operands[carried:]])


get("einsum").dtype = get("dot").dtype = promoted
get("argsort").dtype = get("shape").dtype = lambda x, **_: np.int64
get("full_like").dtype = lambda x, fill_value, dtype: dtype or x
get("broadcast_layer_norm").dtype = floating
get("branch").dtype = _branch_dtypes
get("counted_loop").dtype = _loop_dtypes
get("scan_loop").dtype = lambda *operands, body, **_: _body_dtypes(body, operands)
for _name in ("branch", "counted_loop", "scan_loop"):
    get(_name).operands = lambda *operands: operands  # each step of a body adapts a number in its own way
