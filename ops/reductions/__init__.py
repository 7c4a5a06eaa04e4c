"""Reductions, scans and sorting.

`aggregates` and `scans` define the ops, each below its own rules, reference, lowering and gradient. What
several share is in `rules` (shapes, dtypes, references) and `lowerings` (emitting the reduction kernel).
"""
