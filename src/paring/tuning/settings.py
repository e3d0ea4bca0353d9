"""Defaults that Python and the command line share. Importing them costs nothing."""

MAX_TRIALS = 200
MIN_GAIN = 0.06
