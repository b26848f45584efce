"""Networks, and how they are optimised."""
