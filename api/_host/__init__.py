"""The process and its machine: how many cores it may use, and what a fork has to wait for.

Every layer may import this package, which imports only the standard library.
"""
