"""Experiments as Prefect deployments: their names, their forms and their schedules."""

import contextlib
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from ...artifacts.store.files import hash_json, write_atomically
from ...artifacts.store.workspace import Workspace
from ...rl_core.base.errors import InputError
from ..run.naming import run_name
from ..settings.experiment import find_file, load_experiment
from ..settings.recipe_book import recipe_files, summary
from .form import Form, form_schema

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.responses import DeploymentResponse

FLOW = "demoflow"
# Intervals count from a fixed moment, so that restarting `up` does not put the next run off.
ANCHOR = datetime(2024, 1, 1, tzinfo=UTC)
FILE_SCHEDULE = "from-the-file"  # its slug. Any other schedule was added in the UI, and is let be
PAUSED_BY_US = {"paused_because": "demoflow up is not running"}


@dataclass(frozen=True)
class Owner:
    """The workspace that a deployment belongs to, as several may share a Prefect server."""

    id: str
    path: str
    has_own_server: bool

    @classmethod
    def of(cls, workspace: Workspace, has_own_server: bool) -> "Owner":
        file = workspace.prefect_home / "workspace-id"
        if not file.exists():
            write_atomically(file, uuid.uuid4().hex.encode())
        return cls(file.read_text(errors="replace"), str(workspace.root), has_own_server)

    @property
    def mark(self) -> dict[str, str]:
        return {"workspace": self.path, "workspace_id": self.id}

    def owns(self, deployment: "DeploymentResponse") -> bool:
        """A copied workspace is another one, but a server of its own moves with it."""
        mark = deployment.job_variables
        is_here = self.has_own_server or mark.get("workspace") == self.path
        return mark.get("workspace_id") == self.id and is_here


class Deployment:
    id: uuid.UUID  # once it is served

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

    def serve(self, client: "SyncPrefectClient", owner: Owner) -> None:
        """Create it in Prefect, or bring it up to date. What was set in the UI stays."""
        from prefect.client.schemas.actions import DeploymentUpdate

        about = summary(self.file) + "." if self.is_recipe else "Each run reads its file afresh."
        settings: dict[str, Any] = {
            "description": about,
            "tags": ["recipe" if self.is_recipe else "file"],
            "entrypoint": f"{__package__}.served_run.run_deployment",
            "parameter_openapi_schema": form_schema(self.experiment),
            "enforce_parameter_schema": False,  # the run's own message says more
            "job_variables": owner.mark,
            "parameters": {"experiment": self.source},
        }
        if found := self._find(client, owner):
            self.id = found.id
            settings["parameters"] = found.parameters | settings["parameters"]
            settings["paused"] = found.paused and found.job_variables != owner.mark | PAUSED_BY_US
            client.update_deployment(self.id, DeploymentUpdate(**settings))
        else:
            flow = client.create_flow_from_name(FLOW)
            self.id = client.create_deployment(flow, self.name, paused=False, **settings)
        self._set_schedule(client, found.schedules if found else [])

    def pause(self, client: "SyncPrefectClient") -> None:
        """Pause it until it is next served, or a shared server would go on scheduling it."""
        from prefect.client.schemas.actions import DeploymentUpdate

        if not (found := client.read_deployment(self.id)).paused:
            marks = found.job_variables | PAUSED_BY_US
            client.update_deployment(self.id, DeploymentUpdate(job_variables=marks))
            client.pause_deployment(self.id)

    def name_of_run(self, run: Any) -> str:
        """What was asked for, and then the name that Prefect or the user gave it."""
        name, seeds, overrides = self.experiment.name, self.experiment.seeds, []
        with contextlib.suppress(InputError):
            form = Form.read(run.parameters)
            seeds, overrides = form.seeds or seeds, form.overrides
        title = f"{run_name(name, seeds, overrides)}: "
        return title + run.name.removeprefix(title)  # a resumed run has it already

    def _find(self, client: "SyncPrefectClient", owner: Owner) -> "DeploymentResponse | None":
        """It takes a longer name if another workspace has a deployment of its own."""
        from prefect.exceptions import ObjectNotFound

        suffix = f"@{hash_json(owner.mark)[:6]}"
        plain, found = self.name.removesuffix(suffix), {}
        for name in (plain, plain + suffix):
            with contextlib.suppress(ObjectNotFound):
                found[name] = client.read_deployment_by_name(f"{FLOW}/{name}")
        if ours := next((each for each in found.values() if owner.owns(each)), None):
            self.name = ours.name
        elif plain in found and "workspace_id" in found[plain].job_variables:
            self.name = plain + suffix
        return ours

    def _version(self) -> tuple[int, int] | None:
        try:
            status = self.file.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _set_schedule(self, client: "SyncPrefectClient", present: Sequence[Any]) -> None:
        """The file's. If it was paused in the UI, it stays so."""
        old = next((each for each in present if each.slug == FILE_SCHEDULE), None)
        new = self._schedule()
        if old and not new:
            client.delete_deployment_schedule(self.id, old.id)
        elif new and not old:
            client.create_deployment_schedules(self.id, [(new, True)], slug=FILE_SCHEDULE)
        elif old and old.schedule != new:
            client.update_deployment_schedule(self.id, old.id, old.active, new)

    def _schedule(self) -> Any:
        from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

        if (config := self.experiment.schedule) is None:
            return None
        try:
            return (
                IntervalSchedule(interval=timedelta(seconds=config.interval), anchor_date=ANCHOR)
                if config.interval
                else CronSchedule(cron=str(config.cron), timezone=config.timezone)
            )
        except ValueError:
            raise InputError(f"{self.source}: schedule: Prefect cannot run it {config}.") from None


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
