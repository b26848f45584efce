"""PPO (Schulman et al., 2017) with a replay, as in DI-engine's off-policy PPO.

Unlike the paper: advantages are computed once, then replayed for several rounds with the old
policy's probabilities; the value loss is clipped; and the critic predicts normalised returns.
"""

import numpy as np
import torch
from torch import Tensor

from ..base.state import Stateful
from ..data.learner import Batch, Metrics, Task
from ..data.replay import Ring, Transitions
from ..nets.moments import Moments
from ..nets.optimizer import Optimizer
from .offpolicy_ppo_config import OffPolicyPPOConfig
from .ppo import RolloutBuffer, make_actor_critic, surrogate_loss


def clipped_value_loss(values: Tensor, old: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Half the larger squared error, of the values and of those clipped around the old ones."""
    clipped = old + (values - old).clamp(-clip, clip)
    return torch.maximum((values - targets).square(), (clipped - targets).square()).mean() / 2


class OffPolicyPPO(Stateful):
    saved = ("policy", "optimizer", "rollout", "replay", "generator", "observations", "returns")

    def __init__(self, config: OffPolicyPPOConfig, task: Task) -> None:
        self.config, self.device = config, task.device
        self.policy = make_actor_critic(config, task)
        self.policy.initialize(hidden_gain=1.0, actor_gain=1.0 if config.shared else 0.01)
        self.policy.to(task.device)
        self.optimizer = Optimizer(
            self.policy.parameters(), config.lr, max_grad_norm=config.max_grad_norm, taped=True
        )
        self.rollout = RolloutBuffer(config)
        self.replay = Ring(max(config.replay_size, self.rollout.capacity))
        self.generator = np.random.default_rng(task.seed)
        self.observations = Moments()
        self.returns = Moments()  # the critic predicts in units of their root mean square
        self.explore = self.policy.explorer(self.generator)

    def learn(self, transitions: Transitions) -> Metrics:
        config, metrics = self.config, {}
        self.rollout.add(**transitions._asdict())
        if not self.rollout.complete:
            return metrics
        samples = self.rollout.samples(self.policy)
        samples["values"] = samples["values"] / float(self.policy.value_scale)
        if config.normalize:
            self.policy.encoder.fit(self.observations.add(samples["observations"]))
        self.replay.add(**samples)
        self.optimizer.lr = self.rollout.lr
        for _ in range(config.updates_per_round if len(self.replay) >= config.batch_size else 0):
            rows = self.replay.draw(self.generator, config.batch_size)
            batch = {name: torch.from_numpy(self.replay.get(name, rows)) for name in samples}
            metrics = self.update({name: column.to(self.device) for name, column in batch.items()})
        return metrics

    def update(self, batch: Batch) -> Metrics:
        metrics = self.optimizer.minimize(self.losses, batch)
        self.returns.add(metrics.pop("returns").cpu().numpy())
        size = float(np.hypot(self.returns.mean, self.returns.std))
        self.policy.value_scale.fill_(max(size, 1e-4))
        return metrics

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        config, scale = self.config, self.policy.value_scale
        outputs, values = self.policy.actor_and_value(batch["observations"])
        log_p, entropy = self.policy.evaluate_actions(outputs, batch["actions"])
        advantage = batch["advantages"]
        if config.normalize_advantages:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        actor_loss = surrogate_loss(log_p, batch["log_p"], advantage, config.clip)
        targets = batch["values"] + batch["advantages"] / scale
        critic_loss = clipped_value_loss(values, batch["values"], targets, config.clip)
        loss = actor_loss + config.value_weight * critic_loss - config.entropy_weight * entropy
        parts = {"actor_loss": actor_loss, "critic_loss": critic_loss, "entropy": entropy}
        return {"loss": loss, "returns": targets * scale, **parts}
