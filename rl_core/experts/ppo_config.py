"""PPO's settings."""

from typing import ClassVar

from ..base.config import Size
from .clipped_config import ClippedConfig


class PPOConfig(ClippedConfig):
    defaults_by_env: ClassVar = {
        "large": {"gamma": 0.995, "gae_lambda": 0.97, "num_envs": 16, "steps_per_round": 2048}
    }

    algo: str = "ppo"
    epochs: Size = 10
    """Passes over each round's steps."""
