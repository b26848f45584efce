"""Flow matching's settings."""

from typing import ClassVar, Literal

from ..base.config import Count, Fraction, NonNegative, Size
from .chunk_config import ChunkConfig, Steps


class FlowMatchingConfig(ChunkConfig):
    discrete: ClassVar[bool] = False
    composite: ClassVar[bool] = False
    starts_from: ClassVar[tuple[str, ...]] = ("flow-matching",)
    # All of a chunk is the network's input when it acts, so none of it may go untrained.
    past_the_end: ClassVar[Literal["pad", "repeat"]] = "repeat"

    algo: str = "flow-matching"
    updates: Count = 20_000
    batch_size: Size = 256
    average_weights: Fraction = 0.002
    history: Steps = 2
    horizon: Steps = 16
    width: Size = 256
    """Of the residual blocks."""
    blocks: Size = 3
    """Residual blocks."""
    draws: Size = 1
    """Noises and times for each sample. More cost little beside encoding its images."""
    flow_steps: Steps = 8
    """Euler steps from noise to actions."""
    noise_scale: NonNegative = 1.0
    """When acting, the deviation of the noise. Less gives more typical actions, but near 0 they
    may lie between the demonstrated ways."""

    def products_per_update(self) -> int:
        return self.batch_size * self.draws * self.blocks * 2 * self.width**2

    @property
    def executed(self) -> int:
        return self.execute or max(1, self.horizon // 2)
