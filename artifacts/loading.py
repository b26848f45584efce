"""Find and load a policy from whatever the user names it by."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..rl_core.envs.config import EnvConfig
from ..rl_core.rollout.tasks import Task
from .interop.models import is_foreign_model, read_model
from .policies.bundles import env_references, envs_references, references_to_trust, require_trust
from .policies.description import Description, has_sentence_model, read_description
from .store.workspace import Workspace

if TYPE_CHECKING:
    from ..rl_core.base.policy import Policy


@contextmanager
def policy_folder(uri_or_path: str | os.PathLike[str], workspace: Workspace) -> Iterator[Path]:
    """The folder of a `models:/…` URI, an MLflow model, a stage output or a policy."""
    if str(uri_or_path).startswith("models:/"):
        from .tracking.registry import model_folder

        with model_folder(str(uri_or_path), workspace) as folder:
            yield folder / "data" / "policy"
    else:
        path = Path(uri_or_path).expanduser()
        yield next((p for p in (path / "data" / "policy", path / "policy") if p.is_dir()), path)


def stored_env(folder: Path, workspace: Workspace, trust: bool = False) -> EnvConfig | None:
    """The env that a policy folder was trained for, as that policy sees it."""
    description = read_description(folder)
    if (env := description["env"]) is None:
        return None
    if not env_references(env):
        return EnvConfig(**env)
    require_trust(env_references(env), folder, workspace, trust)
    return EnvConfig(**env).within(_lasting_copy(folder, description) / "code")


def stored_tasks(folder: Path, workspace: Workspace, trust: bool = False) -> list[Task]:
    """Those that a policy folder was trained for. A plain env is one task, with no name."""
    description = read_description(folder)
    if "tasks" not in description:
        return [Task("", env)] if (env := stored_env(folder, workspace, trust)) else []
    base, tasks = Path.cwd(), []
    if references := envs_references(description):
        require_trust(references, folder, workspace, trust)
        base = _lasting_copy(folder, description) / "code"
    for name, task in description["tasks"].items():
        tasks.append(Task(name, EnvConfig(**task["env"]).within(base), tuple(task["instructions"])))
    return tasks


def load_policy(
    uri_or_path: str | os.PathLike[str],
    *,
    workspace: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    target_return: float | None = None,
    sample: bool | None = None,
    trust: bool = False,
) -> "Policy":
    """Load `models:/name/1`, `models:/name@alias`, `models:/name/latest`, or a policy folder.

    `target_return` (for a Decision Transformer) and `sample` override how it acts. `trust` allows
    the code that a model from elsewhere bundles to run.
    """
    home = Workspace.find(workspace)
    if is_foreign_model(path := Path(uri_or_path).expanduser()):
        from .policies.storage import with_acting

        model = read_model(path, None).to(device)
        return with_acting(model, target_return=target_return, sample=sample)
    with policy_folder(uri_or_path, home) as folder:
        description = read_description(folder)
        if references := references_to_trust(description):
            require_trust(references, folder, home, trust)
        if references or has_sentence_model(description):
            folder = _lasting_copy(folder, description)
        from .policies.storage import read_policy

        return read_policy(folder, device, target_return=target_return, sample=sample)


def _lasting_copy(folder: Path, description: Description) -> Path:
    """Code or a sentence model may load long after a download is gone. Copies checked files."""
    copy = Path(tempfile.mkdtemp(prefix="demoflow-model-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    (copy / "code").mkdir()
    for name in ("policy.json", *description["files"]):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, copy / name)
    return copy
