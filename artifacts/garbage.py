"""Find the stage outputs and checkpoints that nothing needs, and free them."""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from ..rl_core.base.errors import DamagedError
from .store.files import read_json
from .store.outputs import RESULT_NAMES, Slot
from .store.pins import pinned_keys, pins_lock
from .store.results import experiment_names, latest_time, read_results
from .store.workspace import Workspace
from .tracking.mlflow_client import connect, readable_errors
from .tracking.registry import has_registry

DAY = 86_400


@dataclass(frozen=True)
class Item:
    slot: Slot
    folder: Path
    bytes: int
    kept_for: str | None  # None if it can be freed

    @property
    def what(self) -> str:
        return {"": self.slot.kind, ".partial": "checkpoint"}.get(self.folder.suffix, "leftover")


def size_of(path: Path) -> int:
    """Of a file or a folder, which a running stage may be changing."""
    total = 0
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in files if path.is_dir() else [path]:
        with contextlib.suppress(OSError):
            total += file.lstat().st_size
    return total


def survey(workspace: Workspace, checkpoint_days: float) -> list[Item]:
    needs = _Needs(workspace, checkpoint_days, _aliased(workspace))
    return [
        Item(slot, folder, size_of(folder), needs.of(slot, folder))
        for slot, folder in _folders(workspace)
    ]


def free(workspace: Workspace, items: Sequence[Item], checkpoint_days: float) -> list[Item]:
    """Gives those that were freed: since the survey, a run may have come to need some."""
    aliased, freed = _aliased(workspace), []
    trash = {
        item.folder: item.folder.with_suffix(f".{uuid.uuid4().hex[:8]}.removed") for item in items
    }
    with pins_lock(workspace):  # no run can take up a key meanwhile
        needs = _Needs(workspace, checkpoint_days, aliased)
        for item in items:
            with (
                contextlib.suppress(Timeout, FileNotFoundError),
                item.slot.lock().acquire(timeout=0),
            ):
                if not needs.of(item.slot, item.folder):
                    item.folder.rename(
                        trash[item.folder]
                    )  # a kill cannot leave half of it in place
                    freed.append(item)
    for item in freed:
        with contextlib.suppress(FileNotFoundError):  # another `gc` was quicker
            shutil.rmtree(trash[item.folder])
    return freed


class _Needs:
    def __init__(self, workspace: Workspace, checkpoint_days: float, aliased: set[str]) -> None:
        # In this order, as a run records what it used before it gives up its pins.
        self.running, self.latest = pinned_keys(workspace), _latest_keys(workspace)
        self.aliased, self.checkpoint_days = aliased, checkpoint_days

    def of(self, slot: Slot, folder: Path) -> str | None:
        """What a folder is kept for, if anything."""
        if slot.plain_key in self.running:
            return "a running command"
        if folder == slot.partial:
            recent = time.time() - _last_change(folder) < self.checkpoint_days * DAY
            return "resuming" if recent else None
        if folder != slot.folder:
            return None
        with contextlib.suppress(DamagedError):
            if self.aliased & {slot.key, slot.read().ref.digest}:
                return "an aliased model"
        return "an experiment's latest run" if slot.key in self.latest else None


def _folders(workspace: Workspace) -> Iterator[tuple[Slot, Path]]:
    """Only what demoflow itself would have named so."""
    for kind in RESULT_NAMES:
        for folder in sorted((workspace.stages / kind).glob("*")):
            name = re.fullmatch(
                r"([0-9a-f]{32}(?:-\d+)?)(\.partial|(\.\w{8})*\.removed)?", folder.name
            )
            if name and folder.is_dir() and not folder.is_symlink():
                yield Slot(workspace, kind, name[1]), folder


def _last_change(folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
    except FileNotFoundError:  # a stage is at work in it
        return time.time()


def _latest_keys(workspace: Workspace) -> set[str]:
    keys = {
        stage["key"]
        for name in experiment_names(workspace)
        for variant in read_results(workspace, name)
        for record in variant["seeds"]
        for stage in record["stages"]
    }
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
    found, token = set(), None
    with readable_errors(workspace):
        client = connect(workspace)
        while True:
            page = client.search_registered_models(max_results=1000, page_token=token)
            for model in page:
                for number in set(model.aliases.values()):
                    tags = client.get_model_version(model.name, number).tags
                    found |= {tags[name] for name in names if name in tags}
            if not (token := page.token):
                return found
