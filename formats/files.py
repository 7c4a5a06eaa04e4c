"""Opening a model's files: checking that each could hold a model, and noting which were read."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from . import bad_downloads
from .loaded import ModelFileError

Source = str | os.PathLike[str]

_reads: ContextVar[list[Path]] = ContextVar("reads")


@contextlib.contextmanager
def listing_reads() -> Iterator[list[Path]]:
    """Collect the files that models are read from inside the block, parameters and external data too."""
    token = _reads.set([])
    try:
        yield _reads.get()
    finally:
        _reads.reset(token)


def start_of(path: Path) -> bytes:
    """Return the first bytes of a file that a model is about to be read from."""
    _reads.get([]).append(path)
    with path.open("rb") as file:
        return file.read(bad_downloads.START)


def checked_file(source: Source) -> Path:
    """Return the path of a file that could hold a model: not empty, and not left by a failed download."""
    path = Path(source)
    if path.exists() and not path.is_file() and not path.is_dir():
        raise ModelFileError(f"{path}: expected a regular file, got a pipe or a device")
    if not (start := start_of(path)):
        raise ModelFileError(f"{path}: the file is empty")
    check_start(start, path)
    return path


def is_safetensors(start: bytes) -> bool:
    """Return whether a file starts with a header's length, which may be any, and then the header."""
    return start[8:9] == b"{" and b"\0" in start[:8]


def check_start(start: bytes, subject: object) -> None:
    """Refuse a file that starts as an archive does, or as what a failed download leaves."""
    if is_safetensors(start):
        return
    is_json = bad_downloads.as_text(start).startswith(("{", "["))  # its reader says more
    kind = bad_downloads.placeholder(start) or bad_downloads.archive(start)
    if kind := kind or (None if is_json else bad_downloads.message(start)):
        raise ModelFileError(f"{subject}: this is {kind}")
