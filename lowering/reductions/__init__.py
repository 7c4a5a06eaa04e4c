"""Planning reductions and scans: the index space, and its tiles."""
