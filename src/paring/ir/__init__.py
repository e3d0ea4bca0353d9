"""Capturing a model, and finding its structure from the data flow."""
