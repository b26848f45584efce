"""The policy that recorded a D4RL file, which the medium and expert sets keep in `metadata`."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box

from ...rl_core.base.errors import InputError
from ...rl_core.nets.imported_mlp import MAX_WEIGHTS, ImportedMLP
from .reading.limits import check_limit

ACTIVATIONS = {"relu": "ReLU", "tanh": "Tanh"}


def read_d4rl_policy(path: Path, spaces: tuple[Space, Space] | None) -> ImportedMLP:
    """Its action is tanh(mean + exp(log_std) × noise). D4RL recorded it with the noise on."""
    with h5py.File(path, "r") as file:
        stored: Any = file.get("metadata/policy")
        if stored is None:
            raise InputError("It holds no policy. To learn from its steps, use demos.source.")
        activation = stored["nonlinearity"][()].decode()
        output = stored["output_distribution"][()].decode()
        if activation not in ACTIVATIONS or output != "tanh_gaussian":
            raise InputError(
                f"It holds a {output} policy with {activation} layers. Only tanh_gaussian ones "
                "with relu or tanh are supported."
            )
        hidden = [f"fc{i}" for i in range(sum(name.startswith("fc") for name in stored))]
        *layers, log_std = (
            (_weights(stored[name]["weight"]), _weights(stored[name]["bias"]))
            for name in (*hidden, "last_fc", "last_fc_log_std")
        )
    inputs, outputs = layers[0][0].shape[1], len(log_std[1])
    own = Box(-np.inf, np.inf, (inputs,), np.float64), Box(-1, 1, (outputs,))
    spaces = spaces or own
    if spaces[0].shape != (inputs,) or spaces[1] != own[1]:
        raise InputError(f"It does not fit the env. Its spaces are {own}, not {spaces}.")
    return ImportedMLP.of_layers(spaces, ACTIVATIONS[activation], layers, log_std, squash=True)


def _weights(array: h5py.Dataset) -> torch.Tensor:
    check_limit(str(array.name), array.size or 0, MAX_WEIGHTS, "weights")
    return torch.tensor(array[()], dtype=torch.float32)
