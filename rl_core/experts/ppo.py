"""PPO (Schulman et al., 2017), with generalised advantage estimation (Schulman et al., 2016).

Unlike the paper: the critic predicts returns in units of their running size; advantages are
standardised over the round; and time limits bootstrap.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..base.state import Stateful
from ..data.learner import Batch, Metrics, Task
from ..data.replay import Transitions
from ..nets.moments import Moments
from ..nets.optimizer import Optimizer
from .clipped import Rollout, make_actor_critic, surrogate_loss
from .ppo_config import PPOConfig


class PPO(Stateful):
    saved = ("policy", "optimizer", "rollout", "generator", "seen", "returns")

    def __init__(self, config: PPOConfig, task: Task) -> None:
        self.config, self.device = config, task.device
        self.policy = make_actor_critic(config, task)
        self.policy.initialize(hidden_gain=math.sqrt(2), actor_gain=0.01)
        self.policy.to(task.device)
        self.optimizer = Optimizer(
            self.policy.parameters(),
            config.lr,
            eps=1e-5,
            max_grad_norm=config.max_grad_norm,
            taped=True,
        )
        self.rollout = Rollout(config)
        self.generator = np.random.default_rng(task.seed)
        self.seen, self.returns = Moments(), Moments()
        self.explore = self.policy.explorer(self.generator)

    def learn(self, transitions: Transitions) -> Metrics:
        config, metrics = self.config, {}
        self.rollout.add(**transitions._asdict())
        if not self.rollout.complete:
            return metrics
        samples = self.rollout.samples(self.policy)
        if config.normalize:
            self.policy.encoder.fit(self.seen.add(samples["observations"]))

        # The critic predicts returns in units of their size, so one rate suits any env's rewards.
        returns = samples["values"] + samples["advantages"]
        self.returns.add(returns)
        scale = max(math.hypot(self.returns.mean, self.returns.std), 1e-6)
        self.policy.value_scale.fill_(scale)
        samples["values"] = returns / scale
        if config.normalize_advantages:
            advantage = samples["advantages"]
            samples["advantages"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)

        self.optimizer.lr = self.rollout.lr
        for _ in range(config.epochs):
            order = self.generator.permutation(len(returns))
            pieces = [
                torch.from_numpy(column[order]).to(self.device).split(config.batch_size)
                for column in samples.values()
            ]
            for batch in zip(*pieces, strict=True):
                metrics = self.update(dict(zip(samples, batch, strict=True)))
        return metrics

    def update(self, batch: Batch) -> Metrics:
        return self.optimizer.minimize(self.losses, batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        outputs, values = self.policy.actor_and_value(batch["observations"])
        log_p, entropy = self.policy.evaluate_actions(outputs, batch["actions"])
        actor_loss = surrogate_loss(log_p, batch["log_p"], batch["advantages"], config.clip)
        critic_loss = F.mse_loss(values, batch["values"])
        loss = actor_loss + config.value_weight * critic_loss
        loss = loss - config.entropy_weight * entropy if config.entropy_weight else loss
        return {
            "loss": loss,
            "actor_loss": actor_loss,
            "critic_loss": critic_loss,
            "entropy": entropy,
        }
