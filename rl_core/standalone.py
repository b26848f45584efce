"""A policy as one function of tensors, from raw observations to the env's actions."""

import numpy as np
import torch
from torch import Tensor, nn

from .base.packing import PackedPart
from .base.shrinking import shrink
from .base.spaces import bounds
from .nets.memory import has_memory
from .nets.network_policy import NetworkPolicy


class Standalone(nn.Module):
    """Takes each part of the observation, in the packer's order, and gives each part of the action.

    The codes of each instruction count as further parts of the observation.
    These are batches. A policy with memory takes one episode so far, as its `recall` does: after
    the observations come each part of the actions, the rewards and the noise, where it reads them.
    """

    def __init__(self, policy: NetworkPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        policy, codec = self.policy, self.policy.action_codec
        sizes = [part.size for part in (*policy.packer.parts, *policy.language.inputs.values())]
        observations, rest, episode = inputs[: len(sizes)], inputs[len(sizes) :], {}
        for index, part in enumerate(policy.packer.parts):
            observations[index] = shrink(observations[index], part.shape)
        if has_memory(policy):
            if policy.noise_shape:
                episode["noise"] = rest.pop()
            if policy.reads_actions_and_rewards:
                episode |= {"actions": codec.join(rest[:-1]), "rewards": rest[-1]}
            outputs = policy.recall(observations, **episode)
            outputs = codec.perturb(outputs, self._noise(outputs)) if policy.sample else outputs
        else:
            parts = zip(observations, sizes, strict=True)
            rows = torch.cat([x.float().reshape(-1, size) for x, size in parts], dim=1)
            outputs = policy.perturbed(rows, self._noise(rows)) if policy.sample else policy(rows)
            outputs = policy.apply_mask(outputs, rows)
        best = codec.best(outputs).reshape(-1, len(codec.scale))
        flat = best * policy.action_scale + policy.action_centre
        return [_into(part, flat) for part in codec.parts]

    def _noise(self, batch: Tensor) -> Tensor:
        """As the codec's, but drawn inside the graph."""
        codec = self.policy.action_codec
        like = batch[:, :1].expand(-1, codec.size)
        gumbel = -(-torch.rand_like(like).clamp(1e-20, 1 - 1e-7).log()).log()
        noise = torch.where(torch.arange(codec.size) < codec.logits, gumbel, torch.randn_like(like))
        return self.policy.sampling_temperature * noise


def _into(part: PackedPart, flat: Tensor) -> Tensor:
    dtype = getattr(torch, np.dtype(part.space.dtype).name)
    values = flat[:, part.columns].reshape(-1, *part.shape)
    values = values.to(dtype) if dtype.is_floating_point else values.round()
    low, high = (torch.tensor(end, dtype=values.dtype) for end in bounds(part.space))
    return values.maximum(low).minimum(high).to(dtype)
