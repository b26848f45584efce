"""Stable-Baselines3's models."""
