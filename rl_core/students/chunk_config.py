"""The settings of the students that can predict several actions from several observations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from ..base.config import NonNegative, Size, Texts
from ..base.student_config import Window
from .supervised_config import ParallelConfig

if TYPE_CHECKING:
    from gymnasium import Space

Steps = Annotated[Size, Field(le=1024)]


class ChunkConfig(ParallelConfig):
    past_the_end: ClassVar[Literal["pad", "repeat"]] = "pad"  # a chunk's steps after its episode's

    history: Steps = 1
    """Observations seen. An episode's first stands in for earlier ones."""
    picture_history: Steps | None = None
    """Of those, how many have their pictures seen. Default: all."""
    horizon: Steps = 1
    """Actions predicted."""
    execute: Steps | None = None
    """Actions played before predicting again. Default: 1 for `bc`, and half of `horizon` for
    `flow-matching`."""
    relative_to: str | None = None
    """Predict actions as offsets from these numbers of the newest observation, such as the
    gripper's position: `agent_pos`, `state[0:2]`, or `[0:2]` where it has no parts."""
    angles: Texts = ()
    """Radians in the observation to see as their sine and cosine, named as for `relative_to`.
    Actions that are relative to them wrap round too."""
    feature_function: str | None = None
    """Further features, as `my_features.py:corners`. It gets a batch of raw observations as
    tensors, without pictures, and gives [batch, features]."""
    differences: bool = False
    """See older observations as their differences from the newest."""
    jitter: NonNegative = 0.0
    """While training, add noise of this deviation to the standardised features, such as 0.1, so
    that few demos are not learned by heart."""

    @property
    def executed(self) -> int:
        return self.execute or 1

    @property
    def chunking(self) -> dict[str, Any]:
        """The settings that a ChunkPolicy is built from."""
        names = {"history", "horizon", "relative_to", "angles", "feature_function", "differences"}
        steps = {"picture_history": self.picture_history or self.history, "execute": self.executed}
        return self.model_dump(include=names | {"jitter"}) | steps | self.encoding

    def column_windows(self, observation_space: "Space") -> Mapping[str, Window]:
        chunk = Window(after=self.horizon - 1, edges=self.past_the_end)
        return {
            "observations": Window(before=self.history - 1),
            "pictures": Window(before=(self.picture_history or self.history) - 1),
            "actions": chunk,
            "logits": chunk,
        }

    def code_references(self) -> tuple[str, ...]:
        return (*super().code_references(), *filter(None, [self.feature_function]))

    @model_validator(mode="after")
    def _steps_fit(self) -> "ChunkConfig":
        if self.executed > self.horizon:
            raise ValueError(f"execute ({self.execute}) must be at most horizon ({self.horizon})")
        if (self.picture_history or 1) > self.history:
            raise ValueError(f"picture_history must be at most history ({self.history})")
        ours = self.picture_history, self.angles, self.feature_function, self.jitter
        if self.encoder and any(ours):
            raise ValueError(
                "`encoder` gets whole raw observations, so it takes no picture_history, angles, "
                "feature_function or jitter"
            )
        return self
