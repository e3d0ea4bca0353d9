"""Cascades: a tiny first stage, calibration, and the path of thresholds."""
