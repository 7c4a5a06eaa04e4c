"""A stream's state, and the steps from one state to the next."""

import math
import mmap
from array import array
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from treadle.engine import Engine
from treadle.graph import Shape
from treadle.lowering.buffers import aligned_array
from treadle.lowering.carrying import CHANGED

from ..layouts import layout_words
from ..plan import Cut
from ..planner import GraphPlanner
from ..program.program import Sizing
from ..regimes import Route
from ..segments.whole import CutRun
from .plan import StreamPlan, check_dtype

Arrays = dict[str, np.ndarray]

_MAPPED = 2**16  # bytes from which a room has pages of its own


class State:
    """The carried inputs. Each lies at the start of a C-ordered array, its room, which may be larger."""

    def __init__(self, rooms: Arrays, shapes: Mapping[str, Shape] | None = None) -> None:
        self.rooms, self._shapes = rooms, shapes

    def views(self) -> Arrays:
        """Return the carried inputs, where they lie."""
        shapes = self.shapes()
        return {name: _corner(room, shapes[name]) for name, room in self.rooms.items()}

    def shapes(self) -> Mapping[str, Shape]:
        """Return the carried inputs' shapes."""
        return self._shapes or {name: room.shape for name, room in self.rooms.items()}

    def step(self, planner: GraphPlanner, fed: Arrays) -> "Step | CutStep":
        """Return the step from here, planned and ready to run. This state stays good until that has run."""
        shapes = self.shapes()
        # Plans are for states without gaps, as a plain run's are. Planning reads no elements.
        dense = {n: x.reshape(-1)[: math.prod(shapes[n])].reshape(shapes[n]) for n, x in self.rooms.items()}
        given = fed | dense
        key = tuple([(name, x.shape, x.strides) for name, x in given.items()])
        route = planner.route(key, given, StreamPlan)
        plan, sizing = route[:2]
        if isinstance(plan, Cut):
            return CutStep(planner, route, fed | self._moved(shapes, shapes))
        assert isinstance(plan, StreamPlan)
        rooms = self._moved(shapes, sizing.values.of({name: s.room for name, s in plan.states.items()}))
        kept = [aligned_array(*result) for result in sizing.outputs[plan.returned :]]
        flags = np.zeros(len(rooms), bool)
        turns = [_Turn(plan, rooms, kept, flags)]
        turns.append(turns[0].other(plan) if plan.swapped else turns[0])
        return Step(route, sizing, fed, _layouts(fed), plan.footprint(sizing), *turns)

    def _moved(self, shapes: Mapping[str, Shape], wanted: Mapping[str, Shape]) -> Arrays:
        """Give each input a room of the wanted shape, one at a time, and return the rooms."""
        self._shapes, rooms = shapes, self.rooms
        for name in rooms:
            if rooms[name].shape != wanted[name]:
                room = _new_room(wanted[name], rooms[name].dtype)
                np.copyto(_corner(room, shapes[name]), _corner(rooms[name], shapes[name]))
                rooms[name] = room
        return rooms


def _new_room(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """With pages of its own, spare room takes no memory until it is used, nor an outgrown room after."""
    if (nbytes := math.prod(shape) * dtype.itemsize) < _MAPPED:
        return aligned_array(shape, dtype)
    try:
        return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype).reshape(shape)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes for a stream's state") from error


def _corner(room: np.ndarray, shape: Shape) -> np.ndarray:
    index: Any = *map(slice, shape), ...
    return room[index]


def _layouts(fed: Arrays) -> list[tuple[str, Shape, Shape]]:
    return [(name, x.shape, x.strides) for name, x in fed.items()]


class _Turn:
    """The arrays of a step. Swapped states have two each, so steps take turns with two of these.

    Attributes:
        kept: The program's outputs that stay with the stream.
        slots: What the program reads, but for the inputs that come with each step.
        after: The rooms of the next state.
    """

    def __init__(self, plan: StreamPlan, rooms: Arrays, kept: list[np.ndarray], flags: np.ndarray) -> None:
        self._rooms, self.kept, self.flags = rooms, kept, flags
        self.slots = plan.template({**rooms, CHANGED: flags})
        self.after = rooms | dict(zip(plan.swapped, kept, strict=False))

    def other(self, plan: StreamPlan) -> "_Turn":
        """Return the turn that writes the swapped states back to where this one reads them."""
        kept = [*[self._rooms[name] for name in plan.swapped], *self.kept[len(plan.swapped) :]]
        return _Turn(plan, self.after, kept, self.flags)


class Step:
    """One run of a stream's plan."""

    def __init__(
        self, route: Route, sizing: Sizing, fed: Arrays, layouts: list[tuple[str, Shape, Shape]],
        footprint: "array[int]", turn: _Turn, next_turn: _Turn,
    ) -> None:  # fmt: skip
        self.route, self.plan, self.sizing = route, cast(StreamPlan, route.plan), sizing
        self.layouts, self.footprint, self.turn, self.next_turn = layouts, footprint, turn, next_turn
        self._arrays = self.plan.arrays(fed, template=turn.slots)
        self._outputs = [np.empty(*sizing.output(index)) for index in range(self.plan.returned)] + turn.kept
        turn.flags.fill(False)

    def run(self, engine: Engine) -> tuple[list[np.ndarray], State]:
        """Inside a task that holds the route's variables, return the caller's outputs and the next state."""
        self.plan.execute(engine, self.sizing, self._arrays, self._outputs)
        return self._outputs[: self.plan.returned], _Renewed(self)

    def undo(self) -> None:
        """Restore the state that this started from, however far it got."""
        self.plan.undo(self._arrays, self._outputs)


class _Renewed(State):
    """The state that a step has left. The step after it usually needs no look at each array."""

    def __init__(self, step: Step) -> None:
        self.rooms, self._shapes = step.turn.after, None
        self._route, self._plan, self._sizing = step.route, step.plan, step.sizing
        self._layouts, self._footprint = step.layouts, step.footprint
        self._turns: tuple[_Turn, _Turn] | None = step.next_turn, step.turn

    def shapes(self) -> Mapping[str, Shape]:
        return self._shapes or self._plan.shapes(self._sizing)

    def step(self, planner: GraphPlanner, fed: Arrays) -> "Step | CutStep":
        layouts = _layouts(fed)
        if self._turns and (sizing := self._sized(fed, layouts)):
            return Step(self._route, sizing, fed, layouts, self._footprint, *self._turns)
        self._turns = None  # which would keep the old rooms alive
        return super().step(planner, fed)

    def _sized(self, fed: Arrays, layouts: list[tuple[str, Shape, Shape]]) -> Sizing | None:
        """Return the next step's tables, if the last one's plan and arrays serve it."""
        plan, sizing = self._plan, self._sizing
        if not plan.can_follow or len(layouts) != len(self._layouts):
            return None
        inputs, positions = plan.following(sizing), plan.signature.positions
        for now, before in zip(layouts, self._layouts, strict=True):
            if now != before:
                name, shape, strides = now
                if name != before[0] or name not in positions or len(shape) != len(before[1]):
                    return None
                start, words = positions[name], layout_words(shape, strides, fed[name].itemsize)
                inputs[start : start + len(words)] = words
        found: Any = sizing if inputs == sizing.values.inputs else plan.program.sized(inputs)
        return found if type(found) is Sizing and plan.footprint(found) == self._footprint else None


class CutStep:
    """One run of a graph that is cut. Its outputs are new arrays, which become the state."""

    def __init__(self, planner: GraphPlanner, route: Route, fed: Arrays) -> None:
        self.route, self._binding = route, planner.binding
        self._run = CutRun(planner.parts, cast(Cut, route.plan), fed)

    def run(self, engine: Engine) -> tuple[list[np.ndarray], State]:
        """As `Step.run`."""
        outputs, sources = self._run.outputs(engine), self._binding.carried
        for name, index in sources.items():
            check_dtype(self._binding, name, outputs[index].dtype)
        state = State({name: np.asarray(outputs[index], order="C") for name, index in sources.items()})
        return [x for index, x in enumerate(outputs) if index not in sources.values()], state

    def undo(self) -> None:
        """Do nothing, since the state was only read."""
