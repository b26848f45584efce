"""Store a policy that was made in Python, for `load_policy`."""

import os
from pathlib import Path

from ..rl_core.base.errors import InputError
from ..rl_core.base.policy import Policy
from .policies import storage
from .store.new_folder import new_folder
from .store.workspace import Workspace

# Attributes that change how a policy acts.
ACTING = ("sample", "sampling_temperature", "target_return", "execute")


def save_policy(policy: Policy, folder: str | os.PathLike[str]) -> None:
    """Store a policy, with how it acts and any code of yours that it needs.

    The folder must be new or empty. It appears whole or not at all.
    """
    if not isinstance(policy, Policy) or not hasattr(policy, "settings"):
        raise InputError(
            f"A {type(policy).__name__} cannot be saved. Give what `fit` or `load_policy` "
            "returned, or a NetworkPolicy of your own."
        )
    settings = {name: getattr(policy, name) for name in ACTING if hasattr(policy, name)}
    if getattr(policy, "asks_for_the_best", False) or getattr(policy, "aims_by_task", False):
        del settings["target_return"]  # nobody set it
    # A NumPy number, such as a mean of returns, is no JSON.
    acting = {name: v.item() if hasattr(v, "item") else v for name, v in settings.items()}
    code, home = getattr(policy, "code_folder", None), Workspace.find()
    workspace = home if home.root.is_dir() else None
    with new_folder(Path(folder).expanduser()) as partial:
        storage.save_policy(policy, partial, None, workspace, base=code, acting=acting)
