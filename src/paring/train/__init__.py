"""The training loop that every method shares, and the lessons that feed it."""
