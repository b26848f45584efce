"""Set a process up so that all that a stage reads in it is seen, or else is owned up to."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path

import gymnasium

from ...artifacts.policies.bundles import env_references
from ...artifacts.store.reads import Kind
from ...artifacts.store.workspace import Workspace
from ...rl_core.envs import groups
from ...rl_core.usercode.references import start_afresh
from ...rl_core.usercode.sources import Sources, find_sources
from ...rl_core.usercode.syntax import file_names_in
from ..stage import LIBRARIES, Stage
from .readers import owner_of
from .watcher import Watch, watcher

# These open files in compiled code, which no audit hook hears of.
NATIVE_READERS = {
    *("mujoco", "dm_control", "pybullet", "h5py", "tables", "netCDF4"),
    *("pyarrow", "polars", "duckdb", "onnxruntime", "safetensors"),
}
TEXT = (".py", ".txt", ".log", ".csv", ".json", ".jsonl", ".toml", ".yaml")  # opened by Python


def watch_stage(stage: Stage, workspace: Workspace, folder: Path) -> None:
    env = stage.settings.get("env")
    idle = [] if stage.plays else env_references(env)
    sources = find_sources(
        [r for r in stage.references if r not in idle], Path(stage.base), ours=False
    )
    unseen: list[tuple[Kind, str]] = [("folder", name) for name in (*stage.files, *stage.folders)]
    unseen += [("probe", file) for file in _named_files(sources, stage.base)]
    _begin(
        Watch(
            partial=str(folder),
            base=stage.base,
            workspace=str(workspace.root),
            env=env["id"] if env else "",
            plays=stage.plays,
            libraries=tuple(stage.libraries),
            unseen=tuple(unseen),
        )
    )
    native = sorted(NATIVE_READERS & sources.imported)
    if native and not (stage.files or stage.folders):
        watcher.log.add(
            "caution",
            f"Your code imports {native[0]}, and the cache cannot see which files that opens. List "
            "them in env.files or expert.files, so that changing one reruns what depends on it.",
        )


def _begin(watch: Watch) -> None:
    """In this process, and in those that it starts for its envs."""
    _forget_users_code()
    watcher.begin(watch)
    groups.initializers = [partial(_begin, watch)]


def _named_files(sources: Sources, base: str) -> list[str]:
    """The files that the user's code names, if it imports a library that may open them unseen."""
    if sources.imported <= set(LIBRARIES):
        return []
    paths = {
        os.path.join(folder, name)
        for file in sources.of_user().values()
        for name in file_names_in(file.read_bytes())
        for folder in ("", os.path.relpath(file.parent, base))
        if not name.endswith(TEXT)
    }
    return sorted(path for path in paths if os.path.isfile(os.path.join(base, path)))


def _forget_users_code() -> None:
    """Its modules run again for each stage, so that each is seen to read what they read."""
    for name, spec in list(gymnasium.registry.items()):
        home = sys.modules.get(getattr(spec.entry_point, "__module__", ""))
        if owner_of(getattr(home, "__file__", None) or "<none>") == "user":
            del gymnasium.registry[name]
    warnings.filterwarnings("ignore", ".*Overriding environment")
    start_afresh()
