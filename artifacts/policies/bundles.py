"""The user's own code inside a policy folder, under `code/`; and whether it may be run."""

import contextlib
import filecmp
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...rl_core.algorithms import FEATURE_FUNCTIONS
from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.envs.config import UNKEYED, EnvConfig
from ...rl_core.rollout.tasks import Task
from ...rl_core.usercode.sources import find_sources, is_reference, locate
from ..store.content_hashes import files_in
from ..store.files import hash_json, read_json, write_atomically
from ..store.workspace import Workspace
from .description import read_description

MAX_BUNDLED_BYTES = 256 * 2**20  # of one data file
# The settings of a policy that may name code of the user's.
CODE_SETTINGS = ("encoder", "function", "feature_function")


def env_references(env: Mapping[str, Any] | None) -> list[str]:
    ids = [env["id"], *(wrapper["id"] for wrapper in env["wrappers"])] if env else []
    return [name for name in ids if is_reference(name)]


def stored_envs(stored: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of a policy's description, or a stage's settings: its env, or each of its tasks'."""
    envs = [stored.get("env"), *(task["env"] for task in stored.get("tasks", {}).values())]
    return [env for env in envs if env]


def envs_references(stored: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for env in stored_envs(stored) for name in env_references(env)))


def policy_references(architecture: Mapping[str, Any]) -> list[str]:
    names = [architecture["kind"], *map(architecture["settings"].get, CODE_SETTINGS)]
    return [name for name in names if isinstance(name, str) and is_reference(name)]


def references_to_trust(architecture: Mapping[str, Any]) -> list[str]:
    """All but a recipe's feature function: our other functions are not meant to be named."""
    settings = dict(architecture["settings"])
    if settings.get("feature_function") in FEATURE_FUNCTIONS:
        del settings["feature_function"]
    return policy_references({**architecture, "settings": settings})


def env_files(env: EnvConfig) -> list[str]:
    """What it says that it reads, and the files that its arguments name."""
    return sorted({*env.files, *(t for t in _texts(env) if os.path.isfile(env.base / t))})


def env_folders(env: EnvConfig) -> list[str]:
    """The folders that its arguments name, but for those that hold far more than an env's data."""
    broad = (env.base.resolve(), Path(tempfile.gettempdir()).resolve())
    folders = {text for text in _texts(env) if os.path.isdir(env.base / text)}
    holders = {folder for path in broad for folder in (path, *path.parents)}
    return sorted(text for text in folders if (env.base / text).resolve() not in holders)


def _texts(env: EnvConfig) -> Iterator[str]:
    pending: list[Any] = [env.kwargs, *(wrapper.kwargs for wrapper in env.wrappers)]
    while pending:
        if isinstance(value := pending.pop(), Mapping | list | tuple):
            pending += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, str):
            yield value


class Bundle:
    """Copies code into a policy folder. References start from `base`, or the current folder."""

    def __init__(self, folder: Path, keep: Collection[str] = (), base: Path | None = None) -> None:
        self.folder, self.base, self.keep = folder / "code", base or Path.cwd(), keep
        self.origins: dict[str, Path] = {}
        self.roots: set[Path] = set()  # the folders that its modules came from
        self._data: list[Path] = []

    def add(self, reference: str) -> str:
        """The reference as it reads from inside the bundle."""
        module = locate(reference, self.base) if is_reference(reference) else None
        if module is None or module.ours:
            return reference
        self.roots.add(module.root)
        for name, file in find_sources([reference], self.base, ours=False).of_user().items():
            self._copy(name, file)
        return f"{module.name}:{reference.rpartition(':')[2]}"

    def add_files(self, names: Iterable[str]) -> None:
        """Those below the experiment's folder keep their place. Others are left where they are."""
        for name in names:
            path = Path(os.path.normpath(self.base / name))
            files = [path / inner for inner in sorted(files_in(path))] if path.is_dir() else [path]
            for file in files:
                if file.is_file() and file.stat().st_size <= MAX_BUNDLED_BYTES:
                    self._data.append(file)
                    if file.is_relative_to(self.base):
                        self._copy(file.relative_to(self.base).as_posix(), file)

    def add_data_of(self, code: Path | None) -> dict[str, Path]:
        """What the code of a loaded policy may read. It is placed beside that code's modules."""
        if not (code and code.is_dir()):
            return {}
        files = {name: code / name for name in files_in(code) if not name.endswith(".py")}
        self._data += files.values()
        return files

    def place_beside_modules(self) -> None:
        """Modules from any folder lie at the top here, and may find their data by `__file__`."""
        for root, file in itertools.product(sorted(self.roots), self._data):
            if file.is_relative_to(root) and not (self.folder / file.relative_to(root)).exists():
                self._copy(file.relative_to(root).as_posix(), file)

    def add_env(self, env: EnvConfig, written: Collection[str] = ()) -> dict[str, Any]:
        """`written` are the folders among its arguments that hold its output."""
        stored = env.model_dump(mode="json", exclude=set(UNKEYED))
        if env_references(stored):
            folders = (os.path.relpath(env.base / name, env.base) for name in env_folders(env))
            self.add_files([*env_files(env), *(name for name in folders if name not in written)])
        for part in (stored, *stored["wrappers"]):
            part["id"] = self.add(part["id"])
        return stored

    def add_tasks(self, tasks: Iterable[Task], written: Collection[str] = ()) -> dict[str, Any]:
        return {
            task.name: {
                "env": self.add_env(task.env, written),
                "instructions": list(task.instructions),
            }
            for task in tasks
        }

    def _copy(self, name: str, file: Path) -> None:
        if not filecmp.cmp(self.origins.setdefault(name, file), file, shallow=False):
            raise InputError(f"{self.origins[name]} and {file} have one name. Rename one.")
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in self.keep and not filecmp.cmp(file, self.folder / name, shallow=False):
            raise InputError(f"The model bundles its own {name}, unlike {file}. Rename yours.")
        shutil.copyfile(file, self.folder / name)


def _trust_note(description: Mapping[str, Any], workspace: Workspace) -> Path:
    """Named for all that decides which code runs."""
    parts = [description[name] for name in ("kind", "settings", "env", "files")]
    parts += [description["tasks"]] if "tasks" in description else []
    return workspace.root / "trusted" / hash_json(parts)[:32]


def mark_trusted(
    description: Mapping[str, Any], workspace: Workspace, origins: Iterable[Path]
) -> None:
    note = _trust_note(description, workspace)
    note.parent.mkdir(exist_ok=True)
    # Code from another model, such as an `init`, lay in a stage's folder, which does not last.
    home = workspace.root.resolve()
    sources = [str(path) for path in origins if not path.resolve().is_relative_to(home)]
    # The folder's inode keeps the notes of a copied or downloaded workspace from counting.
    content = {"inode": note.parent.stat().st_ino, "origins": sources}
    write_atomically(note, json.dumps(content).encode())


def require_trust(references: list[str], folder: Path, workspace: Workspace, trust: bool) -> None:
    """Code runs unasked only in the workspace that it was trained in, beside its source files."""
    trust = trust or os.environ.get("DEMOFLOW_TRUST_CODE", "").lower() in ("1", "true")
    if trust or not references:
        return
    note = _trust_note(read_description(folder), workspace)
    with contextlib.suppress(DamagedError, OSError, LookupError, TypeError):
        content = read_json(note)
        at_home = content["inode"] == note.parent.stat().st_ino
        if at_home and all(Path(origin).exists() for origin in content["origins"]):
            return
    where = f" Read it in {folder / 'code'}." if (folder / "code").exists() else ""
    raise InputError(
        f"This model runs code of its own ({', '.join(references)}).{where} If you trust it, pass "
        "trust=True or --trust; for mlflow.pyfunc, set DEMOFLOW_TRUST_CODE=1."
    )
