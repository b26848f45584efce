"""A policy as one function of tensors, from raw observations to the env's actions."""

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from .nets.network_policy import NetworkPolicy
from .students.dt import DecisionTransformer


class Standalone(nn.Module):
    """Takes a batch [B, ...] for each part of the observation, in the packer's order."""

    def __init__(self, policy: NetworkPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, parts: list[Tensor]) -> Tensor:
        policy, rows = self.policy, self.pack(parts)
        if policy.sample and not policy.discrete:
            noise = torch.randn_like(rows[:, :1].expand(-1, policy.action_size))
            return self.choose(policy.perturbed(rows, noise))
        return self.choose(policy(rows))

    def pack(self, parts: list[Tensor]) -> Tensor:
        widths = [part.columns.stop - part.columns.start for part in self.policy.packer.parts]
        return torch.cat([p.float().reshape(-1, w) for p, w in zip(parts, widths, strict=True)], 1)

    def choose(self, outputs: Tensor) -> Tensor:
        """As `NetworkPolicy.choose`."""
        policy, space = self.policy, self.policy.action_space
        dtype = getattr(torch, np.dtype(space.dtype).name)
        if not isinstance(space, Box):
            if policy.sample:  # Gumbel noise
                outputs = outputs - (-torch.rand_like(outputs).clamp(1e-20, 1 - 1e-7).log()).log()
            return (outputs.argmax(1) + int(space.start)).to(dtype)  # type: ignore[attr-defined]
        actions = (outputs * policy.action_scale + policy.action_centre).reshape(-1, *space.shape)
        actions = actions.to(dtype) if dtype.is_floating_point else actions.round()
        low, high = (torch.tensor(end, dtype=actions.dtype) for end in (space.low, space.high))
        return actions.maximum(low).minimum(high).to(dtype)


class StandaloneDT(Standalone):
    """Takes one episode so far, and gives a batch of one action, as `act_after` does.

    Only the last `context` observations are read, so earlier ones may be left out.
    """

    policy: DecisionTransformer

    def forward(  # type: ignore[override]
        self,
        parts: list[Tensor],  # each [T + 1, ...]
        played: Tensor,  # [T, ...]
        rewards: Tensor,  # [T]
    ) -> Tensor:
        policy = self.policy
        earned = torch.cat([rewards.new_zeros(1), rewards]).double().cumsum(0)  # [T + 1]
        now = torch.ones_like(earned, dtype=torch.long).sum(0, keepdim=True) - 1  # [1], holding T
        start = (now + 1 - policy.context).clamp(min=0)
        # A whole window, so that no shape depends on T. Its padding comes last and is not seen.
        steps = (start + torch.arange(policy.context)).minimum(now)
        from_end = steps - now - 1
        rows = self.pack([part.index_select(0, from_end + part.shape[0]) for part in parts])
        unknown = policy.action_centre.long() if policy.discrete else policy.action_centre[None]
        played = played.to(unknown.dtype)
        if played.dim() > unknown.dim():
            played = played.flatten(1)
        elif played.dim() < unknown.dim():
            played = played[:, None]
        tokens = [
            policy.return_tokens((policy.target_return - earned[steps]).float()),
            policy.observation_tokens(rows),
            policy.action_tokens(torch.cat([played, unknown])[steps]),
        ]
        outputs = policy.predict(torch.stack(tokens, dim=1)[None], start, (now - start)[None])
        return self.choose(outputs[:, 0])
