"""The `[env]` table."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from ..base.config import _NUMBER, _ONE_OR_MANY, Config, Count, Texts
from .simulators import plain_id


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
    id: Annotated[str, AfterValidator(plain_id)]
    """A Gymnasium id, `BitFlip`, `my_env.py:MyEnv` or `package.module:factory`."""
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
    action_mask: bool = False
    """Take only the actions that `info["action_mask"]`, the observation's `action_mask` or
    `env.action_masks()` allows."""
    files: Texts = ()
    """Files or folders that the env reads. Changing one, or a file that `kwargs` names, reruns."""
    subprocesses: Annotated[int, Field(ge=0, le=1024), _NUMBER] = 0
    """Step slow envs in this many processes. Not part of the cache key."""
    timeout_seconds: Annotated[float, Field(gt=0, le=10**7), _NUMBER] = 120
    """Give up on an env that takes this long to be made, reset or stepped once. Not part of the
    cache key."""
    allow_dependence: bool = False
    """Use an env whose episodes depend on one another, with a warning, in place of refusing it."""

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

    @property
    def student_keys(self) -> Sequence[str]:
        """The students' view of an env that shows the expert's too. Empty: all that it shows."""
        return self.observe if self.expert_observe else ()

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


# These change no result.
UNKEYED = ("subprocesses", "timeout_seconds")
# These change what a policy sees of the env, and not the task that it is scored in.
VIEW_SETTINGS = ("observe", "frame_stack")
