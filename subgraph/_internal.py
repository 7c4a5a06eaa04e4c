"""What the layers above use of the partitioner. None of it is public."""

from ._backends import is_built_in, resolve_backend
from ._partition import optimize

__all__ = ["is_built_in", "optimize", "resolve_backend"]
