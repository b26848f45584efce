"""What the students that learn values from rewards share."""

from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.language import Language
from ..base.monitor import warn
from ..data.init import MAX_SPREAD, widen_input_scales
from ..data.learner import Batch, Metrics
from ..data.normalisers import fit_encoder
from ..data.training_data import TrainingData
from ..nets.features import make_encoder
from ..nets.images import load_backbones
from ..nets.mlp_policy import MLPPolicy
from ..nets.networks import TwinMLP
from .supervised import Supervised, cloning_metrics
from .value_config import ValueConfig

C = TypeVar("C", bound=ValueConfig)


class TwinCritic(nn.Module):
    """Two estimates of Q(s, a), which start at `offset`."""

    def __init__(
        self, learner: "ValueLearner", data: TrainingData, offset: float, layer_norm: bool = False
    ) -> None:
        super().__init__()
        config, self.offset = learner.config, offset
        # Like the policy's encoder, but with this student's own `shift`.
        settings = learner.policy.settings | {"pictures": config.encoding.get("pictures", {})}
        self.encoder = make_encoder(data.observation_space, settings)
        fit_encoder(self.encoder, data, config.normalize)
        load_backbones(self.encoder)
        self.q = TwinMLP(self.encoder.size + data.action_codec.size, config.hidden, layer_norm)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:  # [2, B]
        """The inputs are [B, ...] for both estimates, or [2, B, ...] for each its own."""
        return self.q(torch.cat([features, actions], dim=-1)) + self.offset

    def first(self, features: Tensor, actions: Tensor) -> Tensor:  # [B], at half the cost
        return self.q(torch.cat([features, actions], dim=1), members=1)[0] + self.offset


class ValueLearner(Supervised[C, MLPPolicy]):
    """Rewards are scaled so that settings suit any env.

    Their root mean square, counted from any `baseline`, becomes `reward_size`. Values start at
    that of earning the baseline for ever, or else at the logged behaviour's.
    """

    kept: ClassVar[tuple[str, ...]] = ()  # the critics, for a student that starts from this one

    def __init__(
        self, config: C, data: TrainingData, reward_size: float = 1.0, baseline: float | None = None
    ) -> None:
        _refuse_unusable_rewards(config, data)
        spaces = data.observation_space, data.action_space
        policy = data.init or MLPPolicy(*spaces, **config.network)
        data.fit(policy, config.normalize)
        if not data.init and policy.squash:
            _reach_all_actions(policy, data)
        super().__init__(config, policy)
        rewards = data.column("rewards").astype(np.float64)
        size = float(np.sqrt(np.square(rewards - (baseline or 0)).mean()))
        self.reward_scale = reward_size / (size or 1.0)
        # From 0, values would take hundreds of backups to get there.
        lasts = 1 / (1 - config.gamma * (1 - float(data.column("terminated").mean())))
        reward = float(rewards.mean()) if baseline is None else baseline
        self.start_value = self.reward_scale * reward * lasts
        # An init's critics hold values in its own scale, which serves if it is near this one.
        scales = data.critics.get(f"{config.critic_kind}/scales")
        scale, start_value = (0, 0) if scales is None else scales.tolist()
        self.keeps_critics = 1 / MAX_SPREAD < scale / self.reward_scale < MAX_SPREAD
        self.keeps_critics &= _forms(data.language) == _forms(data.init_language)
        if self.keeps_critics:
            self.reward_scale, self.start_value = scale, start_value
        elif data.critics:
            warn(
                "The init's critics are for another algorithm, size of rewards or set of "
                "instructions: these are new."
            )

    def kept_tensors(self) -> dict[str, Tensor]:
        """What a stage stores beside the policy. They share memory with its networks."""
        scales = torch.tensor([self.reward_scale, self.start_value], dtype=torch.float64)
        tensors = {"scales": scales}
        for name in self.kept:
            if torch.is_tensor(value := getattr(self, name)):
                tensors[name] = value
            else:
                tensors |= value.state_dict(prefix=f"{name}.")
        return {f"{self.config.critic_kind}/{k}": tensor.detach() for k, tensor in tensors.items()}

    def load_critics(self, data: TrainingData) -> None:
        """The init's, if it has any. Call it once all that is `kept` is built."""
        if self.keeps_critics:
            for name, tensor in self.kept_tensors().items():
                tensor.copy_(data.critics[name])
            for name in ("critic", "target"):
                widen_input_scales(getattr(self, name).encoder, data)

    def backup(self, batch: Batch, next_values: Tensor) -> Tensor:  # [B] -> [B]
        """A time limit is no ending: the value goes on."""
        future = self.config.gamma * next_values * ~batch["terminated"]
        return self.reward_scale * batch["rewards"] + future

    def validate(self, batch: Batch) -> Metrics:
        """How far it is from the demos, which it is not meant to copy."""
        return cloning_metrics(self.policy, batch, self.config.loss)


def _forms(language: Language) -> dict:
    """All that decides the shapes of an encoder's weights for it."""
    return {source: getattr(each, "words", None) for source, each in language.inputs.items()}


def _refuse_unusable_rewards(config: ValueConfig, data: TrainingData) -> None:
    """A last step has no target unless it terminates, or has a next observation to go on from."""
    rewards, usable = data.columns["rewards"].astype(np.float64), data.usable
    if usable.all():
        return
    errors = np.square(rewards - rewards[usable].mean())
    lost, seen = errors[~usable], errors[usable]
    if lost.sum() > seen.sum() + 1e-9 and lost.mean() > 4 * seen.mean():
        raise InputError(
            f"'{config.algo}' cannot learn from these rewards: most of their variation is on the "
            f"last steps of {len(lost):,} episodes that are not known to terminate there. If "
            "they do, mark them as terminated, or for unmarked ones set unknown_endings = "
            "'terminated'. If they were cut short, record the observation after each."
        )


def _reach_all_actions(policy: MLPPolicy, data: TrainingData) -> None:
    """Where the env gives tanh no bounds to end at, it ends at the demos' extremes."""
    actions, codec = data.column("actions"), policy.action_codec
    low, high = actions.min(0).ravel(), actions.max(0).ravel()
    for place in np.flatnonzero(~codec.bounded).tolist():
        policy.action_centre[place] = float(high[place] + low[place]) / 2
        policy.action_scale[place] = float(high[place] - low[place]) / 2 or 1e-6
