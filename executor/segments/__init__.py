"""Running a graph that no one program can serve, because some of its sizes follow from values."""
