"""A feed-forward policy that another library trained, with that library's preprocessing."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..base.errors import DamagedError, InputError
from ..base.spaces import Tree
from .encoders import OneHotEncoder, is_categorical
from .network_policy import NetworkPolicy

# Those of torch.nn that have no weights.
ACTIVATIONS = (
    *("Tanh", "ReLU", "LeakyReLU", "ReLU6", "ELU", "CELU", "SELU", "GELU", "SiLU", "Mish"),
    *("Sigmoid", "Softplus", "Softsign", "Hardtanh", "Hardswish", "Identity"),
)
MAX_WEIGHTS = 2**28  # so that a small file cannot ask for a vast network
Layer = tuple[Tensor, Tensor]  # weight and bias


class ImportedMLP(NetworkPolicy):
    """Standardise, one-hot the discrete parts, hidden layers, then a linear head.

    `squash` passes continuous actions through tanh, after clipping them to `clip_mean`; otherwise
    the head gives the env's own units. `value_hidden` describes a value network, if there is one;
    with `q_values` the head's outputs are values themselves. `no_sampling` says why sampling is
    refused, if it is.
    """

    mean: Tensor
    deviation: Tensor
    limit: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden: Sequence[int],
        activation: str,
        squash: bool = False,
        clip_mean: float | None = None,
        value_hidden: Sequence[int] | None = None,
        q_values: bool = False,
        no_sampling: str | None = None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            hidden=hidden,
            activation=activation,
            squash=squash,
            clip_mean=clip_mean,
            value_hidden=value_hidden,
            q_values=q_values,
            no_sampling=no_sampling,
        )
        if activation not in ACTIVATIONS:
            raise InputError(f"The activation {activation} is not supported.")
        self.squash, self.clip_mean = squash, clip_mean
        # In float64, as the statistics were applied in training.
        for name, value in (("mean", 0.0), ("deviation", 1.0), ("limit", float("inf"))):
            self.register_buffer(name, torch.full((self.packer.size,), value, dtype=torch.float64))
        categorical = {str(i): p for i, p in enumerate(self.packer.parts) if is_categorical(p)}
        self.one_hots = nn.ModuleDict({i: OneHotEncoder(p) for i, p in categorical.items()})
        sizes = [self.encoder.size, *hidden]
        self.trunk = _layers(sizes, activation)
        self.head = nn.Linear(sizes[-1], self.action_size)
        if not (self.discrete or no_sampling):
            self.log_std = nn.Linear(sizes[-1], self.action_size)
        if value_hidden is not None:
            sizes = [self.encoder.size, *value_hidden]
            self.value = _layers(sizes, activation).append(nn.Linear(sizes[-1], 1))

    @classmethod
    def of_layers(
        cls,
        spaces: tuple[Space, Space],
        activation: str,
        layers: Sequence[Layer],  # the head is the last
        log_std: Layer | None = None,
        value: Sequence[Layer] = (),
        **settings: Any,
    ) -> Self:
        hidden, value_hidden = ([len(bias) for _, bias in net[:-1]] for net in (layers, value))
        settings["value_hidden"] = value_hidden if value else None
        with torch.random.fork_rng(devices=[]):  # building it draws weights that are then replaced
            policy = cls(*spaces, hidden, activation, **settings)
        _fill([*policy.trunk, policy.head], layers)
        if value:
            _fill(list(policy.value), value)
        if log_std:
            _fill([policy.log_std], [log_std])
        return policy.eval()

    @property
    def sample(self) -> bool:
        return self._sample

    @sample.setter
    def sample(self, wanted: bool) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        if wanted and (reason := self.settings["no_sampling"]):
            raise InputError(f"This imported policy cannot sample its actions: {reason}.")
        self._sample = wanted

    def forward(self, rows: Tensor) -> Tensor:
        outputs = self.head(self.trunk(self._features(rows)))
        return outputs if self.discrete else self._scaled(outputs)

    def perturbed(self, rows: Tensor, noise: Tensor) -> Tensor:
        if self.discrete:
            return super().perturbed(rows, noise)
        latent = self.trunk(self._features(rows))
        log_std = self.log_std(latent).clamp(-20, 2) if self.squash else self.log_std(latent)
        return self._scaled(self.head(latent) + log_std.exp() * noise)

    @torch.no_grad()
    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        """Columns for distillation, as our own experts give them."""
        features, columns = self._features(self.to_rows(observations)), {}
        if self.discrete:
            columns["logits"] = self.head(self.trunk(features))
        if self.settings["q_values"]:
            q = columns["logits"]
            columns = {"logits": q - q.mean(1, keepdim=True), "values": q.amax(1)}
        elif self.settings["value_hidden"] is not None:
            columns["values"] = self.value(features).squeeze(1)
        return {name: column.cpu().numpy() for name, column in columns.items()}

    def _features(self, rows: Tensor) -> Tensor:  # [B, row size] -> [B, encoder.size]
        rows = ((rows.double() - self.mean) / self.deviation).clamp(-self.limit, self.limit).float()
        if not self.one_hots:
            return rows
        parts = [
            self.one_hots[str(i)](rows) if str(i) in self.one_hots else rows[:, part.columns]
            for i, part in enumerate(self.packer.parts)
        ]
        return torch.cat(parts, dim=1)

    def _scaled(self, outputs: Tensor) -> Tensor:
        if self.clip_mean is not None:
            outputs = outputs.clamp(-self.clip_mean, self.clip_mean)
        return outputs.tanh() if self.squash else self.from_env(outputs)


def _layers(sizes: Sequence[int], activation: str) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        layers.extend([nn.Linear(inputs, outputs), getattr(nn, activation)()])
    return layers


def _fill(modules: Sequence[nn.Module], layers: Sequence[Layer]) -> None:
    linears = [module for module in modules if isinstance(module, nn.Linear)]
    for linear, (weight, bias) in zip(linears, layers, strict=True):
        if (weight.shape, bias.shape) != (linear.weight.shape, linear.bias.shape):
            shapes = f"{tuple(weight.shape)}, not {tuple(linear.weight.shape)}"
            raise InputError(f"It does not fit its spaces: a layer has shape {shapes}.")
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise DamagedError("Its weights hold NaN or infinity.")
        linear.load_state_dict({"weight": weight, "bias": bias})
