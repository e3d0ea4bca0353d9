"""Measurements, and their rendering as a summary and a page."""
