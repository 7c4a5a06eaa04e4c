"""Rounding floats to the values of a format with fewer bits, such as bfloat16 or float8."""

import numpy as np

from treadle.graph import Shape, T, apply
from treadle.graph.checks import expect_among, floating, integer

from ..elementwise import common_dtypes, elementwise

_MODES = {"rint": np.rint, "ceil": np.ceil, "floor": np.floor}


def _shape(x: Shape, bits: int, lowest: int, mode: str) -> Shape:
    expect_among("the mode", mode, _MODES)
    if integer(bits, "the number of bits", 0) > 23 or integer(lowest, "the lowest exponent", -127) > 0:
        raise ValueError(f"expected at most 23 bits and an exponent of at most 0, got {bits} and {lowest}")
    return x


def _reference(x: np.ndarray, bits: int, lowest: int, mode: str) -> np.ndarray:
    last_place = np.maximum(np.frexp(x)[1] - 1, lowest) - bits
    return np.ldexp(_MODES[mode](np.ldexp(x, -last_place)), last_place)


def _scalar(dtype: np.dtype, bits: int, lowest: int, mode: str) -> str | None:
    """Masking all but the exponent gives the power of two below a number. Scaling by it is exact."""
    _shape((), bits, lowest, mode)
    if dtype not in (np.float32, np.float64):
        return None
    limits = np.finfo(dtype)
    mask = (2**limits.nexp - 1) << limits.nmant
    below = f"(a.view('int{limits.bits}') & {mask}).view('{dtype}')"
    power = f"at_most(at_least({below}, {2.0**lowest}), {2.0 ** (limits.maxexp - 1)})"
    return f"{mode}(a / {power} * {2.0**bits}) * {2.0**-bits} * {power}"


@elementwise(_reference, _scalar, common_dtypes, floating, shape=_shape, gradient=lambda g, y, x, **_: g)
def round_mantissa(x: T, bits: int, lowest: int, mode: str) -> T:
    """Keep `bits` binary digits after the leading one. Below `2**lowest`, the spacing stays as it is there.

    `mode` names the rounding function. As with `astype`, the gradient passes unchanged.
    """
    return apply("round_mantissa", x, bits=bits, lowest=lowest, mode=mode)
