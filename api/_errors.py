"""Saying which of many batches or files an error belongs to."""

import contextlib
from collections.abc import Iterator

# Bad input, as opposed to a fault in Treadle. The more specific kinds come first.
EXPECTED = (
    TypeError,
    IndexError,
    ValueError,
    ArithmeticError,
    ImportError,
    MemoryError,
    OSError,
    RuntimeError,
)


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Raise an error from inside again as its built-in kind, with `subject` in front of its message."""
    try:
        yield
    except Exception as error:
        kind = next((kind for kind in EXPECTED if isinstance(error, kind)), None)
        raise (kind or RuntimeError)(f"{subject}: {error if kind else repr(error)}") from error
