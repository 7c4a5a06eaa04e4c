"""Partitioning: selectors find regions, properties say what runs them, and backends list properties."""

from treadle.ops import Lowered

from ._backends import is_built_in, list_backends, register_backend, resolve_backend
from ._grow import PropertyError
from ._interface import OpNames, Property, Selector
from ._partition import optimize

__all__ = [
    "Lowered",
    "OpNames",
    "Property",
    "PropertyError",
    "Selector",
    "is_built_in",
    "list_backends",
    "optimize",
    "register_backend",
    "resolve_backend",
]
