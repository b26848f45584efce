"""Find and free the stage outputs, checkpoints, downloads and decoded frames that nothing needs."""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import Timeout

from ..rl_core.base.errors import DamagedError, InputError
from .store.files import read_json
from .store.outputs import RESULT_NAMES, Identity, Slot, outside_policy
from .store.pins import pinned_keys, pins_lock
from .store.reports import REPORTS, kept_results
from .store.results import experiment_names, latest_time, read_results
from .store.workspace import Workspace
from .tracking.mlflow_client import connect, readable_errors
from .tracking.registry import has_registry
from .tracking.version_tags import tags_of

DAY = 86_400
RUNNING, RESUMING = "a running command", "resuming"
LATEST, ALIASED = "an experiment's latest run", "an aliased model"
WHOLE = "a run whose stages are all kept"
OUR_FOLDERS = r"[0-9a-f]{32,64}(-\d+)?(\.partial|\.unpacked|(\.\w{8})*\.removed)?"


@dataclass(frozen=True)
class Item:
    folder: Path
    what: str  # a kind of stage, "checkpoint", "download", "frames", "report" or "leftover"
    lock: str  # the name of the one that guards it
    bytes: int = 0
    kept_for: str | None = None  # None if it can be freed


def size_of(path: Path) -> int:
    """Of a file or a folder, which a running stage may be changing."""
    total = 0
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in files if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def survey(workspace: Workspace, checkpoint_days: float) -> list[Item]:
    needed = _needed(workspace, checkpoint_days, _aliased(workspace))
    return [
        replace(item, bytes=size_of(item.folder), kept_for=needed.get(item.folder))
        for item in _items(workspace)
    ]


def disk_usage(workspace: Workspace, items: Sequence[Item]) -> list[dict[str, Any]]:
    rows = []
    for what in dict.fromkeys(item.what for item in items):
        group = [item for item in items if item.what == what]
        unneeded = [item.bytes for item in group if not item.kept_for]
        rows.append(
            {"what": what, "folders": len(group), "bytes": sum(item.bytes for item in group)}
            | {"unneeded_folders": len(unneeded), "unneeded_bytes": sum(unneeded)}
        )
    others = {
        "MLflow's models": workspace.mlflow_artifacts,
        "MLflow's database": workspace.mlflow_database,
        "Prefect": workspace.prefect_home,
    }
    return rows + [{"what": what, "bytes": size_of(path)} for what, path in others.items()]


def free(workspace: Workspace, items: Sequence[Item], checkpoint_days: float) -> list[Item]:
    """Gives those that were freed: since the survey, a run may have come to need some."""
    aliased, trash = _aliased(workspace), dict[Item, Path]()
    with pins_lock(workspace):  # no run can take up a key meanwhile
        needed = _needed(workspace, checkpoint_days, aliased)
        for item in (item for item in items if item.folder not in needed):
            with (
                contextlib.suppress(Timeout, FileNotFoundError),
                workspace.lock(item.lock).acquire(timeout=0),
            ):
                # Renamed first, so that a kill cannot leave half of it in place.
                suffix = f".{uuid.uuid4().hex[:8]}.removed"
                trash[item] = item.folder.rename(item.folder.with_suffix(suffix))
    for folder in trash.values():
        with contextlib.suppress(FileNotFoundError):  # another `gc` was quicker
            shutil.rmtree(folder)
    return list(trash)


def _items(workspace: Workspace) -> Iterator[Item]:
    """Only folders that demoflow itself would have named so."""
    places = {workspace.stages / kind: kind for kind in RESULT_NAMES}
    places |= {workspace.root / "downloads": "download", workspace.frames: "frames"}
    places[workspace.root / REPORTS] = "report"
    for place, kind in places.items():
        for folder in sorted(place.glob("*")):
            is_folder = folder.is_dir() and not folder.is_symlink()
            if is_folder and re.fullmatch(OUR_FOLDERS, folder.name):
                what = {".partial": "checkpoint", ".removed": "leftover"}.get(folder.suffix, kind)
                prefix = "download-" if kind == "download" else ""
                yield Item(folder, what, prefix + folder.name[:32])


def _needed(workspace: Workspace, checkpoint_days: float, aliased: set[str]) -> dict[Path, str]:
    """What each folder is kept for. `aliased` holds keys and digests."""
    # In this order, as a run records what it used before it gives up its pins.
    running = pinned_keys(workspace)
    variants = (v for name in experiment_names(workspace) for v in read_results(workspace, name))
    latest = [record for variant in variants for record in variant["seeds"]]
    keys = {stage["key"] for record in latest for stage in record["stages"]}
    # The folders of their sources: downloads, or another run's dataset.
    used = {part for r in latest for path in r["sources"] for part in re.split("[/.]", path)}
    keys |= used | _noted_keys(workspace)
    items, needed = [i for i in _items(workspace) if i.what != "leftover"], dict[Path, str]()
    for item in items:
        if item.lock in running:
            needed[item.folder] = RUNNING
        elif item.what == "checkpoint":
            if time.time() - _last_change(item.folder) < checkpoint_days * DAY:
                needed[item.folder] = RESUMING
        elif item.folder.name in aliased:
            needed[item.folder] = ALIASED
        elif item.folder.name in keys:
            needed[item.folder] = LATEST
    _add_ancestors(needed, aliased, items, workspace)
    kept = {folder.name for folder in needed}
    for item in items:
        if item.what == "report" and _shows_only(kept, item.folder.name, workspace):
            needed[item.folder] = WHOLE

    # An unfinished run has no record of its sources yet, so it may need any download.
    unfinished = RUNNING if running else RESUMING if RESUMING in needed.values() else None
    for item in (item for item in items if item.what == "download"):
        if reason := LATEST if item.folder.stem in used else unfinished:
            needed[item.folder] = reason
    # Decoded frames can be made again, and no finished stage needs them.
    needed |= {item.folder: unfinished for item in items if item.what == "frames" and unfinished}
    return needed


def _shows_only(keys: set[str], report: str, workspace: Workspace) -> bool:
    with contextlib.suppress(DamagedError, InputError):
        _, variants = kept_results(workspace, report)
        return keys >= {s["key"] for v in variants for seed in v["seeds"] for s in seed["stages"]}
    return False


def _add_ancestors(
    needed: dict[Path, str], aliased: set[str], items: Sequence[Item], workspace: Workspace
) -> None:
    """Follows digests, so an init is found even if another experiment trained it."""
    inputs: dict[Path, list[str]] = defaultdict(list)
    outputs: dict[str, dict[Path, float]] = defaultdict(dict)  # by digest, with when it was made
    for item in items:
        with contextlib.suppress(DamagedError):
            if item.what == "checkpoint":
                inputs[item.folder] = _input_digests(read_json(item.folder / "identity"))
            elif item.what in RESULT_NAMES:
                manifest = Slot(workspace, item.what, item.folder.name).read().manifest
                inputs[item.folder] = _input_digests(manifest["identity"])
                outputs[manifest["digest"]][item.folder] = manifest["created"]
    wanted = [(digest, ALIASED, None) for digest in aliased]
    wanted += [(digest, why, folder) for folder, why in needed.items() for digest in inputs[folder]]
    while wanted:
        digest, why, user = wanted.pop()
        # One output with that digest is enough. A loaded expert's may be that of its source.
        copies = {folder: made for folder, made in outputs[digest].items() if folder != user}
        if copies and needed.keys().isdisjoint(copies):
            original = min(copies, key=copies.__getitem__)
            needed[original] = why
            wanted += [(earlier, why, original) for earlier in inputs[original]]


def _input_digests(identity: Identity) -> list[str]:
    outside = outside_policy(identity["settings"])
    return [*identity["inputs"].values(), *([outside] if outside else [])]


def _last_change(folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    except FileNotFoundError:  # a stage is at work in it
        return time.time()


def _noted_keys(workspace: Workspace) -> set[str]:
    """Each stage is noted as it ends, so these cover runs that did not."""
    keys = set()
    for file in workspace.root.glob("experiments/*/*/*.json"):
        with contextlib.suppress(DamagedError, KeyError, TypeError):
            note = read_json(file)
            name, _, variant = note["experiment"].partition("/")
            # A sweep that ended is in the results, until a later run takes its place.
            if not variant or file.stat().st_mtime > latest_time(workspace, name):
                keys.add(note["key"])
    return keys


def _aliased(workspace: Workspace) -> set[str]:
    """The digests and keys of what each aliased version is, was made from, and was scored by."""
    if not has_registry(workspace):
        return set()
    names = ("digest", "dataset_digest", "expert_digest", "evaluation_key", "estimate_key")
    found, versions, token = set(), [], None
    with readable_errors(workspace):
        client = connect(workspace)
        while token != "":
            page = client.search_registered_models(max_results=1000, page_token=token)
            versions += [
                client.get_model_version(m.name, n) for m in page for n in m.aliases.values()
            ]
            token = page.token or ""
        while versions:
            tags = tags_of(versions.pop())
            found.update(*(tags[name].split() for name in names if name in tags))
            # An init's own output may have been freed before it was used. Its version knows.
            if (init := tags.get("init_digest")) and init not in found:
                found.add(init)
                versions += client.search_model_versions(f"tags.digest = '{init}'")
    return found
