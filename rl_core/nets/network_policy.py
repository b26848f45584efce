"""A policy that is a torch network, and can be stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from ..base.actions import into_box
from ..base.packing import Packer
from ..base.policy import Envs, EpisodeGenerators
from ..base.spaces import Tree, action_size, bounds, unit_scale
from .encoders import make_encoder


class NetworkPolicy(nn.Module):
    """Subclasses give `forward`: packed observations to logits, or to actions scaled to ±1.

    A stored policy is rebuilt as `cls(observation_space, action_space, **settings)` before its
    weights are loaded, so pass those settings on to this constructor, as JSON values.
    """

    action_centre: Tensor
    action_scale: Tensor

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.settings = settings
        self.sample = False
        self.discrete = isinstance(action_space, Discrete)
        self.action_size = action_size(action_space)
        self.encoder = make_encoder(observation_space, settings)
        self.packer = Packer(observation_space)
        self._generators = EpisodeGenerators(stream=1)
        centre, scale, self.bounded_actions = (
            unit_scale(*(bound.ravel() for bound in bounds(action_space)))
            if isinstance(action_space, Box)
            else (np.array([bounds(action_space)[0]]), np.ones(1), np.ones(1, bool))  # type: ignore[arg-type]
        )
        self.register_buffer("action_centre", torch.tensor(centre, dtype=torch.float32))
        self.register_buffer("action_scale", torch.tensor(scale, dtype=torch.float32))

    def forward(self, rows: Tensor) -> Tensor:  # [B, row size] -> [B, action_size]
        raise NotImplementedError

    def perturbed(self, rows: Tensor, noise: Tensor) -> Tensor:
        """A draw of continuous actions, given standard normal noise. By default there is none."""
        return self(rows)

    # Between the env's actions and the network's.

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """From indices [B], or from scaled actions [B, action_size]."""
        space = self.action_space
        if isinstance(space, Discrete):
            return (actions + space.start).astype(space.dtype)
        assert isinstance(space, Box)
        scaled = actions * self.action_scale.cpu().numpy() + self.action_centre.cpu().numpy()
        return into_box(space, scaled.reshape(len(actions), *space.shape))

    def from_env(self, actions: Tensor) -> Tensor:
        """The reverse, for actions [...] or [..., action_size]."""
        if isinstance(self.action_space, Discrete):
            return actions.long() - int(self.action_space.start)
        return (actions - self.action_centre) / self.action_scale

    def to_rows(self, observations: Tree) -> Tensor:
        return torch.tensor(self.packer.pack(observations), device=self.action_scale.device)

    # The Policy protocol.

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self._generators.reset(envs, seeds)

    @torch.no_grad()
    def act(self, observations: Tree, envs: Envs = None) -> np.ndarray:
        rows = self.to_rows(observations)
        if self.sample and not self.discrete:
            generators = self._generators.of(envs, len(rows))
            noise = np.stack([g.standard_normal(self.action_size, np.float32) for g in generators])
            return self.choose(self.perturbed(rows, torch.from_numpy(noise).to(rows.device)), envs)
        return self.choose(self(rows), envs)

    def observe(self, actions: np.ndarray, rewards: np.ndarray, envs: Envs = None) -> None:
        pass

    def choose(self, outputs: Tensor, envs: Envs) -> np.ndarray:
        """The env's actions for the network's outputs."""
        values = outputs.float().cpu().numpy()
        if self.discrete and self.sample:  # the largest of logits plus Gumbel noise is a draw
            generators = self._generators.of(envs, len(values))
            values = values + np.stack([g.gumbel(size=self.action_size) for g in generators])
        return self.to_env(values.argmax(1) if self.discrete else values)
