"""The training loop that every method shares, and the batches that feed it."""
