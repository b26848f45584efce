"""Building blocks of networks."""

import copy
import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .products import Linear

Network = TypeVar("Network", bound=nn.Module)
ACTIVATIONS = {"relu": torch.relu, "tanh": torch.tanh, "gelu": F.gelu}


def dropout_mask(like: Tensor, chance: float) -> Tensor:
    """0 with that chance, and otherwise 1 / (1 - chance).

    Drawing is most of dropout's time on a CPU, so each 64 random bits decide four values.
    """
    bits = like.new_empty(math.ceil(like.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape).float()
    return draws.ge_((chance - 0.5) * 2**16).mul_(1 / (1 - chance))


class Float32Linear(nn.Linear):
    """For a network's values and actions, which mixed precision would round to 8 bits."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_meta or not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class MLP(nn.Module):
    """Linear layers with an activation between them. Without `outputs`, also after the last."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int | None, activation: str = "relu"
    ) -> None:
        super().__init__()
        sizes = [inputs, *hidden] + ([] if outputs is None else [outputs])
        self.size = sizes[-1]
        self.linears = [
            (nn.Linear if i < len(hidden) else Float32Linear)(a, b)
            for i, (a, b) in enumerate(pairwise(sizes))
        ]
        self.layers = nn.ModuleList(self.linears)
        self.activation, self.activated = ACTIVATIONS[activation], len(hidden)

    def forward(self, x: Tensor) -> Tensor:
        for i, layer in enumerate(self.linears):
            x = self.activation(layer(x)) if i < self.activated else layer(x)
        return x


class ResidualMLP(nn.Module):
    """Blocks of LayerNorm and two linear layers, each added to a stream of that `width`.

    The inputs' `text` columns, an instruction's features, also scale and shift each block's
    normalised stream (FiLM; Perez et al., 2018).
    """

    def __init__(
        self, inputs: int, width: int, blocks: int, outputs: int, text: range = range(0)
    ) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), Linear(width, width), nn.SiLU(), Linear(width, width)
            )
            for _ in range(blocks)
        )
        self.last = nn.Sequential(nn.LayerNorm(width), Float32Linear(width, outputs))
        self.text = slice(text.start, text.stop)
        self.films = nn.ModuleList(nn.Linear(len(text), 2 * width) for _ in self.blocks if text)
        for parameter in self.films.parameters():  # so that they start by changing nothing
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        text, x = x[:, self.text], self.first(x)
        for i, block in enumerate(self.blocks):
            norm, first, activation, second = block.children()
            normalised = norm(x)
            if self.films:
                scale, shift = self.films[i](text).chunk(2, dim=1)
                normalised = normalised * (1 + scale) + shift
            x = x + second(activation(first(normalised)))
        return self.last(x)


def make_mlp(
    inputs: int, outputs: int, settings: Mapping[str, Any], text: range
) -> MLP | ResidualMLP:
    hidden = settings["hidden"]
    if settings.get("residual"):
        return ResidualMLP(inputs, hidden[0], len(hidden), outputs, text)
    return MLP(inputs, hidden, outputs, settings["activation"])


class TwinMLP(nn.Module):
    """Two independent ReLU networks with one output each, run as one batched product."""

    def __init__(self, inputs: int, hidden: Sequence[int], layer_norm: bool = False) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        for i, (a, b) in enumerate(pairwise([inputs, *hidden, 1])):
            limit = 1 / math.sqrt(a)  # as nn.Linear starts
            weight = nn.Parameter(torch.empty(2, a, b).uniform_(-limit, limit))
            bias = nn.Parameter(torch.empty(2, 1, b).uniform_(-limit, limit))
            self.register_parameter(f"weight{i}", weight)
            self.register_parameter(f"bias{i}", bias)

    def forward(self, x: Tensor, members: int = 2) -> Tensor:  # [B, inputs] -> [members, B]
        own = [p if members == 2 else p[:members] for p in self.parameters(recurse=False)]
        *hidden, (weight, bias) = zip(own[::2], own[1::2], strict=True)
        x = x.expand(members, -1, -1)
        for hidden_weight, hidden_bias in hidden:
            x = torch.baddbmm(hidden_bias, x, hidden_weight).relu_()
            x = F.layer_norm(x, x.shape[2:]) if self.layer_norm else x
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return torch.baddbmm(bias, x, weight).squeeze(2)
        return (x * weight.mT).sum(2) + bias.squeeze(2)  # which mixed precision does not round


def target_copy(network: Network) -> Network:
    """A frozen copy, which `polyak_update` moves."""
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def polyak_update(target: nn.Module, network: nn.Module, tau: float) -> None:
    for ours, theirs in zip(target.parameters(), network.parameters(), strict=True):
        ours.lerp_(theirs, tau)
