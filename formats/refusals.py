"""Telling a fault of a model's file from a fault of the code that translates it."""

import contextlib
import traceback
from collections.abc import Iterator

from treadle.graph.rules import is_blamed

from .loaded import ModelFileError

# What reading or translating a malformed file can raise.
_FAULTS = (ValueError, TypeError, IndexError, ArithmeticError)
_CHECKING_LAYERS = ("treadle.graph.", "treadle.ops.")


class Misfit(ModelFileError):
    """A node cannot run on the shapes or the constants that it is given."""


@contextlib.contextmanager
def reading(subject: object = None) -> Iterator[None]:
    """Read part of a file. Whatever goes wrong is the file's fault, and gets `subject` in front."""
    try:
        yield
    except _FAULTS as error:
        raise ModelFileError(f"{subject}: {error}" if subject else str(error)) from None


def _is_from_an_op(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals["__name__"].startswith(_CHECKING_LAYERS) for frame, _ in frames)


@contextlib.contextmanager
def translating(subject: str | None = None) -> Iterator[None]:
    """Run a translation, and put `subject` in front of its refusal.

    A translation refuses by raising ModelFileError, or by applying an op whose own checks fail. Any other
    error is a bug, and comes out as a RuntimeError so that no handler of bad files or inputs takes it.
    """
    try:
        yield
    except _FAULTS as error:
        about = f"{subject}: " if subject else ""
        if isinstance(error, ModelFileError):
            raise type(error)(f"{about}{error}") from None
        if _is_from_an_op(error):
            is_misfit = is_blamed(error) and not isinstance(error, TypeError)
            raise (Misfit if is_misfit else ModelFileError)(f"{about}{error}") from None
        raise RuntimeError(f"{about}a bug in Treadle's reader raised {error!r}") from error
