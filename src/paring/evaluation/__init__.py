"""Verdicts: whether a candidate holds the floor, and how sure that is. It imports no torch."""
