"""The settings that every expert has."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from .config import _NUMBER, Config, Count, Episodes, Fraction, NonNegative, Number, StageConfig

# By what an env shows: a few numbers, more of them, a goal, or images or categories.
EnvKind = Literal["small", "large", "goals", "other"]


class ExpertValidation(Config):
    every: Count | None = None
    """Env steps between validations. Default: a fortieth of `max_steps`, and at least 500."""
    episodes: Episodes = 20
    """Episodes that every validation runs."""
    confirm_episodes: Episodes = 200
    """Episodes that confirm the target, if there is one, for as long as it is in reach."""
    margin: NonNegative = 2.0
    """Standard errors by which the confirmed mean must clear the target to stop training."""


class ExpertConfig(StageConfig):
    # The kinds of action that it takes: see `action_kind`.
    discrete: ClassVar[bool] = True
    continuous: ClassVar[bool] = True
    composite: ClassVar[bool] = False
    # What replaces a field's default in each kind of env.
    defaults_by_env: ClassVar[Mapping[EnvKind, Mapping[str, Any]]] = {}

    algo: str
    """Default: `ppo`."""
    target_return: Number | None = None
    """Stop here; missing it fails the stage. Leave it out to train for `max_steps`."""
    target_score: Number | None = None
    """Likewise for `evaluation.score`, such as a success rate of 0.95."""
    max_steps: Count = 100_000
    """The budget, in env steps."""
    starts: Annotated[int, Field(ge=1, le=100), _NUMBER] = 1
    """Try this many learners, each from its own seed, and go on with the one that validates best.
    It helps where some seeds settle early on a poor policy. All count towards `max_steps`."""
    start_steps: Count | None = None
    """Env steps for which each is tried. Only as many start as fit in half of `max_steps`.
    Default: an equal share of that half."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 8
    """Envs stepped side by side."""
    subprocesses: Annotated[int, Field(ge=0, le=1024), _NUMBER] | None = None
    """Step them in this many processes, on the cores that no student needs yet. Default:
    `env.subprocesses`. Not part of the cache key."""
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` while the expert trains and validates."""
    clip_rewards: bool = False
    """Learn from the signs of rewards. Scores are never clipped."""
    return_ends_at: Literal["episode", "life", "reward"] = "episode"
    """Learn as if an episode also ended at each lost life, or at each reward that is not 0."""
    average_weights: Annotated[Fraction, Field(lt=1)] = 0.0
    """The EMA rate of the weights that are validated and kept, for each step of the envs, such as
    0.001; 0 is none. It helps where the score swings between validations."""
    validation: ExpertValidation = ExpertValidation()

    @model_validator(mode="after")
    def _has_one_target(self) -> "ExpertConfig":
        if self.target_return is not None and self.target_score is not None:
            raise ValueError("give target_return or target_score, and not both")
        return self

    def whole_steps(self, steps: int) -> int:
        """Rounded down to a step of every env."""
        return max(1, steps // self.num_envs) * self.num_envs

    @property
    def trial_steps(self) -> int:
        return self.whole_steps(self.start_steps or self.max_steps // (2 * self.starts))

    @property
    def trials(self) -> int:
        """The starts that fit."""
        return max(1, min(self.starts, self.max_steps // (2 * self.trial_steps)))

    @property
    def discarded_steps(self) -> int:
        """Those of the starts that do not go on."""
        return (self.trials - 1) * self.trial_steps
