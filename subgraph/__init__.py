"""Partitioning: selectors find regions, properties say what runs them, and backends list properties."""

from treadle.ops.region import Lowered

from .backends import list_backends, register_backend
from .interface import OpNames, Property, Selector
from .selection import PropertyError

__all__ = ["Lowered", "OpNames", "Property", "PropertyError", "Selector", "list_backends", "register_backend"]
