"""The types that carry everything. Nothing here imports torch."""
