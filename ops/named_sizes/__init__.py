"""Building graphs from named sizes: what each op makes of the names, and two ops that take sizes."""

from treadle.graph.inference import type_named_sizes_with

from .propagation import named_types

type_named_sizes_with(named_types)
