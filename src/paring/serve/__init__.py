"""Loading, predicting and timing. Nothing here imports torch."""
