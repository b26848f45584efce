"""What the readers share. `source.py` says what a reader is given and what it gives back."""
