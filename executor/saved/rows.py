"""Lowered steps as rows of JSON, and back.

A row is the name of a kind and then its parts. A part is a number, a string or None, or `[n]` for what an
earlier row made. The kinds are the few below. Of ops there are only the built-in ones, and of functions only
those that are marked `savable`, so rows can neither name nor hold any other code.
"""

import functools
import json
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from treadle.graph import Op, TensorType
from treadle.graph.registry import registry
from treadle.graph.sizes import Guard, Real, Regime, Size, SizedArray, peek
from treadle.graph.sizes.values import SAVABLE
from treadle.host.imports import import_module
from treadle.kernels import Kernel
from treadle.lowering import Buffer, Source, Step, View, aligned_empty
from treadle.lowering.buffers import Derivation
from treadle.lowering.shortcuts import fail
from treadle.lowering.steps import EitherKernel

RESTORED = "restored"  # the shortcut that fails where a restored step cannot say why its kernel did
LARGEST_CONSTANTS = 2**20  # bytes

_FOREIGN: list[Any] = [min, max, int, np.asarray, np.broadcast_to, np.ndarray.reshape]
_FOREIGN += [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")]
_FUNCTIONS = {function.__qualname__: function for function in _FOREIGN}
_PLANNERS = tuple(f"treadle.{layer}." for layer in ("graph", "lowering", "ops", "subgraph"))
_HOLDS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}
_AS_IS = frozenset([int, str, bool, type(None)])


class Unsavable(Exception):
    """Steps hold something that rows cannot."""


class OutsideRegime(Exception):
    """The present sizes fail a guard."""


def _function_name(function: Any) -> list[str]:
    for table, name in (
        (_FUNCTIONS, getattr(function, "__qualname__", "")),
        (SAVABLE, f"{getattr(function, '__module__', '')}.{getattr(function, '__name__', '')}"),
    ):
        if table.get(name) is function:
            return [name]
    raise Unsavable(function)


def _function(name: str) -> Any:
    if name not in _FUNCTIONS and name not in SAVABLE and name.startswith(_PLANNERS):
        import_module(name.rpartition(".")[0])  # only lowering has needed it so far
    return _FUNCTIONS.get(name) or SAVABLE[name]


def _op_name(op: Op) -> list[str]:
    if registry.get(op.name) is not op:
        raise Unsavable(op)
    return [op.name]


def _dtype_name(dtype: np.dtype) -> list[str]:
    if dtype.kind not in "biufc":
        raise Unsavable(dtype)
    return [dtype.str]


def _array_parts(array: np.ndarray) -> list[object]:
    """Return all the bytes that an array spans, since steps rely on its strides."""
    low, high = byte_bounds(array) if array.size else (0, 0)
    if high - low > LARGEST_CONSTANTS or min(array.strides, default=0) < 0:
        raise Unsavable(array.shape)
    span = as_strided(array, [(high - low) // array.itemsize], [array.itemsize])
    return [array.dtype, array.shape, array.strides, span.tobytes()]


def _array(dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], data: bytes) -> np.ndarray:
    (memory := aligned_empty(len(data)))[:] = np.frombuffer(data, np.uint8)
    return np.ndarray(shape, dtype, memory, 0, strides)


def _sized_array_parts(array: SizedArray) -> list[object]:
    return [
        array.function,
        array.args,
        array.shape,
        None if array.elements is None else [*array.elements.flat],
    ]


def _sized_array(function: Any, args: tuple[Any, ...], shape: tuple[int, ...], elements: Any) -> SizedArray:
    array = SizedArray(function, args, shape)
    if elements is not None:
        array.elements = np.fromiter(elements, object, len(elements)).reshape(shape)
    return array


def _step_parts(step: Step) -> list[object]:
    if step.kernel is None or step.target:
        raise Unsavable(step.name)
    # Any other explanation of a failure is left to a plan that has been lowered.
    is_shortcut = step.function is None or getattr(step.function, "func", None) is fail
    explain = step.function if is_shortcut and not step.views else functools.partial(fail, RESTORED)
    work = step.kernel, tuple(step.args), step.tiles, step.cost, step.scratch, step.is_serial
    return [step.name, step.op, step.reads, step.writes, step.block, *work, explain, step.overwrites]


def _step(name: str, op: str, reads: Any, writes: Any, block: int, *parts: Any) -> Step:
    fields = "kernel", "args", "tiles", "cost", "scratch", "is_serial", "function", "overwrites"
    return Step(name, op, reads, writes, None, block, **dict(zip(fields, parts, strict=True)))


def _buffer_parts(buffer: Buffer) -> list[object]:
    return [
        buffer.source.name,
        buffer.origin,
        buffer.high,
        buffer.low,
        buffer.on_device,
        None,
        buffer.strides,
    ]


class _Kind(NamedTuple):
    name: str
    parts: Callable[[Any], Iterable[object]]
    make: Callable[..., object] | None  # None if that takes the regime


_KINDS: dict[type, _Kind] = {
    tuple: _Kind("tuple", iter, lambda *items: items),
    list: _Kind("list", iter, lambda *items: list(items)),
    frozenset: _Kind("set", iter, lambda *items: frozenset(items)),
    dict: _Kind("dict", dict.items, lambda *items: dict(items)),
    slice: _Kind("slice", operator.attrgetter("start", "stop", "step"), slice),
    type(...): _Kind("...", lambda _: [], lambda: ...),
    bytes: _Kind("bytes", lambda data: [data.hex()], bytes.fromhex),
    float: _Kind("float", lambda x: [np.float64(x)], float),  # a NaN, whose bits JSON would lose
    np.ndarray: _Kind("array", _array_parts, _array),
    np.generic: _Kind("scalar", lambda x: [np.asarray(x)], lambda array: array[()]),
    np.dtype: _Kind("dtype", _dtype_name, np.dtype),
    functools.partial: _Kind(
        "partial",
        lambda f: [f.func, f.args, f.keywords],
        lambda f, args, named: functools.partial(f, *args, **named),
    ),
    object: _Kind("function", _function_name, _function),
    Op: _Kind("op", _op_name, registry.__getitem__),
    TensorType: _Kind("type", iter, TensorType),
    Size: _Kind("size", lambda size: size.terms.items(), None),
    Real: _Kind("real", operator.attrgetter("function", "args"), None),
    Guard: _Kind("guard", iter, None),
    SizedArray: _Kind("sized", _sized_array_parts, _sized_array),
    Kernel: _Kind("kernel", lambda kernel: [*kernel.key[:2], *kernel.key[3]], Kernel),
    EitherKernel: _Kind("either", iter, EitherKernel),
    Derivation: _Kind(
        "derivation", operator.attrgetter("key", "function", "operands", "parameters"), Derivation
    ),
    Buffer: _Kind("buffer", _buffer_parts, lambda s, *parts: Buffer(Source[s], *parts)),
    View: _Kind(
        "view",
        operator.attrgetter("buffer", "dtype", "shape", "strides", "offset"),
        functools.partial(View, cast(Any, None)),
    ),
    Step: _Kind("step", _step_parts, _step),
}
_SHARED = frozenset(
    ["tuple", "set", "bytes", "dtype", "type", "kernel", "partial"]
)  # whose identity is of no account


class Writer:
    """Collects the rows of things that belong to one regime."""

    def __init__(self, regime: Regime) -> None:
        self.rows: list[str] = []
        self._regime = regime
        self._written: dict[
            int, tuple[object, str]
        ] = {}  # by id, with the item, so that the id stays its own
        self._equal: dict[str, str] = {}

    def part(self, item: Any) -> str:
        """Write the rows that something needs, and return the JSON that stands for it."""
        kind = type(item)
        if kind is int:
            return str(item)
        if kind in _AS_IS or (kind is float and not math.isnan(item)):
            return json.dumps(item)
        if (written := self._written.get(id(item))) is None:
            if (kind is Size or kind is Real) and item.regime is not self._regime:
                raise Unsavable("a size of another regime")
            family = next((base for base in (np.generic, np.dtype) if issubclass(kind, base)), object)
            name, parts, _ = _KINDS.get(kind) or _KINDS[family]
            written = self._written[id(item)] = item, self._row(name, parts(item))
        return written[1]

    def _row(self, name: str, parts: Iterable[object]) -> str:
        row = ",".join([f'["{name}"', *map(self.part, parts)]) + "]"
        if name not in _SHARED or row not in self._equal:
            self._equal[row] = f"[{len(self.rows)}]"
            self.rows.append(row)
        return self._equal[row]

    def regime(self, first_atom: int = 0, first_guard: int = 0) -> None:
        """Write the later atoms and guards. A guard comes as early as it can, since atoms may rely on it."""

        def last_atom(guard: Guard) -> int:
            terms = guard.size.terms if type(guard.size) is Size else {}
            return max((atom for monomial in terms for atom in monomial), default=-1)

        guards = sorted(self._regime.guards[first_guard:], key=last_atom, reverse=True)
        for number, atom in enumerate(self._regime.atoms[first_atom:], first_atom):
            while guards and last_atom(guards[-1]) < number:
                self.part(guards.pop())
            self._row("atom", [atom.function, atom.args])
        for guard in guards:
            self.part(guard)

    def text(self) -> bytes:
        """Return the rows so far."""
        return f"[{','.join(self.rows)}]".encode()


def read(text: bytes, regime: Regime) -> Any:
    """Return what the last row makes. Atoms and guards are added to the regime, at its own sizes."""

    def add_guard(*parts: Any) -> None:
        if not _HOLDS[(guard := Guard(*parts)).relation](peek(guard.size), 0):
            raise OutsideRegime
        regime.guards.append(guard)

    makers: dict[str, Any] = {kind.name: kind.make for kind in _KINDS.values()}
    makers |= {"size": lambda *terms: regime.size_of(dict(terms)), "real": regime.real}
    makers |= {"atom": regime.append_atom, "guard": add_guard}
    made: list[object] = []
    for name, *parts in json.loads(text):
        made.append(makers[name](*[made[part[0]] if type(part) is list else part for part in parts]))
    regime.guards.sort(key=operator.attrgetter("number"))
    return made[-1]
