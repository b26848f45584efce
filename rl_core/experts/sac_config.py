"""SAC's settings."""

from typing import ClassVar

from ..base.config import Fraction, Number, Positive, Size
from .replay_config import ReplayConfig


class SACConfig(ReplayConfig):
    discrete: ClassVar[bool] = False

    defaults_by_env: ClassVar = {
        "large": {"n_step": 3, "hold_steps": 4, "updates_per_round": 16},
        "goals": {"gamma": 0.95, "hold_steps": 4, "updates_per_round": 16},
    }

    algo: str = "sac"
    n_step: Size = 1
    tau: Fraction = 0.01
    """How far each update moves the target critics towards the critics."""
    alpha: Positive = 0.2
    """The first temperature."""
    alpha_lr: Positive = 1e-3
    """The learning rate of the temperature's logarithm."""
    target_entropy: Number | None = None
    """Default: minus the number of action dimensions."""
