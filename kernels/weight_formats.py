"""The formats in which a matrix of weights `(rows, depth)` is packed. Kernels and NumPy both read this table.

A packed matrix has the same bytes on every machine, in memory as in a file. Its rows are in panels of 16,
and each row has one lane of each of its panel's lines. A lane holds the next few weights along the depth. So
a vector load of a line serves adjacent results, and no sum crosses lanes.

    codes[panel, line, PANEL]     lanes; the depth is padded to a multiple of `GROUP`
    scales[panel, block, PANEL]   for integers, float16 or float32: a weight is `(code - zero) * scale`
    zeros[panel, block, PANEL]    for integers, uint8; without them, `zero` is the format's
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

PANEL = 16
GROUP = 32  # activations that share a scale when they are rounded to 8 bits
GROUP_BYTES = GROUP + 8  # their int8 codes, the float32 scale, and minus the sum of the codes as int32
LARGEST_CODE = 127  # of an activation, and of the sum of two neighbours before they are rounded
SMALLEST = 1e-30  # a group of activations that are all below this counts as zeros


class WeightFormat(NamedTuple):
    """One way to store weights.

    Attributes:
        lane: The dtype of the codes.
        places: The lowest bit of each weight in a lane.
        zero: The code of 0, for integers. They take part in dot products of bytes.
        widen: Gives float32 from the code of a float, in an array or in a kernel's vector.
        narrow: Gives the codes of the floats nearest to an array of float32.
    """

    name: str
    bits: int
    lane: np.dtype
    places: tuple[int, ...]
    zero: int | None = None
    widen: Callable[[Any], Any] | None = None
    narrow: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def highest(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    def weights(self, lanes: Any, place: Any, scale: Any, zero: Any) -> Any:
        """Return as float32 the weights that start at bit `place` of these lanes."""
        codes = (lanes >> place) & self.highest
        return self.widen(codes) if self.widen else (codes.view("int32") - zero).astype("float32") * scale

    def quads(self, lanes: Any) -> list[Any]:
        """Return lanes of integers as lanes of four unsigned bytes, in order along the depth."""
        return [(lanes >> place) & (self.highest * 0x01010101) for place in self.places[::4]]


def _to_bfloat16(x: np.ndarray) -> np.ndarray:
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), np.uint32(0x7FC0), (bits + (0x7FFF + (bits >> 16 & 1))) >> 16)


_WORD = np.dtype("uint32")
FORMATS = {
    row.name: row
    for row in (
        WeightFormat("int8", 8, _WORD, (0, 8, 16, 24), zero=128),
        WeightFormat("int4", 4, _WORD, (0, 8, 16, 24, 4, 12, 20, 28), zero=8),
        WeightFormat(
            "bfloat16", 16, _WORD, (0, 16), widen=lambda x: (x << 16).view("float32"), narrow=_to_bfloat16
        ),
        WeightFormat(
            "float16", 16, np.dtype("uint16"), (0,),
            widen=lambda x: x.view("float16").astype("float32"),
            narrow=lambda x: x.astype(np.float16).view(np.uint16),
        ),
    )
}  # fmt: skip
