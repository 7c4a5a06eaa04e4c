"""Ops on small integers, and on weights that are packed in few bits."""
