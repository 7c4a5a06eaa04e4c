"""Names for the sizes that stay open until bind. They serve building and printing, not planning."""

# ruff: noqa: F401
from .formula import Formula, Term, larger, may_be_negative, smaller, unnamed
from .quoting import quote
from .shape import NamedShape, is_promised, names_of, with_names_of
