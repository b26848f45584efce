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
from ..data.replay import Ring, Transitions
from ..nets.actor_critic import ActorCritic
from ..nets.moments import Moments
from ..nets.optimizer import Optimizer
from .ppo_config import BasePPOConfig, PPOConfig


def advantages(
    rewards: np.ndarray,  # [T, N], as are the next four
    values: np.ndarray,
    next_values: np.ndarray,  # of the true next observation, so that time limits bootstrap
    terminated: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:  # [T, N]
    """Generalised advantage estimates."""
    estimates = rewards + gamma * next_values * ~terminated - values
    carried = gamma * gae_lambda * ~ended
    for t in reversed(range(len(rewards) - 1)):
        estimates[t] += carried[t] * estimates[t + 1]
    return estimates.astype(np.float32)


def surrogate_loss(log_p: Tensor, old_log_p: Tensor, advantage: Tensor, clip: float) -> Tensor:
    ratio = (log_p - old_log_p).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def make_actor_critic(config: BasePPOConfig, task: Task) -> ActorCritic:
    shared, own = (config.hidden, ()) if config.shared else ((), config.hidden)
    return ActorCritic(
        task.observation_space,
        task.action_space,
        shared,
        own + config.head_hidden,
        config.activation,
        channels=config.channels,
    )


class RolloutBuffer(Ring):
    """One round of steps."""

    def __init__(self, config: BasePPOConfig) -> None:
        super().__init__(math.ceil(config.steps_per_round / config.num_envs) * config.num_envs)
        self.config = config

    @property
    def complete(self) -> bool:
        return self.added % self.capacity == 0

    @property
    def lr(self) -> float:
        """The learning rate for the round just completed."""
        done = (self.added - self.capacity) / self.config.max_steps
        return self.config.lr * (1 - done) if self.config.anneal else self.config.lr

    @torch.no_grad()
    def samples(self, policy: ActorCritic) -> dict[str, np.ndarray]:
        """The round's samples. Values and advantages are in the units of the rewards."""
        columns, scale = self.columns, policy.value_scale
        # A next observation is the env's next row, but for an episode's or the round's last step.
        breaks = columns["ended"].copy()
        breaks[-self.config.num_envs :] = True
        rows, actions, last_rows = (
            torch.from_numpy(column).to(scale.device)
            for column in (
                columns["observations"],
                columns["actions"],
                columns["next_observations"][breaks],
            )
        )
        outputs, values = policy.actor_and_value(rows)
        values = (values * scale).cpu().numpy()
        next_values = np.roll(values, -self.config.num_envs)
        next_values[breaks] = (policy.actor_and_value(last_rows)[1] * scale).cpu().numpy()
        by_time = (columns["rewards"], values, next_values, columns["terminated"], columns["ended"])
        estimates = advantages(
            *(column.reshape(-1, self.config.num_envs) for column in by_time),
            gamma=self.config.gamma,
            gae_lambda=self.config.gae_lambda,
        )
        return {
            "observations": columns["observations"],
            "actions": columns["actions"],
            "log_p": policy.evaluate_actions(outputs, actions)[0].cpu().numpy(),
            "values": values,
            "advantages": estimates.ravel(),
        }


class PPO(Stateful):
    saved = ("policy", "optimizer", "rollout", "generator", "observations", "returns")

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
        self.rollout = RolloutBuffer(config)
        self.generator = np.random.default_rng(task.seed)
        self.observations, self.returns = Moments(), Moments()
        self.explore = self.policy.explorer(self.generator)

    def learn(self, transitions: Transitions) -> Metrics:
        config, metrics = self.config, {}
        self.rollout.add(**transitions._asdict())
        if not self.rollout.complete:
            return metrics
        samples = self.rollout.samples(self.policy)
        if config.normalize:
            self.policy.encoder.fit(self.observations.add(samples["observations"]))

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
