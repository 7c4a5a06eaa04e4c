"""What every reader returns, and what it raises."""

from typing import NamedTuple

import numpy as np

from treadle.graph import Graph


class Loaded(NamedTuple):
    """A model as read from disk: its graph, and values for some of its inputs."""

    graph: Graph
    params: dict[str, np.ndarray]


class ModelFileError(ValueError):
    """A model file is damaged, or asks for something that Treadle cannot do."""
