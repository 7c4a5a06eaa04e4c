"""One run's private memory, and the Python side of a replay."""

import functools
import os
import threading
import time
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from treadle.engine import Engine
from treadle.engine.lowlevel import Recorder, invite
from treadle.kernels import CORES
from treadle.kernels import control as at
from treadle.kernels.cuda import Window, gpu
from treadle.lowering import Source, Step, View, aligned_empty

from .memory_plan import MemoryPlan
from .tables import Stage, Tables, replay_kernel
from .threads import device_turn, side_by_side

Arrays = tuple[Any, ...]  # NumPy's, and device memory

_BUDGET = 20_000_000  # nanoseconds between returns to Python, where Ctrl-C is noticed
_busy_threads = aligned_empty(at.LINE).view(np.int64)  # how many are in any shared replay
_busy_threads.fill(0)
os.register_at_fork(after_in_child=lambda: _busy_threads.fill(0))


class Frame:
    """An arena with the tables that point into it. One run at a time uses a frame."""

    def __init__(self, tables: Tables, memory: MemoryPlan) -> None:
        self._tables, self._steps = tables, tables.steps
        self._arena = aligned_empty(memory.arena_bytes)
        self._device_arena: Any = memory.device and gpu().allocate(memory.device.arena_bytes)
        self._scratch = aligned_empty(tables.scratch * tables.threads)
        self._counters = aligned_empty(tables.counter_bytes)
        self._words = tables.words.copy()
        self._words[tables.in_arena] += self._arena.ctypes.data
        self._calls, self._patches, self._units = map(np.copy, (tables.calls, tables.patches, tables.units))
        self._calls[:, at.CALL.args] += self._words.ctypes.data
        self._patches[:, at.PATCH.word] += self._words.ctypes.data
        self._units[:, at.UNIT.counters] += self._counters.ctypes.data

        self._control = control = aligned_empty(8 * at.SIZE).view(np.int64)
        control.fill(0)
        parts = {at.CALLS: self._calls, at.UNITS: self._units, at.NEEDS: tables.needs}
        parts |= {at.PATCHES: self._patches, at.SCRATCH: self._scratch, at.BUSY_THREADS: _busy_threads}
        for position, array in parts.items():
            control[position] = array.ctypes.data
        control[at.PATCH_COUNT] = len(self._patches)
        control[at.SCRATCH_STEP], control[at.THREADS] = tables.scratch, tables.threads
        control[[at.CORES, at.CLOCK, at.BUDGET]] = CORES, time.CLOCK_MONOTONIC, _BUDGET
        self._address, self._process = control.ctypes.data, os.getpid()
        self._alone = replay_kernel("alone") if len(self._units) else None
        self._is_one_replay = tables.all_native and tables.threads == 1
        self._threads = [0] * tables.threads  # the ident of the last thread with each number, for a profile

    def run(self, engine: Engine, arrays: Arrays, stages: slice | None = None) -> None:
        """Run every stage, or some."""
        recorder = Recorder.active
        if self._is_one_replay and recorder is None and stages is None:
            if status := self._alone(self._address, len(self._steps), id(arrays)):  # type: ignore[misc]
                self._finish_alone(status, len(self._steps), arrays)
            return
        if self._alone:
            self._alone(self._address, 0, id(arrays))
        trace = np.zeros((len(self._steps), len(self._threads), 2), np.int64) if recorder else None
        self._control[at.TRACE] = 0 if trace is None else trace.ctypes.data
        for stage in self._tables.stages[stages or slice(None)]:
            if self._steps[stage.steps.start].on_device:
                with device_turn():
                    for index in stage.steps:
                        self._call(self._steps[index], arrays)
            elif not stage.units:
                steps = [self._steps[index] for index in stage.steps]
                side_by_side(engine, [functools.partial(self._call, step, arrays) for step in steps])
            elif stage.threads > 1 and engine.workers > 1:
                self._replay_shared(engine, stage, arrays)
            else:
                self._control[at.NEXT_CALL] = stage.steps.start
                self._finish_alone(at.AGAIN, stage.steps.stop, arrays)
            if recorder and trace is not None:
                self._report(stage, recorder, trace)
        self._control[at.TRACE] = 0

    def _finish_alone(self, status: int, end: int, arrays: Arrays) -> None:
        while status == at.AGAIN:
            status = self._alone(self._address, end, 0)  # type: ignore[misc]
        if status:
            self._explain(self._steps[status - 1], arrays)

    def _replay_shared(self, engine: Engine, stage: Stage, arrays: Arrays) -> None:
        shared, control = replay_kernel("shared"), self._control
        if self._process != os.getpid():  # a worker that was inside at a fork will never leave
            self._process, control[at.INSIDE] = os.getpid(), 0
        self._counters.fill(0)
        control[at.FIRST_UNIT], control[at.END_UNIT] = stage.units.start, stage.units.stop
        control[at.STOP] = 0
        epoch, workers = int(control[at.EPOCH]), min(stage.threads, engine.workers) - 1
        numbers = iter(range(1, workers + 1))

        def join() -> None:
            number = next(numbers)
            self._threads[number] = threading.get_ident()
            shared(self._address, number, epoch)

        try:
            invite(engine, join, workers)
            while shared(self._address, 0, epoch) == at.AGAIN:
                pass
        finally:
            # No worker may still be writing when the arrays are let go.
            status = shared(self._address, -1, epoch)
        if status:
            self._explain(self._steps[status - 1], arrays)

    def _call(self, step: Step, arrays: Arrays) -> None:
        recorder, start = Recorder.active, time.perf_counter_ns()
        try:
            step.function(*[self._array(view, step, arrays) for view in step.views])  # type: ignore[misc]
        except Exception as error:
            if step.node is not None:
                place = " made at {}, line {}".format(*step.node.origin) if step.node.origin else ""
                error.add_note(f"in {step.op} (node {step.name!r}){place}")
            raise
        if recorder:
            recorder.record(step.name, start, time.perf_counter_ns(), threading.get_ident(), op=step.op)

    def _explain(self, step: Step, arrays: Arrays) -> NoReturn:
        if step.function:
            self._call(step, arrays)
        raise RuntimeError(f"the kernel of {step.op} (node {step.name!r}) failed")

    def _array(self, view: View, step: Step, arrays: Arrays) -> Any:
        """Return a view's memory as a NumPy array or a device's Window, which keeps that memory alive."""
        buffer, item = view.buffer, view.dtype.itemsize
        offsets, slot_of = self._tables.offsets, self._tables.slot_of
        if buffer.on_device:
            memory = self._device_arena if buffer in offsets else arrays[slot_of[buffer]]
            return Window(memory, offsets.get(buffer, 0), buffer.high, view.dtype, view.offset)
        if buffer in offsets:
            owner, offset = self._arena, offsets[buffer]
        else:
            constant = buffer.source is Source.CONSTANT
            owner, offset = buffer.origin if constant else arrays[slot_of[buffer]], 0
        interface = {
            "data": (owner.ctypes.data + offset + view.offset * item, buffer not in step.writes),
            "shape": view.shape,
            "strides": tuple(stride * item for stride in view.strides),
            "typestr": view.dtype.str,
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))

    def _report(self, stage: Stage, recorder: Recorder, trace: np.ndarray) -> None:
        shift = time.perf_counter_ns() - time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._threads[0] = threading.get_ident()
        for index in stage.steps:
            step = self._steps[index]
            for thread, (start, end) in zip(self._threads, trace[index].tolist(), strict=True):
                if start:
                    recorder.record(step.name, start + shift, end + shift, thread, op=step.op)
