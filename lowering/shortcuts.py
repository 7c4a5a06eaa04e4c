"""Faster ways that are right for nearly all values, and so are checked against the values that come.

A lowering takes a shortcut only where its plan can fall back. If a check fails, the plan runs a second
program instead, which was lowered without that shortcut.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from treadle.graph.sizes import pin
from treadle.graph.sizes.values import savable

from .buffers import Derivation
from .view import View

# A larger factor could make the terms of a sum overflow, giving NaN where the scaled sum is infinite.
_LARGEST_FACTOR = 2.0**12


class ShortcutFailed(Exception):
    """The shortcut with this key would change the answer."""

    def __init__(self, key: Hashable) -> None:
        self.key = key


class Shortcuts(NamedTuple):
    """What a lowering may try.

    Attributes:
        before_run: The plan can fall back if a derived array cannot be made.
        during_run: It can also start again when a step fails, since a run changes nothing but its outputs.
        failed: The keys of the shortcuts to leave out.
    """

    before_run: bool = False
    during_run: bool = False
    failed: frozenset[Hashable] = frozenset()


@savable
def fail(key: Hashable) -> NoReturn:
    raise ShortcutFailed(key)


def _check_factor(key: Hashable, factor: np.ndarray) -> None:
    if not (abs(factor) <= _LARGEST_FACTOR).all():
        fail(key)


@savable
def _checked_product(key: Hashable, axis: int, weight: np.ndarray, factor: np.ndarray) -> np.ndarray:
    _check_factor(key, factor)
    flags: list[str] = []  # the processor raises them anyway, so ordinary weights cost no second pass
    with np.errstate(all="call", call=lambda kind, code: flags.append(kind)):
        product = weight * factor
    if {*flags} - {"underflow"}:
        fail(key)
    if flags:
        # Losing a weight is only rounding beside a far larger one of the same output channel.
        others = tuple(other for other in range(weight.ndim) if other != axis % weight.ndim)
        largest, limits = abs(weight).max(others, keepdims=True), np.finfo(product.dtype)
        if ((largest != 0) & (factor != 0) & (largest * abs(factor) < limits.tiny / limits.eps)).any():
            fail(key)
    return product


def scaled_weight(shortcuts: Shortcuts, weight: View, factor: View, axis: int) -> View | None:
    """Return `weight` with a factor for each output channel along `axis`, or None if it must stay outside.

    Folding pays only if it is done ahead of the run, and holds only while no weight leaves the dtype's range.
    """
    if weight.derivation is None or factor.derivation is None:
        return None
    scaled = weight * factor.reshape(-1, *[1] * (weight.ndim - 1 - axis % weight.ndim))
    if (derivation := scaled.derivation) is None or derivation.key in shortcuts.failed:
        return None
    pin(derivation.sizes)
    function = functools.partial(_checked_product, derivation.key, axis)
    scaled.derivation = dataclasses.replace(derivation, key=("checked", derivation.key), function=function)
    try:
        is_checked = scaled.literal() is not None or shortcuts.before_run
    except ShortcutFailed:
        return None
    return scaled if is_checked else None


class Scaled(NamedTuple):
    """A weight, and perhaps factors along its first axis that the shortcut with this key folds into it."""

    weight: np.ndarray
    factor: np.ndarray | None = None
    key: Hashable = None

    @property
    def dtype(self) -> np.dtype:
        """That of the product."""
        return self.weight.dtype if self.factor is None else np.result_type(self.weight, self.factor)

    def factors(self) -> np.ndarray:
        """Return a float32 for each row, as a kernel reads them."""
        return np.full(len(self.weight), 1 if self.factor is None else self.factor.ravel(), np.float32)

    def rows(self, start: int, end: int) -> np.ndarray:
        """Return a slice of the product."""
        if self.factor is None:
            return self.weight[start:end]
        return _checked_product(self.key, 0, self.weight[start:end], self.factor[start:end])


@savable
def _on_scaled(function: Callable[..., Any], options: Any, key: Hashable, *arrays: np.ndarray) -> object:
    weight, factor = (*arrays, None)[:2]
    if factor is not None:
        _check_factor(key, factor)
    return function(Scaled(weight, factor, key), *options)  # type: ignore[arg-type]


def then_unscaled(weight: Derivation, function: Callable[..., Any], *options: Hashable) -> Derivation:
    """As `weight.then`, for a function of a `Scaled`. So a scaled weight is never made whole."""
    last: Any = weight.function
    is_scaled = getattr(last, "func", None) is _checked_product and last.args[1] == 0
    key, operands = (last.args[0], weight.operands) if is_scaled else (None, (weight,))
    call = functools.partial(_on_scaled, function, options, key)
    return dataclasses.replace(weight.then(function, *options), function=call, operands=operands)
