"""Find, hash and load the code that a reference names."""
