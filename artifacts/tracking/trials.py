"""Real trials of registered versions. The workspace keeps them, and MLflow mirrors them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ...rl_core.base.errors import DemoflowError, InputError
from ...rl_core.base.trial_statistics import Outcome
from ..store.files import hash_json
from ..store.trials import (
    TrialEntry,
    Trials,
    TrialSummary,
    TriedVersion,
    rate_words,
    read_trials,
    save_entry,
    summarise,
    trials_of,
)
from ..store.workspace import Workspace
from .mlflow_client import print_warning, readable_errors, writing
from .registry import acting_of, find_version, open_registry, uri_of
from .text import as_key, described, markdown_text, with_lead, without_lead
from .version_tags import tags_of

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

DESCRIBED_TASKS = 10
METRIC = "trial_success_rate"


def tried_version(version: "ModelVersion") -> TriedVersion:
    if "digest" not in version.tags:
        raise InputError(f"{uri_of(version)} was not registered by demoflow.")
    policy = hash_json([version.tags["digest"], acting_of(version)])[:16]
    return {"model": uri_of(version), "policy": f"{version.name}/{policy}"}


def find_tried_version(uri: str, workspace: Workspace) -> TriedVersion:
    """The version that the URI means now."""
    with readable_errors(workspace):
        return tried_version(find_version(open_registry(workspace), uri))


def record_trial(
    workspace: Workspace,
    version: TriedVersion,
    success: bool,
    *,
    source: str,  # such as the recording's folder
    task: str | None = None,
    against: TriedVersion | None = None,  # in a blind A/B test
) -> TrialEntry:
    """Puts one episode's outcome on the disk. `mirror_trials` is apart, as it may take seconds."""
    trial = Trials(**version, task=task or None, successes=int(success), episodes=1)
    if against:
        trial["against"] = against["policy"]
    return save_entry(workspace, [trial], source)


def ab_outcomes(
    first: TriedVersion, second: TriedVersion, trials: Iterable[Trials]
) -> list[Outcome]:
    """Those of the trials that were blind tests of these two, for `ab_test`."""
    arms = {(first["policy"], second["policy"]): 0, (second["policy"], first["policy"]): 1}
    return [
        Outcome(arms[pair], bool(each["successes"]), each["task"])
        for each in trials
        if (pair := (each["policy"], each.get("against", ""))) in arms
    ]


def mirror_trials(
    workspace: Workspace,
    versions: Iterable[TriedVersion],
    warn: Callable[[str], None] = print_warning,
) -> None:
    try:
        with readable_errors(workspace), writing(workspace):
            client = open_registry(workspace)
            for uri in dict.fromkeys(version["model"] for version in versions):
                with contextlib.suppress(InputError):  # the version has been deleted
                    show_trials(client, uri, workspace)
    except (DemoflowError, OSError) as error:
        way_on = "`demoflow trials list` tries again."
        warn(f"The trials are kept in the workspace, but MLflow is behind. {error} {way_on}")


def show_trials(client: "MlflowClient", uri: str, workspace: Workspace) -> None:
    """In the version's tag `trials`, its description and its metrics, unless they are there."""
    with workspace.lock("trials-mlflow"):  # so the last writer has read every entry
        version = find_version(client, uri)
        trials = trials_of(tried_version(version), read_trials(workspace))
        summary = summarise(trials) if trials else None
        words = rate_words(summary) if summary else "none"
        tasks = list(summary["tasks"].items())[:DESCRIBED_TASKS] if summary else []
        paragraph = " · ".join([words, *(f"{task}: {rate_words(rate)}" for task, rate in tasks)])
        score = version.tags.get("score", "")
        rest = without_lead(version.description, [score])
        rest = described(rest, {"Real trials": markdown_text(paragraph)})
        description = with_lead(rest, score, words)
        shown = version.tags.get("trials", "none")
        if shown == words and (not summary or description == version.description):
            return
        _log_metrics(client, version, summary)
        client.update_model_version(version.name, version.version, description)
        client.set_model_version_tag(version.name, version.version, "trials", words)


def _log_metrics(
    client: "MlflowClient", version: "ModelVersion", summary: TrialSummary | None
) -> None:
    """On its training's run, and its logged model. A metric cannot be deleted, so becomes NaN."""
    from mlflow.entities import Metric

    run = client.get_run(str(version.run_id))
    if run.info.lifecycle_stage != "active":
        return
    known = run.data.metrics
    values = {name: math.nan for name in known if name.startswith(METRIC)} | {"trials": 0}
    if summary:
        low, high = summary["interval"]
        values |= {"trials": summary["episodes"], METRIC: summary["success_rate"]}
        values |= {f"{METRIC}_low": low, f"{METRIC}_high": high}
        values |= {as_key(f"{METRIC}.{t}"): r["success_rate"] for t, r in summary["tasks"].items()}
    step = len(client.get_metric_history(run.info.run_id, "trials"))
    now, model = int(time.time() * 1000), tags_of(version)["model_id"]
    metrics = [Metric(name, value, now, step, model) for name, value in values.items()]
    client.log_batch(run.info.run_id, metrics)
