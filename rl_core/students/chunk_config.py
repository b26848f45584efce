"""The settings of the students that can predict several actions from several observations."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..base.config import Size
from ..base.student_config import Window
from .supervised_config import FEATURES, ParallelConfig, RecurrentConfig

if TYPE_CHECKING:
    from gymnasium import Space

    from ..base.schema import Schema

Steps = Annotated[Size, Field(le=1024)]


class ChunkConfig(RecurrentConfig, ParallelConfig):
    past_the_end: ClassVar[Literal["pad", "repeat"]] = "pad"  # a chunk's steps after its episode's

    history: Steps = 1
    """Observations seen. An episode's first stands in for earlier ones."""
    picture_history: Steps | None = None
    """Of those, how many have their images seen. Default: all."""
    horizon: Steps = 1
    """Actions predicted."""
    execute: Steps | None = None
    """Actions executed before predicting again. Default: 1 for `bc`, and half of `horizon` for
    `flow-matching`."""
    relative_to: str | None = None
    """Predict actions as offsets from these numbers of the newest observation, such as the
    gripper's position: `agent_pos`, `state[0:2]`, `[0:2]` where it has no parts, or an element's
    name. They are paired with the actions by name if the names are the same, and else in order."""
    differences: bool = False
    """See older observations as their differences from the newest."""

    @property
    def executed(self) -> int:
        return self.execute or 1

    @property
    def chunking(self) -> dict[str, Any]:
        """The settings that a ChunkPolicy is built from."""
        names = {"history", "horizon", "relative_to", "differences", *FEATURES}
        steps = {"picture_history": self.picture_history or self.history, "execute": self.executed}
        return self.model_dump(include=names) | steps | self.recurrence | self.encoding

    def column_windows(self, observation_space: "Space") -> Mapping[str, Window]:
        chunk = Window(after=self.horizon - 1, edges=self.past_the_end)
        return {
            "observations": Window(before=self.history - 1),
            "pictures": Window(before=(self.picture_history or self.history) - 1),
            "actions": chunk,
            "logits": chunk,
        }

    def for_schema(self, schema: "Schema", reordered: bool = False) -> Self:
        from ..base.packing import anchor_of  # Gymnasium is slow to import

        anchor = self.relative_to and anchor_of(self.relative_to, schema, reordered)
        return super().for_schema(schema, reordered).with_values(relative_to=anchor)

    @model_validator(mode="before")
    @classmethod
    def _recurrent_needs_no_history(cls, given: Any) -> Any:
        recurrent = isinstance(given, dict) and given.get("recurrent") and not given.get("init")
        return {"history": 1, **given} if recurrent else given

    @model_validator(mode="after")
    def _steps_fit(self) -> "ChunkConfig":
        if self.init:  # whose history and horizon are not known yet
            return self
        if self.recurrent and self.history > 1:
            raise ValueError("a recurrent policy sees its whole episode, so leave out history")
        if self.executed > self.horizon:
            raise ValueError(f"execute ({self.execute}) must be at most horizon ({self.horizon})")
        if (self.picture_history or 1) > self.history:
            raise ValueError(f"picture_history must be at most history ({self.history})")
        if self.encoder and self.picture_history:
            raise ValueError(
                "`encoder` gets whole raw observations, so it takes no picture_history"
            )
        return self
