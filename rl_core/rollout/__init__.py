"""Policies playing episodes: to score them, record them or film them."""
