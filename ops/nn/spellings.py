"""The ways in which softmax, layer norm, RMS norm and GELU are written out in plain ops, as patterns.

The ONNX reader looks for some of them before any shape is known, and the backends for all of them afterwards.
The two recognise reductions differently, so each passes its own `reduction` to the functions here.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from treadle.graph.patterns import Match, Pattern, any_number, anything, either, flagged, number, op, product
from treadle.graph.substitution import Anchor

_x, _gamma, _beta = map(anything, ("x", "gamma", "beta"))


class Spellings(NamedTuple):
    """One layer's patterns, in which the operand has the name "x".

    Attributes:
        usual: The form that exporters write.
        every: All the forms, the usual one among them.
        anchor: A part that they all contain.
    """

    usual: Pattern
    every: Pattern
    anchor: Anchor


def softmax_spellings(reduction: Callable[..., Pattern]) -> tuple[Spellings, Spellings]:
    """Return those of softmax and of log_softmax. One that subtracts no maximum sets the name "unshifted"."""
    largest = reduction("max", _x)
    shifted = op("subtract", _x, largest)
    total = reduction("sum", op("exp", shifted))
    unshifted_total = flagged("unshifted", reduction("sum", op("exp", _x)))
    log_total = either(
        flagged("unshifted", reduction("logsumexp", _x)),
        op("add", largest, op("log", total)),
        op("log", unshifted_total),
    )
    usual_log = op("subtract", shifted, op("log", total))
    log_softmax = either(
        usual_log, op("subtract", shifted, reduction("logsumexp", shifted)), op("subtract", _x, log_total)
    )
    usual = product(op("exp", shifted), (total, -1))
    softmax = either(usual, product(op("exp", _x), (unshifted_total, -1)), op("exp", log_softmax))
    anchor = Anchor(either(op("sum", op("exp", _x)), op("logsumexp", _x)), ("sum", "logsumexp"))
    return Spellings(usual, softmax, anchor), Spellings(usual_log, log_softmax, anchor)


def _one_over_count(match: Match) -> float | None:
    shape = match.names["x"].shape
    sizes = [shape[axis] if shape and axis < len(shape) else None for axis in match.names["axes"]]
    return 1 / math.prod(filter(None, sizes)) if all(sizes) else None


def _average(reduction: Callable[..., Pattern], operand: Pattern) -> Pattern:
    return either(reduction("mean", operand), product(reduction("sum", operand), times=_one_over_count))


def layer_norm_spellings(reduction: Callable[..., Pattern]) -> Spellings:
    """Return those of layer norm. Each of the names "gamma", "beta" and "eps" is set if it is there."""
    average = functools.partial(_average, reduction)
    mean = either(average(_x), reduction("var_mean", _x, output=1))
    centred = op("subtract", _x, mean)
    std = reduction("std", either(_x, centred), correction=0)
    from_moments = op("subtract", average(product((_x, 2))), product((mean, 2)))
    variance = either(
        average(product((centred, 2))),
        *[reduction(name, either(_x, centred), correction=0) for name in ("var", "var_mean")],
        product((std, 2)),
        from_moments,
        op("maximum", from_moments, number(0)),
    )
    padded = either(op("add", variance, any_number("eps")), variance)
    divisors = [(padded, -0.5), (std, -1.0)]
    scales = [[divisor, *weight] for weight in ([(_gamma, 1.0)], []) for divisor in divisors]
    scaled = either(*[product(centred, *scale) for scale in scales])
    # TensorFlow multiplies x and its mean apart.
    apart = [op("add", product(_x, *scale), op("subtract", _beta, product(mean, *scale))) for scale in scales]
    root = Anchor(either(op("sqrt", padded), op("power", padded), op("std", _x)), ("sqrt", "power", "std"))
    usual = op("add", product(centred, *scales[0]), _beta)
    return Spellings(usual, either(op("add", scaled, _beta), scaled, *apart), root)


def rms_norm_spellings(reduction: Callable[..., Pattern]) -> Spellings:
    """Return those of RMS norm. Each of the names "gamma" and "eps" is set if it is there."""
    mean_square = _average(reduction, product((_x, 2)))
    padded = either(op("add", mean_square, any_number("eps")), mean_square)
    usual = product(_x, (padded, -0.5), _gamma)
    root = Anchor(either(op("sqrt", padded), op("power", padded)), ("sqrt", "power"))
    return Spellings(usual, either(usual, product(_x, (padded, -0.5))), root)


def _gelu_of(name: str, operand: Pattern) -> Spellings:
    curve = op(name, operand)
    usual = product(_x, op("add", number(1), curve), times=0.5)
    every = either(
        usual,
        product(_x, op("add", number(0.5), product(curve, times=0.5))),
        op("add", product(_x, times=0.5), product(_x, curve, times=0.5)),
    )
    return Spellings(usual, every, Anchor(curve, [name]))


def _cubic() -> Pattern:
    slope, bend = math.sqrt(2 / math.pi), 0.044715
    return either(
        product(op("add", _x, product((_x, 3), times=bend)), times=slope),
        product(_x, op("add", number(1), product((_x, 2), times=bend)), times=slope),
        product(_x, op("add", number(slope), product((_x, 2), times=slope * bend))),
        op("add", product(_x, times=slope), product((_x, 3), times=slope * bend)),
    )


ERF_GELU, TANH_GELU = _gelu_of("erf", product(_x, times=math.sqrt(0.5))), _gelu_of("tanh", _cubic())
