"""Experiment files, and their checks."""
