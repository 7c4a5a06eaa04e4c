"""Copying a block of weights from scratch memory to where all threads will read it."""

from collections.abc import Callable

from ...dsl.blocks import loop
from ...dsl.memory import Memory
from ...dsl.simd import Vec, branch
from ...dsl.trace import traced


def publisher(width: int) -> Callable[..., None]:
    """Return `publish(source, goal, size, streams)` for whole vectors. If it `streams`, `goal` is aligned."""

    @traced
    def publish(source: Vec, goal: Vec, size: Vec, streams: Vec) -> None:
        x, y = Memory(source, "uint8"), Memory(goal, "uint8")

        def copy(write: Callable[[Vec, Vec], None]) -> None:
            loop(size, width, lambda at: write(at, x.load(at, width)))

        branch(streams != 0, lambda: copy(y.stream), lambda: copy(y.store))

    return publish
