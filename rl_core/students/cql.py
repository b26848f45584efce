"""CQL (Kumar et al., 2020): Q-learning that pushes down the values of actions that the demos lack.

Discrete actions use double DQN, and the policy is the Q network. Continuous ones use SAC.

Unlike the paper: alpha is fixed, and rewards are scaled by their root mean square, so that one
alpha suits many envs; values start at the logged behaviour's; fewer actions are drawn; the actor's
deviation does not depend on the state; and the backup has no entropy term, as in the paper's code.
The penalty's gradient flows through one drawn action, picked by its weight in the soft maximum.
That has the same mean as the gradient through all of them, for under half of the arithmetic.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from ..base.architecture import CQL_NEEDS_TANH
from ..base.errors import InputError
from ..data.init import squashes
from ..data.learner import Batch, Metrics
from ..data.training_data import TrainingData
from ..nets.networks import polyak_update, target_copy
from ..nets.optimizer import Optimizer
from .cql_config import CQLConfig
from .values import TwinCritic, ValueLearner


def conservative_penalty(
    q: Tensor,  # [..., B, N] of all actions, or of drawn ones less their log densities
    logged_q: Tensor,  # [..., B]
) -> Tensor:
    return (q.logsumexp(-1) - logged_q).mean()


def pick_by_softmax(q: Tensor) -> Tensor:  # [..., N] -> [...] indices
    """The gradient of a soft maximum is the mean of the gradients of these picks."""
    gumbel = -(-torch.rand_like(q).log()).log()
    return (q + gumbel).argmax(-1)


def squashed_draw(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions [..., A] of a Gaussian passed through tanh, and their log densities [...]."""
    raw = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh²), but stable
    log_normal = -0.5 * (noise.square() + math.log(2 * math.pi))
    return raw.tanh(), (log_normal - log_std - log_slope).sum(-1)


class DiscreteCQL(ValueLearner[CQLConfig]):
    saved = (*ValueLearner.saved, "target")

    def __init__(self, config: CQLConfig, data: TrainingData) -> None:
        super().__init__(config, data)
        self.target = target_copy(self.policy)

    def update(self, batch: Batch) -> Metrics:
        metrics = super().update(batch)
        polyak_update(self.target, self.policy, self.config.tau)
        return metrics

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, rows, next_rows = self.policy, batch["observations"], batch["next_observations"]
        with torch.no_grad():
            best = policy.apply_mask(policy(next_rows), next_rows).argmax(1, keepdim=True)
            next_q = self.target(next_rows).gather(1, best).squeeze(1) + self.start_value
        q = policy(rows) + self.start_value  # [B, A]
        logged_q = q.gather(1, policy.from_env(batch["played_actions"])[:, None]).squeeze(1)
        q_loss = (logged_q - self.backup(batch, next_q)).square().mean()
        penalty = conservative_penalty(policy.apply_mask(q, rows), logged_q)
        return {"loss": q_loss + self.config.alpha * penalty, "q_loss": q_loss, "penalty": penalty}


class ContinuousCQL(ValueLearner[CQLConfig]):
    kept = ("critic", "target", "log_std", "log_temperature")
    saved = (*ValueLearner.saved, *kept, "critic_optimizer")

    def __init__(self, config: CQLConfig, data: TrainingData) -> None:
        plain = data.init_kind in ("mlp", "squashed-gaussian")
        if data.init and not (plain and squashes(data.init)):
            raise InputError(CQL_NEEDS_TANH)  # which `plan` cannot always tell
        super().__init__(config.model_copy(update={"squash": True}), data)
        self.critic = TwinCritic(self, data, self.start_value).to(data.device)
        self.target = target_copy(self.critic)
        self.log_std = torch.full_like(self.policy.action_scale, -1).requires_grad_()
        self.log_temperature = self.log_std.new_tensor(-2.0).requires_grad_()
        self.optimizer = self.policy_optimizer(self.log_std, self.log_temperature)
        self.critic_optimizer = Optimizer(self.critic.parameters(), config.lr, taped=self.taped)
        self.load_critics(data)

    def draw(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:  # [B, count, A], [B, count]
        outputs = self.policy.network(self.policy.encoder(rows))  # SAC's end in its deviations
        mean = outputs[:, None, : self.policy.action_size].expand(-1, count, -1)
        return squashed_draw(mean, self.log_std, torch.randn_like(mean))

    def update(self, batch: Batch) -> Metrics:
        config = self.config
        self.critic_optimizer.lr, self.optimizer.lr = self.lr, self.lr * config.actor_lr / config.lr
        critic = self.critic_optimizer.minimize(self.critic_losses, batch)
        polyak_update(self.target, self.critic, config.tau)
        return critic | self.optimizer.minimize(self.actor_losses, batch)

    def critic_losses(self, batch: Batch) -> dict[str, Tensor]:
        critic, target, draws = self.critic, self.target, self.config.draws
        rows, next_rows = batch["observations"], batch["next_observations"]
        features = critic.encoder(rows)
        with torch.no_grad():
            (now, log_now), (later, log_later) = self.draw(rows, draws), self.draw(next_rows, draws)
            backup = self.backup(batch, target(target.encoder(next_rows), later[:, 0]).amin(0))
            uniform = 2 * torch.rand_like(now) - 1
            log_uniform = torch.full_like(log_now, -now.shape[2] * math.log(2))
            drawn = torch.cat([uniform, now, later], dim=1)  # [B, N, A]
            log_densities = torch.cat([log_uniform, log_now, log_later], dim=1)
            repeated = features[:, None].expand(-1, drawn.shape[1], -1).flatten(0, 1)
            drawn_q = critic(repeated, drawn.flatten(0, 1)).view(2, -1, 3 * draws) - log_densities
            picks = pick_by_softmax(drawn_q).T[:, :, None].expand(-1, -1, drawn.shape[2])
            picked = drawn.gather(1, picks).transpose(0, 1)  # [2, B, A], as each critic has its own
            logged = self.policy.from_env(batch["played_actions"]).expand(2, -1, -1)

        both = critic(features.repeat(2, 2, 1), torch.cat([logged, picked], dim=1))
        logged_q, picked_q = both.chunk(2, dim=1)
        q_loss = (logged_q - backup).square().mean()
        penalty = conservative_penalty(drawn_q, logged_q) + (picked_q - picked_q.detach()).mean()
        return {"loss": q_loss + self.config.alpha * penalty, "q_loss": q_loss, "penalty": penalty}

    def actor_losses(self, batch: Batch) -> dict[str, Tensor]:
        actions, log_density = self.draw(batch["observations"], 1)
        q = self.critic(self.critic.encoder(batch["observations"]), actions[:, 0]).amin(0)
        entropy, temperature = -log_density.mean(), self.log_temperature.detach().exp()
        # The temperature rises while the entropy is below minus the number of action dimensions.
        tuning = self.log_temperature * (entropy.detach() + actions.shape[2])
        return {"loss": tuning - q.mean() - temperature * entropy, "entropy": entropy}


def CQL(config: CQLConfig, data: TrainingData) -> DiscreteCQL | ContinuousCQL:
    return (DiscreteCQL if data.action_codec.logits else ContinuousCQL)(config, data)
