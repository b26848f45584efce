"""The settings that every student has."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
)

from .config import (
    _NUMBER,
    Config,
    Count,
    Episodes,
    Number,
    Positive,
    Size,
    StageConfig,
)


class StudentValidation(Config):
    fraction: Annotated[float, Field(ge=0, lt=1), _NUMBER] = 0.1
    """The share of episodes held out."""
    every: Count | None = None
    """Updates between validations. Default: a tenth of `updates`."""
    episodes: Episodes | None = None
    """Episodes played at each validation; the best weights are kept. Default: none, or 20 with
    `stop_return`."""
    max_episode_steps: Count | None = None
    """Cut these episodes at this length, in place of the env's."""
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` for these episodes."""
    stop_return: Number | None = None
    """Stop once these episodes' mean return reaches this."""
    target_return: Number | None = None
    """What a DT is asked for in these episodes. Default: as for its `target_return`."""


class StudentConfig(StageConfig):
    discrete: ClassVar[bool] = True
    continuous: ClassVar[bool] = True
    # The fields that the learner reads from a batch: see Batch in learner.py.
    needs: ClassVar[tuple[str, ...]] = ()
    needs_expert: ClassVar[bool] = False
    # Settings that matter only when acting. They key the evaluation and not the training.
    acting: ClassVar[tuple[str, ...]] = ("sample",)

    algo: str
    """Default: the student's name if that is an algorithm's, and otherwise `bc`."""
    updates: Count = 10_000
    """The budget, in gradient steps."""
    batch_size: Size = 128
    """Samples in an update."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` is mixed precision, which is slow on CPUs that lack it. `auto` uses it on CUDA."""
    labels: Literal["played", "intended", "probabilities"] = "played"
    """Learn the actions that were played, those that the expert chose before `noise` was added,
    or the probabilities that it gave to discrete actions."""
    temperature: Positive = 1.0
    """Divides the expert's logits, where it learns from them. A DQN's are action values, whose
    gaps are small, so try 0.05."""
    sample: bool = False
    """When acting, sample discrete actions in place of taking the likeliest."""
    validation: StudentValidation = StudentValidation()

    @property
    def window(self) -> int | None:
        """Consecutive steps in a sample, or None for single steps."""
        return None
