"""Planning depthwise convolution, in which each channel is filtered by itself."""

import math

from treadle.graph.sizes import if_less
from treadle.kernels import Kernel, target
from treadle.kernels.arguments.products import Depthwise

from ..layout import ceil_div
from ..loops import tile_size
from ..lowering import Lowering
from ..view import View
from .geometry import Geometry, pixel_step
from .matmul import Epilogue
from .tiling import STREAMED_BYTES

_BLOCK = 7  # pixels: their sums, the weights of the longest run and one input fit 16 registers
_LONGEST_RUN = 7
_TILE_PRODUCTS = 2**17


def convolve(
    lowering: Lowering, x: View, weight: View, y: View, geometry: Geometry, epilogue: Epilogue
) -> None:
    """Emit the convolution, on images whose pixels are rows. The epilogue has no residual."""
    channels, item, window = y.shape[1], y.dtype.itemsize, geometry.window(x)
    lanes = min(target().lanes(y.dtype), 2 ** int(math.log2(channels)))
    overlapping = window.dilation == 1 and window.stride <= window.column_taps <= _LONGEST_RUN
    run, stride, slot_step = (window.column_taps, window.stride, 1) if overlapping else (1, 1, window.stride)

    taps, slots = math.prod(geometry.kernel), (_BLOCK - 1) * stride + run
    blocks = math.prod(y.shape[2:-1], start=y.shape[0]) * ceil_div(window.across, _BLOCK)
    products = _BLOCK * taps * max(channels, 16)
    tile_blocks = ceil_div(tile_size(blocks * products, _TILE_PRODUCTS), products)
    table_start = window.list_bytes + 64 * ceil_div(channels * item, 64)
    zeros = lowering.zeros(channels, y.dtype)
    args = Depthwise(
        x=x,
        weights=lowering.prepared(weight.transpose(*range(1, x.ndim), 0)),
        y=y,
        zeros=zeros,
        window=window,
        y_step=pixel_step(y),
        channels=channels,
        blocks=blocks,
        tile_blocks=tile_blocks,
        slot_step=slot_step,
        table_start=table_start,
        streams=if_less(STREAMED_BYTES, x.size * item, 1, 0),
        **epilogue.fields(default_bias=zeros),
    )
    lowering.step(
        Kernel("products.depthwise", "depthwise", y.dtype.name, lanes, _BLOCK, run, stride),
        args,
        [y],
        tiles=ceil_div(blocks, tile_blocks),
        cost=blocks * taps * (2 + 1.5 * channels / lanes),
        scratch=table_start + 8 * (slots + 1) * taps // run,
    )
