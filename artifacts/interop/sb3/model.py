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
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from ....rl_core.base.errors import DamagedError, DemoflowError, InputError
from ....rl_core.base.spaces import leaves
from ....rl_core.nets.imported_mlp import ACTIVATIONS, ImportedMLP, Layer
from .files import NO_STATISTICS, statistics_file, zoo_settings
from .pickles import Statistics, read_array, read_statistics
from .spaces import model_spaces

MAX_MEMBER_BYTES = 2**30
MAX_WEIGHTS = 2**28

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
    """`spaces` are the env's observation and action spaces. Without them the zip's are used."""
    data, weights = _read_zip(path)
    statistics = (file := statistics_file(path)) and read_statistics(file)
    try:
        algorithm = _algorithm(data)
        policy = _build(algorithm, data, weights, model_spaces(data, spaces))
        _check_wrappers(path, data, algorithm, policy.observation_space, bool(statistics))
        if statistics:
            _standardise(policy, statistics)
    except InputError as error:
        raise InputError(f"{path} cannot be used: {error}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise DamagedError(f"{path} is damaged or incomplete: {error!r}.") from error
    return policy


def _read_zip(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with zipfile.ZipFile(path) as archive:
            # In a file cut short, zipfile finds the index of a .pth inside it, which is a zip too.
            if min((entry.header_offset for entry in archive.infolist()), default=0):
                raise zipfile.BadZipFile("its index is missing")
            if "policy.pth" not in (names := archive.namelist()) or "data" not in names:
                older = " It is from the older Stable Baselines." if "parameters" in names else ""
                raise InputError(f"{path} is not a Stable-Baselines3 model.{older}")
            if max(archive.getinfo(n).file_size for n in ("data", "policy.pth")) > MAX_MEMBER_BYTES:
                raise InputError(f"{path} holds a file over the limit of 1 GiB.")
            data, stored = json.loads(archive.read("data")), archive.read("policy.pth")
    except (DemoflowError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        raise DamagedError(f"{path} is cut short or damaged: {error}.") from error
    try:
        weights = dict(torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True))
        count = sum(tensor.numel() for tensor in weights.values())
    except Exception as error:  # torch's own message advises loading it unsafely
        raise DamagedError(f"{path}: policy.pth is damaged, or holds more than weights.") from error
    if count > MAX_WEIGHTS:
        raise InputError(f"{path} is over the limit of {MAX_WEIGHTS:,} weights.")
    for name, tensor in weights.items():
        if not re.match(NOT_USED_IN_ACTING, str(name)) and not tensor.isfinite().all():
            raise DamagedError(f"{path} is damaged: {name} holds NaN or infinity.")
    return data, weights


def _algorithm(data: dict[str, Any]) -> str:
    module = data["policy_class"].get("__module__", "an unknown module")
    if module not in ALGORITHMS:
        raise InputError(f"its policy class is from {module}; only PPO, DQN, SAC and TQC are read")
    return ALGORITHMS[module]


def _check_wrappers(
    path: Path, data: dict[str, Any], algorithm: str, space: Space, has_statistics: bool
) -> None:
    zoo = zoo_settings(path, "config.yml")
    for name in ("env_wrapper", "vec_env_wrapper", "frame_stack"):
        if zoo.get(name, "1") != "1":
            raise InputError(f"its config.yml sets {name}, which is not reproduced")
    if has_statistics:
        return
    # On-policy models keep an original observation only under VecNormalize. The others always do.
    has_original = data.get("_last_original_obs")
    if "normalize" in zoo or (algorithm == "ppo" and has_original):
        raise InputError(
            "it was trained under VecNormalize, and the statistics are missing. Put its "
            "vecnormalize.pkl beside it"
        )
    stated = zoo or path.with_name(NO_STATISTICS).is_file()
    if has_original and not (stated or _is_raw(data, space)):
        raise InputError(
            "its zip does not show whether it was trained under VecNormalize. If it was, put its "
            f"vecnormalize.pkl beside it. If not, put an empty file named {NO_STATISTICS} there"
        )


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
        raise InputError(f"its policy_kwargs set {unknown[0]}, which is not supported")
    extractor = options.get("features_extractor_class")
    if extractor and not re.search(r"'stable_baselines3\..*\.(Flatten|Combined)Extr", extractor):
        raise InputError(f"it has its own features extractor, {extractor}")
    activation = _activation(options, "Tanh" if algorithm == "ppo" else "ReLU")
    if not isinstance(spaces[1], {"dqn": Discrete, "sac": Box}.get(algorithm, Space)):
        raise ValueError(f"{algorithm} does not act in {spaces[1]}")

    unread, gsde = dict(weights), bool(data.get("use_sde") or options.get("use_sde"))
    network = {"ppo": _ppo, "dqn": _dqn, "sac": _sac}[algorithm](unread, options, gsde)
    if others := [name for name in unread if not re.match(NOT_USED_IN_ACTING, name)]:
        raise InputError(f"it is not a plain MLP: it has the weights {others[0]}")
    return ImportedMLP.of_layers(spaces, activation, **network)


def _activation(options: dict[str, Any], default: str) -> str:
    if "activation_fn" not in options:
        if set(options) == {":type:", ":serialized:"}:
            raise InputError("its policy_kwargs are stored only as a pickle")
        return default
    name = re.fullmatch(r"<class 'torch\.nn\.[\w.]*?(\w+)'>", str(options["activation_fn"]))
    if not name or name[1] not in ACTIVATIONS:
        raise InputError(f"its activation, {options['activation_fn']}, is not supported")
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
        raise InputError("it sets squash_output without gSDE")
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


def _standardise(policy: ImportedMLP, statistics: Statistics) -> None:
    parts = {part.path[0] if part.path else None: part for part in policy.packer.parts}
    for key, mean in statistics.means.items():
        deviation = statistics.deviations[key]
        if key not in parts or {mean.shape, deviation.shape} != {parts[key].shape}:
            raise InputError("its vecnormalize.pkl is for observations of another shape")
        policy.mean[parts[key].columns] = torch.tensor(mean.ravel())
        policy.deviation[parts[key].columns] = torch.tensor(deviation.ravel())
        policy.limit[parts[key].columns] = statistics.clip
