"""One run's private memory, and the Python side of a replay."""

import functools
import operator
import os
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import RECALLS, Recorder, interrupt_check, invite
from treadle.graph.sizes import running
from treadle.host.fork import after_fork
from treadle.host.handlers import covering_loops
from treadle.host.placement import current_core, leave_core
from treadle.kernels import CORES
from treadle.kernels import control as at
from treadle.kernels.arguments.sizing import StageRow
from treadle.kernels.cuda import Window, gpu
from treadle.lowering import Step, View, aligned_empty

from .program import Sizing
from .tape import native
from .threads import device_turn, side_by_side

Arrays = tuple[Any, ...]  # NumPy's, and device memory

_NOTHING = np.empty(0, np.uint8)
_BUDGET = 20_000_000  # nanoseconds between returns to Python, where Ctrl-C is noticed
_common = aligned_empty(8 * at.COMMON_SIZE).view(np.int64)
_common.fill(0)
after_fork(lambda: _common.fill(0))


class _Block:
    """Aligned memory that only grows, with its address in a control block."""

    def __init__(self, control: np.ndarray, position: int) -> None:
        self._control, self._position = control, position
        self.array, self.nbytes = _NOTHING, -1

    def lend(self, array: np.ndarray) -> None:
        """Use this memory, for as long as it is enough."""
        self.array, self.nbytes, self._control[self._position] = array, len(array), array.ctypes.data

    def grow(self, nbytes: int) -> None:
        """Make room for `nbytes`, and lose the contents."""
        # Sizes that creep up, as a decoder's do, should not get new pages each time.
        wanted = nbytes + nbytes // 8 if self.nbytes > 0 else nbytes
        self.array, self.nbytes = _NOTHING, -1  # so that the old and the new are never both held
        self.array = aligned_empty(wanted)
        self._control[self._position], self.nbytes = self.array.ctypes.data, wanted


class Frame:
    """An arena, and tables that point into it. It serves any program at any sizes, one run at a time."""

    def __init__(self) -> None:
        self._sizing: Any = None  # the Sizing that the tables hold
        self._device_arena: Any = None
        self._device_bytes = -1
        # This never moves, since a worker may look at it long after the run that invited it.
        self._control = control = aligned_empty(8 * at.SIZE).view(np.int64)
        control.fill(0)
        self._arena, self._scratch, self._tables = (
            _Block(control, n) for n in (at.ARENA, at.SCRATCH, at.TABLES)
        )
        control[at.COMMON], control[at.CORES] = _common.ctypes.data, CORES
        control[at.BUDGET] = _BUDGET
        self._address, self._process = control.ctypes.data, os.getpid()
        self._threads = np.zeros(CORES, np.uint64)  # the last thread with each number, for a profile
        control[at.THREAD_IDS], control[at.RECALLS] = self._threads.ctypes.data, RECALLS.buffer_info()[0]

    @property
    def arena_bytes(self) -> int:
        """The size of the arena, as it has grown so far."""
        return len(self._arena.array)

    def _load(self, sizing: Sizing) -> None:
        """Copy in a program's tables, and make their offsets into addresses."""
        self._sizing, program, tables = None, sizing.program, sizing.program.tables
        if (needed := tables.frame_bytes + sizing.counter_bytes) > self._tables.nbytes:
            self._tables.grow(needed)
        if (needed := sizing.scratch * sizing.threads) > self._scratch.nbytes:
            self._scratch.grow(needed)
        if sizing.arena_bytes > self._arena.nbytes:
            self._arena.grow(sizing.arena_bytes)
        program.load(self._address, sizing.address)
        if program.uses_device and (needed := sizing.block[program.device.extent]) > self._device_bytes:
            self._device_arena, self._device_bytes = None, -1
            self._device_arena, self._device_bytes = gpu().allocate(needed), needed
        self._steps, self._alone = program.steps, program.alone
        self._is_one_replay = sizing.threads == 1 and program.is_native
        self._has_counters, self._sizing = False, sizing

    def run(self, engine: Engine, sizing: Sizing, arrays: Arrays, part: slice | None = None) -> None:
        """Run every step, or one side of the pause. Each slot has an array that is laid out as its buffer."""
        if sizing is not self._sizing:
            self._load(sizing)
        recorder, self._check = Recorder.active, interrupt_check() if sizing.program.has_loops else None
        is_plain = recorder is None and part is None
        if self._is_one_replay and is_plain:
            if status := self._alone(self._address, len(self._steps), id(arrays)):  # type: ignore[misc]
                self._finish_alone(status, len(self._steps), arrays)
            return
        if self._alone:
            self._alone(self._address, 0, id(arrays))
        if is_plain and sizing.program.is_native and len(sizing.stages) == 1 and engine.workers > 1:
            self._control[at.TRACE] = 0
            self._replay_shared(engine, sizing.stages[0], arrays)
            return
        trace = np.zeros((len(self._steps), sizing.threads, 2), np.int64) if recorder else None
        self._control[at.TRACE] = 0 if trace is None else trace.ctypes.data
        (step, end, _), control = (part or slice(None)).indices(len(self._steps)), self._control
        while step < end:
            if self._check:
                self._check()
            stage = sizing.stretches[step]
            if not stage.is_native:
                self._call_all(engine, self._steps[step : stage.end_step], arrays)
                step = stage.end_step
            elif stage.threads > 1 and engine.workers > 1:
                self._replay_shared(engine, stage, arrays)
                step = stage.end_step
            else:
                control[at.FIRST_CALL], control[at.NEXT_CALL] = stage.first_step, step
                self._finish_alone(at.AGAIN, min(stage.end_step, end), arrays)
                step = int(control[at.NEXT_CALL])
            if recorder and trace is not None:
                self._report(stage, recorder, trace)
        self._control[at.TRACE] = 0

    def dedicate(self, sizing: Sizing, arena: np.ndarray, scratch: np.ndarray) -> int:
        """Load a program for good, on memory that other frames may use too. Return the control block."""
        self._arena.lend(arena)
        self._scratch.lend(scratch)
        self._load(sizing)
        return self._address

    def _call_all(self, engine: Engine, steps: list[Step], arrays: Arrays) -> None:
        if not steps[0].on_device:
            side_by_side(engine, [functools.partial(self._call, step, arrays) for step in steps])
            return
        with device_turn():
            for step in steps:
                self._call(step, arrays)

    def _finish_alone(self, status: int, end: int, arrays: Arrays) -> None:
        while status == at.AGAIN:
            if self._check:
                self._check()
            status = self._alone(self._address, end, 0)  # type: ignore[misc]
        if status:
            self._explain(self._steps[status - 1], arrays)

    @covering_loops
    def _replay_shared(self, engine: Engine, stage: StageRow, arrays: Arrays) -> None:
        shared, control = native("replay", "shared"), self._control
        if self._process != os.getpid():  # a worker that was there at a fork will never leave
            self._process, control[at.INSIDE] = os.getpid(), 0
        if not self._has_counters:  # from then on, the kernel keeps them
            counters = self._sizing.program.tables.frame_bytes
            self._tables.array[counters : counters + self._sizing.counter_bytes].fill(0)
            self._has_counters = True
        control[at.FIRST_UNIT], control[at.END_UNIT] = stage.first_unit, stage.end_unit
        control[at.HELPERS] = helpers = min(stage.threads, engine.workers) - 1
        try:
            if (present := shared(self._address, at.OPEN, threading.get_ident())) < helpers:
                self._invite(engine, helpers - present, recalls=not present)
            while shared(self._address, at.WORK, 0) == at.AGAIN:
                pass
        finally:
            # No worker may still be writing when the arrays are let go.
            status = shared(self._address, at.CLOSE, 0)
        if status:
            self._explain(self._steps[status - 1], arrays)

    def _invite(self, engine: Engine, count: int, recalls: bool) -> None:
        invite(engine, functools.partial(self._help, current_core()), count, recalls)

    def _help(self, callers_core: int) -> None:
        leave_core(callers_core)
        native("replay", "shared")(self._address, at.HELP, threading.get_ident())

    def _call(self, step: Step, arrays: Arrays) -> None:
        recorder, start = Recorder.active, time.perf_counter_ns()
        outer = running.set(self._sizing.values)
        try:
            step.function(*[self._array(view, step, arrays) for view in step.views])  # type: ignore[misc]
        except Exception as error:
            if step.node is not None:
                place = " made at {}, line {}".format(*step.node.origin) if step.node.origin else ""
                error.add_note(f"in {step.op} (node {step.name!r}){place}")
            raise
        finally:
            running.reset(outer)
        if recorder:
            recorder.record(step.name, start, time.perf_counter_ns(), threading.get_ident(), op=step.op)

    def _explain(self, step: Step, arrays: Arrays) -> NoReturn:
        if step.function:
            self._call(step, arrays)
        raise RuntimeError(f"the kernel of {step.op} (node {step.name!r}) failed")

    def _array(self, view: View, step: Step, arrays: Arrays) -> Any:
        """Return a view's memory as a NumPy array or a device's Window, which keeps that memory alive."""
        buffer, item, slot_of = view.buffer, view.dtype.itemsize, self._sizing.program.slot_of
        shape, strides, offset, high, place = self._sizing.layout(view)
        if buffer.on_device:
            memory = arrays[slot_of[buffer]] if place is None else self._device_arena
            return Window(memory, place or 0, high, view.dtype, offset)
        if place is not None:
            owner = self._arena.array
        elif buffer in slot_of:
            owner = arrays[slot_of[buffer]]
        else:
            owner = self._sizing.kept.get(buffer, buffer.origin)
        interface = {
            "data": (owner.ctypes.data + (place or 0) + offset * item, buffer not in step.writes),
            "shape": shape,
            "strides": tuple(stride * item for stride in strides),
            "typestr": view.dtype.str,
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))

    def _report(self, stage: StageRow, recorder: Recorder, trace: np.ndarray) -> None:
        self._threads[0] = threading.get_ident()
        for index in range(stage.first_step, stage.end_step):
            step = self._steps[index]
            for thread, (start, end) in zip(self._threads.tolist(), trace[index].tolist(), strict=False):
                if start:
                    recorder.record(step.name, start, end, thread, op=step.op)
        trace[stage.first_step : stage.end_step] = 0  # a loop may come here again


class Frames:
    """The frames that runs take turns with: as many as were ever in use at once, for all programs."""

    def __init__(self, keep_bytes: float = np.inf, kind: type[Frame] = Frame) -> None:
        self._idle: list[Frame] = []
        self._keep_bytes, self._kind = keep_bytes, kind

    @property
    def arena_bytes(self) -> int:
        """The size of the idle frames' arenas."""
        return sum(frame.arena_bytes for frame in self._idle.copy())

    def run(self, engine: Engine, sizing: Sizing, arrays: Arrays) -> None:
        """As `Frame.run`. Any number of threads may call this at once."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._kind()
        frame.run(engine, sizing, arrays)
        # A frame that failed or was interrupted is not used again.
        if sizing.arena_bytes <= self._keep_bytes:
            self._idle.append(frame)


def run_on_any(run: Callable[..., None], engine: Engine, sizing: Sizing, arrays: Arrays, *more: Any) -> None:
    """Call a frame's `run` with aligned, C-ordered copies in the place of arrays that are not aligned."""
    copies = tuple([a.copy() if isinstance(a, np.ndarray) and not a.flags.aligned else a for a in arrays])
    run(engine, sizing, copies, *more)
    if all(map(operator.is_, arrays, copies)):
        return
    for buffer, array, copy in zip(sizing.program.slots, arrays, copies, strict=True):
        if copy is not array and any(buffer in step.writes for step in sizing.program.steps):
            np.copyto(array, copy)
