"""SAC's settings."""

from typing import ClassVar

from ..base.config import Fraction, Number, Positive, Size
from .replay_config import ReplayConfig


class SACConfig(ReplayConfig):
    discrete: ClassVar[bool] = False

    defaults_by_env: ClassVar = {
        "small": {"n_step": 3, "scale_values": True},
        "large": {
            "n_step": 3,
            "hold_steps": 1,  # or a body may first learn to move on its back
            "epsilon": 0.03,
            "updates_per_round": 16,
            "scale_values": True,
            "layer_norm": True,
            "normalize_every": 1000,
            "tau": 0.05,
            "anneal": False,
        },
        "goals": {"gamma": 0.95, "hold_steps": 4, "updates_per_round": 16},
    }

    algo: str = "sac"
    n_step: Size = 1
    layer_norm: bool = False
    """LayerNorm in the critics, which keeps their values of untried actions in bounds."""
    epsilon: Fraction = 0.0
    """After the warm-up, the chance at each step to take a random action and hold it (εz-greedy;
    Dabney et al., 2021). Without it, the replay may narrow to a poor gait that is never left."""
    epsilon_hold_steps: Size = 8
    """`epsilon`'s random actions are held for up to this many steps."""
    tau: Fraction = 0.01
    """How far each update moves the target critics towards the critics."""
    alpha: Positive = 0.2
    """The first temperature. A `scale_values` factor below 1 lowers it too."""
    alpha_lr: Positive = 1e-3
    """The learning rate of the temperature's logarithm."""
    target_entropy: Number | None = None
    """Default: minus the number of action dimensions."""
