"""IQL (Kostrikov et al., 2021): value only demonstrated actions, and clone the better ones more.

Unlike the paper: advantages are divided by their root mean square, and rewards by theirs, so that
one beta suits any env; where nothing terminates, values start at the best reward's; the actor is
deterministic, and its weights are normalised in each batch; and it takes discrete actions too.
"""

import numpy as np
import torch
from torch import Tensor

from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.networks import MLP, polyak_update, target_copy
from ..nets.optimizer import Optimizer
from .iql_config import IQLConfig
from .supervised import cloning_metrics
from .values import TwinCritic, ValueLearner


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:  # [B] target minus prediction
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


def cloning_weights(advantages: Tensor, beta: float, limit: float) -> Tensor:  # [B] -> [B]
    """Advantages count in units of their own size, so that one beta suits any env's rewards."""
    size = advantages.square().mean().sqrt() + 1e-8
    weights = (beta * advantages / size).clamp(max=np.log(limit)).exp()
    return weights / weights.sum()


def reward_baseline(data: TrainingData) -> float:
    """The best reward but for outliers, or 0 where a constant in the rewards is part of the task.

    Values that start lower are slow to rise in the few states that good episodes reach.
    """
    if data.column("terminated").any():
        return 0.0
    return float(np.quantile(data.column("rewards"), 0.99))


class IQL(ValueLearner[IQLConfig]):
    kept = ("critic", "value", "target")
    saved = (*ValueLearner.saved, *kept, "critic_optimizer")

    def __init__(self, config: IQLConfig, data: TrainingData) -> None:
        baseline = reward_baseline(data)
        # Values come out near 1 where rewards are dense, and stay visible where they are rare.
        super().__init__(config, data, reward_size=(1 - config.gamma) ** 0.5, baseline=baseline)
        self.critic = TwinCritic(self, data, offset=0.0).to(data.device)
        self.value = MLP(self.critic.encoder.size, config.hidden, 1).to(data.device)
        self.target = target_copy(self.critic)
        self.critic_optimizer = Optimizer(
            [*self.critic.parameters(), *self.value.parameters()], config.lr, taped=self.taped
        )
        self.load_critics(data)

    def state_values(self, features: Tensor) -> Tensor:  # [B]
        return self.value(features).squeeze(1)

    def update(self, batch: Batch) -> Metrics:
        self.critic_optimizer.lr = self.optimizer.lr = self.lr
        values = self.critic_optimizer.minimize(self.critic_losses, batch)
        polyak_update(self.target, self.critic, self.config.tau)
        with_advantages = {**batch, "advantages": values.pop("advantages")}
        return values | self.optimizer.minimize(self.actor_losses, with_advantages)

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, critic, target = self.policy, self.critic, self.target
        assert self.config.expectile  # once it has met the data, as beta is
        actions = policy.action_codec.features(policy.from_env(batch["played_actions"]))
        with torch.no_grad():
            target_q = target(target.encoder(batch["observations"]), actions).amin(0)
            next_values = self.state_values(critic.encoder(batch["next_observations"]))
            # The networks count from `start_value`, as adding it would round their advantages.
            shift = self.start_value * (1 - self.config.gamma * ~batch["terminated"])
            backup = self.backup(batch, next_values) - shift

        features = critic.encoder(batch["observations"])
        advantages = target_q - self.state_values(features)
        value_loss = expectile_loss(advantages, self.config.expectile)
        q_loss = (critic(features, actions) - backup).square().mean()
        parts = {"value_loss": value_loss, "q_loss": q_loss, "advantages": advantages}
        return {"loss": value_loss + q_loss, **parts}

    def actor_losses(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        assert config.beta is not None
        weights = cloning_weights(batch["advantages"], config.beta, config.max_weight)
        return cloning_metrics(self.policy, {**batch, "weights": weights}, config.loss)
