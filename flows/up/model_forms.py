"""The forms that evaluate, promote and roll back a registered model.

None of them takes a path, or trusts code that a model brings with it.
"""

import re
from typing import Annotated

from pydantic import Field, field_validator

from .form import Form, Lines, Names


class ModelForm(Form):
    model: str
    """A version, such as models:/cartpole-bc/2 or models:/cartpole-bc@champion"""

    @field_validator("model")
    @classmethod
    def _is_in_the_registry(cls, model: str) -> str:
        if not (found := re.fullmatch(r"(?:models:/)?(\w[\w.-]*(?:[/@][\w-]+)?)/?", model)):
            raise ValueError(f"should be like models:/cartpole-bc/2, not {model[:100]!r}")
        return f"models:/{found[1]}"

    @property
    def subject(self) -> str:
        return self.model.removeprefix("models:/")

    def reword(self, message: str) -> str:
        reworded = super().reword(message)
        is_about_model = reworded == message and re.split("[/@]", self.subject)[0] in message
        return f"Model: {message}" if is_about_model else reworded


class EvaluateForm(ModelForm):
    """Score a model on fresh episodes. It changes nothing."""

    flow = "demoflow-evaluate"

    episodes: Annotated[int, Field(ge=1, le=10**6)] | None = None
    """For each task. If empty, 100."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """Episode i resets with this + i. If empty, 1000000."""
    score: str | None = None
    """return, success, max_reward or info.KEY. If empty, what the version was scored by."""
    tasks: Names = ()
    """For a model with several tasks, those to run. If empty, all."""
    instructions: Lines = ()
    """Sentences to tell it in place of the tasks' own, one on each line."""
    env: str | None = None
    """An env's id. If empty, the env that the model was trained for."""
    env_kwargs: Lines = ()
    """Changes to the env's kwargs, one on each line, such as g=12.0"""
    target_return: float | None = None
    """What a Decision Transformer aims for."""


class PromoteForm(ModelForm):
    """Make a model version the champion, if it beats the present one in episodes or real trials."""

    flow = "demoflow-promote"

    episodes: Annotated[int, Field(ge=2, le=10**6)] | None = None
    """That both are run on, for each task. If empty, 100 in all."""
    margin: Annotated[float, Field(ge=0)] | None = None
    """The least gain. If empty, 1% of the champion's score."""
    confidence: Annotated[float, Field(ge=0.5, lt=1)] | None = None
    """Of the paired test. If empty, 0.95."""
    score: str | None = None
    """return, success, max_reward, info.KEY, or trials for real trials. If empty, what the version
    was scored by."""
    task_margin: Annotated[float, Field(ge=0)] | None = None
    """The share of its score that any one task may fall by. If empty, 0.1."""
    waive_tasks: Names = ()
    """Tasks of the champion's that it may lack, or do worse."""


class RollbackForm(ModelForm):
    """Undo the promotion that made a model's champion."""

    flow = "demoflow-rollback"

    model: str
    """Its name, such as cartpole-bc; or the version that is the champion now."""
