"""Finding a kernel's machine code: in this process, on disk, or from the compiler."""

import contextlib
import contextvars
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..arguments.declaration import DECLARATIONS, Declaration
from .exclusive import exclusively
from .symbols import missing_symbols
from .target import Target, target

_Key = tuple[str, str, Target, tuple[object, ...]]  # module, factory, target, options

_DIGEST = hashlib.sha256().digest_size

_addresses: dict[_Key, int] = {}
_listener: contextvars.ContextVar[Callable[[str], object] | None] = contextvars.ContextVar("", default=None)


class Kernel:
    """A function of the C type `int64 kernel(int64 *args, int64 tile, int64 scratch)`; 0 means success.

    `module` is a file of `kernels/cpu` and `factory` a function in it. Called with the target and `options`,
    it returns the Python function to compile. Options are plain data, such as dtype names; sizes belong in
    `args`, so that a new shape compiles nothing. `kernels.arguments` declares what `args` holds.
    """

    __slots__ = ("key",)

    def __init__(self, module: str, factory: str, *options: object) -> None:
        self.key = (module, factory, target(), options)

    def __repr__(self) -> str:
        return f"<kernel {self.key[0]}.{self.key[1]}>"

    @property
    def arguments(self) -> Declaration | None:
        """The declaration of the kernel's arguments."""
        return DECLARATIONS.get(f"{self.key[0]}.{self.key[1]}")

    def check(self, args: object) -> None:
        """Raise TypeError unless `args` is an instance of the kernel's own declaration."""
        if type(args) is not self.arguments:
            cause = f"it takes {self.arguments.__name__}" if self.arguments else "no declaration lists it"
            raise TypeError(f"{self} does not take {type(args).__name__}: {cause}")

    @property
    def is_loaded(self) -> bool:
        """Whether this process has the machine code already."""
        return self.key in _addresses

    @property
    def is_at_hand(self) -> bool:
        """Whether the machine code can be had without compiling."""
        return self.key in _addresses or exclusively(_load, self.key)

    @property
    def address(self) -> int:
        """The machine code's address, which stays valid for the life of the process."""
        if self.key not in _addresses and not exclusively(_load, self.key):
            if listener := _listener.get():
                listener(self.key[1])
            exclusively(_compile, self.key)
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


def _load(key: _Key) -> bool:
    """Link a kernel from the disk, if it is there and this process has all that it calls. Return whether."""
    if key not in _addresses:
        name = _name(key)
        code = _read(name)
        if code is None or missing_symbols(code):
            return False
        _addresses[key] = _link(name, code)
    return True


def _compile(key: _Key) -> None:
    if _load(key):  # another thread or process was quicker
        return
    from .compiler import compile_kernel

    name = _name(key)
    code = compile_kernel(*key, name)
    if _installation() == _first_installation():  # or else an upgrade came between the name and the code
        _write(name, code)
    _addresses[key] = _link(name, code)


def _name(key: _Key) -> str:
    identity = repr((key, _first_installation()))
    return f"{key[1]}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"


def _installation() -> str:
    """Hash all that machine code depends on, apart from a kernel's own key.

    The source is this whole package, and an import contract lets the rest of Treadle in only through
    options. numba's settings are not here, because `dsl/pipeline.py` lets none of them have an effect.
    """
    import llvmlite
    import llvmlite.binding as llvm
    import numpy as np

    numba: Any = find_spec("numba")  # importing it takes longer than all the rest of a warm start
    files = [
        *sorted(Path(__file__).parents[1].rglob("[!.]*.py")),
        Path(numba.origin).with_name("_version.py"),
    ]
    parts = (
        [hashlib.sha256(path.read_bytes()).digest() for path in files],
        # The replay kernel reads tuples and arrays, whose layouts differ between builds of Python.
        (sys.hexversion, EXTENSION_SUFFIXES[0], object.__basicsize__, tuple.__basicsize__),
        np.__version__,  # which also fits the polynomials
        (llvmlite.__version__, llvm.llvm_version_info, llvm.get_process_triple()),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


_first_installation = functools.cache(_installation)


def _link(name: str, code: bytes) -> int:
    import llvmlite.binding as llvm

    linker = _linker()
    linker.add_object_file(llvm.ObjectFileRef.from_data(code))
    linker.finalize_object()
    return linker.get_function_address(name)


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
