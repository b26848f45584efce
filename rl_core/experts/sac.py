"""Soft actor-critic (Haarnoja et al., 2018), with twin critics and a learned temperature.

Unlike the paper, by default: the networks are narrower and update less than once a step; Adam's
rate is higher; observations are normalised; and actions without bounds are not squashed. By the
kind of env, random actions are held for a while, in the warm-up or after it; targets sum three
rewards; values are scaled; and the critics have LayerNorm: see sac_config.py.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.learner import Metrics, Task
from ..data.replay import ReplayBatch
from ..nets.encoders import Encoder
from ..nets.network_policy import NetworkPolicy
from ..nets.networks import MLP, TwinMLP, target_copy
from ..nets.optimizer import Optimizer, flatten
from ..nets.tape import on_arrays
from .replay_learner import ReplayLearner
from .sac_config import SACConfig


class SquashedGaussian(NetworkPolicy):
    """A Gaussian passed through tanh, in the dimensions that have bounds."""

    bounded: Tensor

    def __init__(
        self, observation_space: Space, action_space: Space, hidden: Sequence[int]
    ) -> None:
        super().__init__(observation_space, action_space, hidden=hidden)
        self.network = MLP(self.encoder.size, hidden, 2 * self.action_size)
        for parameter in self.network.linears[-1].parameters():
            nn.init.uniform_(parameter, -0.003, 0.003)
        self.squash = bool(self.action_codec.bounded.all())
        self.register_buffer(
            "bounded", torch.from_numpy(self.action_codec.bounded), persistent=False
        )

    def forward(self, rows: Tensor) -> Tensor:
        return self._squash(self.network(self.encoder(rows))[:, : self.action_size])

    def perturbed(self, rows: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = self._gaussian(rows)
        return self._squash(torch.addcmul(mean, log_std.exp(), noise))

    def draw(self, rows: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [B, A] and their log densities [B]."""
        mean, log_std = self._gaussian(rows)
        raw = torch.addcmul(mean, log_std.exp(), noise)
        log_cosh = raw + F.softplus(-2 * raw) - math.log(2)  # tanh's slope is 1 / cosh²
        log_cosh = log_cosh if self.squash else log_cosh * self.bounded
        log_normal = -0.5 * (noise * noise + math.log(2 * math.pi))
        return self._squash(raw), (log_normal - log_std + 2 * log_cosh).sum(1)

    def _gaussian(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.network(self.encoder(rows)).chunk(2, dim=1)
        return mean, log_std.clamp(-20, 2)

    def _squash(self, raw: Tensor) -> Tensor:
        return raw.tanh() if self.squash else torch.where(self.bounded, raw.tanh(), raw)


class TwinCritic(nn.Module):
    """Its values are in units of `value_scale`, or Adam's ε would swamp small gradients."""

    value_scale: Tensor

    def __init__(self, observation_space: Space, action_size: int, config: SACConfig) -> None:
        super().__init__()
        self.encoder = Encoder(observation_space)
        self.networks = TwinMLP(self.encoder.size + action_size, config.hidden, config.layer_norm)
        self.register_buffer("value_scale", torch.tensor(1.0), persistent=config.scale_values)

    def forward(self, rows: Tensor, actions: Tensor) -> Tensor:  # [2, B]
        return self.networks(torch.cat([self.encoder(rows), actions], dim=1))


def soft_target(
    rewards: Tensor,  # [B]
    discounts: Tensor,  # [B]; 0 where the episode terminated, but not at a time limit
    next_q: Tensor,  # [2, B]
    next_log_density: Tensor,  # [B]
    alpha: Tensor,
) -> Tensor:  # [B]
    return torch.addcmul(rewards, discounts, next_q.amin(0) - alpha * next_log_density)


class SAC(ReplayLearner[SACConfig]):
    saved = (
        *ReplayLearner.saved,
        *("policy", "critic", "target", "log_alpha"),
        *("actor_optimizer", "critic_optimizer", "alpha_optimizer"),
    )

    def __init__(self, config: SACConfig, task: Task) -> None:
        space, device = task.observation_space, task.device
        self.policy = SquashedGaussian(space, task.action_space, config.hidden).to(device)
        self.critic = TwinCritic(space, self.policy.action_size, config).to(device)
        self.target = target_copy(self.critic)
        self.target_weights = flatten(list(self.target.parameters()))  # one call moves them all
        self.log_alpha = torch.tensor(math.log(config.alpha), device=device, requires_grad=True)
        self.target_entropy = (
            -self.policy.action_size if config.target_entropy is None else config.target_entropy
        )
        self.actor_optimizer = Optimizer(self.policy.parameters(), config.lr, taped=True)
        self.critic_optimizer = Optimizer(self.critic.parameters(), config.lr, taped=True)
        self.alpha_optimizer = Optimizer([self.log_alpha], config.alpha_lr)
        self.perturbed = on_arrays(self.policy.perturbed, device)
        super().__init__(config, task, [self.policy, self.critic, self.target])

    def fit_value_scale(self) -> float:
        """A temperature that dwarfs small values would take thousands of updates to fall."""
        scale = super().fit_value_scale()
        self.alpha_optimizer.flat += math.log(min(scale, 1))
        return scale

    def explore(self, observations: np.ndarray) -> np.ndarray:
        shape = (len(observations), self.policy.action_size)
        config, generator = self.config, self.generator
        if self.updates == 0:
            return self.hold(generator.uniform(-1, 1, shape).astype(np.float32), config.hold_steps)
        actions = self.perturbed(observations, generator.standard_normal(shape, np.float32))
        if not config.epsilon:
            return actions
        holding = (self.held_for > 0) | (generator.random(len(actions)) < config.epsilon)
        random = generator.uniform(-1, 1, shape).astype(np.float32)
        held = self.hold(random, config.epsilon_hold_steps, holding)
        return np.where(holding[:, None], held, actions)

    def update(self, batch: ReplayBatch) -> Metrics:
        self.actor_optimizer.lr = self.critic_optimizer.lr = self.lr
        critic = self.critic_optimizer.minimize(self.critic_losses, batch)
        actor = self.actor_optimizer.minimize(self.actor_losses, batch)
        # The gradient of log(alpha) · (entropy − its target).
        self.alpha_optimizer.descend(actor["entropy"] - self.target_entropy)
        self.target_weights.lerp_(self.critic_optimizer.flat, self.config.tau)
        return {"critic_loss": critic["loss"], "actor_loss": actor.pop("loss"), **actor}

    def critic_losses(self, batch: ReplayBatch) -> dict[str, Tensor]:
        with torch.no_grad():
            scale, noise = self.critic.value_scale, torch.randn_like(batch.actions)
            rewards, alpha = batch.rewards / scale, self.log_alpha.exp() / scale
            actions, log_density = self.policy.draw(batch.next_observations, noise)
            next_q = self.target(batch.next_observations, actions)
            target = soft_target(rewards, batch.discounts, next_q, log_density, alpha)
        q = self.critic(batch.observations, batch.actions)
        return {"loss": F.mse_loss(q, target.expand_as(q))}

    def actor_losses(self, batch: ReplayBatch) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        actions, log_density = self.policy.draw(batch.observations, torch.randn_like(batch.actions))
        entropy, q = -log_density.mean(), self.critic(batch.observations, actions).amin(0)
        loss = -(q.mean() + alpha / self.critic.value_scale * entropy)
        return {"loss": loss, "entropy": entropy, "alpha": alpha}
