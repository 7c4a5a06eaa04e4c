"""Where data lives. Ops see only host views; a host buffer may have a copy on the device.

A kernel reads the device copies of its operands, which are uploaded if they are missing or out of date, and
writes its results on the device. Each result's host buffer is filled by a download. Like all work, that is
emitted only if the CPU or the caller reads the buffer, so data stays on the device between regions.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Shape, TensorType
from treadle.kernels.cuda import Memory, Window, gpu, span

from ..buffers import Buffer, Derivation, Source
from ..lowering import Lowering
from ..steps import Place
from ..view import View

_BYTE = np.dtype("uint8")
_SPARSE = 4  # a view that shows less than this part of its buffer is gathered before it is uploaded


class _DeviceCopies(dict[tuple[Buffer, int | None], Buffer]):
    """The device copy of each host buffer, by the version of that buffer which it holds."""


def _device_buffer(like: Buffer, source: Source, origin: object) -> Buffer:
    return Buffer(source, origin, like.high - like.low, on_device=True)


def _moved(view: View, buffer: Buffer) -> View:
    """Return the same view of a copy of its buffer."""
    offset = view.offset - view.buffer.low // view.dtype.itemsize
    return View(view.lowering, buffer, view.dtype, view.shape, view.strides, offset)


def _transfer(
    lowering: Lowering, move: Callable[..., object], device: Buffer, host: Buffer, goal: Buffer
) -> None:
    views = {b: View(lowering, b, _BYTE, (b.high - b.low,), (1,), b.low) for b in (device, host)}
    lowering.call(move, [*views.values()], [views[goal]], place=Place.DEVICE)


def _uploaded(keeps_layout: bool, array: np.ndarray) -> Memory:
    data = span(array if keeps_layout and array.flags.aligned else np.array(array, order="C"))
    memory = gpu().allocate(data.size)
    Window(memory, 0, data.size, _BYTE).upload(data)
    return memory


def to_device(lowering: Lowering, view: View) -> View:
    """Return a view's elements on the device. Parameters and constants stay there between runs."""
    buffer, copies = view.buffer, lowering.backend_state(_DeviceCopies)
    if (key := (buffer, lowering.version(buffer))) not in copies:
        shown = math.prod(size for size, step in zip(view.shape, view.strides, strict=True) if step)
        if (derivation := buffer.derivation) and not derivation.sizes and buffer not in lowering.mutable:
            upload = functools.partial(_uploaded, buffer.source is not Source.DERIVED)
            # Equal small constants have equal keys, whatever their strides.
            layout = buffer.origin.strides if buffer.source is Source.CONSTANT else None
            resident = Derivation(
                (Memory, buffer.source, layout, derivation.key), upload, (derivation,), derivation.parameters
            )
            copies[key] = _device_buffer(buffer, Source.DERIVED, resident)
        elif _SPARSE * shown * view.dtype.itemsize < buffer.high - buffer.low:
            with lowering.overriding({}):
                gathered = lowering.copy(view, lowering.empty(view.shape, view.dtype, view.order))
            return to_device(lowering, gathered)
        else:
            name = "constant" if buffer.source is Source.CONSTANT else str(buffer.origin)
            copies[key] = _device_buffer(buffer, Source.TEMPORARY, name)
            _transfer(lowering, Window.upload, copies[key], buffer, goal=copies[key])
    return _moved(view, copies[key])


def to_host(lowering: Lowering, view: View, written: View) -> None:
    """Make what a kernel wrote on the device the contents of `view`."""
    _transfer(lowering, Window.download, written.buffer, view.buffer, goal=view.buffer)
    lowering.backend_state(_DeviceCopies)[view.buffer, lowering.version(view.buffer)] = written.buffer


def device_result(view: View) -> View:
    """Return new device memory for a kernel to write in the place of `view`, which fills a new buffer."""
    return _moved(view, _device_buffer(view.buffer, Source.TEMPORARY, view.buffer.origin))


def device_empty(lowering: Lowering, shape: Sequence[int], dtype: DTypeLike) -> View:
    """Return new memory that exists only on the device."""
    return device_result(lowering.empty(shape, dtype))


def device_input(lowering: Lowering, name: str, type: TensorType, strides: Shape) -> View:
    """Return a host view of an array that each run supplies on the device."""
    given = lowering.input(name, type, strides)
    if not given.size:
        return lowering.empty(given.shape, given.dtype)
    view = _moved(given, Buffer(Source.TEMPORARY, name, given.buffer.high - given.buffer.low))
    to_host(lowering, view, _moved(given, _device_buffer(given.buffer, Source.INPUT, name)))
    return view
