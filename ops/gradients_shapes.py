"""The gradient of gather_tuples."""

from typing import Any

import numpy as np

from treadle.graph import apply, set_gradient

from . import functions as f
from .shapes import filled


@set_gradient("gather_tuples")
def _gather_tuples(g: Any, y: Any, x: Any, indices: Any, batch_axes: int) -> Any:
    places = np.moveaxis(np.indices(indices.shape[:-1])[:batch_axes], 0, -1)
    whole = f.concatenate([places.astype(np.int64), indices.astype(np.int64)], -1)
    return apply("scatter_tuples", filled(g, x.shape), whole, g, reduction="add"), None
