"""The contents of a small array as inputs of a regime, so that one lowering serves many values of it.

A regime's inputs are symbolic only from 2 up. So an integer is two words: a tag with its sign and its high
bits, which is always pinned, and its low bits. Anything else is its raw bits, plus 2.
"""

import functools
from typing import Any

import numpy as np

from .arrays import array_of_sizes, from_sizes
from .integer_ops import MOST_ELEMENTS
from .regime import Regime

_LOW = 32  # bits


def _is_few_integers(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" and array.size <= MOST_ELEMENTS


def _word_dtype(dtype: np.dtype) -> str:
    return f"u{min(dtype.itemsize, _LOW // 8)}"


def setting_words(array: np.ndarray) -> list[int]:
    """Return the inputs that stand for an array's contents."""
    if not _is_few_integers(array):
        return [word + 2 for word in np.frombuffer(array.tobytes(), _word_dtype(array.dtype)).tolist()]
    words: list[int] = []
    for number in array.ravel().tolist():
        high, low = divmod(~number if number < 0 else number, 1 << _LOW)
        words += 2 * high + (number < 0), low
    return words


def _from_words(dtype: np.dtype, shape: tuple[int, ...], *words: int) -> np.ndarray:
    return np.array([word - 2 for word in words], _word_dtype(dtype)).view(dtype).reshape(shape)


def symbolic_setting(regime: Regime, position: int, name: str, array: np.ndarray, is_open: bool) -> Any:
    """Return the array whose words are the regime's inputs from `position` on. Unless open, it is pinned."""
    words, positions = setting_words(array), iter(range(position, len(regime.inputs)))

    def word(label: str, value: int, is_free: bool) -> Any:
        return regime.input(next(positions), label, None if is_open and is_free else value)

    if not _is_few_integers(array):
        bits = [word(f"the bits of {name}", value, True) for value in words]
        return from_sizes(functools.partial(_from_words, array.dtype, array.shape), array.shape, *bits)
    numbers = []
    for index, (tag, low) in enumerate(zip(words[::2], words[1::2], strict=True)):
        label = f"{name}[{index}]" if array.ndim else name
        word(f"the sign of {label}", tag, False)
        number = (tag // 2 << _LOW) + word(f"~{label}" if tag % 2 else label, low, tag < 2)
        numbers.append(-1 - number if tag % 2 else number)
    return array_of_sizes(numbers, array.shape, array.dtype)
