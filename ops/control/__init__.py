"""Branches and loops: nodes with bodies, which become jumps in a program where their shapes allow that."""
