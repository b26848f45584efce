"""Policies on disk, with the code that they bundle."""
