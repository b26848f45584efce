"""Rank the episodes of a dataset, and edit datasets into new ones."""
