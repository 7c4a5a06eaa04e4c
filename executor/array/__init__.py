"""NDArray, whose operations are engine tasks, and arrays on the GPU."""

import treadle.ops  # noqa: F401 (which tells the registry where each op is)
