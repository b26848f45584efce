"""Experiment files that ship with the package, and the code that they name."""
