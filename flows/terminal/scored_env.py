"""A model holds its env's code, but not all that the env reads. That must be as it was scored."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from ...artifacts.store.outputs import Slot
from ...artifacts.store.reads import ABSENT, CurrentInputs, Read
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.registry import score_in
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.envs.config import EnvConfig


def check_env_files(policy: Path, workspace: Workspace) -> tuple[list[Read], Path]:
    """Gives what its env read, and the experiment's folder, which may also be the current one."""
    reads, scored_in = _recorded_reads(policy, workspace)
    # Older releases marked as changing what the env itself rewrote.
    reads = [read for read in reads if read.kind != "library" and read.state != "changing"]
    needed = [read for read in reads if not _is_bundled(read, policy / "code")]
    changes = {
        base: CurrentInputs(str(base), workspace.hashes).changed(needed)
        for base in (scored_in, Path.cwd())
    }
    base = min(changes, key=lambda base: len(changes[base]))
    if changed := list(dict.fromkeys(read.label for read in changes[base])):
        raise InputError(
            f"This model's env reads {', '.join(changed[:3])}, which is not as it was when the "
            "model was scored. Put it back; or run the experiment again, for a version of the env "
            "as it is now; or name the env to use, with `evaluate --env`."
        )
    return reads, base


@contextlib.contextmanager
def scored_env(policy: Path, env: EnvConfig, workspace: Workspace) -> Iterator[EnvConfig]:
    """The policy folder's stored `env`, which finds its files while the block lasts."""
    reads, base = check_env_files(policy, workspace)
    if not (reads := [read for read in reads if read.is_path]):
        yield env
        return
    if env.base == Path.cwd():  # it has no code of the user's
        env = env.within(base)
    else:
        _link_unbundled(reads, base, env.base)
    # If a bundled file was edited, the model must read its own copy.
    edited = CurrentInputs(str(base), workspace.hashes).changed(reads)
    with contextlib.chdir(env.base if edited else base):
        yield env


def _recorded_reads(policy: Path, workspace: Workspace) -> tuple[list[Read], Path]:
    """From a model's score, or else from the manifest of the stage that scored or trained it."""
    model, stage = policy.parent.parent, policy.resolve().parent
    slot = Slot(workspace, stage.parent.name, stage.name)
    if (model / "MLmodel").exists() and (model / "score.json").exists():
        score = score_in(model)
        if "reads" in score and "folder" in score:
            base = (workspace.root / score["folder"]).resolve()
            return [Read(*read) for read in score["reads"]], base if base.is_dir() else Path.cwd()
        slot = Slot(workspace, "evaluation", score["key"])
    with contextlib.suppress(DamagedError):
        return slot.read().manifest["reads"], Path.cwd()
    return [], Path.cwd()


def _is_bundled(read: Read, code: Path) -> bool:
    """An absolute path leads past the copy, but an import does not."""
    if not read.is_path or read.state == ABSENT or (read.origin and read.kind != "code"):
        return False
    return not CurrentInputs(str(code), None).changed([read._replace(origin="")])


def _link_unbundled(reads: list[Read], base: Path, copy: Path) -> None:
    """The env is made in the copy of its code, where it might else do without a file unnoticed."""
    for read in reads:
        if _is_bundled(read, copy):
            continue
        pattern = read.name if read.kind == "glob" else glob.escape(read.name)
        if read.kind == "listing":
            pattern += "/*"
        for name in glob.glob(pattern, root_dir=base, recursive=True, include_hidden=True):
            places = (*reversed(Path(name).parents), Path(name))
            missing = next((place for place in places if not os.path.lexists(copy / place)), None)
            if missing and not missing.is_absolute() and ".." not in missing.parts:
                (copy / missing).symlink_to(base / missing)
