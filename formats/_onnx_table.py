"""The table of ONNX operators, and what their translations share.

A translation is a function of the node's inputs, in order, and of its attributes, as keywords with the
schema's defaults filled in. It may also ask for `version`, the opset, and `outputs`, how many the node has.
Every input that it gets has a known dtype. Its shape, even its rank, may be unknown until bind.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from treadle.graph import as_dtype
from treadle.ops._internal import Expression

F = TypeVar("F", bound=Callable[..., Any])

Tensor = Any
# Marks an input that becomes an attribute. It arrives as Python numbers if the file fixes it, and
# otherwise as a symbol that is worked out at bind.
Setting = Annotated[Any, "setting"]

_DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8"}
_DTYPES |= {12: "u4", 13: "u8"}
DTYPES = {code: as_dtype(name) for code, name in _DTYPES.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Translation(NamedTuple):
    """A function, the keywords that it takes, and the positions of its settings."""

    function: Callable[..., Any]
    keywords: frozenset[str]
    settings: frozenset[int]


TRANSLATIONS: dict[str, Translation] = {}


def translates(op_type: str, attributes_of: Any = None) -> Callable[[F], F]:
    """Make the decorated function an operator's translation. It may pass attributes on to another."""

    def decorate(function: F) -> F:
        parameters = inspect.signature(function).parameters
        settings = frozenset(i for i, p in enumerate(parameters.values()) if p.annotation is Setting)
        passed_on = inspect.signature(attributes_of).parameters if attributes_of else {}
        TRANSLATIONS[op_type] = Translation(function, frozenset([*parameters, *passed_on]), settings)
        return function

    return decorate


def dtype_of(code: int) -> np.dtype:
    """Return the dtype for one of ONNX's element types."""
    if code not in DTYPES:
        from onnx import TensorProto

        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else f"type number {code}"
        raise TypeError(f"expected bool, integer, float16, float32 or float64 elements, got {name}")
    return DTYPES[code]


def constant(data: Any, dtype: Any = None) -> Expression:
    """Return a constant symbol."""
    return Expression._constant(np.asarray(data, dtype))


def scalar_of(x: Tensor) -> Any:
    """Return the number that `x` holds if it is a constant scalar, and otherwise None."""
    return x._value.data.item() if x._value.data is not None and x.shape == () else None


def choice(what: str, value: str, options: dict[str, Any]) -> Any:
    """Return what an attribute's value stands for."""
    if value not in options:
        raise ValueError(f"expected {what} to be one of {', '.join(options)}, got {value!r}")
    return options[value]
