"""Settings that every algorithm shares. Imports no torch, so that a typo is refused at once.

The string under a field is its entry in docs/config.md.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from . import seeds


def _number(value: Any) -> Any:
    """Read `"1e5"` and `"10_000"` as numbers, and refuse `true` as 1."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    if isinstance(value, str):
        for parse in (int, float):
            try:
                return parse(value)
            except ValueError:
                continue
    return value


_NUMBER = BeforeValidator(_number)
Number = Annotated[float, _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), _NUMBER]
Count = Annotated[int, Field(ge=1, le=10**12), _NUMBER]
Whole = Annotated[int, Field(ge=0, le=10**12), _NUMBER]
Size = Annotated[int, Field(ge=1, le=2**16), _NUMBER]
Seed = Annotated[int, Field(ge=0, lt=2**32), _NUMBER]
Episodes = Annotated[int, Field(ge=1, le=10**6), _NUMBER]
Layers = Annotated[tuple[Size, ...], Field(max_length=100)]
Activation = Literal["relu", "tanh", "gelu"]
Device = Literal["cpu", "cuda", "auto"]


class Config(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _choices_ignore_case(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, str):
            for option in (annotation, *get_args(annotation)):
                if get_origin(option) is Literal and value.strip().lower() in get_args(option):
                    return value.strip().lower()
        return value


class EnvConfig(Config):
    id: str
    """A Gymnasium id."""
    kwargs: Mapping[str, Any] = {}
    """Passed to the env's constructor."""
    max_episode_steps: Count | None = None
    """Cut episodes at this length. Default: the env's own limit."""
    frame_stack: Annotated[int, Field(ge=1, le=64), _NUMBER] = 1
    """Show the last so many observations as one. Stacked images are stored as single frames."""


class StageConfig(Config):
    seed: Seed | None = None
    """Pins this stage's seed, so that all of the experiment's `seeds` share its result."""
    threads: Annotated[int, Field(ge=1, le=1024), _NUMBER] | None = None
    """Torch threads. Default: the top-level `threads`."""
    device: Device | None = None
    """Default: the top-level `device`."""


class ExpertValidation(Config):
    every: Count | None = None
    """Env steps between validations. Default: a fortieth of `max_steps`, and at least 500."""
    episodes: Episodes = 20
    """Episodes that every validation plays."""
    confirm_episodes: Episodes = 200
    """Episodes that confirm the target. Play stops early once the target is out of reach."""
    margin: NonNegative = 2.0
    """Standard errors by which the confirmed mean must clear the target to stop training."""


class ExpertConfig(StageConfig):
    discrete: ClassVar[bool] = True
    continuous: ClassVar[bool] = True

    algo: str
    """Default: `ppo`."""
    target_return: Number | None = None
    """Stop here; missing it fails the stage. Leave it out to train for `max_steps`."""
    max_steps: Count = 100_000
    """The budget, in env steps."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 8
    """Envs stepped side by side."""
    validation: ExpertValidation = ExpertValidation()


class Level(Config):
    """One level of quality in a mix of demos."""

    share: Positive = 1.0
    """This level's weight in the split of `steps`."""
    checkpoint: Fraction = 1.0
    """The expert's checkpoint nearest this far from its worst validation score to its best."""
    noise: Fraction = 0.0
    """Discrete: the chance of a random action. Box: Gaussian deviation, in half ranges."""
    sample: bool | None = None
    """Default: `demos.sample`."""


class DemosConfig(StageConfig):
    steps: Count = 10_000
    """Record whole episodes until there are at least this many steps."""
    sample: bool = False
    """Sample the expert's actions, in place of taking its best."""
    mix: Annotated[tuple[Level, ...], Field(min_length=1, max_length=100)] = (Level(),)
    """Levels of quality, such as `[{}, {checkpoint = 0.3}, {noise = 0.5, share = 2}]`."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 16
    """Episodes recorded side by side."""


class StudentValidation(Config):
    fraction: Annotated[float, Field(ge=0, lt=1), _NUMBER] = 0.1
    """The share of episodes held out."""
    every: Count | None = None
    """Updates between validations. Default: a tenth of `updates`."""
    episodes: Episodes | None = None
    """Episodes played at each validation; the best weights are kept. Default: none, or 20 with
    `stop_return`."""
    stop_return: Number | None = None
    """Stop once these episodes' mean return reaches this."""
    target_return: Number | None = None
    """What a DT is asked for in these episodes. Default: as for its `target_return`."""


class StudentConfig(StageConfig):
    discrete: ClassVar[bool] = True
    continuous: ClassVar[bool] = True
    # The fields that the learner reads from a batch: see Batch in learner.py.
    needs: ClassVar[tuple[str, ...]] = ()
    # Settings that matter only when acting. They key the evaluation and not the training.
    acting: ClassVar[tuple[str, ...]] = ("sample",)

    algo: str
    """Default: the student's name if that is an algorithm's, and otherwise `bc`."""
    updates: Count = 2_000
    """The budget, in gradient steps."""
    batch_size: Size = 64
    """Samples in an update."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    labels: Literal["played", "intended"] = "played"
    """Learn the actions that were played, or those the expert chose before `noise` was added."""
    sample: bool = False
    """When acting, sample discrete actions in place of taking the likeliest."""
    validation: StudentValidation = StudentValidation()

    @property
    def window(self) -> int | None:
        """Consecutive steps in a sample, or None for single steps."""
        return None


class EvaluationConfig(Config):
    episodes: Episodes = 100
    """Episodes for each policy."""
    seed: Seed = 1_000_000
    """Episode i resets with `seed + i`. Training and validation use seeds from 2³⁰ up."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 100
    """Episodes played side by side. Changes returns by rounding error at most."""

    @model_validator(mode="after")
    def _seeds_are_unseen(self) -> "EvaluationConfig":
        if self.seed + self.episodes > seeds.EVALUATION.stop:
            raise ValueError(
                f"seed + episodes must be at most {seeds.EVALUATION.stop:,}; "
                "higher seeds are kept for training"
            )
        return self
