"""The forms that run an experiment, sweep it and tune it."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from ..run.naming import run_name
from ..settings.experiment import Experiment
from ..settings.jobs import MAX_JOBS
from ..settings.overrides import is_within, key_of
from ..settings.tuning import MAX_TRIALS
from .form import Form, Lines, Names, Seeds


class ExperimentForm(Form):
    experiment: str
    """The recipe or file."""
    seeds: Seeds = ()
    """Such as 0, 1, 2 or 0-2. If empty, the experiment's own."""
    overrides: Lines = ()
    """Settings to change, one on each line, such as evaluation.episodes=20"""
    jobs: Annotated[int, Field(ge=1, le=MAX_JOBS)] | None = None
    """Stages computed at once."""

    @classmethod
    def in_order(cls, names: str, **changes: dict[str, Any]) -> dict[str, Any]:
        """Its schema, with the fields that are used most at the top."""
        schema = cls.prefect_schema(**changes)
        fields = enumerate(names.split())
        schema["properties"] = {n: schema["properties"][n] | {"position": i} for i, n in fields}
        return schema

    def reword(self, message: str) -> str:
        """A refusal of a setting starts with its file, and in a sweep with its variant."""
        variant = "".join(re.findall(r"^With .*?: ", message))
        about_file = message.removeprefix(variant).removeprefix(f"{self.experiment}: ")
        about_file = about_file.removeprefix("--set ") if variant else about_file
        key = re.split(r"[:\[ ]", about_file)[0]
        if self.seeds and is_within(key, "seeds"):
            return f"Seeds: {about_file.partition(': ')[2]}"
        for field in ("overrides", "grid", "params"):
            changed = map(key_of, getattr(self, field, ()))
            if any(is_within(own, key) or is_within(key, own) for own in changed):
                return f"{field.capitalize()}: {about_file}"
        if variant:
            return f"{'Grid' if hasattr(self, 'grid') else 'Params'}: {variant}{about_file}"
        return super().reword(message)


class RunForm(ExperimentForm):
    flow = "demoflow"

    refresh: Names = ()
    """Stages to compute again although they are cached."""

    @classmethod
    def schema_for(cls, experiment: Experiment) -> dict[str, Any]:
        students = list(experiment.students)
        names = (name.partition("/")[0] for name in experiment.outline)  # without any task's
        stages = ", ".join(dict.fromkeys(name for name in names if ":" not in name))
        seeds = ", ".join(map(str, experiment.seeds[:10]))
        example = f"students.{students[0]}.lr=3e-4" if students else "evaluation.episodes=20"
        helps = {
            "seeds": f"Such as 0, 1, 2 or 0-2. If empty, the experiment's own: {seeds}.",
            "overrides": f"Settings to change, one on each line, such as {example}",
            "refresh": f"Stages to compute again although they are cached: {stages}, evaluation.",
        }
        changes = {name: {"description": text} for name, text in helps.items()}
        return cls.in_order("seeds overrides refresh jobs experiment", **changes)


class SweepForm(ExperimentForm):
    """Run every combination of some settings, and compare them. It changes no champion."""

    flow = "demoflow-sweep"

    grid: Lines
    """A setting on each line, with the values to try, such as students.bc.lr=1e-3,3e-4"""
    refresh: Names = ()
    """Stages to compute again although they are cached, such as demos, bc."""

    @classmethod
    def schema_for(cls, choices: dict[str, Any]) -> dict[str, Any]:
        order = "experiment grid seeds overrides refresh jobs"
        return cls.in_order(order, experiment=choices)

    @property
    def subject(self) -> str:
        return run_name(self.experiment, self.seeds, [*self.overrides, *self.grid])


class TuneForm(ExperimentForm):
    """Search for the settings that give a policy its best validation score."""

    flow = "demoflow-tune"

    params: Lines
    """A setting on each line, such as students.bc.lr=log:1e-4:1e-2. Its range is log:LOW:HIGH,
    uniform:LOW:HIGH, int:LOW:HIGH, logint:LOW:HIGH, or a list such as 64,128."""
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 20
    """How many to try."""
    policy: str | None = None
    """Whose score counts. If empty, the one that is tuned."""
    batch: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 4
    """Trials chosen at a time."""
    sampler: Literal["tpe", "random"] = "tpe"
    """TPE learns from the trials so far."""
    search_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The sampler's seed. If empty, 0."""

    @classmethod
    def schema_for(cls, choices: dict[str, Any]) -> dict[str, Any]:
        order = "experiment params trials policy seeds overrides batch sampler search_seed jobs"
        return cls.in_order(order, experiment=choices)

    @property
    def subject(self) -> str:
        return run_name(self.experiment, self.seeds, [*self.overrides, *self.params])
