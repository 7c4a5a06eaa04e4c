"""The step that starts a kernel on the GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph.sizes import current
from treadle.kernels.cuda import gpu
from treadle.kernels.cuda.writer import KernelSource

from ..lowering import Lowering
from ..steps import Place
from ..view import View


class RunTimeArguments(NamedTuple):
    """Arguments of a kernel that each run works out from a small host array."""

    view: View
    words: Callable[[np.ndarray], Sequence[int]]


Argument = int | float | View | RunTimeArguments  # a view here is of device memory


class Launch:
    """The function of a step that starts a kernel. It gets a Window or an array for each view in `args`."""

    def __init__(self, source: KernelSource, blocks: int, threads: int, args: Sequence[Argument]) -> None:
        self.source, self.blocks, self.threads = source, blocks, threads
        self._args = args

    def load(self) -> None:
        """Compile the kernel, if this process has not."""
        gpu().load(self.source)

    def __call__(self, *given: Any) -> None:
        views = iter(given)
        args: list[Any] = []
        for arg in self._args:
            if isinstance(arg, RunTimeArguments):
                args += arg.words(next(views))
            elif isinstance(arg, View):
                args.append(next(views))
            else:
                number = current(arg)
                args.append(int(np.float64(number).view(np.int64)) if isinstance(number, float) else number)
        gpu().launch(self.source, *current((self.blocks, self.threads)), args)


def launch(
    lowering: Lowering,
    source: KernelSource,
    grid: tuple[int, int],
    args: Sequence[Argument],
    writes: Sequence[View],
    in_place: Sequence[tuple[View, View]] = (),
) -> None:
    """Start a kernel over a grid of (blocks, threads)."""
    given = (arg.view if isinstance(arg, RunTimeArguments) else arg for arg in args)
    views = [arg for arg in given if isinstance(arg, View)]
    lowering.call(Launch(source, *grid, args), views, writes, place=Place.DEVICE, in_place=in_place)
