"""Steps, which are what lowering produces, and emitting them on demand."""

import enum
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.graph import Node
from treadle.graph.sizes import is_surely
from treadle.kernels import Kernel
from treadle.kernels.arguments.declaration import Declaration

from .buffers import Buffer, Source
from .view import View


class EitherKernel(NamedTuple):
    """The address of `first` where the size `difference` is negative, and otherwise of `second`."""

    difference: int
    first: Kernel
    second: Kernel

    @property
    def arguments(self) -> Declaration | None:
        return self.first.arguments if self.first.arguments is self.second.arguments else None

    def check(self, args: object) -> None:
        """As `Kernel.check`, for both."""
        self.first.check(args)
        self.second.check(args)


# One word: a number (a float as float64), or an address
Argument = int | float | View | Kernel | EitherKernel


class Place(enum.IntEnum):
    """What runs a step."""

    KERNEL = 0
    PYTHON = 1
    DEVICE = 2  # a Python function that starts a kernel or a copy on a device


@dataclass(eq=False, slots=True)
class Label:
    """Where a jump goes: to the first step of this block, or of a later one."""

    block: int = -1


@dataclass(eq=False, slots=True)
class Step:
    """One call of a kernel over its tiles, or of a Python function.

    `function` gets the arrays of `views`. Without a kernel it is the step's work. With one it runs only
    after the kernel failed, and raises the error that says why.
    """

    name: str
    op: str
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    node: Node | None
    block: int  # no step moves out of its own. The next starts at a label, a jump or the program's pause
    place: Place = Place.KERNEL
    kernel: Kernel | EitherKernel | None = None
    args: Iterable[Argument] = ()
    tiles: int = 1
    cost: float = 0.0  # rough nanoseconds on one core, for all the tiles
    scratch: int = 0
    is_serial: bool = False  # long, with too few tiles for the cores
    function: Callable[..., object] | None = None
    views: Sequence[View] = ()
    overwrites: Sequence[tuple[Buffer, Buffer]] = ()  # (result, operand whose place it may take)
    target: Label | None = None  # where the program goes on if the kernel returns nonzero

    @property
    def on_device(self) -> bool:
        return self.place is Place.DEVICE


class LazySteps:
    """The steps of a program. Each is made only when something needs a buffer that it writes.

    Much that ops ask for is never needed: arithmetic on parameters that a derivation replaces, a download
    from a device that only the device would read, an op's unused second result. So work waits until an
    output or an emitted step uses its result. It takes its position in the program when it is asked for,
    so however late it is emitted, it stays on its side of every update in place, and in its block.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Callable[[], Step], list[int]]] = {}  # with the writes that it needs
        self._emitted: dict[int, Step] = {}
        self._last_write: dict[Buffer, int] = {}

    def add(self, reads: Sequence[Buffer], writes: Sequence[Buffer], make: Callable[[], Step]) -> None:
        """Give work the next position. It waits, unless it updates an input or exists only for its effect."""
        position = len(self._waiting) + len(self._emitted)
        # A step may write only a part of a buffer, so it needs that buffer's earlier writes too.
        self._waiting[position] = make, self._writers((*reads, *writes))
        for buffer in writes:
            self._last_write[buffer] = position
        if not writes or any(buffer.source is Source.INPUT for buffer in writes):
            self._emit([position])

    def require(self, buffers: Iterable[Buffer]) -> None:
        """Emit the steps that give these buffers their present contents."""
        self._emit(self._writers(buffers))

    def require_last(self) -> None:
        """Emit the work that was added last."""
        self._emit([len(self._waiting) + len(self._emitted) - 1])

    def redirect(self, buffer: Buffer, goal: Buffer, block: int) -> bool:
        """Have the emitted steps use `goal` for a buffer that is first written in `block` or later.

        Return False, and change nothing, if they still need what `goal` holds by then.
        """
        self.require([buffer])
        steps = list(itertools.dropwhile(lambda step: buffer not in step.writes, self.emitted()))
        if not steps or steps[0].block < block or any(step.target or step.on_device for step in steps):
            return False
        first, *later = steps
        if goal in first.reads and (buffer, goal) not in first.overwrites:
            return False
        if goal in first.writes or any(goal in step.reads or goal in step.writes for step in later):
            return False
        views = [view for step in steps for view in (*step.args, *step.views) if type(view) is View]
        for view in [view for view in views if view.buffer is buffer]:
            view.buffer = goal
        for step in steps:
            step.writes = [goal if each is buffer else each for each in step.writes]
            step.reads = [goal if each is buffer else each for each in step.reads]
            step.overwrites = [pair for pair in step.overwrites if buffer not in pair and goal not in pair]
        self._last_write[goal] = self._last_write[buffer]
        return True

    def hoist(self, block: int) -> None:
        """Move to the block before this one the emitted kernels of a loop that do the same in every round."""
        steps = self.emitted()
        body = [step for step in steps if step.block >= block]
        varying = {buffer for step in steps[: len(steps) - len(body)] for buffer in step.writes}
        varying.intersection_update(buffer for step in body for buffer in step.writes)
        staying, skipped_until = set(), 0
        for step in body:
            if step.kernel is None or step.target or step.block < skipped_until:
                staying.add(step)
            skipped_until = max(skipped_until, step.target.block if step.target else 0)
        count = -1
        while count != len(staying):  # a buffer with several writers moves whole, or not at all
            count, seen = len(staying), set[Buffer]()
            for step in body:
                is_varying = not varying.isdisjoint((*step.reads, *step.writes))
                if step in staying or is_varying or not seen.isdisjoint(step.writes):
                    staying.add(step)
                    varying.update(step.writes)
                    seen.update(step.reads)
        for step in body:
            step.block = step.block if step in staying else block - 1

    def version(self, buffer: Buffer) -> int | None:
        """Return something that changes with each write to `buffer`."""
        return self._last_write.get(buffer)

    def emitted(self) -> list[Step]:
        """Return the steps that are needed so far, in program order."""
        steps = [self._emitted[position] for position in sorted(self._emitted)]
        return sorted(steps, key=lambda step: step.block)

    def _writers(self, buffers: Iterable[Buffer]) -> list[int]:
        return [self._last_write[buffer] for buffer in buffers if buffer in self._last_write]

    def _emit(self, positions: list[int]) -> None:
        while positions:
            if (position := positions.pop()) in self._waiting:
                make, needs = self._waiting.pop(position)
                self._emitted[position] = make()
                positions += needs


def overwrites(in_place: Iterable[tuple[View, View]], views: Sequence[View]) -> list[tuple[Buffer, Buffer]]:
    """Return the pairs whose result fits exactly over an operand that the step sees in one way only."""
    return [
        (result.buffer, operand.buffer)
        for result, operand in in_place
        if operand.buffer.source is Source.TEMPORARY
        and is_surely(operand.buffer.high, result.buffer.high)
        and result.same_layout(operand)
        and result.fills_buffer
        and all(view.same_layout(operand) for view in views if view.buffer is operand.buffer)
    ]


def kernels_of(steps: Sequence[Step]) -> list[Kernel]:
    """Return the kernels that steps call, or hand to their kernels."""
    words = [word for step in steps for word in (step.kernel, *step.args) if type(word) is not int]
    choices = [kernel for word in words if type(word) is EitherKernel for kernel in word[1:]]
    return [word for word in (*words, *choices) if type(word) is Kernel]
