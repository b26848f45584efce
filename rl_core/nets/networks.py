"""Building blocks of networks."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh, "gelu": F.gelu}


def dropout_mask(like: Tensor, chance: float) -> Tensor:
    """0 with that chance, and otherwise 1 / (1 - chance).

    Drawing is most of dropout's time on a CPU, so each 64 random bits decide four values.
    """
    bits = like.new_empty(math.ceil(like.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    draws = bits.view(torch.int16)[: like.numel()].view(like.shape).float()
    return draws.ge_((chance - 0.5) * 2**16).mul_(1 / (1 - chance))


class MLP(nn.Module):
    """Linear layers with an activation between them. Without `outputs`, also after the last."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int | None, activation: str = "relu"
    ) -> None:
        super().__init__()
        sizes = [inputs, *hidden] + ([] if outputs is None else [outputs])
        self.size = sizes[-1]
        self.linears = [nn.Linear(a, b) for a, b in pairwise(sizes)]
        self.layers = nn.ModuleList(self.linears)
        self._activation = ACTIVATIONS[activation]
        # Small networks are bound by call overhead, so forward skips the layers' own __call__.
        self._steps = [(x.weight, x.bias, i < len(hidden)) for i, x in enumerate(self.linears)]

    def forward(self, x: Tensor) -> Tensor:
        for weight, bias, activate in self._steps:
            x = F.linear(x, weight, bias)
            x = self._activation(x) if activate else x
        return x


class TwinMLP(nn.Module):
    """Two independent ReLU networks with one output each, run as one batched product."""

    def __init__(self, inputs: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self._steps: list[tuple[Tensor, Tensor]] = []
        for i, (a, b) in enumerate(pairwise([inputs, *hidden, 1])):
            limit = 1 / math.sqrt(a)  # as nn.Linear starts
            weight = nn.Parameter(torch.empty(2, a, b).uniform_(-limit, limit))
            bias = nn.Parameter(torch.empty(2, 1, b).uniform_(-limit, limit))
            self.register_parameter(f"weight{i}", weight)
            self.register_parameter(f"bias{i}", bias)
            self._steps.append((weight, bias))

    def forward(self, x: Tensor) -> Tensor:  # [B, inputs] -> [2, B]
        x = x.expand(2, -1, -1)
        for weight, bias in self._steps[:-1]:
            x = torch.baddbmm(bias, x, weight).relu_()
        weight, bias = self._steps[-1]
        return (x * weight.mT).sum(2) + bias.squeeze(2)  # a batched product is slow for one column
