"""From a Python function to machine code: the target processor, the compiler and the disk cache."""
