"""TD3+BC (Fujimoto and Gu, 2021): climb the critic's value while staying near the logged action.

ReBRAC's additions (Tarasov et al., 2023) are settings: `layer_norm`, and `critic_penalty`.

Unlike the paper, by default: the budget is far smaller, so Adam's rate is higher and anneals, the
targets follow sooner, and values start at the logged behaviour's. Rewards are scaled by their root
mean square. The LayerNorm has no weights of its own.
"""

import torch
from torch import Tensor

from ..data.init import squashes
from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.networks import polyak_update, target_copy
from ..nets.optimizer import Optimizer
from .td3bc_config import TD3BCConfig
from .values import TwinCritic, ValueLearner


def smoothed(actions: Tensor, noise: Tensor, clip: float, reach: float = 1) -> Tensor:  # [B, A]
    """So that the target cannot lean on a narrow peak of the critic."""
    return (actions + noise.clamp(-clip, clip)).clamp(-reach, reach)


def actor_loss(
    q: Tensor,  # [B] of the actor's actions
    actions: Tensor,  # [B, A]
    logged: Tensor,  # [B, A]
    alpha: float,
) -> Tensor:
    """The value counts in units of its own size, so that one alpha suits any rewards."""
    size = q.detach().abs().mean() + 1e-8
    return (actions - logged).square().mean() - alpha * q.mean() / size


class TD3BC(ValueLearner[TD3BCConfig]):
    kept = ("critic", "target")
    saved = (*ValueLearner.saved, *kept, "target_policy", "critic_optimizer")

    def __init__(self, config: TD3BCConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.critic = TwinCritic(self, data, self.start_value, config.layer_norm).to(data.device)
        self.target, self.target_policy = target_copy(self.critic), target_copy(self.policy)
        self.critic_optimizer = Optimizer(self.critic.parameters(), config.lr, taped=self.taped)
        self.load_critics(data)
        # Without tanh, ±1 may be a deviation of the logged actions, which the target must reach.
        logged = self.policy.from_env(self.policy.action_scale.new_tensor(data.column("actions")))
        self.reach = 1.0 if squashes(self.policy) else max(1.0, float(logged.abs().max()))

    @property
    def updates_done(self) -> int:
        return self.critic_optimizer.steps

    def update(self, batch: Batch) -> Metrics:
        config, actors_turn = self.config, self.updates_done % self.config.actor_every == 0
        self.critic_optimizer.lr = self.optimizer.lr = self.lr
        critic = self.critic_optimizer.minimize(self.critic_losses, batch)
        metrics = {"q_loss": critic["loss"], "q": critic["q"]}
        if actors_turn:
            metrics |= self.optimizer.minimize(self.actor_losses, batch)
            polyak_update(self.target_policy, self.policy, config.tau)
            polyak_update(self.target, self.critic, config.tau)
        return metrics

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        config, critic, target = self.config, self.critic, self.target
        logged = self.policy.from_env(batch["played_actions"])
        with torch.no_grad():
            actions = self.target_policy(batch["next_observations"])
            noise = config.target_noise * torch.randn_like(actions)
            actions = smoothed(actions, noise, config.noise_clip, self.reach)
            next_q = target(target.encoder(batch["next_observations"]), actions).amin(0)
            if config.critic_penalty:  # the actions are then this step's and the next's
                logged, logged_next = logged.unbind(1)
                known = batch["played_actions_mask"][:, 1]
                distance = (actions - logged_next).square().sum(1) * known
                next_q = next_q - self.reward_scale * config.critic_penalty * distance
            backup = self.backup(batch, next_q)
        q = critic(critic.encoder(batch["observations"]), logged)
        return {"loss": (q - backup).square().mean(), "q": q.mean() / self.reward_scale}

    def actor_losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, critic = self.policy, self.critic
        actions = policy(batch["observations"])
        q = critic.first(critic.encoder(batch["observations"]), actions)
        loss = actor_loss(q, actions, policy.from_env(batch["actions"]), self.config.alpha)
        return {"loss": loss}
