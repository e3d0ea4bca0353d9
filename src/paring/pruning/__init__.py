"""Distilling and pruning in one pass."""
