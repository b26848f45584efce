"""One file for each format. `../formats.py` tells which one a source needs."""
