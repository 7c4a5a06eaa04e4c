"""The older place of `filled`."""

from .shapes import filled

__all__ = ["filled"]
