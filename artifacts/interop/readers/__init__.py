"""One reader for each tool's files. `source.py` says what a reader gives."""
