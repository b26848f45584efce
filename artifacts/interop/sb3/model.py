"""Rebuild a Stable-Baselines3 MLP policy from its zip, without SB3 and without its pickles.

What is not understood is refused: a policy that is nearly right gives wrong scores in silence.
"""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from ....rl_core.base.errors import DamagedError, InputError
from ....rl_core.base.spaces import leaves
from ....rl_core.nets.imported_mlp import ACTIVATIONS, MAX_WEIGHTS, ImportedMLP, Layer
from ..reading.limits import check_limit
from .files import NO_STATISTICS, statistics_file, zoo_settings
from .pickles import read_array, read_statistics
from .spaces import model_spaces

MAX_MEMBER_BYTES = 2**30
ALGORITHMS = {
    **{f"stable_baselines3.{package}.policies": "ppo" for package in ("common", "ppo", "a2c")},
    "stable_baselines3.dqn.policies": "dqn",
    "stable_baselines3.sac.policies": "sac",
    "sb3_contrib.tqc.policies": "sac",  # only its critics differ
}
# The policy_kwargs that are read here, that show in the weights, or that only affect training.
UNDERSTOOD = {
    *("activation_fn", "clip_mean", "squash_output", "use_sde", "features_extractor_class"),
    *("net_arch", "sde_net_arch", "n_critics", "share_features_extractor", "normalize_images"),
    *("ortho_init", "log_std_init", "full_std", "use_expln", "features_extractor_kwargs"),
    *("optimizer_class", "optimizer_kwargs", "device", "n_quantiles", ":type:", ":serialized:"),
}
NOT_USED_IN_ACTING = r"q_net_target\.|critic|(actor\.)?(sde_features_extractor\.|log_std$)"
GSDE = "it explores with gSDE, whose noise is not reproduced"


def read_sb3(path: Path, spaces: tuple[Space, Space] | None) -> ImportedMLP:
    data, weights = _read_zip(path)
    module = data["policy_class"].get("__module__", "an unknown module")
    if not (algorithm := ALGORITHMS.get(module)):
        raise InputError(f"Its policy class is from {module}; only PPO, DQN, SAC and TQC are read.")
    zoo = zoo_settings(path, "config.yml")
    for name in ("env_wrapper", "vec_env_wrapper", "frame_stack"):
        if zoo.get(name, "1") != "1":
            raise InputError(f"Its config.yml sets {name}, which is not reproduced.")
    policy = _build(algorithm, data, weights, model_spaces(data, spaces))

    # On-policy models keep an original observation only under VecNormalize. The others always do.
    has_original = data.get("_last_original_obs")
    stated = zoo or path.with_name(NO_STATISTICS).is_file()
    if statistics := statistics_file(path):
        _normalise(policy, statistics)
    elif "normalize" in zoo or (algorithm == "ppo" and has_original):
        raise InputError(
            "It was trained under VecNormalize, and the statistics are missing. Put its "
            "vecnormalize.pkl beside it."
        )
    elif has_original and not (stated or _is_raw(data, policy.observation_space)):
        raise InputError(
            "Its zip does not show whether it was trained under VecNormalize. If it was, put its "
            f"vecnormalize.pkl beside it. If not, put an empty file named {NO_STATISTICS} there."
        )
    return policy


def _read_zip(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with zipfile.ZipFile(path) as archive:
        # In a file cut short, zipfile finds the index of a .pth inside it, which is a zip too.
        if min((entry.header_offset for entry in archive.infolist()), default=0):
            raise DamagedError("It is cut short: its index is missing.")
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise InputError("It is not a Stable-Baselines3 model.")
        for name in ("data", "policy.pth"):
            check_limit(name, archive.getinfo(name).file_size, MAX_MEMBER_BYTES, "bytes")
        data, stored = json.loads(archive.read("data")), archive.read("policy.pth")
    try:
        weights = dict(torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True))
    except Exception as error:  # torch's own message advises loading it unsafely
        raise DamagedError("policy.pth is damaged, or holds more than weights.") from error
    check_limit("It", sum(tensor.numel() for tensor in weights.values()), MAX_WEIGHTS, "weights")
    return data, weights


def _is_raw(data: dict[str, Any], space: Space) -> bool:
    """Whether the zip proves that its observations were not normalised.

    VecNormalize changes only Boxes, and moves an angle's cosine and sine off the unit circle.
    """
    if not any(isinstance(leaf, Box) for _, leaf in leaves(space)):
        return True
    last = read_array(data.get("_last_obs"))  # [envs, size]
    if last is None or last.ndim != 2:
        return False
    on_circle = np.abs(np.hypot(last[:, :-1], last[:, 1:]) - 1) < 1e-6
    return bool(on_circle.all(axis=0).any())


def _build(
    algorithm: str, data: dict[str, Any], weights: dict[str, Tensor], spaces: tuple[Space, Space]
) -> ImportedMLP:
    options = data.get("policy_kwargs") or {}
    if unknown := sorted(set(options) - UNDERSTOOD):
        raise InputError(f"Its policy_kwargs set {unknown[0]}, which is not supported.")
    extractor = options.get("features_extractor_class")
    if extractor and not re.search(r"'stable_baselines3\..*\.(Flatten|Combined)Extr", extractor):
        raise InputError(f"It has its own features extractor, {extractor}.")
    activation = _activation(options, "Tanh" if algorithm == "ppo" else "ReLU")
    unread, gsde = dict(weights), bool(data.get("use_sde") or options.get("use_sde"))
    network = {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[algorithm](unread, options, gsde)
    if others := [name for name in unread if not re.match(NOT_USED_IN_ACTING, name)]:
        raise InputError(f"It is not a plain MLP: it has the weights {others[0]}.")
    return ImportedMLP.of_layers(spaces, activation, **network)


def _activation(options: dict[str, Any], default: str) -> str:
    if "activation_fn" not in options:
        if set(options) == {":type:", ":serialized:"}:
            raise InputError("Its policy_kwargs are stored only as a pickle.")
        return default
    name = re.fullmatch(r"<class 'torch\.nn\.[\w.]*?(\w+)'>", str(options["activation_fn"]))
    if not name or name[1] not in ACTIVATIONS:
        raise InputError(f"Its activation, {options['activation_fn']}, is not supported.")
    return name[1]


def _ppo(weights: dict[str, Tensor], options: dict[str, Any], gsde: bool) -> dict[str, Any]:
    """Takes its layers out of `weights`, and gives the arguments of `ImportedMLP.of_layers`."""
    shared = _take_layers(weights, "mlp_extractor.shared_net")  # before version 1.8
    layers = [*shared, *_take_layers(weights, "mlp_extractor.policy_net")]
    layers.append(_take(weights, "action_net"))
    network: dict[str, Any] = {"layers": layers, "squash": bool(options.get("squash_output"))}
    value = [*shared, *_take_layers(weights, "mlp_extractor.value_net")]
    if "value_net.weight" in weights:
        network["value"] = [*value, _take(weights, "value_net")]
    if gsde:
        return network | {"no_sampling": GSDE}
    if network["squash"]:
        raise InputError("It sets squash_output without gSDE.")
    if "log_std" in weights:
        network["log_std"] = torch.zeros_like(layers[-1][0]), weights["log_std"]
    return network


def _dqn(weights: dict[str, Tensor], options: dict[str, Any], gsde: bool) -> dict[str, Any]:
    layers = _take_layers(weights, "q_net.q_net") or [_take(weights, "q_net.q_net.0")]
    return {"layers": layers, "q_values": True, "no_sampling": "DQN has no distribution over them"}


def _sac(weights: dict[str, Tensor], options: dict[str, Any], gsde: bool) -> dict[str, Any]:
    clipped = "actor.mu.0.weight" in weights  # gSDE's head is followed by a clip
    layers = _take_layers(weights, "actor.latent_pi")
    layers.append(_take(weights, "actor.mu.0" if clipped else "actor.mu"))
    if gsde or clipped:
        clip = float(options.get("clip_mean", 2.0)) if clipped else None
        return {"layers": layers, "squash": True, "clip_mean": clip, "no_sampling": GSDE}
    return {"layers": layers, "squash": True, "log_std": _take(weights, "actor.log_std")}


def _take(weights: dict[str, Tensor], name: str) -> Layer:
    return weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")


def _take_layers(weights: dict[str, Tensor], name: str) -> list[Layer]:
    """Linear layers have the even places in a Sequential, and activations the odd."""
    layers = []
    while f"{name}.{2 * len(layers)}.weight" in weights:
        layers.append(_take(weights, f"{name}.{2 * len(layers)}"))
    return layers


def _normalise(policy: ImportedMLP, statistics: Path) -> None:
    parts = {part.path[0] if part.path else None: part for part in policy.packer.parts}
    for key, (mean, deviation, clip) in read_statistics(statistics).items():
        if key not in parts or {mean.shape, deviation.shape} != {parts[key].shape}:
            raise InputError(f"{statistics.name} is for observations of another shape.")
        policy.mean[parts[key].columns] = torch.tensor(mean.ravel())
        policy.deviation[parts[key].columns] = torch.tensor(deviation.ravel())
        policy.limit[parts[key].columns] = clip
