"""Algorithms that learn from demos. Each has one file, and its config beside it."""
