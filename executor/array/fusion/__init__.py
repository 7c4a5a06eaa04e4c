"""Terms: formulas on NDArrays that are put off, and run as one loop when something needs a result."""
