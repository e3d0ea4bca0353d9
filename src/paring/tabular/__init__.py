"""Self-supervised pretraining for tables (SCARF), and the estimators built on it."""
