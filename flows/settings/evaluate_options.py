"""What `demoflow evaluate` and its form ask for. Imports nothing heavy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from ...rl_core.base.config import _NUMBER, Config, Episodes, Number, Score, Seed
from ...rl_core.base.parsing import parse
from ...rl_core.rollout.evaluation_config import EvaluationConfig

FILMED_EPISODES = 20  # drawing a step takes far longer than running it

# Absolute, as the env may run in another folder.
Destination = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class EvaluateOptions(Config):
    env: str | None = None
    env_kwargs: Mapping[str, Any] = {}
    tasks: tuple[str, ...] = ()
    instructions: tuple[str, ...] = ()
    episodes: Episodes | None = None  # of each task
    seed: Seed | None = None
    score: Score | None = None
    num_envs: Annotated[int, Field(ge=1, le=4096), _NUMBER] | None = None
    target_return: Number | None = None
    trust: bool = False
    video: Destination | None = None
    record: Destination | None = None

    def evaluation(self, measure: str) -> EvaluationConfig:
        """`measure` is what the policy was scored by."""
        defaults = {"score": measure} | ({"episodes": FILMED_EPISODES} if self.video else {})
        given = self.model_dump(include=set(EvaluationConfig.model_fields), exclude_none=True)
        return parse(EvaluationConfig, defaults | given)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        self.evaluation("return")
        if self.video and self.num_envs not in (None, 1):
            raise ValueError("--video films one episode at a time. Leave out --num-envs")
        if self.video and self.record:
            video, record = self.video.resolve(), self.record.resolve()
            if video.is_relative_to(record) or record.is_relative_to(video):
                raise ValueError("--video and --record each need a folder of their own")
        return self
