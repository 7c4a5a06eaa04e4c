"""The gradient of det."""

from typing import Any

import numpy as np

from treadle.graph import apply, define, set_gradient


def _cofactors(x: np.ndarray) -> np.ndarray:
    """From the singular values, so that a singular matrix has its gradient too."""
    left, values, right = np.linalg.svd(x.astype(np.float64))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return (
        (np.linalg.det(left) * np.linalg.det(right))[..., None, None] * (left * others[..., None, :]) @ right
    )


@define(reference=_cofactors)
def det_gradient(x: Any) -> Any:
    """Return the cofactors of square matrices."""
    return apply("det_gradient", x)


set_gradient("det")(lambda g, y, x: g[..., None, None] * det_gradient(x))
