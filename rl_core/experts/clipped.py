"""What both kinds of PPO share: a round of steps, its advantages, and the clipped objective."""

import math

import numpy as np
import torch
from torch import Tensor

from ..data.learner import Task
from ..data.replay import Ring
from ..nets.actor_critic import ActorCritic
from .clipped_config import ClippedConfig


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


def make_actor_critic(config: ClippedConfig, task: Task) -> ActorCritic:
    shared, own = (config.hidden, ()) if config.shared else ((), config.hidden)
    return ActorCritic(
        task.observation_space,
        task.action_space,
        shared,
        own + config.head_hidden,
        config.activation,
        channels=config.channels,
    )


class Rollout(Ring):
    """One round of steps."""

    def __init__(self, config: ClippedConfig) -> None:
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
