"""DAgger's settings."""

from collections.abc import Sequence
from itertools import accumulate
from typing import ClassVar

from pydantic import model_validator

from ..base.config import Count, Size
from .supervised_config import MLPConfig, RecurrentConfig


class DAggerConfig(MLPConfig, RecurrentConfig):
    starts_from: ClassVar[tuple[str, ...]] = ("feed-forward", "recurrent")
    needs_expert: ClassVar[bool] = True

    algo: str = "dagger"
    demo_steps: Count | None = None
    """Start from the demos' first episodes, up to this many steps. Default: all of them."""
    rounds: Size = 10
    """Times that the student is rolled out, evenly spaced between the updates."""
    labels_per_round: Count = 500
    """Steps that the student takes in a round. The expert labels each."""
    num_envs: Size = 1
    """Episodes run side by side. Those still running when a round ends are dropped."""

    def choose_episodes(
        self, lengths: Sequence[int], returns: Sequence[float] | None
    ) -> Sequence[int]:
        ends = accumulate(lengths)
        return range(max(1, sum(not self.demo_steps or end <= self.demo_steps for end in ends)))

    @model_validator(mode="after")
    def _rounds_fit(self) -> "DAggerConfig":
        if self.updates <= self.rounds:
            raise ValueError(f"updates must be more than rounds ({self.rounds})")
        if self.labels == "probabilities":
            raise ValueError("labels cannot be 'probabilities', as the expert gives actions")
        return self
