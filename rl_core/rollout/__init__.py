"""Rollouts of policies: to score, record or render them."""
