"""Decide whether a stage's output, or its checkpoint, still counts. See docs/cache.md."""

import itertools
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..artifacts.store.content_hashes import LITTER
from ..artifacts.store.journal import JournalReader
from ..artifacts.store.outputs import Manifest, Output, Ref, Slot, open_output
from ..artifacts.store.reads import (
    ABSENT,
    CurrentInputs,
    Read,
    RecordedReads,
    is_within,
    writes_to_input,
)
from ..artifacts.store.workspace import Workspace
from ..rl_core.base.errors import DamagedError, StageError
from ..rl_core.usercode.memo import memoized_lookups
from ..rl_core.usercode.sources import find_sources
from .stage import Stage, fingerprint
from .workers.job import Result


class Found(NamedTuple):
    slot: Slot  # empty, damaged, or with an output that counts
    changed: list[Read]  # why the key's newest other output does not count


def find_slot(
    workspace: Workspace,
    stage: Stage,
    inputs: Mapping[str, Ref],
    current: CurrentInputs | None = None,
) -> Found:
    """The place of the output that read what is here now. Others are kept, as edits get undone."""
    current = current or CurrentInputs(stage.base, workspace.hashes)
    key, damaged = stage.key(inputs), None
    manifests: dict[Slot, Manifest] = {}
    for folder in sorted((workspace.stages / stage.kind).glob(f"{key}*")):
        if not folder.suffix:  # as a partial or a removed one has
            slot = Slot(workspace, stage.kind, folder.name)
            try:
                manifests[slot] = slot.read().manifest
            except DamagedError:
                damaged = slot
    newest: list[Read] = []
    for slot, manifest in sorted(manifests.items(), key=lambda pair: -pair[1]["created"]):
        changed = current.changed(manifest["reads"]) + _unverified(manifest["unseen"], stage)
        if not changed:
            return Found(slot, [])
        newest = newest or changed
    free, numbers = Slot(workspace, stage.kind, key), itertools.count(1)
    while free.folder.exists():
        free = Slot(workspace, stage.kind, f"{key}-{next(numbers)}")
    return Found(damaged or free, newest)


def _unverified(unseen: Iterable[Read], stage: Stage) -> list[Read]:
    """What cannot be checked counts within one run, whose seeds and variants share stages."""
    return [] if stage.assume_unchanged else [read for read in unseen if read.state != stage.run]


def changed_reads(slot: Slot, stage: Stage) -> list[Read]:
    """What has changed since an earlier try read it. If anything has, its checkpoint is void."""
    seen = RecordedReads.load(slot.partial)
    inputs = (read for read in seen.reads if not seen.wrote(read, stage.base))
    changed = CurrentInputs(stage.base, slot.workspace.hashes).changed(inputs)
    return changed + _unverified(sorted(seen.unseen), stage)


def drop_if_stale(slot: Slot, stage: Stage) -> list[Read]:
    """Call before computing. Gives what has changed, if that cost a checkpoint."""
    changed, resumes = changed_reads(slot, stage), slot.resumes
    if changed:
        slot.abandon()
    return changed if resumes else []


@memoized_lookups()
def commit_output(
    slot: Slot, stage: Stage, inputs: Mapping[str, Ref], result: Result, seconds: float
) -> Output:
    """Make a computed stage an output, unless what it was computed from has changed meanwhile."""
    for ref in inputs.values():
        open_output(slot.workspace, ref)
    seen = RecordedReads.load(slot.partial)
    if different := differences(stage, slot.workspace):
        for name in different:
            if name in stage.files and seen.wrote(Read("folder", name, ""), stage.base):
                raise writes_to_input(name)
        raise _changed_meanwhile(different)
    stable, unstable = _split_reads(seen, stage, slot.workspace)
    # What the stage changes may be an input of the next run, which cannot be checked.
    unseen = seen.unseen | {
        Read("unseen", f"Your code uses {read.label}, which changes as it runs", stage.run)
        for read in unstable
    }
    journal = JournalReader(slot.partial)
    journal.read()
    return slot.commit(
        {
            "digest": result.digest,
            "side_digests": result.side_digests,
            "metrics": result.metrics,
            "failure": result.failure,
            "identity": stage.identity(inputs),
            "reads": _beyond_the_key(stable, stage),
            "unseen": sorted(unseen),
            "cautions": list(dict.fromkeys(journal.cautions + seen.cautions)),
            "created": time.time(),
            "run": stage.run,
            "seconds": seconds,
        }
    )


def differences(stage: Stage, workspace: Workspace) -> list[str]:
    """The code, files and libraries that are not, here and now, what the stage's key says."""
    code, libraries = fingerprint(stage.references, stage.files, Path(stage.base), workspace.hashes)
    keyed, found = stage.code | stage.libraries, code | libraries
    files = {f"file {i}": name for i, name in enumerate(stage.files)}
    return [files.get(name, name) for name in keyed | found if keyed.get(name) != found.get(name)]


def _split_reads(
    seen: RecordedReads, stage: Stage, workspace: Workspace
) -> tuple[list[Read], list[Read]]:
    """Those that are still as they were, and those that the stage itself may have changed."""
    changed = set(CurrentInputs(stage.base, workspace.hashes).changed(seen.reads))
    stable, rewritten, unsure = list[Read](), list[Read](), list[Read]()
    for read in seen.reads:
        own = seen.wrote(read, stage.base)
        if own and read.kind in ("probe", "folder", "variable"):
            continue  # only ever taken for an input, and it turned out to be an output
        if read not in changed:
            stable.append(read)
        elif read.kind in ("probe", "variable"):
            unsure.append(read)  # native code writes files unseen, and launchers set variables
        elif not own:
            raise _changed_meanwhile([read.label])
        elif read.state != ABSENT:
            rewritten.append(read)
    names = {(read.kind, read.name) for read in unsure}
    return [read for read in stable if (read.kind, read.name) not in names], rewritten + unsure


def _changed_meanwhile(names: list[str]) -> StageError:
    return StageError(
        f"{', '.join(names[:3])} changed while it ran, so the result was not kept. Run again."
    )


def _beyond_the_key(reads: list[Read], stage: Stage) -> list[Read]:
    modules = find_sources(list(stage.references), Path(stage.base), ours=False).modules
    keyed = set(map(str, modules.values()))
    listed = [os.path.normpath(os.path.join(stage.base, name)) for name in stage.files]
    folders = [read.path(stage.base) for read in reads if read.kind == "folder"]

    def covered(read: Read) -> bool:
        path = read.path(stage.base)
        within = [f for f in listed + folders if is_within(path, f) and (path != f or f in listed)]
        hashed = any(not any(map(LITTER.fullmatch, path[len(f) :].split("/"))) for f in within)
        return hashed or (read.kind == "code" and path in keyed)

    return [read for read in reads if not (read.is_path and covered(read))]
