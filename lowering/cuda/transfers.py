"""Where data lives. Ops see only host views; a host buffer may have a twin on the device.

A kernel reads the twins of its operands, which are uploaded if they have none yet, and writes new twins.
Each of those is then downloaded into its host buffer. That step is dropped, like any other, unless the CPU
or the caller reads the result, so data stays on the device from one region to the next.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Shape, TensorType
from treadle.kernels.cuda.memory import Memory, Window, span
from treadle.kernels.cuda.runtime import gpu

from ..lowering import Lowering
from ..steps import Buffer, Derivation, Source
from ..view import View

_BYTE = np.dtype("uint8")
_SPARSE = 4  # a view that shows less than this part of its buffer is gathered before it is uploaded


def _on_twin(view: View, twin: Buffer) -> View:
    offset = view.offset - view.buffer.low // view.dtype.itemsize
    return View(view.lowering, twin, view.dtype, view.shape, view.strides, offset)


def _bytes(lowering: Lowering, buffer: Buffer) -> View:
    return View(lowering, buffer, _BYTE, (buffer.high - buffer.low,), (1,), buffer.low)


def _twin(buffer: Buffer, source: Source, origin: Any) -> Buffer:
    return Buffer(source, origin, buffer.high - buffer.low, on_device=True)


def _uploaded(keeps_layout: bool, array: np.ndarray) -> Memory:
    data = span(array if keeps_layout and array.flags.aligned else np.array(array, order="C"))
    memory = gpu().allocate(data.size)
    Window(memory, 0, data.size, _BYTE).upload(data)
    return memory


def fetch(lowering: Lowering, view: View) -> View:
    """Return a view's elements on the device. Parameters and constants stay there between runs."""
    buffer = view.buffer
    if buffer not in lowering.twins:
        derivation = buffer.origin if buffer.source is Source.DERIVED else lowering.lasting.get(buffer)
        shown = math.prod(size for size, step in zip(view.shape, view.strides, strict=True) if step)
        if derivation and buffer not in lowering.mutable:
            upload = functools.partial(_uploaded, buffer.source is not Source.DERIVED)
            # Equal small constants have equal keys, whatever their strides.
            layout = buffer.origin.strides if buffer.source is Source.CONSTANT else None
            resident = Derivation(
                (Memory, buffer.source, layout, derivation.key), upload, (derivation,), derivation.parameters
            )
            lowering.twins[buffer] = _twin(buffer, Source.DERIVED, resident)
        elif _SPARSE * shown * view.dtype.itemsize < buffer.high - buffer.low:
            with lowering.on(None):
                return fetch(
                    lowering, lowering.copy(view, lowering.empty(view.shape, view.dtype, view.order))
                )
        else:
            twin = _twin(buffer, Source.TEMPORARY, str(buffer.origin))
            goal = _bytes(lowering, twin)
            lowering.device_step(Window.upload, [goal, _bytes(lowering, buffer)], [goal])
            lowering.twins[buffer] = twin
    return _on_twin(view, lowering.twins[buffer])


def scratch(lowering: Lowering, shape: Sequence[int], dtype: Any) -> View:
    """Return new memory that exists only on the device."""
    return claim(lowering.empty(shape, dtype))


def claim(view: View) -> View:
    """Return new device memory for a kernel to write in the place of `view`, which fills a new buffer."""
    return _on_twin(view, _twin(view.buffer, Source.TEMPORARY, view.buffer.origin))


def publish(lowering: Lowering, view: View, written: View) -> None:
    """Make what a kernel wrote on the device the contents of `view`."""
    goal = _bytes(lowering, view.buffer)
    lowering.device_step(Window.download, [_bytes(lowering, written.buffer), goal], [goal])
    lowering.twins[view.buffer] = written.buffer


def device_input(lowering: Lowering, name: str, type: TensorType, strides: Shape) -> View:
    """Return a host view of an array that each run supplies on the device."""
    given = lowering.input(name, type, strides)
    if not given.size:
        return lowering.empty(given.shape, given.dtype)
    view = _on_twin(given, Buffer(Source.TEMPORARY, name, given.buffer.high - given.buffer.low))
    publish(lowering, view, _on_twin(given, _twin(given.buffer, Source.INPUT, name)))
    return view


class Late(NamedTuple):
    """Arguments of a kernel that each run works out from a small host array."""

    view: View
    words: Callable[[np.ndarray], Sequence[int]]


class Launch:
    """The function of a step that starts a kernel. It gets a Window or an array for each view in `args`."""

    def __init__(self, source: Any, blocks: int, threads: int, args: Sequence[Any]) -> None:
        self.source, self.blocks, self.threads = source, blocks, threads
        self._args = [int(np.float64(a).view(np.int64)) if isinstance(a, float) else a for a in args]

    def load(self) -> None:
        """Compile the kernel, if this process has not."""
        gpu().load(self.source)

    def __call__(self, *given: Any) -> None:
        views = iter(given)
        args: list[Any] = []
        for arg in self._args:
            if isinstance(arg, Late):
                args += arg.words(next(views))
            else:
                args.append(next(views) if isinstance(arg, View) else arg)
        gpu().launch(self.source, self.blocks, self.threads, args)


def launch(
    lowering: Lowering,
    source: Any,
    grid: tuple[int, int],
    args: Sequence[Any],
    writes: Sequence[View],
    in_place: Sequence[tuple[View, View]] = (),
) -> None:
    """Emit a kernel over (blocks, threads). `args` are device views, ints, floats and `Late`s."""
    views = [arg.view if isinstance(arg, Late) else arg for arg in args if isinstance(arg, View | Late)]
    lowering.device_step(Launch(source, *grid, args), views, writes, in_place)
