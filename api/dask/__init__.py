"""Models and reductions on Dask. The functions need the `dask` extra, and import it when they are called."""

from collections.abc import Generator, Iterable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from treadle._model import Inputs, Model
from treadle.graph import Axes
from treadle.subgraph.backends import Backend

if TYPE_CHECKING:
    from dask.array import Array
    from distributed import Client
    from distributed.deploy import Cluster

__all__ = ["mean", "predict", "std", "var"]


def predict(
    model: Model,
    batches: Iterable[Inputs],
    client: "Client | Cluster | str | None" = None,
    *,
    max_pending: int | None = None,
    backend: Backend | None = None,
) -> Generator[list[np.ndarray], None, None]:
    """Yield `model.run(batch)` for each batch in order, computed on a cluster's workers.

    An error names its batch, and comes after the results of all earlier ones. Closing the generator
    cancels what is in flight and frees the workers' copies of the model.

    Args:
        model: Sent once to each worker, as it is at this call.
        batches: Each is what `model.run` takes. They are read only as room for them comes free.
        client: A `distributed.Client`, a cluster or a scheduler's address. By default it is Dask's current
            client; if there is none, a cluster runs on this machine's loopback interface for this job.
        max_pending: The most batches in flight. By default, three for each thread that the cluster has.
        backend: The subgraph backend; by default, each worker's own.
    """
    if not isinstance(model, Model):
        raise TypeError(f"expected a Model, got {type(model).__name__}; use td.Model or td.load to make one")
    if hasattr(batches, "keys"):
        raise TypeError("expected an iterable of batches, got a mapping; for one batch, put it in a list")
    named = ((f"batch {index}", batch) for index, batch in enumerate(batches))
    return _imported("predict").predict(model, named, client, max_pending, backend)


def mean(
    x: "Array",
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    *,
    split_every: int | dict[int, int] | None = None,
) -> "Array":
    """As `td.nd.mean`, from a `dask.array` to a lazy one. `split_every` is Dask's: the fan-in of merges."""
    return _imported("reductions").reduce("mean", x, split_every, axis, keepdims, dtype=dtype)


def var(
    x: "Array",
    axis: Axes = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: DTypeLike | None = None,
    split_every: int | dict[int, int] | None = None,
) -> "Array":
    """As `td.nd.var`, from a `dask.array` to a lazy one. `split_every` is Dask's: the fan-in of merges."""
    reduce = _imported("reductions").reduce
    return reduce("var", x, split_every, axis, keepdims, dtype=dtype, correction=correction, ddof=ddof)


def std(
    x: "Array",
    axis: Axes = None,
    correction: float = 0,
    keepdims: bool = False,
    *,
    ddof: float | None = None,
    dtype: DTypeLike | None = None,
    split_every: int | dict[int, int] | None = None,
) -> "Array":
    """As `td.nd.std`, from a `dask.array` to a lazy one. `split_every` is Dask's: the fan-in of merges."""
    reduce = _imported("reductions").reduce
    return reduce("std", x, split_every, axis, keepdims, dtype=dtype, correction=correction, ddof=ddof)


def _imported(part: str) -> ModuleType:
    """Import a module that imports Dask, or say how to get it."""
    try:
        return import_module(f"{__name__}._{part}")
    except ModuleNotFoundError as error:
        raise ImportError("running on Dask needs its packages: pip install 'treadle[dask]'") from error
