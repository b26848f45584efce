"""Which policy is better, and which one is served."""
