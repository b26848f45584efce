"""Deep Q-learning, with double, dueling and n-step targets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor
from torch.nn import functional as F

from ..base.spaces import Tree
from ..data.learner import Metrics, Task
from ..data.replay import ReplayBatch, Transitions
from ..nets.network_policy import NetworkPolicy
from ..nets.networks import MLP
from ..nets.optimizer import Optimizer, target_copy
from ..nets.tape import on_arrays
from .dqn_config import DQNConfig
from .replay_learner import ReplayLearner


class QPolicy(NetworkPolicy):
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden: Sequence[int],
        head_hidden: Sequence[int],
        dueling: bool,
        **encoding: Any,
    ) -> None:
        shape = {"hidden": hidden, "head_hidden": head_hidden, "dueling": dueling}
        super().__init__(observation_space, action_space, **shape, **encoding)
        self.trunk = MLP(self.encoder.size, hidden, None)
        self.advantage = MLP(self.trunk.size, head_hidden, self.action_size)
        self.value = MLP(self.trunk.size, head_hidden, 1) if dueling else None

    def forward(self, rows: Tensor) -> Tensor:  # [B, A] action values
        features = self.trunk(self.encoder(rows))
        advantage = self.advantage(features)
        if self.value is None:
            return advantage
        return advantage + (self.value(features) - advantage.mean(1, keepdim=True))

    @torch.no_grad()
    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        """Columns for distillation. Centred, as the gaps between actions are small beside Q."""
        q = self(self.to_rows(observations)).cpu().numpy()
        return {"logits": q - q.mean(1, keepdims=True), "values": q.max(1)}


def q_target(
    rewards: Tensor,  # [B]
    discounts: Tensor,  # [B]; 0 where the episode terminated, but not at a time limit
    next_q: Tensor,  # [B, A] by the target network
    chooser_q: Tensor,  # [B, A] by the network that picks the next action
) -> Tensor:  # [B]
    best = chooser_q.argmax(1, keepdim=True)
    return torch.addcmul(rewards, discounts, next_q.gather(1, best).squeeze(1))


def shortfall(q: Tensor, actions: Tensor) -> Tensor:  # [B, A], [B] -> [B]
    """How far each action's value is below the best one's.

    Taking a share of it off the target leaves the best action and its value as they are, and
    widens gaps that are otherwise smaller than the network's error.
    """
    return q.amax(1) - q.gather(1, actions[:, None]).squeeze(1)


class DQN(ReplayLearner):
    saved = (*ReplayLearner.saved, "policy", "target", "optimizer")

    def __init__(self, config: DQNConfig, task: Task) -> None:
        self.config = config
        self.policy = QPolicy(
            task.observation_space,
            task.action_space,
            config.hidden,
            config.head_hidden,
            config.dueling,
            channels=config.channels,
        ).to(task.device)
        self.target, self.target_weights = target_copy(self.policy)
        self.optimizer = Optimizer(
            self.policy.parameters(),
            config.lr,
            max_grad_norm=config.max_grad_norm,
            weight_decay=config.weight_decay,
            decayed=self.policy.parameters(),
        )
        self.action_values = on_arrays(self.policy, task.device)
        super().__init__(config, task, [self.policy.encoder, self.target.encoder])

    @property
    def epsilon(self) -> float:
        config = self.config
        decay = math.exp(-self.replay.added / config.epsilon_decay_steps)
        return config.epsilon_end + (config.epsilon_start - config.epsilon_end) * decay

    def explore(self, observations: np.ndarray) -> np.ndarray:
        random = self.generator.integers(self.policy.action_size, size=len(observations))
        if self.updates == 0:
            return self.hold(random)
        greedy = self.action_values(observations).argmax(1)
        return np.where(self.generator.random(len(random)) < self.epsilon, random, greedy)

    def learn(self, transitions: Transitions) -> Metrics:
        metrics = super().learn(transitions)
        return {**metrics, "epsilon": self.epsilon} if metrics else {}

    def update(self, batch: ReplayBatch) -> dict[str, Tensor]:
        self.optimizer.lr = self.lr
        metrics = self.optimizer.minimize(self.losses, batch)
        if self.updates % self.config.target_every == 0:
            self.target_weights.lerp_(self.optimizer.flat, self.config.tau)
        return metrics

    def losses(self, batch: ReplayBatch) -> dict[str, Tensor]:
        config = self.config
        with torch.no_grad():
            next_q = self.target(batch.next_observations)
            chooser_q = self.policy(batch.next_observations) if config.double else next_q
            target = q_target(batch.rewards, batch.discounts, next_q, chooser_q)
            if config.value_range:
                target.clamp_(*config.value_range)
            if config.gap:
                target -= config.gap * shortfall(self.target(batch.observations), batch.actions)
        q = self.policy(batch.observations).gather(1, batch.actions[:, None]).squeeze(1)
        return {"loss": (F.smooth_l1_loss if config.loss == "huber" else F.mse_loss)(q, target)}
