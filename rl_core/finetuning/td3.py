"""TD3 (Fujimoto et al., 2018) on a residual, with a penalty that keeps it near the start's actions.

As in Q-chunking (Li et al., 2025), the critics score a whole chunk. Unlike TD3, the target is half
way from the critics' mean to their minimum, and there is no target actor. For a discrete action the
gradient on each logit is that option's value, which leads to the base's probabilities times the
exponentiated values, as a KL penalty does.
"""

import torch
from torch import Tensor

from ..base.state import Stateful
from ..data.learner import Batch, Metrics
from ..nets.networks import polyak_update, target_copy
from ..nets.optimizer import Optimizer
from .config import FinetuneConfig
from .critics import Critics, InheritedCritics
from .residual import Residual

FINAL_PENALTY = 0.1  # as a share of the first. The critics have then seen more
PENALTY_FOR_A_FALL = 3
TARGET_NOISE = 0.1  # on the next residual, so that the target cannot lean on a narrow peak


class ResidualTD3(Stateful):
    saved = (
        *("actor", "actor_optimizer"),
        *("critics", "targets", "critic_optimizer", "deviation"),
    )

    def __init__(
        self,
        config: FinetuneConfig,
        policy: Residual,
        from_success: bool,
        inherited: InheritedCritics | None,
    ) -> None:
        self.config, self.actor, self.codec = config, policy.actor, policy.action_codec
        self.from_success, self.settings = from_success, config.by_reward(from_success)
        self.first_actor = target_copy(self.actor.network)  # which gives 0, or the init's residual
        self.critics = inherited or Critics(self.actor, self.settings.critic_hidden)
        self.targets = target_copy(self.critics.to(self.actor.unit.device))
        self.actor_optimizer = Optimizer(self.actor.parameters(), lr=0, taped=True)
        self.critic_optimizer = Optimizer(self.critics.parameters(), lr=0, taped=True)
        self.deviation = self.actor.unit.new_ones(())  # of returns, by which losses are divided

    def fit_values(self, rows: Batch) -> None:
        """So that one set of settings suits any rewards."""
        if self.from_success:
            centre, deviation = 0.5, 0.25
        else:
            centre = float(rows["rewards"].mean() / (1 - rows["discounts"].mean()))
            returns = rows["returns"] + rows["return_discounts"] * centre  # past a time limit too
            deviation = max(float(returns.std()), 1e-4 * abs(centre)) or 1.0
        self.deviation.fill_(deviation)
        for critics in (self.critics, self.targets):
            if isinstance(critics, Critics):
                critics.centre.fill_(centre)
                critics.scale.fill_(deviation)

    def update(self, batch: Batch, progress: float, falls: int) -> Metrics:
        """`progress` goes from 0 to 1 over the budget, in which the policy has had `falls`."""
        config = self.config
        anneal = min(1, 0.1 + 3 * (1 - progress))
        self.critic_optimizer.lr = config.lr * anneal
        self.actor_optimizer.lr = self.settings.actor_lr * anneal
        critic = self.critic_optimizer.minimize(self.critic_losses, batch)
        metrics = {"q_loss": critic["loss"], "q": critic["q"]}
        if self.critic_optimizer.steps % 2 == 0:
            polyak_update(self.targets, self.critics, config.tau)
            if progress > config.warmup_fraction:
                penalty = config.penalty * FINAL_PENALTY**progress
                if not self.from_success:  # rewards differ more from env to env than success does
                    penalty *= PENALTY_FOR_A_FALL ** min(falls, 4)
                batch = {**batch, "penalty": self.deviation.new_tensor(penalty)}
                actor = self.actor_optimizer.minimize(self.actor_losses, batch)
                metrics["residual"] = actor["residual"]
        return metrics

    def shrink(self, factor: float) -> None:
        """Divides the distance of the actor's weights from their first ones."""
        polyak_update(self.actor.network, self.first_actor, 1 - 1 / factor)

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        actor = self.actor
        with torch.no_grad():
            features, proposals = batch["next_features"], batch["next_proposals"]
            residuals = actor.network(actor.inputs(features, proposals))
            residuals = residuals + TARGET_NOISE * torch.randn_like(residuals)
            q = self.targets(actor, features, proposals, self.actions(proposals, residuals))
            next_q = (q.mean(0) + q.amin(0)) / 2
            next_q = next_q.clamp(0, 1) if self.from_success else next_q
            backup = batch["rewards"] + batch["discounts"] * next_q
        q = self.critics(actor, batch["features"], batch["proposals"], batch["actions"])
        return {"loss": ((q - backup) / self.deviation).square().mean(), "q": q.mean()}

    def actor_losses(self, batch: Batch) -> dict[str, Tensor]:
        features, proposals = batch["features"], batch["proposals"]
        inputs = self.actor.inputs(features, proposals)
        residuals = self.actor.network(inputs)
        q = self.critics(self.actor, features, proposals, self.actions(proposals, residuals))
        distance = (residuals - self.first_actor(inputs)).square().mean()
        loss = batch["penalty"] * distance - q.mean() / self.deviation
        return {"loss": loss, "residual": distance.sqrt()}

    def actions(self, proposals: Tensor, residuals: Tensor) -> Tensor:  # [B, steps, size]
        """Discrete ones are one-hot, and pass their gradient straight on to the residual."""
        outputs, logits = self.actor.add(proposals, residuals), self.codec.logits
        if not logits:
            return outputs
        one_hots = self.codec.features(self.codec.best(outputs.detach()))
        one_hots = one_hots + (residuals - residuals.detach())[:, None]
        return torch.cat([one_hots[..., :logits], outputs[..., logits:]], dim=-1)
