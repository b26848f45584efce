"""Off-policy PPO's settings."""

from ..base.config import Count, Fraction, Size
from .ppo_config import BasePPOConfig


class OffPolicyPPOConfig(BasePPOConfig):
    algo: str = "offpolicy-ppo"
    gae_lambda: Fraction = 0.9
    steps_per_round: Count = 256
    updates_per_round: Size = 10
    """Updates in a round."""
    replay_size: Count = 2_048
    """Steps that the replay holds."""
