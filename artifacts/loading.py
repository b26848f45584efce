"""Find and load a policy from whatever the user names it by."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ..rl_core.config import EnvConfig
from .policy_folder import read_description
from .workspace import Workspace

if TYPE_CHECKING:
    from ..rl_core.policy import Policy


@contextmanager
def policy_folder(uri_or_path: str | os.PathLike[str], workspace: Workspace) -> Iterator[Path]:
    """The folder of a `models:/…` URI, an MLflow model, a stage output or a policy."""
    if str(uri_or_path).startswith("models:/"):
        from .registry import model_folder

        with model_folder(str(uri_or_path), workspace) as folder:
            yield folder / "data" / "policy"
    else:
        path = Path(uri_or_path).expanduser()
        yield next((p for p in (path / "data" / "policy", path / "policy") if p.is_dir()), path)


def stored_env(folder: Path, workspace: Workspace, trust: bool = False) -> EnvConfig | None:
    """The env that a policy folder was trained for, as that policy sees it."""
    env = read_description(folder)["env"]
    return env and EnvConfig(**env)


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

    `target_return` (for a Decision Transformer) and `sample` override how it acts.
    """
    with policy_folder(uri_or_path, Workspace.find(workspace)) as folder:
        from .policies import read_policy

        return read_policy(folder, device, target_return=target_return, sample=sample)
