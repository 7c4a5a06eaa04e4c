"""The cache folder. Its entries are named by all that they depend on, and guarded by a checksum."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

_DIGEST = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Return the folder of compiled kernels: TREADLE_CACHE_DIR, or one in the user's cache folder."""
    import platformdirs

    return Path(os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_path("treadle"))


def _folder_of(package: str) -> Path:
    """Find a package without importing it, which would load LLVM."""
    return Path(find_spec(package).origin).parent  # type: ignore[union-attr, arg-type]


def sources_in(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Yield the Python files of a package. A hidden one is an editor's."""
    for entry in os.scandir(folder):
        if entry.name.endswith(".py") and not entry.name.startswith("."):
            yield entry
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from sources_in(entry.path)


def _hash_of(path: str) -> bytes:
    status = os.stat(path)
    return _hash_of_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.cache
def _hash_of_version(path: str, *version: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.read()).digest()


def _installation() -> str:
    """Hash all that machine code depends on, apart from a kernel's own key.

    The source is this whole package, and an import contract lets the rest of Treadle in only through
    options.
    """
    import numpy as np

    files = sorted(entry.path for entry in sources_in(Path(__file__).parents[1]))
    parts = (
        [*map(_hash_of, [*files, str(_folder_of("llvmlite") / "_version.py")])],
        # The replay kernel reads tuples and arrays, whose layouts differ between builds of Python.
        (sys.hexversion, EXTENSION_SUFFIXES[0], object.__basicsize__, tuple.__basicsize__),
        np.__version__,  # which also fits the polynomials
        [path.stat().st_size for path in sorted(_folder_of("llvmlite").glob("binding/*llvmlite.*"))],  # LLVM
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


_first_installation = functools.cache(_installation)


def name_of(label: str, key: object) -> str:
    """Return a name that differs with the key's `repr` and with the installation."""
    identity = repr((key, _first_installation()))
    return f"{label}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def clear() -> None:
    """Remove every entry, and leave the folder's other files alone."""
    for pattern in ("*.kernel", "host_*.processor", "[0-9]_*.plan"):
        for path in cache_folder().glob(pattern):
            path.unlink(missing_ok=True)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def read(name: str) -> bytes | None:
    """Return an entry, or None if it is missing or damaged."""
    try:
        stored = (cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: no home folder
        return None
    contents = stored[_DIGEST:]
    return contents if stored[:_DIGEST] == _checksum(name, contents) else None


def write(name: str, contents: bytes) -> None:
    """Store an entry atomically. With nowhere to write, the next process just makes it again."""
    import tempfile

    if name.endswith(".kernel") and _installation() != _first_installation():
        return  # an upgrade came between the name and the source that was compiled
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, name)
            draft.write_bytes(_checksum(name, contents) + contents)
            draft.replace(folder / name)
