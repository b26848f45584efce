"""The two loops, which own stopping, validation, checkpoints and progress."""
