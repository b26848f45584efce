"""DQN (Mnih et al., 2015), with double (van Hasselt et al., 2016), dueling (Wang et al., 2016) and
n-step targets.

Unlike the paper, by default: the gaps between actions' values are widened by advantage learning
(Bellemare et al., 2016); the loss is squared error; Adam's rate anneals; ε decays exponentially;
and the warm-up holds each random action for a while.
"""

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
from ..nets.networks import MLP, polyak_update, target_copy
from ..nets.optimizer import Optimizer
from ..nets.tape import on_arrays
from .dqn_config import DQNConfig
from .replay_learner import ReplayLearner


class QPolicy(NetworkPolicy):
    value_scale: Tensor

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
        self.scaled = bool(self.settings.get("scale_values"))
        self.register_buffer("value_scale", torch.tensor(1.0), persistent=self.scaled)

    def forward(self, rows: Tensor) -> Tensor:  # [B, A] action values
        features = self.trunk(self.encoder(rows))
        q = self.advantage(features)
        if self.value is not None:
            q = q + (self.value(features) - q.mean(1, keepdim=True))
        return q * self.value_scale if self.scaled else q

    @torch.no_grad()
    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        """Columns for distillation. Centred, as the gaps between actions are small beside Q."""
        rows = self.to_rows(observations)
        outputs = self(rows)
        q, values = outputs.cpu().numpy(), self.apply_mask(outputs, rows).amax(1)
        return {"logits": q - q.mean(1, keepdims=True), "values": values.cpu().numpy()}


def q_target(
    rewards: Tensor,  # [B]
    discounts: Tensor,  # [B]; 0 where the episode terminated, but not at a time limit
    next_q: Tensor,  # [B, A] by the target network
    selector_q: Tensor,  # [B, A] by the network that picks the next action
) -> Tensor:  # [B]
    best = selector_q.argmax(1, keepdim=True)
    return torch.addcmul(rewards, discounts, next_q.gather(1, best).squeeze(1))


def action_gap(q: Tensor, actions: Tensor) -> Tensor:  # [B, A], [B] -> [B]
    """How far each action's value is below the best one's.

    Taking a share of it off the target leaves the best action and its value as they are, and
    widens gaps that are otherwise smaller than the network's error.
    """
    return q.amax(1) - q.gather(1, actions[:, None]).squeeze(1)


class DQN(ReplayLearner[DQNConfig]):
    saved = (*ReplayLearner.saved, "policy", "target", "optimizer")

    def __init__(self, config: DQNConfig, task: Task) -> None:
        self.policy = QPolicy(
            task.observation_space,
            task.action_space,
            config.hidden,
            config.head_hidden,
            config.dueling,
            channels=config.channels,
            **config.model_dump(include={"scale_values"}, exclude_defaults=True),
        ).to(task.device)
        self.target = target_copy(self.policy)
        self.optimizer = Optimizer(
            self.policy.parameters(),
            config.lr,
            max_grad_norm=config.max_grad_norm,
            weight_decay=config.weight_decay,
            decayed=self.policy.parameters(),
            taped=True,
        )
        self.action_values = on_arrays(
            lambda rows: self.policy.apply_mask(self.policy(rows), rows), task.device
        )
        super().__init__(config, task, [self.policy, self.target])

    @property
    def epsilon(self) -> float:
        config = self.config
        decay = math.exp(-self.replay.added / config.epsilon_decay_steps)
        return config.epsilon_end + (config.epsilon_start - config.epsilon_end) * decay

    def explore(self, observations: np.ndarray) -> np.ndarray:
        if mask := self.policy.mask_part:
            allowed = observations[:, mask.columns]
            random = ((1 + self.generator.random(allowed.shape)) * allowed).argmax(1)
        else:
            random = self.generator.integers(self.policy.action_size, size=len(observations))
        if self.updates == 0:
            # A held action may become forbidden.
            return random if mask else self.hold(random, self.config.hold_steps)
        q = self.action_values(observations)
        if temperature := self.config.temperature:  # the highest is then a draw from the softmax
            q = q + self.generator.gumbel(scale=temperature, size=q.shape)
        return np.where(self.generator.random(len(random)) < self.epsilon, random, q.argmax(1))

    def learn(self, transitions: Transitions) -> Metrics:
        metrics = super().learn(transitions)
        return {**metrics, "epsilon": self.epsilon} if metrics else {}

    def update(self, batch: ReplayBatch) -> Metrics:
        self.optimizer.lr = self.lr
        metrics = self.optimizer.minimize(self.losses, batch)
        if self.updates % self.config.target_every == 0:
            polyak_update(self.target, self.policy, self.config.tau)
        return metrics

    def losses(self, batch: ReplayBatch) -> dict[str, Tensor]:
        config, masked = self.config, self.policy.apply_mask
        with torch.no_grad():
            next_q = self.target(batch.next_observations)
            selector_q = self.policy(batch.next_observations) if config.double else next_q
            selector_q = masked(selector_q, batch.next_observations)
            target = q_target(batch.rewards, batch.discounts, next_q, selector_q)
            if config.value_range:
                target.clamp_(*config.value_range)
            if config.gap:
                target_q = masked(self.target(batch.observations), batch.observations)
                target -= config.gap * action_gap(target_q, batch.actions)
        q = self.policy(batch.observations).gather(1, batch.actions[:, None]).squeeze(1)
        if config.scale_values:  # so that clipping and Huber's kink are in the network's units
            q, target = q / self.policy.value_scale, target / self.policy.value_scale
        return {"loss": (F.smooth_l1_loss if config.loss == "huber" else F.mse_loss)(q, target)}
