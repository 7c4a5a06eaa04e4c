"""Arrays made from parameters ahead of a run, such as packed weights, and when they are made again."""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import reads_stamp, versions
from treadle.graph.sizes import peek
from treadle.host.fork import ProcessLock
from treadle.host.paging import Spilled
from treadle.lowering import Buffer, ShortcutFailed
from treadle.lowering.buffers import aligned_array

from .array.memory.sharing import outermost
from .array.ndarray import NDArray
from .program.threads import device_turn, side_by_side
from .slab import Slab

_SMALL, _LARGE = 2**17, 2**24  # bytes of a derived array


class Parameter:
    """Tells whether a bound array's contents have changed."""

    def __init__(self, array: NDArray) -> None:
        self.array = array
        self._last: tuple[bytearray, object] | None = None  # the contents at the last look, and their stamp
        self._lock = ProcessLock()

    def stamp(self, version: int | None) -> Hashable:
        """Return something that is equal at two runs only if the contents are.

        The version does for that. There is none if the memory can change while the version stays: because
        NumPy or another library shares it, or because the run is inside a task that writes it.
        """
        if version is not None:
            self._last = None
            return version
        contents = self.array._data.ravel("K").view(np.uint8).data
        with self._lock():
            if self._last is None or self._last[0] != contents:
                self._last = bytearray(contents), object()
            return self._last[1]

    @property
    def spilled(self) -> Spilled | None:
        """The memory, if it is a file's and can stop being resident. One that keeps changing cannot."""
        memory = outermost(self.array._data).base
        return memory if isinstance(memory, Spilled) and self.array.version <= 1 else None


class Derived:
    """One derived array, which all plans that need it share, and the stamps that it was made from.

    Attributes:
        slab: Where it is first made. Later it gets memory of its own, or slabs with one in use would pile up.
    """

    def __init__(self, buffer: Buffer, parameters: Mapping[str, Parameter]) -> None:
        derivation = buffer.origin
        self.on_device, self.names, self._derivation = buffer.on_device, derivation.parameters, derivation
        self.nbytes = peek(buffer.high)
        self.slab: Slab | None = None
        self._arrays = {name: parameters[name].array._data for name in derivation.parameters}
        self._made: tuple[list[Hashable] | None, object] = (None, None)
        self._lock = ProcessLock()

    def _derive(self, engine: Engine) -> object:
        if self.on_device:
            with np.errstate(all="ignore"):
                return self._derivation.compute(self._arrays.__getitem__)
        slab, self.slab = self.slab, None
        share = functools.partial(side_by_side, engine)
        return self._derivation.materialise(
            self._arrays.__getitem__, share, slab.array if slab else aligned_array
        )

    def current(self, engine: Engine, stamps: Mapping[str, Hashable]) -> object:
        """Return the array, or a ShortcutFailed. The caller's task reads the parameters, so none changes."""
        wanted = [stamps[name] for name in self._arrays]
        with self._lock():
            if self._made[0] != wanted:
                try:
                    self._made = (wanted, self._derive(engine))
                except ShortcutFailed as failure:
                    self._made = (wanted, ShortcutFailed(failure.key))  # without the traceback and its arrays
            return self._made[1]


class _Filled(NamedTuple):
    stamps: list[Hashable] | None
    made: list[object]  # in the order of their slots
    failed: frozenset[Hashable]


class DerivedSlots:
    """The derived arrays of one plan, by slot. Their slots are adjacent."""

    def __init__(self, derived: Mapping[int, Derived], parameters: Mapping[str, Parameter]) -> None:
        self._derived, self._parameters = derived, parameters
        self._vars = [parameter.array._var for parameter in parameters.values()]
        self._filled = _Filled(None, [], frozenset())
        self._checked: tuple[object, _Filled] = None, self._filled  # with the engine's stamp at the time
        self._slots = slice(min(derived), max(derived) + 1)

    def fill(self, engine: Engine, arrays: list[object]) -> frozenset[Hashable]:
        """Put the arrays into their slots, making again those that are out of date.

        Return the keys of the shortcuts that failed. If there are any, the plan must not run.
        """
        checked_at, filled = self._checked
        if (stamp := reads_stamp()) is None or stamp is not checked_at:
            filled = self._filled
            if (now := versions(self._vars)) != filled.stamps:
                filled = self._refresh(engine, now)
            self._checked = None if None in now else stamp, filled
        arrays[self._slots] = filled.made
        return filled.failed

    def _derive(self, engine: Engine, slot: int, stamps: Mapping[str, Hashable]) -> object:
        made = self._derived[slot].current(engine, stamps)
        for name in self._derived[slot].names:
            if memory := self._parameters[name].spilled:
                memory.release()
        return made

    def _refresh(self, engine: Engine, now: list[int | None]) -> _Filled:
        stamps = {name: each.stamp(v) for (name, each), v in zip(self._parameters.items(), now, strict=True)}
        filled = self._filled
        if filled[0] != [*stamps.values()]:
            here = [slot for slot, each in self._derived.items() if not each.on_device]
            makers = {slot: functools.partial(self._derive, engine, slot, stamps) for slot in self._derived}
            # All threads share each large one. Those come first, while the rest leave room for an original.
            made = {slot: makers.pop(slot)() for slot in here if self._derived[slot].nbytes >= _LARGE}
            # Small ones are all Python, so threads would only take turns, and each turn costs a wake-up.
            made |= {slot: makers.pop(slot)() for slot in here if self._derived[slot].nbytes < _SMALL}
            here = [slot for slot in here if slot in makers]
            made |= zip(here, side_by_side(engine, [makers.pop(slot) for slot in here]), strict=True)
            if makers:
                with device_turn():
                    made |= {slot: make() for slot, make in makers.items()}
            failed = frozenset(item.key for item in made.values() if isinstance(item, ShortcutFailed))
            self._filled = filled = _Filled([*stamps.values()], [made[n] for n in sorted(made)], failed)
        return filled
