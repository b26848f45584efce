"""IQL (Kostrikov et al., 2021): value only demonstrated actions, and clone the better ones more.

Unlike the paper: advantages are divided by their root mean square, and rewards by theirs, so that
one beta suits any env; the actor is deterministic, and its weights are normalised in each batch;
and it takes discrete actions too.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.encoders import make_encoder
from ..nets.mlp_policy import MLPPolicy
from ..nets.networks import MLP, TwinMLP, polyak_update, target_copy
from ..nets.optimizer import Optimizer
from ..nets.pictures import load_backbones
from .iql_config import IQLConfig
from .supervised import Supervised, imitation_metrics


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:  # [B] target minus prediction
    return (torch.where(errors > 0, expectile, 1 - expectile) * errors.square()).mean()


def cloning_weights(advantages: Tensor, beta: float, limit: float) -> Tensor:  # [B] -> [B]
    """Advantages count in units of their own size, so that one beta suits any env's rewards."""
    size = advantages.square().mean().sqrt() + 1e-8
    weights = (beta * advantages / size).clamp(max=np.log(limit)).exp()
    return weights / weights.sum()


class Critics(nn.Module):
    """Twin action values Q(s, a), and a state value V(s)."""

    def __init__(self, config: IQLConfig, data: TrainingData, action_size: int) -> None:
        super().__init__()
        self.encoder = make_encoder(data.observation_space, config.encoding)
        if config.normalize:
            self.encoder.fit(data.observation_moments)
        load_backbones(self.encoder)
        self.q = TwinMLP(self.encoder.size + action_size, config.hidden)
        self.v = MLP(self.encoder.size, config.hidden, 1)

    def action_values(self, features: Tensor, actions: Tensor) -> Tensor:  # [2, B]
        return self.q(torch.cat([features, actions], dim=1))


class IQL(Supervised[IQLConfig, MLPPolicy]):
    saved = (*Supervised.saved, "critics", "target", "critic_optimizer")

    def __init__(self, config: IQLConfig, data: TrainingData) -> None:
        policy = MLPPolicy(data.observation_space, data.action_space, **config.network)
        data.fit(policy, config.normalize)
        super().__init__(config, policy, taped=config.tapeable)
        self.critics = Critics(config, data, policy.action_size).to(data.device)
        self.target = target_copy(self.critics)
        self.critic_optimizer = Optimizer(
            self.critics.parameters(), config.lr, taped=config.tapeable
        )
        # Values come out near 1 where rewards are dense, and stay visible where they are rare.
        typical = float(np.sqrt(np.square(data.column("rewards")).mean())) or 1.0
        self.reward_scale = np.sqrt(1 - config.gamma) / typical

    def update(self, batch: Batch) -> Metrics:
        self.critic_optimizer.lr = self.optimizer.lr = self.lr
        values = self.critic_optimizer.minimize(self.critic_losses, batch)
        polyak_update(self.target, self.critics, self.config.tau)
        with_advantages = {**batch, "advantages": values.pop("advantages")}
        return values | self.optimizer.minimize(self.actor_losses, with_advantages)

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        config, policy, critics = self.config, self.policy, self.critics
        actions = policy.action_codec.features(policy.from_env(batch["played_actions"]))
        with torch.no_grad():
            features = self.target.encoder(batch["observations"])
            target_q = self.target.action_values(features, actions).amin(0)
            next_v = critics.v(critics.encoder(batch["next_observations"])).squeeze(1)
            future = config.gamma * next_v * ~batch["terminated"]
            backup = self.reward_scale * batch["rewards"] + future

        features = critics.encoder(batch["observations"])
        advantages = target_q - critics.v(features).squeeze(1)
        value_loss = expectile_loss(advantages, config.expectile)
        q_loss = (critics.action_values(features, actions) - backup).square().mean()
        parts = {"value_loss": value_loss, "q_loss": q_loss, "advantages": advantages}
        return {"loss": value_loss + q_loss, **parts}

    def actor_losses(self, batch: Batch) -> dict[str, Tensor]:
        config, policy = self.config, self.policy
        weights = cloning_weights(batch["advantages"], config.beta, config.max_weight)
        outputs = policy.apply_mask(policy(batch["observations"]), batch["observations"])
        errors = policy.action_codec.loss(
            outputs, policy.from_env(batch["played_actions"]), config.loss
        )
        return {"loss": (weights * errors).sum()}

    def validate(self, batch: Batch) -> Metrics:
        """How far it is from the demos, which it is not meant to copy."""
        outputs = self.policy.apply_mask(self.policy(batch["observations"]), batch["observations"])
        return imitation_metrics(self.policy, outputs, batch, self.config.loss)
