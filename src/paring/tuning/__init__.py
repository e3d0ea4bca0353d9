"""Hyperparameter tuning that predicts when to stop. It knows nothing of torch."""
