"""What each experiment last gave, so that `compare` and `report` need not search the workspace.

    results/<experiment>/latest.json            the variants of its latest run or sweep
    results/<experiment>/<variant>/<seed>.json  that seed's stages and scores

A variant is named by its settings and code, so seeds that were run at different times add up.
"""

import contextlib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...rl_core.base.errors import DamagedError, InputError, suggest
from .files import hash_json, read_sealed, write_sealed
from .workspace import Workspace, slug

VERSION = 1


def save_seed(
    workspace: Workspace, experiment: str, variant: str, seed: int, record: Mapping[str, Any]
) -> None:
    path = _folder(workspace, experiment) / variant / f"{seed}.json"
    write_sealed(path, "result", VERSION, {"seed": seed, **record})


def save_latest(
    workspace: Workspace, experiment: str, variants: Sequence[Mapping[str, Any]]
) -> None:
    """Each variant has an `id`, as given to `save_seed`."""
    path = _folder(workspace, experiment) / "latest.json"
    write_sealed(path, "results", VERSION, {"name": experiment, "variants": list(variants)})


def read_results(workspace: Workspace, experiment: str) -> list[dict[str, Any]]:
    """The latest variants, each with its `seeds`."""
    folder = _folder(workspace, unicodedata.normalize("NFC", experiment))
    if not (folder / "latest.json").exists():
        hint = suggest(experiment, experiment_names(workspace)) or "Run it first."
        raise InputError(f"No experiment '{experiment}' has run in {workspace.root}. {hint}")
    try:
        variants = read_sealed(folder / "latest.json", "results", VERSION)["variants"]
        for variant in variants:
            files = (folder / variant["id"]).glob("[0-9]*.json")
            seeds = (read_sealed(file, "result", VERSION) for file in files)
            variant["seeds"] = sorted(seeds, key=lambda record: record["seed"])
    except DamagedError as error:
        raise DamagedError(f"{error} Running '{experiment}' again puts it back.") from error
    return variants


def latest_time(workspace: Workspace, experiment: str) -> float:
    """When its latest run or sweep ended, or 0."""
    path = _folder(workspace, experiment) / "latest.json"
    return path.stat().st_mtime if path.exists() else 0.0


def experiment_names(workspace: Workspace) -> list[str]:
    names = []
    for file in workspace.root.glob("results/*/latest.json"):
        with contextlib.suppress(DamagedError):
            names.append(read_sealed(file, "results", VERSION)["name"])
    return sorted(names)


def _folder(workspace: Workspace, experiment: str) -> Path:
    return workspace.root / "results" / f"{slug(experiment)[:50]}-{hash_json(experiment)[:8]}"
