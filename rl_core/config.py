"""Settings that every algorithm shares. Imports no torch, so that a typo is refused at once.

The string under a field is its entry in docs/config.md.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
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
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Texts = Annotated[tuple[str, ...], Field(max_length=1000), _ONE_OR_MANY]
Channels = tuple[Size, Size, Size]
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


class Wrapper(Config):
    id: str
    """`my_wrappers.py:MyWrapper`, `package.module:name`, or a name in `gymnasium.wrappers`."""
    kwargs: Mapping[str, Any] = {}
    """Passed to it after the env."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value


class EnvConfig(Config):
    id: str
    """A Gymnasium or ALE id, `BitFlip`, `my_env.py:MyEnv` or `package.module:factory`."""
    kwargs: Mapping[str, Any] = {}
    """Passed to the env's constructor."""
    wrappers: Annotated[tuple[Wrapper, ...], Field(max_length=100), _ONE_OR_MANY] = ()
    """Applied in order. Each is a name, or a table."""
    max_episode_steps: Count | None = None
    """Cut episodes at this length. Default: the env's own limit."""
    frame_stack: Annotated[int, Field(ge=1, le=64), _NUMBER] | None = None
    """Show the last so many observations as one. Default: 4 for Atari's pixels, and otherwise 1."""
    observe: Texts = ()
    """The keys of a Dict observation that demos record and students see. Default: all."""
    expert_observe: Texts = ()
    """The keys that the expert sees. Default: as `observe`."""
    files: Texts = ()
    """Files or folders that the env reads. Changing one, or a file that `kwargs` names, reruns."""
    subprocesses: Annotated[int, Field(ge=0, le=1024), _NUMBER] = 0
    """Step slow envs in this many processes. Not part of the cache key."""

    _base: Path | None = PrivateAttr(default=None)

    @property
    def base(self) -> Path:
        """The folder that relative paths start from."""
        return self._base or Path.cwd()

    def within(self, base: Path) -> "EnvConfig":
        copy = self.model_copy()
        copy._base = base
        return copy

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "EnvConfig":
        return self.model_copy(update={"kwargs": {**self.kwargs, **kwargs}})

    def for_expert(self) -> "EnvConfig":
        observe = self.expert_observe or self.observe
        return self.model_copy(update={"observe": observe, "expert_observe": ()})

    def for_student(self) -> "EnvConfig":
        return self.model_copy(update={"expert_observe": ()})

    @model_validator(mode="after")
    def _both_views_are_named(self) -> "EnvConfig":
        if self.expert_observe and not self.observe:
            raise ValueError("with expert_observe, say in observe what the students see")
        return self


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
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` while the expert trains and validates."""
    clip_rewards: bool = False
    """Learn from the signs of rewards. Scores are never clipped."""
    return_ends_at: Literal["episode", "life", "reward"] = "episode"
    """Learn as if an episode also ended at each lost life, or at each reward that is not 0."""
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
    source: Texts = ()
    """Take the demos from this file or folder, or this list of them, in place of an expert."""
    steps: Count = 10_000
    """Record whole episodes until there are at least this many steps."""
    sample: bool = False
    """Sample the expert's actions, in place of taking its best."""
    mix: Annotated[tuple[Level, ...], Field(min_length=1, max_length=100)] = (Level(),)
    """Levels of quality, such as `[{}, {checkpoint = 0.3}, {noise = 0.5, share = 2}]`."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 16
    """Episodes recorded side by side."""
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` while recording."""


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


class Protocol(Config):
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs`."""
    episodes: Episodes | None = None
    """Default: `evaluation.episodes`."""


class EvaluationConfig(Config):
    episodes: Episodes = 100
    """Episodes for each policy."""
    seed: Seed = 1_000_000
    """Episode i resets with `seed + i`. Training and validation use seeds from 2³⁰ up."""
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] = 100
    """Episodes played side by side. Changes returns by rounding error at most."""
    protocols: Mapping[Annotated[str, Field(pattern=r"^\w[\w-]{0,59}$")], Protocol] = {}
    """Further evaluations by name, such as `protocols.sticky.env_kwargs = {…}`."""

    @model_validator(mode="after")
    def _seeds_are_unseen(self) -> "EvaluationConfig":
        if "default" in self.protocols:
            raise ValueError("the protocol 'default' is the evaluation itself; use another name")
        most = max([self.episodes, *(other.episodes or 0 for other in self.protocols.values())])
        if self.seed + most > seeds.EVALUATION.stop:
            raise ValueError(
                f"seed + episodes must be at most {seeds.EVALUATION.stop:,}; "
                "higher seeds are kept for training"
            )
        return self
