"""A frozen policy, and a small network that adds to its actions (Silver et al., 2018)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..base.actions import option_counts
from ..base.spaces import bounds
from ..experts.dqn import QPolicy
from ..experts.sac import SquashedGaussian
from ..nets.actor_critic import ActorCritic
from ..nets.chunks import ChunkPolicy
from ..nets.codec import FORBIDDEN
from ..nets.encoders import Standardiser
from ..nets.imported_mlp import ImportedMLP
from ..nets.mlp_policy import MLPPolicy
from ..nets.network_policy import NetworkPolicy
from ..nets.networks import MLP
from ..students.bc import ChunkedMLP
from ..students.flow_matching import FlowPolicy

BASES: dict[str, Any] = {  # by their kinds
    "mlp": MLPPolicy,
    "q": QPolicy,
    "actor-critic": ActorCritic,
    "squashed-gaussian": SquashedGaussian,
    "imported-mlp": ImportedMLP,
    "chunked-mlp": ChunkedMLP,
    "flow-matching": FlowPolicy,
}
LARGEST_GAP = 5.0  # between the best logit and all the others together
STEPS_AT_ONCE = 256  # that are encoded, as images take memory


class ResidualActor(Standardiser):
    """From the base's features and the outputs that it proposes, to one residual for the chunk."""

    unit: Tensor  # [size] the spread of the proposals, in which residuals are measured
    low: Tensor  # [size] the outputs' bounds
    high: Tensor

    def __init__(
        self, policy: NetworkPolicy, features: int, steps: int, hidden: Sequence[int]
    ) -> None:
        super().__init__()
        self.steps, self.size = steps, policy.action_size
        self.counts = option_counts(policy.action_space)
        self.input_size = features + steps * self.size
        self.network = MLP(self.input_size, hidden, self.size)
        for parameter in self.network.linears[-1].parameters():
            nn.init.zeros_(parameter)  # so that it starts by changing nothing
        self.register_scales(self.input_size)
        for name, value in (("unit", 1.0), ("low", -math.inf), ("high", math.inf)):
            self.register_buffer(name, torch.full((self.size,), value))

    def forward(self, features: Tensor, proposals: Tensor) -> Tensor:  # [B, horizon, size]
        return self.add(proposals, self.network(self.inputs(features, proposals)))

    def inputs(self, features: Tensor, proposals: Tensor) -> Tensor:  # [B, input_size]
        executed = self.bounded(proposals[:, : self.steps]).flatten(1)
        return self.standardise(torch.cat([features, executed], dim=1))

    def add(self, proposals: Tensor, residuals: Tensor) -> Tensor:  # residuals are [B, size]
        outputs = self.bounded(proposals) + self.unit * residuals[:, None]
        outputs = outputs.clamp(self.low, self.high)
        return outputs.where(proposals > FORBIDDEN / 2, proposals) if self.counts else outputs

    def fit_unit(self, proposals: Tensor, least: float) -> None:  # [N, steps, size]
        """An output that hardly varies gets half of the others' spread, so that it is explored."""
        proposals, logits = self.bounded(proposals).flatten(0, 1), sum(self.counts)
        self.unit[:logits] = proposals[:, :logits].square().mean().sqrt()
        spread = proposals[:, logits:] - proposals[:, logits:].mean(0)
        self.unit[logits:] = spread.square().mean(0).maximum(spread.square().mean() / 4).sqrt()
        self.unit.clamp_(min=least)

    def fit_inputs(self, features: Tensor, proposals: Tensor) -> None:
        """The base's own scales are those of its demos, which the env's episodes go beyond."""
        inputs = torch.cat([features, self.bounded(proposals).flatten(1)], dim=1).cpu().numpy()
        deviations = inputs.std(0)
        self.set_scales(inputs.mean(0), deviations.clip(min=0.1 * deviations.mean() + 1e-6))

    def bounded(self, proposals: Tensor) -> Tensor:
        """No residual could outweigh a value far past its bounds, or a very sure logit."""
        if self.counts:
            *groups, values = proposals.split([*self.counts, self.size - sum(self.counts)], dim=-1)
            gaps = [
                (logits - logits.amax(-1, keepdim=True)).clamp(min=-LARGEST_GAP - math.log(count))
                for logits, count in zip(groups, self.counts, strict=True)
            ]
            proposals = torch.cat([*gaps, values], dim=-1)
        return proposals.clamp(self.low, self.high)


class ResidualPolicy(NetworkPolicy):
    """For a base that maps one observation to one action. Its settings are the base's, with that
    one's kind as `base`, and the residual's as `actor`."""

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.actor = ResidualActor(self, self.encoder.size, **settings["actor"])

    def build_encoder(self) -> Any:
        self.base = _build_base(self)
        return self.base.encoder

    def forward(self, rows: Tensor) -> Tensor:
        return self.actor(*self._propose(rows))[:, 0]

    def proposals(self, rows: Tensor) -> tuple[Tensor, Tensor]:  # [T, features], [T, 1, size]
        """The actor's inputs at each step of one episode."""
        features, proposals = zip(*map(self._propose, rows.split(STEPS_AT_ONCE)), strict=True)
        return torch.cat(features), torch.cat(proposals)

    def _propose(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(rows), self.apply_mask(self.base(rows), rows)[:, None]


class ResidualChunkPolicy(ChunkPolicy):
    """Likewise for a base with history, chunks or noise. The actor sees offsets from the anchor."""

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.recurrence, self.noise_shape = self.base.recurrence, self.base.noise_shape
        self.actor = ResidualActor(self, self.feature_size, **settings["actor"])

    def build_encoder(self) -> Any:
        self.base = _build_base(self)
        return self.base.encoder

    def plan(self, features: Tensor, vectors: Tensor, noise: Tensor | None = None) -> Tensor:
        anchors = self._anchors(vectors)
        return self.actor(features, self.base.plan(features, vectors, noise) - anchors) + anchors

    def proposals(self, rows: Tensor) -> tuple[Tensor, Tensor]:  # [T, features], [T, steps, size]
        steps = torch.arange(len(rows), device=rows.device)
        back = torch.arange(1 - self.settings["history"], 1, device=rows.device)
        windows = (steps[:, None] + back).clamp(min=0).split(STEPS_AT_ONCE)
        features = torch.cat([self.encoder(*self._split(rows[each])) for each in windows])
        features = self.recurrence(features, steps) if self.recurrence else features
        vectors = self.rows.split(rows[:, None])[0]
        noise = self.noise_shape and features.new_empty(len(rows), *self.noise_shape).normal_()
        proposals = self.base.plan(features, vectors, noise) - self._anchors(vectors)
        return features, proposals[:, : self.actor.steps]


Residual = ResidualPolicy | ResidualChunkPolicy


def with_residual(start: Any, kind: str, hidden: Sequence[int]) -> Residual:
    """A new policy that acts as `start` does. One that has a residual goes on with it."""
    settings, spaces = start.settings, (start.observation_space, start.action_space)
    if isinstance(start, Residual):
        policy = type(start)(*spaces, **settings)
        policy.load_state_dict(start.state_dict())
    else:
        steps = start.execute if isinstance(start, ChunkPolicy) else 1
        added = {"base": kind, "actor": {"steps": steps, "hidden": list(hidden)}}
        if isinstance(start, ChunkPolicy):
            policy = ResidualChunkPolicy(*spaces, **settings | added)
        else:
            policy = ResidualPolicy(*spaces, **settings | added)
        policy.base.load_state_dict(start.state_dict())
        policy.action_centre.copy_(start.action_centre)
        policy.action_scale.copy_(start.action_scale)
        if not settings.get("relative_to"):  # offsets have no fixed bounds
            _set_bounds(policy)
    policy.schema, policy.code_folder = start.schema, start.code_folder
    policy.sample, policy.sampling_temperature = start.sample, start.sampling_temperature
    return policy.eval()


def _set_bounds(policy: Residual) -> None:
    codec = policy.action_codec
    ends = np.hstack([np.reshape(bounds(part.space), (2, -1)) for part in codec.parts])
    scaled = (torch.from_numpy(ends).float() - policy.action_centre) / policy.action_scale
    low, high = scaled[:, codec.continuous]
    policy.actor.low[codec.logits :], policy.actor.high[codec.logits :] = low, high


def _build_base(policy: NetworkPolicy) -> Any:
    settings = {k: v for k, v in policy.settings.items() if k not in ("base", "actor")}
    return BASES[policy.settings["base"]](policy.observation_space, policy.action_space, **settings)
