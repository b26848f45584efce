"""The settings that DQN and SAC share."""

from typing import Any

from pydantic import field_validator, model_validator

from ..base.config import Count, Fraction, Layers, Number, Positive, Size, Whole, mlp_products
from ..base.expert_config import ExpertConfig
from ..data.hindsight_config import Hindsight


class ReplayConfig(ExpertConfig):
    """What the experts that learn from a replay share."""

    hidden: Layers = (128, 128)
    """Widths of the hidden layers."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    anneal: bool = True
    """Lower the learning rate linearly to 0 at `max_steps`."""
    gamma: Fraction = 0.99
    """The discount."""
    batch_size: Size = 128
    """Samples in an update."""
    replay_size: Count = 100_000
    """Steps that the replay holds."""
    warmup_steps: Whole | None = None
    """Random steps before the first update. Default: a tenth of `max_steps`, and at most 5,000."""
    hold_steps: Size = 32
    """The warm-up holds each action for up to this many steps, so that it gets further."""
    steps_per_round: Count = 32
    """Env steps between rounds of updates."""
    episodes_per_round: Size | None = None
    """Finished episodes between rounds, in place of `steps_per_round`."""
    updates_per_round: Size = 8
    """Updates in a round."""
    n_step: Size = 3
    """Rewards summed in a target before it bootstraps. With `her`, it is always 1."""
    reward_offset: Number = 0.0
    """Added to every reward in the targets. −1 turns a sparse reward into a cost for each step."""
    her: Hindsight | None = None
    """Hindsight replay, for envs with goals: `true`, a strategy's name, or a table."""
    normalize: bool = True
    """Scale observations by their bounds, or where they have none, by the warm-up's spread."""

    normalize_every: Count | None = None
    """Take that spread again from the whole replay, every so many env steps. A policy that gets far
    beyond its warm-up otherwise sees its observations clipped."""
    scale_values: bool = False
    """Multiply the networks' values by the warm-up's root mean square reward over √(1 − gamma), so
    that any unit of reward is learned as quickly. Sparse rewards never give a factor below 1."""

    def products_per_update(self) -> int:
        return self.batch_size * mlp_products(self.hidden)

    @field_validator("her", mode="before")
    @classmethod
    def _switch_or_strategy(cls, her: Any) -> Any:
        if isinstance(her, bool):
            return {} if her else None
        return {"strategy": her} if isinstance(her, str) else her

    @model_validator(mode="after")
    def _normalizes(self) -> "ReplayConfig":
        if self.normalize_every and not self.normalize:
            raise ValueError("normalize_every does nothing with normalize = false")
        return self

    @model_validator(mode="after")
    def _hindsight_sees_the_envs_rewards(self) -> "ReplayConfig":
        if self.her and (self.clip_rewards or self.return_ends_at == "reward"):
            setting = "clip_rewards" if self.clip_rewards else "return_ends_at"
            raise ValueError(
                f"her recomputes rewards and endings as the env gives them, so leave out {setting}"
            )
        return self
