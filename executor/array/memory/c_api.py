"""The little of Python's and NumPy's C interfaces that is called from Python."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
WORD, OBJECT = ctypes.c_int64, ctypes.py_object

EMPTY, SET_HANDLER, DEFAULT_HANDLER = 184, 304, 306  # places in NumPy's table


def function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Return one of Python's C functions."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def word_at(address: int) -> int:
    """Return the int64 at an address."""
    return WORD.from_address(address).value


def in_numpy(place: int) -> int:
    """Return an entry of NumPy's table of C functions."""
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    return word_at(function("PyCapsule_GetPointer", WORD, OBJECT, WORD)(capsule, 0) + 8 * place)


def for_good(thing: T) -> T:
    """Keep an object alive even while the interpreter shuts down, since machine code has its address."""
    function("Py_IncRef", None, OBJECT)(thing)
    return thing


def lasting_words(words: Iterable[int]) -> int:
    """Return the address of some int64 that are never freed."""
    return for_good(np.array([*words], np.int64)).ctypes.data
