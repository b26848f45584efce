"""Save a network policy to a folder, and build it again from one."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from ..rl_core.algorithms import POLICIES
from ..rl_core.errors import InputError
from ..rl_core.network_policy import NetworkPolicy
from ..rl_core.references import load_reference
from ..rl_core.spaces import space_from_json, space_to_json
from .files import hash_json, list_files
from .policy_folder import read_description, write_description


def save_policy(policy: NetworkPolicy, folder: Path, env: Mapping[str, Any] | None) -> str:
    """Returns the policy's digest. `env` is where `demoflow evaluate` plays it by default."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    weights = {name: tensor.detach().cpu().clone() for name, tensor in policy.state_dict().items()}
    (folder / "weights.safetensors").write_bytes(save(weights))
    architecture = {
        "kind": _kind_of(policy),
        "settings": json.loads(json.dumps(policy.settings)),
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
    }
    digest = hashlib.sha256(hash_json(architecture).encode())
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode() + tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    about = {"digest": digest.hexdigest(), "env": env, "acting": {}, "files": list_files(folder)}
    write_description(folder, architecture | about)
    return digest.hexdigest()


def read_policy(folder: Path, device: str = "cpu", **acting: Any) -> NetworkPolicy:
    """Acting settings that are None keep their stored values."""
    description = read_description(folder)
    if description["kind"] not in POLICIES:
        raise InputError(
            f"{folder} holds a policy of kind '{description['kind']}', which this demoflow does "
            "not know. Upgrade demoflow."
        )
    with torch.random.fork_rng(devices=[]):  # building it draws weights that are then replaced
        policy = load_reference(POLICIES[description["kind"]])(
            space_from_json(description["observation_space"]),
            space_from_json(description["action_space"]),
            **description["settings"],
        )
    policy.load_state_dict(load((folder / "weights.safetensors").read_bytes()))
    for name, value in [*description["acting"].items(), *acting.items()]:
        if value is not None:
            if not hasattr(policy, name):
                raise InputError(f"A policy of kind '{description['kind']}' takes no {name}.")
            setattr(policy, name, value)
    return policy.to(device).eval()


def _kind_of(policy: NetworkPolicy) -> str:
    return next(
        kind for kind, home in POLICIES.items() if home.endswith(f":{type(policy).__name__}")
    )
