"""Links from a run's page to the forms, filled in, for what to do next."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from urllib.parse import quote

from prefect import get_client
from prefect.client.schemas.filters import FlowFilter
from prefect.client.schemas.responses import DeploymentResponse

from ...artifacts.store.workspace import Workspace
from ...tasks.follower import on_page
from ..terminal.description import Block, Command, Description, Heading, Links
from ..terminal.documents import Decision

MAX_OFFERED = 12
FIELDS = {"--set": "overrides", "--grid": "grid", "--seeds": "seeds"}


class Forms:
    """There are none until `demoflow up` has served this workspace."""

    def __init__(self, workspace: Workspace, source: str | None) -> None:
        """`source` is the recipe or the file that was run."""
        self.source = source
        self.by_action: dict[str, DeploymentResponse] = {}
        self.experiment: str | None = None  # its name in the forms, if it is served
        for form in on_page(lambda: _deployments(workspace)) or ():
            name, flow = form.name.partition("@")[0], form.job_variables.get("flow", "")
            if flow.startswith("demoflow-"):
                self.by_action[flow.removeprefix("demoflow-")] = form
            elif source and form.parameters.get("experiment") == source:
                self.by_action["run"], self.experiment = form, name

    def filled(self, action: str, fields: Mapping[str, str | None]) -> str:
        """Empty if there is no such form, or nothing to fill a field with."""
        if not (form := self.by_action.get(action)) or None in fields.values():
            return ""
        parameters = quote(json.dumps(fields), safe="")
        return f"/v2/deployments/deployment/{form.id}/run?parameters={parameters}"


def with_forms(
    description: Description,
    decisions: Sequence[Decision],
    workspace: Workspace,
    source: str | None = None,
) -> list[Block]:
    """Its blocks, below the best model, and with a link below each command."""
    forms = Forms(workspace, source)
    models = dict(_model_links(description, decisions, forms))
    blocks: list[Block] = [models.pop(description.best)] if description.best else []
    for block in description.blocks:
        blocks += [block, _in_a_form(block, forms)] if isinstance(block, Command) else [block]
    chosen = {"experiment": forms.experiment}
    search = {"Sweep": forms.filled("sweep", chosen), "Tune": forms.filled("tune", chosen)}
    last = [*models.values(), Links("This experiment", search)]
    if any(url for links in last for url in links.targets.values()):
        blocks += [Heading("What to do next"), *last]
    return blocks


def _model_links(
    description: Description, decisions: Sequence[Decision], forms: Forms
) -> Iterator[tuple[str, Links]]:
    crowned = [decision["candidate"] for decision in decisions if decision["promoted"]]
    champions = [decision["champion"] for decision in decisions]
    offered = [*islice(description.models, MAX_OFFERED), *(d["candidate"] for d in decisions)]
    for uri in offered:
        model = uri.removeprefix("models:/")
        title = ", ".join(filter(None, [model, description.models.get(uri)]))
        if uri == description.best and len(description.models) > 1:
            title = f"The best is {title}"
        targets = {
            "Promote": "" if uri in champions else forms.filled("promote", {"model": uri}),
            "Roll back": forms.filled("rollback", {"model": uri}) if uri in crowned else "",
            "Evaluate": forms.filled("evaluate", {"model": uri}),
        }
        yield uri, Links(title, targets)


def _in_a_form(command: Command, forms: Forms) -> Links:
    """A page's commands run or sweep its own experiment."""
    words = shlex.split(command.line)
    fields: dict[str, str | None] = {
        field: "\n".join(value for word, value in pairwise(words) if word == flag)
        for flag, field in FIELDS.items()
        if flag in words
    }
    if "grid" in fields:
        url = forms.filled("sweep", fields | {"experiment": forms.experiment})
    else:
        url = forms.filled("run", fields | {"experiment": forms.source})
    return Links("Without a terminal", {"its form, filled in": url})


def _deployments(workspace: Workspace) -> list[DeploymentResponse]:
    """On a shared server, another workspace's would act on its own models."""
    flows = FlowFilter.model_validate({"name": {"like_": "demoflow"}})
    with get_client(sync_client=True) as client:
        found = client.read_deployments(flow_filter=flows)
    return [
        form
        for form in found
        if form.job_variables.get("workspace") == str(workspace.root)
        and form.job_variables.get("served_as") == form.name  # not a duplicate
    ]
