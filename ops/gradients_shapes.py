"""The old place of `filled`, which `gradients_products` imports from here."""

from .shapes import filled

__all__ = ["filled"]
