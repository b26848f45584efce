"""PPO's settings."""

from ..base.config import Size
from .clipped_config import ClippedConfig


class PPOConfig(ClippedConfig):
    algo: str = "ppo"
    epochs: Size = 10
    """Passes over each round's steps."""
