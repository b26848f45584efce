"""Write a dataset in another tool's format."""
