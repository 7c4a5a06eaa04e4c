"""How an MXNet operator is declared, and what its translations share.

A translation is a function. Its positional parameters are the operator's inputs, and its keyword-only ones
the attributes, whose annotations say how their text is read. An attribute that it lacks is an error.
It refuses by raising ModelFileError.
"""

import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, TensorType, about, apply, as_shape, merge_shapes, value_of
from treadle.graph.cached import cached_property
from treadle.ops import functions as f
from treadle.ops.composite import F

from ..checked_json import brief
from ..expressions import Slot, constant, typed

Axis = Annotated[int, "an axis"]
Ints = tuple[int, ...]
Floats = tuple[float, ...]
Results = Expression | list[Expression]
DType = Literal["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"]

# Hints for training, placement and tuning, and the user's own notes in double underscores.
_WITHOUT_EFFECT = re.compile(
    r"__.*__|workspace|cudnn_.*|ctx|(.*_)?(lr_mult|wd_mult|ctx_group|force_mirroring|mirror_stage)", re.DOTALL
)
_WEIGHTS = ("weight", "bias", "gamma", "beta", "moving_mean", "moving_var", "parameters")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}
_LONGEST_TUPLE = 2**16


class Operator:
    """A translation, and the attributes that it has no use for: they matter in training only."""

    def __init__(self, translate: Callable[..., Results], unused: str, output: str | None) -> None:
        self.function, self._unused, self.output = translate, unused.split(), output

    @cached_property
    def signature(self) -> inspect.Signature:
        """The translation's inputs and attributes."""
        return inspect.signature(self.function)

    @cached_property
    def inputs(self) -> list[str]:
        """The names of the inputs, as far as they have any."""
        return [name for name, p in self.signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]

    def role(self, index: int) -> str:
        """Say whether an input is a "weight", a "label" (which prediction never reads) or "data"."""
        name = self.inputs[index] if index < len(self.inputs) else ""
        return "weight" if name in _WEIGHTS else "label" if name == "label" else "data"

    def attributes(self, texts: Mapping[str, str]) -> dict[str, Any]:
        """Read a node's attributes."""
        attrs = {}
        for key, text in texts.items():
            parameter = self.signature.parameters.get(key)
            if parameter is not None and parameter.kind is parameter.KEYWORD_ONLY:
                try:
                    attrs[key] = _read(text.strip(), parameter.annotation)
                except (ValueError, KeyError):
                    raise ValueError(f"{key}={brief(text)}{_choices(parameter.annotation)}") from None
            elif key not in self._unused and not _WITHOUT_EFFECT.fullmatch(key):
                raise ValueError(f"the unknown attribute {brief(key)}")
        return attrs


OPERATORS: dict[str, Operator] = {}


def operator(names: str, unused: str = "", output: str | None = None) -> Callable[[F], F]:
    """Make the decorated function the translation of these operators.

    `output` is what MXNet puts after a node's name to name its results, with {} for their number, where
    that is not the usual "output" for one result and "output{}" for several.
    """

    def decorate(translate: F) -> F:
        OPERATORS.update(dict.fromkeys(names.split(), Operator(translate, unused, output)))
        return translate

    return decorate


def _read(text: str, kind: object) -> object:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # always `X | None`
        return None if text == "None" else _read(text, members[0])
    if origin is Literal:
        return members[members.index(text)]
    if origin is tuple:
        items = (text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text).split(",", _LONGEST_TUPLE)
        return tuple(_read(item.strip(), members[0]) for item in (items if items[-1].strip() else items[:-1]))
    if kind is bool:
        return _TRUTH[text.lower()]
    if kind is float:
        return float(text)
    number = int(text.removesuffix("L"))  # as Python 2 wrote long integers
    if abs(number) > (32 if kind == Axis else 2**62):
        raise ValueError(number)
    return number


def _choices(kind: object) -> str:
    for candidate in (kind, *typing.get_args(kind)):
        if typing.get_origin(candidate) is Literal:
            return f" (supported: {', '.join(typing.get_args(candidate))})"
    return ""


def deferred(op: str, x: Expression, /, *others: Slot, **attrs: Any) -> Expression:
    """Apply an op that takes its form at bind, and whose result has the dtype of `x`."""
    return typed(apply(op, x, *others, **attrs), x.dtype)


def size_of(x: Expression, axis: int) -> Expression:
    """Return the size of an axis as an int64 scalar, which is a constant from bind on."""
    return typed(f.shape(x), np.int64)[axis]


def along(x: Expression, vector: Expression, axis: int) -> Expression:
    """Return `vector` shaped to broadcast along an axis of `x`."""
    return typed(apply("mx_along", x, vector, axis=axis), vector.dtype)


def counting(count: int, dtype: DTypeLike, **progression: float) -> Expression:
    """Return 0, 1, 2... or another progression. Loading allocates nothing for it."""
    return deferred("mx_arange_like", f.broadcast_to(constant(0, dtype), count), axis=0, **progression)


def stated(x: Expression, what: str, *shape: int | None) -> Expression:
    """Check an input against the shape that the attributes imply. A variable takes on the sizes it lacked."""
    with about(f"{what} {brief(x.name)}"):
        merged = merge_shapes(as_shape(shape), x.shape)
    if value_of(x).is_variable:
        value_of(x).type = TensorType(x.dtype, merged)
    return x
