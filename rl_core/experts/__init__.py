"""Algorithms that learn by playing. Each has one file, and its config beside it."""
