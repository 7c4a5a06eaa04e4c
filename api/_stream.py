"""Streams: a model's runs with state carried from each to the next."""

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from treadle import engine as engines
from treadle.engine import Var, lowlevel
from treadle.executor.arguments import Named
from treadle.executor.stream.carrying import Carrying
from treadle.executor.stream.steps import CutStep, State, Step
from treadle.host.fork import ProcessLock


class Stream:
    """A model with a state, which each step reads and renews. Make one with `Model.stream`."""

    def __init__(self, carrying: Carrying, initial: Mapping[str, np.ndarray]) -> None:
        self._carrying, self._initial = carrying, initial
        # The state, which is None before the first step, and a step from it that began and was not kept.
        # They change together, so that Ctrl-C cannot come between.
        self._now: tuple[State | None, Step | CutStep | None] = None, None
        self._lock, self._is_awaited = ProcessLock(), False
        self._awaited: tuple[Var, ...] = ()  # written by an awaited step, which may outlast its caller

    @property
    def input_names(self) -> list[str]:
        """The names of the inputs that each step supplies."""
        return list(self._carrying.input_names)

    @property
    def output_names(self) -> list[str]:
        """The names of the outputs that each step returns, in order."""
        return list(self._carrying.output_names)

    @property
    def state(self) -> dict[str, np.ndarray]:
        """Copies of the carried inputs, by name."""
        with self._lock():
            state = self._settled() or self._carrying.start(self._initial, {})
            return {name: view.copy() for name, view in state.views().items()}

    def run(self, inputs: Named[ArrayLike] | ArrayLike = None, /, **named: ArrayLike) -> list[np.ndarray]:
        """Take a step, and return the outputs that are not carried. If it fails, the state is as it was."""
        (fed, held), engine = self._carrying.conform(inputs, named, borrow=True), engines.get()
        with self._lock():
            step = self._begin(fed)
            reads, writes = step.route.reads + held if held else step.route.reads, step.route.writes
            outputs, state = lowlevel.call(engine, functools.partial(step.run, engine), reads, writes, "run")
            self._now = state, None
        return outputs

    async def run_async(
        self, inputs: Named[ArrayLike] | ArrayLike = None, /, **named: ArrayLike
    ) -> list[np.ndarray]:
        """As `run`, under trio or asyncio. A step that is cancelled leaves the state as it was."""
        fed, held = self._carrying.conform(inputs, named, borrow=False)
        with self._lock():
            self._check_not_awaited()
            self._is_awaited = True
        try:
            engine = await lowlevel.wait_for_room(None)
            if self._awaited:
                await lowlevel.call_async(engine, _nothing, (), self._awaited, "wait", self._awaited)
            self._awaited = ()
            step = self._begin(fed, is_awaited=True)
            self._awaited = own = (Var(),)
            work, reads, writes = functools.partial(step.run, engine), *step.route[2:]
            outputs, state = await lowlevel.call_async(engine, work, reads + held, writes + own, "run")
            self._now, self._awaited = (state, None), ()
            return outputs
        finally:
            self._is_awaited = False

    def reset(self) -> None:
        """Go back to the initial state."""
        with self._lock():
            self._check_not_awaited()
            self._now, self._awaited = (None, None), ()

    def copy(self) -> "Stream":
        """Return a stream that goes on from the present state, independently of this one."""
        other = Stream(self._carrying, self._initial)
        with self._lock():
            other._now = self._settled() and State(self.state), None
        return other

    def _check_not_awaited(self) -> None:
        if self._is_awaited:
            raise RuntimeError("this stream is in the middle of a step; await that first, or use a copy()")

    def _settled(self, is_awaited: bool = False) -> State | None:
        """Return the state, once a step that was not kept has ended and has been undone."""
        if not is_awaited:
            self._check_not_awaited()
        state, unfinished = self._now
        if unfinished is not None:
            if self._awaited:
                lowlevel.call(engines.get(), _nothing, (), self._awaited, "wait", self._awaited)
            unfinished.undo()
            self._now, self._awaited = (state, None), ()
        return state

    def _begin(self, fed: dict[str, np.ndarray], is_awaited: bool = False) -> Step | CutStep:
        before = self._settled(is_awaited)
        step = self._carrying.step(before or self._carrying.start(self._initial, fed), fed)
        self._now = before, step
        return step

    def __copy__(self) -> "Stream":
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a stream cannot be pickled; pickle its model and its state, and pass that as initial"
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(names) or "nothing" for names in (self.input_names, self.output_names))
        return f"<Stream {inputs} -> {outputs}; {len(self._carrying.sources)} carried>"


def _nothing() -> None:
    pass
