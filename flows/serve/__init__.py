"""Serve a policy to robots, and record what they do."""
