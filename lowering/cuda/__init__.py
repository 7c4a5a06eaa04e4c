"""Lowering elementwise loops, reductions and multinomial for an NVIDIA GPU.

The backend plugs into `Lowering` through its `overrides`. To read it, start with `transfers.py`.
"""

from collections.abc import Sequence

from treadle.kernels.cuda import gpu
from treadle.kernels.jit.exclusive import once

from ..buffers import Source
from ..lowering import Lowering, Overrides
from ..view import View
from .transfers import device_input, device_result, to_device

__all__ = ["cuda_overrides", "device_input", "device_outputs"]


def cuda_overrides() -> Overrides:
    """Return what `Lowering.overriding` takes to put work on the GPU. Raise if there is none."""
    gpu()
    return _import_overrides()


@once
def _import_overrides() -> Overrides:
    """Return the kinds of work that the GPU takes over. Importing them loads LLVM, so it waits until here."""
    from . import elementwise, multinomial, reduce

    loops: Overrides = {"copy": elementwise.copy, "loop": elementwise.loop}
    return {**loops, "reduce": reduce.reduce, "multinomial": multinomial.multinomial}


def device_outputs(lowering: Lowering, views: Sequence[View]) -> list[View]:
    """As `Lowering.own`, for outputs that stay on the device."""

    def on_device(view: View) -> View:
        if not view.size:
            return device_result(view)
        if to_device(lowering, view).buffer.source is not Source.TEMPORARY:  # an input, passed straight on
            view = lowering.copy(view, lowering.empty(view.shape, view.dtype))
        return to_device(lowering, view)

    with lowering.overriding(cuda_overrides()):
        return lowering.require([on_device(view) for view in lowering.separate(views)])
