"""Putting machine code in the place of NDArray's operators. It falls back on the methods that it replaces.

An op on a small array takes NumPy a few hundred nanoseconds, which is less than Python needs to decide
anything about it. `kernels/cpu/eager/` has the code; nothing but speed depends on whether it is installed.
"""

import ctypes
import sys
import sysconfig
import threading
from types import WrapperDescriptorType
from typing import Any, NoReturn

import numpy as np

from treadle.engine.lowlevel import (
    BYTES_MADE,
    GATE,
    HELD_BACK,
    LAST_MADE,
    LOCK,
    SMALLEST,
    MemoryVar,
    next_number,
    written_var,
)
from treadle.graph import get
from treadle.host.fork import ProcessLock
from treadle.kernels import Kernel
from treadle.kernels.arguments import eager as at

from . import compiled, products
from .checks import ARRAY_DTYPES
from .eager import quiet
from .elementwise import masks, recording
from .fusion import reductions
from .fusion.board import BOARD, invite_for_brief_loop
from .fusion.holding import hold, let_go
from .fusion.layouts import FORTRAN
from .fusion.leaves import Rolled
from .fusion.methods import method_of
from .fusion.routines import Routine
from .fusion.terms import Term
from .memory import c_api
from .memory.c_api import OBJECT, WORD, for_good, lasting_words, word_at
from .memory.ordered import BRIEF_ELEMENTS
from .memory.recycling import recycler
from .storage import Storage

_BRIEF_LOOP = 1_000_000  # nanoseconds
_FAST_CALL = 0x80  # METH_FASTCALL
_KERNELS = (
    "methods.dispatch",
    "methods.entries",
    "loops.evaluate",
    "masks.move",
    "memory.obtain",
    "memory.give_back",
)
_OPS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "matmul": "matmul", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift", "pow": "power", "neg": "negative", "abs": "absolute",
    "invert": "invert", "lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
_ARRAY_SLOTS = "memory", "number", "term", "variable", "is_scalar", "is_used", "last_row", "updates"
_VARIABLE_SLOTS = "idle", "shared", "owner", "last_write", "readers", "nbytes", "made"

_installing = ProcessLock()
_replaced: list[tuple[object, str, object]] = []  # owners, names, and what they had


def _keep(thing: object) -> int:
    return id(for_good(thing))


def _description(descriptor: object) -> int:
    """Return the address of the C structure that a descriptor was made from. Three words precede it."""
    return word_at(id(descriptor) + object.__basicsize__ + 24)


def _offset(kind: type, name: str) -> int:
    """Return where instances have a slot: the third word of its PyMemberDef."""
    return word_at(_description(getattr(kind, name)) + 16)


def _method(name: str) -> int:
    return for_good(method_of(get(name))).address


def _refuse_deletion(*args: object) -> NoReturn:
    raise AttributeError("__delitem__")


def _operator(kind: type, name: str) -> at.Operator:
    op = _OPS.get(name[1:] if name in at.IN_PLACE else name)
    forward = getattr(kind, f"__{name}__", _refuse_deletion)
    return at.Operator(
        method=_method(op) if op else 0,
        forward=_keep(forward),
        reflected=_keep(getattr(kind, f"__r{name}__", None)),
    )


def _runtime(kind: type[Storage], kernels: dict[str, int]) -> at.Runtime:
    codes = [code for code in np.typecodes["All"] if np.dtype(code) in ARRAY_DTYPES]
    numpys = {"i": at.NUMPY_INTEGER, "u": at.NUMPY_INTEGER, "c": at.NUMPY_COMPLEX}
    numbers = {np.dtype(code).type: numpys.get(np.dtype(code).kind, at.NUMPY_REAL) for code in codes}
    objects = {
        "array_type": kind, "term_type": Term, "ndarray_type": np.ndarray, "exception": Exception,
        "rolled_type": Rolled, "fortran": FORTRAN, "hold": hold, "let_go": let_go,
        "numbers": {**numbers, complex: at.COMPLEX}, "acquire": LOCK.acquire, "release": LOCK.release,
        "next_number": next_number, "recent": HELD_BACK.recent, "by_variable": HELD_BACK.by_variable,
        "blank": written_var(0), "out": (sys.intern("out"),), "quiet": quiet.copy(),
        "recycling": recycler().context.copy(), "invite": invite_for_brief_loop,
    }  # fmt: skip
    return at.Runtime(
        **{name: _keep(thing) for name, thing in objects.items()},
        **{name: _offset(kind, f"_{name}") for name in _ARRAY_SLOTS},
        **{name: _offset(MemoryVar, name) for name in _VARIABLE_SLOTS},
        **{name: kernels[name] for name in ("dispatch", "evaluate", "move")},
        **{name: _method(name) for name in ("square", "copy", "where")},
        version=_offset(MemoryVar, "writes"),
        loop=_offset(Routine, "loop"),
        dtypes=sum({1 << np.dtype(code).num for code in codes}),
        gate=for_good(GATE).buffer_info()[0],
        last_made=for_good(LAST_MADE).buffer_info()[0],
        bytes_made=for_good(BYTES_MADE).buffer_info()[0],
        smallest=SMALLEST,
        blank_size=MemoryVar.__basicsize__,
        main_thread=threading.main_thread().ident or 0,
        empty=c_api.in_numpy(c_api.EMPTY),
        board=BOARD,
        deferred=recording.DEFERRED,
        windowed=recording.WINDOWED,
        brief=BRIEF_ELEMENTS,
        brief_mask=masks.LARGE,
        brief_loop=_BRIEF_LOOP,
        serial_product=products.SERIAL,
        fused_reduction=reductions.LEAST,
        operators=[_operator(kind, name) for name in at.OPERATORS],
    )


def install(kind: type[Storage], may_compile: bool) -> None:
    """Give a class the compiled methods, if they are at hand or may be compiled. They rely on the GIL."""
    if sysconfig.get_config_var("Py_GIL_DISABLED") or LOCK._is_owned():
        return
    kernels = {name.split(".")[1]: Kernel(*f"eager.{name}".rsplit(".", 1)) for name in _KERNELS}
    if not may_compile and not all(kernel.is_at_hand for kernel in kernels.values()):
        return
    addresses = {name: kernel.address for name, kernel in kernels.items()}
    entries = ctypes.PYFUNCTYPE(WORD, WORD, WORD, WORD)(addresses["entries"])
    with _installing():
        if _replaced:
            return
        table = np.zeros(len(at.OPERATORS + at.FUNCTIONS), np.int64)
        runtime = lasting_words(_runtime(kind, addresses))
        entries(runtime, table.ctypes.data, 0)
        functions = dict(zip(at.OPERATORS + at.FUNCTIONS, table.tolist(), strict=True))
        changes: list[tuple[object, str, object]]
        changes = [(compiled, name, _function(name, functions[name])) for name in at.FUNCTIONS]
        changes += [(kind, name, wrapper) for name, wrapper in _wrappers(kind, functions).items()]
        _replaced.extend((owner, name, vars(owner).get(name)) for owner, name, _ in changes)
        for change in changes:
            setattr(*change)


def uninstall() -> None:
    """Put the methods in Python back."""
    while _replaced:
        owner, name, old = _replaced.pop()
        delattr(owner, name) if old is None else setattr(owner, name, old)


def _function(name: str, address: int) -> Any:
    """Return a built-in function, from the words of a PyMethodDef."""
    text = for_good(ctypes.create_string_buffer(name.encode()))
    definition = lasting_words([ctypes.addressof(text), address, _FAST_CALL, 0])
    return c_api.function("PyCFunction_NewEx", OBJECT, WORD, WORD, WORD)(definition, 0, 0)


def _wrappers(kind: type, functions: dict[str, int]) -> dict[str, object]:
    """Return special methods like those of a C type. Python then calls their C functions directly."""
    wrap, found = c_api.function("PyDescr_NewWrapper", OBJECT, OBJECT, WORD, WORD), {}
    for name in at.OPERATORS:
        address = functions[at.COMPARISONS[0] if name in at.COMPARISONS else name]
        for special in f"__{name}__", f"__r{name}__":
            model = vars(np.ndarray).get(special)
            if isinstance(model, WrapperDescriptorType) and name != "delitem":
                found[special] = wrap(kind, _description(model), address)
    return found
