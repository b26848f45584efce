"""Rebuild a Stable-Baselines3 MLP policy from its zip, without SB3 and without its pickles.

What is not understood is refused: a policy that is nearly right gives wrong scores in silence.
"""

import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from ....rl_core.base.errors import DamagedError, DemoflowError, InputError
from ....rl_core.base.monitor import warn
from ....rl_core.base.spaces import SpaceCheck, leaves
from ....rl_core.nets.imported_mlp import ACTIVATIONS, ImportedMLP
from ....rl_core.nets.network_policy import NetworkPolicy
from .files import NO_STATISTICS, sb3_env_id, statistics_file, zoo_settings
from .pickles import Statistics, read_arrays, read_statistics
from .spaces import model_spaces

__all__ = ["read_sb3", "sb3_env_id"]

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

Layer = tuple[Tensor, Tensor]  # weight and bias


@dataclass(frozen=True)
class Network:
    layers: list[Layer]  # the head is the last
    settings: dict[str, Any]
    log_std: Layer | None = None
    value: list[Layer] = field(default_factory=list)


def read_sb3(path: Path, spaces: tuple[Space, Space] | None) -> NetworkPolicy:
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
    return policy.eval()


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
    if has_statistics or not (zoo.get("normalize") or data.get("_last_original_obs")):
        return
    # On-policy models keep an original observation only under VecNormalize. The others always do.
    if "normalize" in zoo or algorithm == "ppo" or _saw_normalised(data, space):
        raise InputError(
            "it was trained under VecNormalize, and the statistics are missing. Put its "
            "vecnormalize.pkl beside it"
        )
    if zoo or path.with_name(NO_STATISTICS).is_file():
        return
    if not _saw_raw(data):
        raise InputError(
            "its zip does not show whether it was trained under VecNormalize. If it was, put its "
            f"vecnormalize.pkl beside it. If not, put an empty file named {NO_STATISTICS} there"
        )
    warn(
        f"{path.name} is played on raw observations, as its last one in training looks raw. If it "
        "was trained under VecNormalize, put its vecnormalize.pkl beside it."
    )


def _saw_raw(data: dict[str, Any]) -> bool:
    """Whether the model's last observation is like the env's own, as a normalised one is not."""
    seen, original = (read_arrays(data.get(name)) for name in ("_last_obs", "_last_original_obs"))
    pairs = [(seen[key], original[key]) for key in seen.keys() & original.keys()]
    if not pairs or any(one.shape != other.shape for one, other in pairs):
        return False
    now, before = (
        np.hstack([rows.reshape(len(rows), -1) for rows in side])  # [envs, size]
        for side in zip(*pairs, strict=True)
    )
    a_step_apart = np.linalg.norm(now - before) < 0.3 * np.linalg.norm(before)
    # An angle's cosine and sine, side by side, lie on the unit circle until they are normalised.
    radii = np.hypot(*(np.vstack([now, before])[:, s] for s in (slice(-1), slice(1, None))))
    return bool(a_step_apart or (np.abs(radii - 1) < 1e-5).all(axis=0).any())


def _saw_normalised(data: dict[str, Any], space: Space) -> bool:
    """Whether the model's last observation is one that the env cannot have given.

    That it differs from `_last_original_obs` shows nothing: with no VecNormalize, that field holds
    the observation of the step before.
    """
    seen, original = (read_arrays(data.get(name)) for name in ("_last_obs", "_last_original_obs"))
    for place, leaf in leaves(space):
        if (key := str(place[0]) if place else None) in seen.keys() & original.keys():
            check, rows = SpaceCheck(leaf), (seen[key], original[key])
            outside = [check.problem(values) is not None for values in rows]
            if rows[0].dtype != rows[1].dtype or outside == [True, False]:
                return True
    return False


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
    hidden = [len(bias) for _, bias in network.layers[:-1]]
    with torch.random.fork_rng(devices=[]):  # building it draws weights that are then replaced
        policy = ImportedMLP(*spaces, hidden, activation, **network.settings)
    _fill([*policy.trunk, policy.head], network.layers)
    if network.value:
        _fill(list(policy.value), network.value)
    if network.log_std:
        _fill([policy.log_std], [network.log_std])
    return policy


def _activation(options: dict[str, Any], default: str) -> str:
    if "activation_fn" not in options:
        if set(options) == {":type:", ":serialized:"}:
            raise InputError("its policy_kwargs are stored only as a pickle")
        return default
    name = re.fullmatch(r"<class 'torch\.nn\.[\w.]*?(\w+)'>", str(options["activation_fn"]))
    if not name or name[1] not in ACTIVATIONS:
        raise InputError(f"its activation, {options['activation_fn']}, is not supported")
    return name[1]


def _ppo(weights: dict[str, Tensor], options: dict[str, Any], gsde: bool) -> Network:
    shared = _take_layers(weights, "mlp_extractor.shared_net")  # before version 1.8
    layers = [*shared, *_take_layers(weights, "mlp_extractor.policy_net")]
    layers.append(_take(weights, "action_net"))
    value = [*shared, *_take_layers(weights, "mlp_extractor.value_net")]
    value = [*value, _take(weights, "value_net")] if "value_net.weight" in weights else []
    settings = {
        "squash": bool(options.get("squash_output")),
        "value_hidden": [len(bias) for _, bias in value[:-1]] if value else None,
        "no_sampling": GSDE if gsde else None,
    }
    if settings["squash"] and not gsde:
        raise InputError("it sets squash_output without gSDE")
    if gsde or "log_std" not in weights:
        return Network(layers, settings, value=value)
    return Network(layers, settings, (torch.zeros_like(layers[-1][0]), weights["log_std"]), value)


def _dqn(weights: dict[str, Tensor], options: dict[str, Any], gsde: bool) -> Network:
    layers = _take_layers(weights, "q_net.q_net") or [_take(weights, "q_net.q_net.0")]
    return Network(layers, {"q_values": True, "no_sampling": "DQN has no distribution over them"})


def _sac(weights: dict[str, Tensor], options: dict[str, Any], gsde: bool) -> Network:
    layers = _take_layers(weights, "actor.latent_pi")
    if "actor.mu.0.weight" in weights:  # followed by a clip
        layers.append(_take(weights, "actor.mu.0"))
        clip = float(options.get("clip_mean", 2.0))
        return Network(layers, {"squash": True, "clip_mean": clip, "no_sampling": GSDE})
    layers.append(_take(weights, "actor.mu"))
    if gsde:
        return Network(layers, {"squash": True, "no_sampling": GSDE})
    return Network(layers, {"squash": True}, _take(weights, "actor.log_std"))


def _take(weights: dict[str, Tensor], name: str) -> Layer:
    return weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")


def _take_layers(weights: dict[str, Tensor], name: str) -> list[Layer]:
    """Linear layers have the even places in a Sequential, and activations the odd."""
    layers = []
    while f"{name}.{2 * len(layers)}.weight" in weights:
        layers.append(_take(weights, f"{name}.{2 * len(layers)}"))
    return layers


def _fill(modules: list[nn.Module], layers: list[Layer]) -> None:
    linears = [module for module in modules if isinstance(module, nn.Linear)]
    for linear, (weight, bias) in zip(linears, layers, strict=True):
        if (weight.shape, bias.shape) != (linear.weight.shape, linear.bias.shape):
            raise InputError(
                f"a layer has shape {tuple(weight.shape)} where the spaces and the other layers "
                f"call for {tuple(linear.weight.shape)}"
            )
        linear.load_state_dict({"weight": weight, "bias": bias})


def _standardise(policy: ImportedMLP, statistics: Statistics) -> None:
    parts = {part.path[0] if part.path else None: part for part in policy.packer.parts}
    for key, mean in statistics.means.items():
        deviation = statistics.deviations[key]
        if key not in parts or {mean.shape, deviation.shape} != {parts[key].shape}:
            raise InputError("its vecnormalize.pkl is for observations of another shape")
        policy.mean[parts[key].columns] = torch.tensor(mean.ravel())
        policy.deviation[parts[key].columns] = torch.tensor(deviation.ravel())
        policy.limit[parts[key].columns] = statistics.clip
