"""Make envs, and step many side by side."""
