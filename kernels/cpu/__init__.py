"""The CPU's kernels. Each factory takes the target and its options, and returns a function to compile."""
