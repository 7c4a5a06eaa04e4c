"""Partitioning: selectors find regions, properties say what runs them, and backends list properties."""

from treadle.ops._internal import Lowered

from ._backends import list_backends, register_backend
from ._grow import PropertyError
from ._interface import OpNames, Property, Selector

__all__ = [
    "Lowered",
    "OpNames",
    "Property",
    "PropertyError",
    "Selector",
    "list_backends",
    "register_backend",
]
