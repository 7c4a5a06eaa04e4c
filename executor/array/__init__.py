"""NDArray, whose operations are engine tasks, and arrays on the GPU."""
