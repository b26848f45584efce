"""Experiments as Prefect deployments: their names, their forms and their schedules."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any
from uuid import UUID

from ...rl_core.base.errors import InputError
from ..settings.experiment import find_file, load_experiment
from ..settings.recipe_book import recipe_files, summary

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

# Intervals count from a fixed moment, so that restarting `up` does not put the next run off.
ANCHOR = datetime(2024, 1, 1, tzinfo=UTC)


class Deployment:
    id: UUID  # once applied

    def __init__(self, source: str) -> None:
        self.file, self.is_recipe = find_file(source)
        self.source = source if self.is_recipe else str(self.file.absolute())
        self._seen = self._version()
        self.experiment = load_experiment(source)
        self.name = re.sub(r"[/%&<>]", "-", self.experiment.name)  # Prefect refuses these

    @property
    def title(self) -> str:
        schedule = self.experiment.schedule
        return f"{self.name} ({schedule})" if schedule else self.name

    def reread(self) -> bool:
        """Whether the file has changed. Raises InputError, once, if it is now wrong."""
        if (version := self._version()) == self._seen:
            return False
        self._seen = version
        self.experiment = load_experiment(self.source)
        return True

    def apply(self, client: "SyncPrefectClient") -> None:
        about = summary(self.file) + "." if self.is_recipe else "Each run reads its file afresh."
        self.id = client.create_deployment(
            client.create_flow_from_name("demoflow"),
            self.name,
            description=about,
            tags=["recipe" if self.is_recipe else "file"],
            entrypoint=f"{__package__}.served_run.run_deployment",
            parameters={"experiment": self.source},
            parameter_openapi_schema=self._form(),
            enforce_parameter_schema=False,  # the run's own message says more
            schedules=self._schedules(),
            paused=False,
        )

    def _version(self) -> tuple[int, int] | None:
        try:
            status = self.file.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _form(self) -> dict[str, Any]:
        """Flat text fields: Prefect's UI mixes up the variants of nested settings."""
        students = list(self.experiment.students)
        stages = ["expert"] * (self.experiment.expert is not None) + ["demos", *students]
        seeds = ", ".join(map(str, self.experiment.seeds[:10]))
        example = f"students.{students[0]}.lr=3e-4" if students else "evaluation.episodes=20"
        fields = {
            "seeds": f"Such as 0, 1, 2. If empty, the experiment's own: {seeds}.",
            "overrides": f"Settings to change, one on each line, such as {example}",
            "refresh": f"Stages to compute again although they are cached: {', '.join(stages)}, "
            "evaluation.",
            "jobs": "Stages computed at once.",
            "experiment": "The recipe or file to run.",
        }
        properties = {
            name: {
                "title": name.capitalize(),
                "description": text,
                "type": "integer" if name == "jobs" else "string",
                "position": position,
            }
            for position, (name, text) in enumerate(fields.items())
        }
        return {"type": "object", "properties": properties, "required": ["experiment"]}

    def _schedules(self) -> list[Any]:
        from prefect.client.schemas.actions import DeploymentScheduleCreate
        from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

        if (config := self.experiment.schedule) is None:
            return []
        try:
            schedule = (
                IntervalSchedule(interval=timedelta(seconds=config.interval), anchor_date=ANCHOR)
                if config.interval
                else CronSchedule(cron=str(config.cron), timezone=config.timezone)
            )
        except ValueError:
            raise InputError(f"{self.source}: schedule: Prefect cannot run it {config}.") from None
        return [DeploymentScheduleCreate(schedule=schedule)]


def find_deployments(sources: Sequence[str]) -> list[Deployment]:
    """The given experiments, then each recipe whose name none of them has."""
    found: dict[str, Deployment] = {}
    for deployment in map(Deployment, sources):
        other = found.setdefault(deployment.name, deployment)
        if not other.file.samefile(deployment.file):
            raise InputError(
                f"{other.source} and {deployment.source} are both named '{other.name}'. "
                "Give one another `name`."
            )
    for deployment in map(Deployment, recipe_files()):
        found.setdefault(deployment.name, deployment)
    return list(found.values())
