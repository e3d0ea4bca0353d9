"""What a machine's kernels cost, and what a file takes in memory. It imports no torch."""
