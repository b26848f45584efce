"""Two estimates of a chunk's value: new ones, or those that an offline RL student left."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..nets.networks import TwinMLP
from .residual import Residual, ResidualActor


class Critics(nn.Module):
    """Continuous actions are inputs, and each option of a discrete one has an output.

    LayerNorm keeps the values of untried actions from running away (Ball et al., 2023).
    """

    centre: Tensor  # of the values
    scale: Tensor

    def __init__(self, actor: ResidualActor, hidden: Sequence[int]) -> None:
        super().__init__()
        self.logits = sum(actor.counts)
        sizes = [actor.input_size + actor.steps * (actor.size - self.logits), *hidden]
        outputs = 1 + actor.steps * self.logits
        self.networks = nn.ModuleList(_network(sizes, outputs) for _ in range(2))
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(
        self, actor: ResidualActor, features: Tensor, proposals: Tensor, actions: Tensor
    ) -> Tensor:  # [2, B]
        # As residuals, actions that differ only by their noise are easy to tell apart.
        residuals = ((actions - actor.bounded(proposals)) / actor.unit)[..., self.logits :]
        inputs = torch.cat([actor.inputs(features, proposals), residuals.flatten(1)], dim=1)
        outputs = torch.stack([network(inputs) for network in self.networks])
        q = outputs[..., 0]
        if self.logits:
            q = q + (outputs[..., 1:] * actions[..., : self.logits].flatten(1)).sum(2)
        return self.centre + self.scale * q


def _network(sizes: Sequence[int], outputs: int) -> nn.Sequential:
    network = nn.Sequential()
    for a, b in pairwise(sizes):
        network.extend([nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU()])
    return network.append(nn.Linear(sizes[-1], outputs))


class InheritedCritics(nn.Module):
    """The `TwinCritic` of TD3+BC, IQL or CQL, from the tensors that it kept."""

    def __init__(self, kind: str, kept: Mapping[str, Tensor]) -> None:
        super().__init__()
        weights = _under(kept, "critic.q.")
        sizes = [weights[f"weight{i}"].shape[1] for i in range(len(weights) // 2)]
        self.q = TwinMLP(sizes[0], sizes[1:], layer_norm=kind.endswith("layer_norm"))
        self.q.load_state_dict(weights)
        self.reward_scale, self.offset = kept["scales"].tolist()

    def forward(
        self, actor: ResidualActor, features: Tensor, proposals: Tensor, actions: Tensor
    ) -> Tensor:  # [2, B]
        q = self.q(torch.cat([features, actions[:, 0]], dim=1))
        return (q + self.offset) / self.reward_scale


def inherited_critics(policy: Residual, tensors: Mapping[str, Tensor]) -> InheritedCritics | None:
    """If the init has critics that take the policy's own features, and continuous actions."""
    kind = next(iter(tensors), "").partition("/")[0]
    kept, encoder = _under(tensors, f"{kind}/"), policy.encoder.state_dict()
    theirs = _under(kept, "critic.encoder.")
    if "critic.q.weight0" not in kept or policy.actor.counts or theirs.keys() != encoder.keys():
        return None
    same = all(torch.equal(theirs[name], encoder[name].cpu()) for name in encoder)
    return InheritedCritics(kind, kept) if same else None


def _under(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
