"""Rebuild a lost registry that has no backup, as in a workspace that release 0.1.0 last opened."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from ...rl_core.base.errors import DamagedError
from ..store.files import read_json
from ..store.workspace import Workspace
from .mlflow_adapter import DELETED, Rows


def rebuild_registry(workspace: Workspace) -> Rows | None:
    """The aliased versions and each experiment's latest. None if there are none."""
    aliases = []
    with contextlib.suppress(DamagedError):
        aliases = read_json(workspace.root / "mlflow.aliases")  # model, alias, version, digest
    digests = dict(_versions_in_results(workspace))
    digests |= {(name, number): digest for name, _, number, digest in aliases}
    stored = dict(_stored_models(workspace))
    folders = {tags["digest"]: folder for folder, tags in stored.items()}
    found = {key: folders[digest] for key, digest in digests.items() if digest in folders}
    if not found:
        return None

    versions, tags = [], []
    for (name, number), folder in found.items():
        version, place = {"name": name, "version": number}, folder.as_uri()
        versions.append(version | {"source": place, "status": "READY", "current_stage": "None"})
        tags += [version | {"key": key, "value": value} for key, value in stored[folder].items()]
    names = sorted({name for name, _ in found})
    for name in names:  # any unnamed model may have been a version, whose number stays taken
        numbers = [number for model, number in digests if model == name]
        highest = max(*numbers, len(numbers) + len(stored.keys() - found.values()))
        versions.append({"name": name, "version": highest, "current_stage": DELETED})
    return {
        "registered_models": [{"name": name} for name in names],
        "model_versions": versions,
        "model_version_tags": tags,
        "registered_model_aliases": [
            {"name": name, "alias": alias, "version": number}
            for name, alias, number, _ in aliases
            if (name, number) in found
        ],
    }


def _versions_in_results(workspace: Workspace) -> Iterator[tuple[tuple[str, int], str]]:
    for file in sorted(workspace.root.glob("results/*/*/*.json"), key=lambda f: f.stat().st_mtime):
        with contextlib.suppress(DamagedError):
            for stage in read_json(file)["stages"]:
                if uri := stage["model_uri"]:
                    _, name, number = uri.split("/")
                    yield (name, int(number)), stage["digest"]


def _stored_models(workspace: Workspace) -> Iterator[tuple[Path, dict[str, str]]]:
    """Each with the tags that loading and promoting it need."""
    for folder in sorted(workspace.mlflow_artifacts.glob("models/*/artifacts")):
        with contextlib.suppress(DamagedError):
            policy = read_json(folder / "data" / "policy" / "policy.json")
            tags = {"digest": policy["digest"], "model_id": folder.parent.name}
            tags["acting"] = json.dumps(policy["acting"], sort_keys=True)
            if (file := folder / "score.json").exists():
                score = read_json(file)
                tags["evaluation_key"] = score["key"]
                tags["score_name"] = score.get("score_name", "return")
            if (file := folder / "estimate.json").exists():
                estimate = read_json(file)
                tags |= {"estimate_key": estimate["key"], "straying": str(estimate["straying"])}
            yield folder, tags
