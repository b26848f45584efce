"""Algorithms that learn in the env. Each has one file, and its config beside it."""
