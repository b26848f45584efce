"""TD3+BC's settings."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from ..base.config import Count, Fraction, Layers, NonNegative, Size
from ..base.student_config import Window
from .value_config import ValueConfig

if TYPE_CHECKING:
    from gymnasium import Space


class TD3BCConfig(ValueConfig):
    discrete: ClassVar[bool] = False
    composite: ClassVar[bool] = False

    algo: str = "td3bc"
    updates: Count = 30_000
    batch_size: Size = 256
    hidden: Layers = (256, 256)
    squash: bool = True
    tau: Fraction = 0.04
    """How far each of the actor's updates moves the target networks towards the trained ones."""
    alpha: NonNegative = 2.5
    """The weight of the value beside that of cloning. ReBRAC's actor penalty β is
    1 / (alpha × action dimensions)."""
    critic_penalty: NonNegative = 0.0
    """ReBRAC: take this much reward off the target for each squared unit between the actor's next
    action and the logged one."""
    layer_norm: bool = False
    """ReBRAC: LayerNorm in the critics, which keeps values of unseen actions from running away."""
    target_noise: NonNegative = 0.2
    """The deviation of the noise on the target's action, in half ranges."""
    noise_clip: NonNegative = 0.5
    """The most that this noise may be."""
    actor_every: Size = 2
    """Updates of the critics for each of the actor and the target networks."""

    @property
    def critic_kind(self) -> str:
        return super().critic_kind + (" layer_norm" if self.layer_norm else "")

    def column_windows(self, observation_space: "Space") -> Mapping[str, Window]:
        return {"played_actions": Window(after=1)} if self.critic_penalty else {}
