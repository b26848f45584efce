"""Store a policy that was made in Python, for `load_policy`."""

import os
from pathlib import Path
from typing import Any

from ..rl_core.base.errors import InputError
from ..rl_core.base.policy import Policy
from .policies import storage
from .policies.description import read_description, write_description
from .store.content_hashes import files_in
from .store.new_folder import new_folder
from .store.workspace import Workspace

# Attributes that change how a policy acts.
ACTING = ("sample", "sampling_temperature", "target_return", "execute")


def save_policy(policy: Policy, folder: str | os.PathLike[str]) -> None:
    """Store a policy, with how it acts and any code of yours that it needs.

    The folder must be new or empty. It appears whole or not at all.
    """
    stored: Any = policy
    if not isinstance(policy, Policy) or not hasattr(stored, "settings"):
        raise InputError(
            f"A {type(policy).__name__} cannot be saved. Give what `fit` or `load_policy` "
            "returned, or a NetworkPolicy of your own."
        )
    code, home = storage.bundled_in.get(policy), Workspace.find()
    with new_folder(Path(folder).expanduser()) as partial:
        storage.save_policy(
            policy,
            partial,
            env=None,
            workspace=home if home.root.is_dir() else None,
            files=[f for f in files_in(code) if not f.endswith(".py")]
            if code and code.is_dir()
            else (),
            base=code,
        )
        acting = {name: getattr(policy, name) for name in ACTING if hasattr(policy, name)}
        if getattr(policy, "asks_for_the_best", False):  # nobody set its target
            del acting["target_return"]
        description = read_description(partial)
        # A NumPy number, such as a mean of returns, is no JSON.
        description["acting"] = {
            k: v.item() if hasattr(v, "item") else v for k, v in acting.items()
        }
        write_description(partial, description)
