"""Treadle's own file format."""
