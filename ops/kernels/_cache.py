"""Finding a kernel's machine code: in this process, on disk, or from the compiler."""

import contextlib
import contextvars
import functools
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._target import Target, target

_SOURCES = Path(__file__).parent
_RELATIVE_IMPORT = re.compile(r"^from \.(\w+) import|^from \. import (\w+)", re.MULTILINE)
_DIGEST = hashlib.sha256().digest_size

_addresses: dict[tuple[Any, ...], int] = {}
_listener: contextvars.ContextVar[Callable[[str], object] | None] = contextvars.ContextVar("", default=None)

# A fork must not copy a compiler that is halfway through, with its own locks held.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Kernel:
    """A function of the C type `int64 kernel(int64 *args, int64 tile, int64 scratch)`; 0 means success.

    `module` is a file of this package and `factory` a function in it. Called with the target and `options`,
    it returns the Python function to compile. Options are plain data, such as dtype names; sizes belong in
    `args`, so that a new shape compiles nothing.
    """

    __slots__ = ("key",)

    def __init__(self, module: str, factory: str, *options: Any) -> None:
        self.key = (module, factory, target(), options)

    @property
    def address(self) -> int:
        """The machine code's address, which stays valid for the life of the process."""
        if self.key not in _addresses:
            with _lock:
                if self.key not in _addresses:
                    _addresses[self.key] = _load(*self.key)
        return _addresses[self.key]


@contextlib.contextmanager
def compiling(listener: Callable[[str], object]) -> Iterator[None]:
    """Call `listener(name)` before each kernel that this thread compiles inside the block."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def cache_folder() -> Path:
    """Return the folder of compiled kernels: TREADLE_CACHE_DIR, or one in the user's cache folder."""
    import platformdirs

    return Path(os.environ.get("TREADLE_CACHE_DIR") or platformdirs.user_cache_path("treadle"))


def _load(module: str, factory: str, unit: Target, options: tuple[Any, ...]) -> int:
    import llvmlite.binding as llvm

    identity = repr(
        (factory, unit, options, _source_digest(module), _source_digest("_compiler"), _versions())
    )
    name = f"{factory}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    code = _read(name)
    if code is None:
        if listener := _listener.get():
            listener(factory)
        from ._compiler import compile_kernel

        code = compile_kernel(module, factory, unit, options, name)
        _write(name, code)
    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return linker.get_function_address(name)


@functools.cache
def _source_digest(module: str) -> str:
    """Hash a module's text with that of every module of this package that it imports."""
    text = (_SOURCES / f"{module}.py").read_text(encoding="utf-8")
    imported = sorted(first or second for first, second in _RELATIVE_IMPORT.findall(text))
    return hashlib.sha256("".join([text, *map(_source_digest, imported)]).encode()).hexdigest()


@functools.cache
def _versions() -> tuple[str, ...]:
    from importlib.metadata import version

    import llvmlite.binding as llvm

    return version("numba"), version("llvmlite"), llvm.get_process_triple()


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    linker._owned = True  # never freed: tasks still run kernels while the interpreter shuts down
    return linker


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    """Return the cached code, or None if it is missing or damaged."""
    try:
        stored = (cache_folder() / f"{name}.kernel").read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: no home folder
        return None
    code = stored[_DIGEST:]
    return code if stored[:_DIGEST] == _checksum(name, code) else None


def _write(name: str, code: bytes) -> None:
    """Store the code atomically. With nowhere to write, the next process just compiles it again."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, name)
            draft.write_bytes(_checksum(name, code) + code)
            draft.replace(folder / f"{name}.kernel")
