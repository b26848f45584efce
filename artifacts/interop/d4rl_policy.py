"""The policy that recorded a D4RL file, which the medium and expert sets keep in `metadata`."""

from pathlib import Path

import h5py
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.errors import DamagedError, InputError
from ...rl_core.nets.imported_mlp import ImportedMLP

ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh"}
MAX_WEIGHTS = 2**28  # in one layer


def read_d4rl_policy(path: Path, spaces: tuple[Space, Space] | None) -> ImportedMLP:
    """Its action is tanh(mean + exp(log_std) × noise). D4RL recorded it with the noise on."""
    try:
        with h5py.File(path, "r") as file:
            stored = file.get("metadata/policy")
            if not isinstance(stored, h5py.Group):
                raise InputError(
                    f"{path} holds no policy in metadata/policy. To learn from its steps, give it "
                    "as demos.source."
                )
            activation, output = (_text(stored, n) for n in ("nonlinearity", "output_distribution"))
            if activation not in ACTIVATIONS or output != "tanh_gaussian":
                raise InputError(
                    f"{path} holds a {output} policy with {activation} layers. Only tanh_gaussian "
                    "ones with relu or tanh are supported."
                )
            hidden = [f"fc{i}" for i in range(sum(str(name).startswith("fc") for name in stored))]
            *layers, log_std = (
                (_weights(stored, f"{name}/weight"), _weights(stored, f"{name}/bias"))
                for name in (*hidden, "last_fc", "last_fc_log_std")
            )
        inputs, outputs = layers[0][0].shape[1], len(log_std[1])
        own = Box(-np.inf, np.inf, (inputs,), np.float64), Box(-1, 1, (outputs,))
        observations, actions = spaces or own
        if observations.shape != (inputs,) or actions != own[1]:
            raise InputError(
                f"{path} does not fit the env. It maps {inputs} numbers to {own[1]}; the env has "
                f"{observations} and {actions}."
            )
    except (OSError, LookupError, ValueError) as error:
        raise DamagedError(f"{path} is cut short or damaged: {error}") from error
    try:
        return ImportedMLP.of_layers(
            (observations, actions), ACTIVATIONS[activation], layers, log_std, squash=True
        )
    except InputError as error:
        raise DamagedError(f"{path} is damaged: {error}.") from None


def _text(group: h5py.Group, name: str) -> str:
    return np.asarray(group[name]).item().decode()


def _weights(group: h5py.Group, name: str) -> torch.Tensor:
    array = group[name]
    if not isinstance(array, h5py.Dataset) or (array.size or 0) > MAX_WEIGHTS:
        raise ValueError(f"{name} is no array of at most {MAX_WEIGHTS:,} weights.")
    if not np.isfinite(values := array[()]).all():
        raise ValueError(f"{name} holds NaN or infinity.")
    return torch.tensor(values, dtype=torch.float32)
