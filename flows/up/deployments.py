"""What `up` serves as Prefect deployments: their names, their forms and their schedules."""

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
from .experiment_forms import RunForm, SweepForm, TuneForm
from .form import Form
from .model_forms import EvaluateForm, PromoteForm, RollbackForm

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient
    from prefect.client.schemas.responses import DeploymentResponse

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


class Served:
    """A form, as a deployment of its flow."""

    id: uuid.UUID  # once it is served

    def __init__(self, name: str, form: type[Form], schema: dict[str, Any]) -> None:
        self.name, self.form, self.schema = name, form, schema
        self.about, self.tag = form.__doc__ or "", "form"
        self.parameters: dict[str, str] = {}

    def serve(self, client: "SyncPrefectClient", owner: Owner) -> "DeploymentResponse":
        """Create it in Prefect, or bring it up to date. What was set in the UI stays."""
        from prefect.client.schemas.actions import DeploymentUpdate

        found = self._find(client, owner)
        settings: dict[str, Any] = {
            "entrypoint": f"{__package__}.served_run.run_deployment",
            "parameter_openapi_schema": self.schema,
            # Scripts send an experiment lists, where its form has text.
            "enforce_parameter_schema": self.form is not RunForm,
            # A duplicate keeps these.
            "job_variables": owner.mark | {"served_as": self.name, "flow": self.form.flow},
            "parameters": (found.parameters if found else {}) | self.parameters,
        }
        if found:
            self.id = found.id
            settings["paused"] = found.paused and not is_paused_by_us(found)
            client.update_deployment(self.id, DeploymentUpdate(**settings))
        else:
            flow = client.create_flow_from_name(self.form.flow)
            settings |= {"description": self.about, "tags": [self.tag], "paused": False}
            self.id = client.create_deployment(flow, self.name, **settings)
        return client.read_deployment(self.id)

    def name_of_run(self, run: Any) -> str:
        """What was asked for, and then the name that Prefect or the user gave it."""
        title = f"{self._subject(run.parameters)}: "
        return title + run.name.removeprefix(title)  # a resumed run has it already

    def _subject(self, parameters: dict[str, Any]) -> str:
        verb = self.form.flow.removeprefix("demoflow-")
        with contextlib.suppress(InputError):
            return f"{verb} {self.form.read(parameters).subject}"
        return verb

    def _find(self, client: "SyncPrefectClient", owner: Owner) -> "DeploymentResponse | None":
        """It takes a longer name if another workspace has a deployment of its own."""
        from prefect.exceptions import ObjectNotFound

        suffix = f"@{hash_json(owner.mark)[:6]}"
        plain, found = self.name.removesuffix(suffix), {}
        for name in (plain, plain + suffix):
            with contextlib.suppress(ObjectNotFound):
                found[name] = client.read_deployment_by_name(f"{self.form.flow}/{name}")
        if ours := next((each for each in found.values() if owner.owns(each)), None):
            self.name = ours.name
        elif plain in found and "workspace_id" in found[plain].job_variables:
            self.name = plain + suffix
        return ours


class Deployment(Served):
    """An experiment's form, with the schedule in its file."""

    def __init__(self, source: str) -> None:
        self.file, self.is_recipe = find_file(source)
        self.source = source if self.is_recipe else str(self.file.absolute())
        self._seen = self._version()
        self.experiment = load_experiment(source)
        name = re.sub(r"[/%&<>]", "-", self.experiment.name)  # Prefect refuses these
        super().__init__(name, RunForm, RunForm.schema_for(self.experiment))
        self.about = (
            f"{summary(self.file)}." if self.is_recipe else "Each run reads its file afresh."
        )
        self.tag = "recipe" if self.is_recipe else "file"
        self.parameters = {"experiment": self.source}
        self.is_paused = False  # it, or its file's schedule, in the UI

    @property
    def title(self) -> str:
        if not (schedule := self.experiment.schedule):
            return self.name
        return (
            f"{self.name} ({'its schedule is paused in Prefect' if self.is_paused else schedule})"
        )

    def reread(self) -> bool:
        """Whether the file has changed. Raises InputError, once, if it is now wrong."""
        if (version := self._version()) == self._seen:
            return False
        self._seen = version
        self.experiment = load_experiment(self.source)
        self.schema = RunForm.schema_for(self.experiment)
        return True

    def serve(self, client: "SyncPrefectClient", owner: Owner) -> "DeploymentResponse":
        served = super().serve(client, owner)
        old = next((each for each in served.schedules if each.slug == FILE_SCHEDULE), None)
        self._set_schedule(client, old)
        self.is_paused = served.paused or bool(old and not old.active)
        return served

    def _subject(self, parameters: dict[str, Any]) -> str:
        name, seeds, overrides = self.experiment.name, self.experiment.seeds, []
        with contextlib.suppress(InputError):
            form = RunForm.read(parameters)
            seeds, overrides = form.seeds or seeds, form.overrides
        return run_name(name, seeds, overrides)

    def _version(self) -> tuple[int, int] | None:
        try:
            status = self.file.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _set_schedule(self, client: "SyncPrefectClient", old: Any) -> None:
        """The file's. If it was paused in the UI, it stays so."""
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


def is_paused_by_us(deployment: "DeploymentResponse") -> bool:
    return PAUSED_BY_US.items() <= deployment.job_variables.items()


def pause(client: "SyncPrefectClient", deployment_id: uuid.UUID) -> None:
    """Until it is next served, or a shared server would go on scheduling it."""
    from prefect.client.schemas.actions import DeploymentUpdate

    if not (found := client.read_deployment(deployment_id)).paused:
        marks = found.job_variables | PAUSED_BY_US
        client.update_deployment(deployment_id, DeploymentUpdate(job_variables=marks))
        client.pause_deployment(deployment_id)


def serve_duplicates(
    client: "SyncPrefectClient", owner: Owner, originals: Sequence[Served]
) -> dict[uuid.UUID, Served]:
    """Those that were made in the UI with Duplicate, each with its original."""
    from prefect.client.schemas.actions import DeploymentUpdate
    from prefect.client.schemas.filters import DeploymentFilter, FlowFilter

    others = DeploymentFilter.model_validate({"id": {"not_any_": [each.id for each in originals]}})
    flows = FlowFilter.model_validate({"name": {"like_": RunForm.flow}})
    by_name, duplicates = {(each.form.flow, each.name): each for each in originals}, {}
    for found in client.read_deployments(deployment_filter=others, flow_filter=flows):
        if not owner.owns(found):
            continue
        marks = dict(found.job_variables)
        if original := by_name.get(
            (client.read_flow(found.flow_id).name, marks.get("served_as", ""))
        ):
            duplicates[found.id] = original
            if marks.pop("paused_because", None):
                client.update_deployment(
                    found.id, DeploymentUpdate(job_variables=marks, paused=False)
                )
    return duplicates


def form_deployments(experiments: Sequence[str], chosen: str | None = None) -> list[Served]:
    """Sweep and tune offer these experiments, with one `chosen` already.

    Their names have capitals, which Prefect's list puts before the recipes.
    """
    choices = {"enum": list(experiments)} | ({"default": chosen} if chosen else {})
    return [
        Served(form.flow.removeprefix("demoflow-").capitalize(), form, schema)
        for form, schema in (
            (SweepForm, SweepForm.schema_for(choices)),
            (TuneForm, TuneForm.schema_for(choices)),
            *((form, form.prefect_schema()) for form in (EvaluateForm, PromoteForm, RollbackForm)),
        )
    ]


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
