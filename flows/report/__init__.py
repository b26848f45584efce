"""One HTML page about an experiment."""
