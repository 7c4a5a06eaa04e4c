"""Running graphs for another library: on its memory, with its weights, and on its threads."""
