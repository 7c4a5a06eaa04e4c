"""ONNX's dropout, whose mode is an input of the model and not the executor's."""

import numpy as np

from treadle.graph import Shape, T, constant_like
from treadle.graph.checks import floating, integer
from treadle.graph.sizes import from_sizes

from ..composite import Number, composite, full, number
from ..elementwise import where
from ..nn.dropout import draws


def dropout_ratio(p: Number) -> float:
    """Return the share of elements to drop, having checked it."""
    if not 0 <= (ratio := number(p, "the ratio")) < 1:
        raise ValueError(f"expected a ratio of at least 0 and below 1, got {ratio}")
    return ratio


def _seeded_mask(shape: Shape, seed: int, ratio: float) -> np.ndarray:
    return np.asarray(np.random.RandomState(seed % 2**32).random_sample(shape) >= ratio)


@composite(dtype=lambda x, **_: [floating(x), np.bool_], outputs=lambda **_: 2, pure=False)
def masked_dropout(x: T, p: Number, training: Number, seed: int | None) -> list[T]:
    """If `training`, drop a share `p` of the elements and scale the rest up. Also return which were kept.

    Each run draws afresh, unless there is a `seed`: that fixes the mask, to the one of ONNX's reference.
    """
    floating(x.dtype)
    if not number(training, "the mode") or not (ratio := dropout_ratio(p)):
        return [x, full(x, x.shape, True, bool)]
    if seed is None:
        kept = draws(x, x.shape) >= ratio
    else:
        kept = constant_like(x, from_sizes(_seeded_mask, x.shape, x.shape, integer(seed, "the seed"), ratio))
    return [where(kept, x / (1 - ratio), 0), kept]


@composite()
def without_dropout(x: T, p: Number, training: Number) -> T:
    """What saved files may hold in the place of `masked_dropout`. Its mask is all true, so it cannot drop."""
    if number(training, "the mode") and number(p, "p"):
        raise NotImplementedError(
            f"expected inference, got dropout in training mode with a ratio of {p}; load the ONNX file again"
        )
    return x
