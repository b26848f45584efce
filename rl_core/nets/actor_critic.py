"""The network of PPO, off-policy PPO and distillation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..base.spaces import Tree
from .network_policy import NetworkPolicy
from .networks import MLP
from .tape import on_arrays


class ActorCritic(NetworkPolicy):
    """Logits, and Gaussians with learned deviations; and a value in units of `value_scale`."""

    value_scale: Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        shared_hidden: Sequence[int],
        head_hidden: Sequence[int],
        activation: str,
        **encoding: Any,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            shared_hidden=shared_hidden,
            head_hidden=head_hidden,
            activation=activation,
            **encoding,
        )
        self.trunk = MLP(self.encoder.size, shared_hidden, None, activation)
        self.actor = MLP(self.trunk.size, head_hidden, self.action_size, activation)
        self.critic = MLP(self.trunk.size, head_hidden, 1, activation)
        continuous = bool(self.action_codec.continuous.any())
        self.log_std = nn.Parameter(torch.zeros(self.action_size), requires_grad=continuous)
        self.register_buffer("value_scale", torch.ones(()))

    def initialize(self, hidden_gain: float, actor_gain: float) -> None:
        """Orthogonal weights and zero biases."""
        gains = {self.actor.linears[-1]: actor_gain, self.critic.linears[-1]: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gains.get(layer, hidden_gain))  # type: ignore[arg-type]
                nn.init.zeros_(layer.bias)

    def forward(self, rows: Tensor) -> Tensor:
        return self.actor(self.trunk(self.encoder(rows)))

    def actor_and_value(self, rows: Tensor) -> tuple[Tensor, Tensor]:  # [B, A], [B]
        features = self.trunk(self.encoder(rows))
        return self.apply_mask(self.actor(features), rows), self.critic(features).squeeze(1)

    def perturbed(self, rows: Tensor, noise: Tensor) -> Tensor:
        return self.action_codec.perturb(self(rows), noise, self.log_std.exp())

    def explorer(self, generator: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
        """Draws actions, as the network has them, for packed observations."""
        codec = self.action_codec
        draw = on_arrays(
            lambda rows, noise: self.apply_mask(self.perturbed(rows, noise), rows),
            self.value_scale.device,
        )
        return lambda rows: codec.best(draw(rows, codec.noise(generator, len(rows))))

    def evaluate_actions(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log probabilities [B], and the mean entropy."""
        return self.action_codec.log_prob(outputs, actions, self.log_std)

    @torch.no_grad()
    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        """Columns for distillation. The logits are not masked, as students mask them alike."""
        features = self.trunk(self.encoder(self.to_rows(observations)))
        columns = {"values": self.critic(features).squeeze(1) * self.value_scale}
        columns |= {"logits": self.actor(features)} if self.discrete else {}
        return {name: column.cpu().numpy() for name, column in columns.items()}
