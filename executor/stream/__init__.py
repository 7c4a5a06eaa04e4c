"""Runs that carry state: some outputs of each become inputs of the next."""
