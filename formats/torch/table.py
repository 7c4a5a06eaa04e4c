"""The table of ATen ops, and what a translation may rely on.

A translation is a function of the op's positional arguments, with the schema's defaults filled in, and of
those keyword arguments that it names. It may also ask for `call`. A tensor arrives as an expression whose
dtype and rank are known, with None for each size that may change. A SymInt is an int or a scalar expression.

Results are converted to the dtypes that torch gave them, so float16 may be left widened. A translation
refuses by raising `Unsupported`, or by applying an op whose own checks fail.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from treadle.ops.composite import F


class Unsupported(ValueError):
    """The table lacks an op, or cannot take these dtypes or arguments."""


class Call(NamedTuple):
    """The node that is being translated."""

    node: Node
    dtype: np.dtype  # of its first result
    value: Callable[[Node], Any]  # gives the translation of an earlier node


class Translation(NamedTuple):
    """A function, the keywords that it takes, and whether it draws random numbers."""

    function: Callable[..., Any]
    keywords: frozenset[str]
    draws: bool = False


TRANSLATIONS: dict[object, Translation] = {}  # by the target of a node


def overload(name: str) -> Any:
    """Return the op of a name such as "add.Tensor", "relu" for `relu.default`, or "prims::iota"."""
    space, _, rest = name.rpartition("::")
    packet, _, form = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), packet), form or "default")


def enter(target: object, function: Callable[..., Any], draws: bool = False) -> None:
    """Make `function` the translation of a node's target."""
    parameters = inspect.signature(function).parameters.values()
    keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    TRANSLATIONS[target] = Translation(function, keywords, draws)


def translates(names: str, draws: bool = False) -> Callable[[F], F]:
    """Make the decorated function the translation of ops, whose names are separated by spaces."""

    def decorate(function: F) -> F:
        for name in names.split():
            enter(overload(name), function, draws)
        return function

    return decorate
