"""The network of PPO, off-policy PPO and distillation."""

import math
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
    """Logits, or a Gaussian with a learned deviation; and a value in units of `value_scale`."""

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
        self.log_std = nn.Parameter(torch.zeros(self.action_size), requires_grad=not self.discrete)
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
        return self.actor(features), self.critic(features).squeeze(1)

    def perturbed(self, rows: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(self(rows), self.log_std.exp(), noise)

    def explorer(self, generator: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
        """Draws actions, as the network has them, for packed observations."""
        outputs = on_arrays(self if self.discrete else self.perturbed, self.value_scale.device)

        def explore(rows: np.ndarray) -> np.ndarray:
            shape = (len(rows), self.action_size)
            if self.discrete:
                return (outputs(rows) + generator.gumbel(size=shape)).argmax(1)
            return outputs(rows, generator.standard_normal(shape, np.float32))

        return explore

    def evaluate_actions(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The actions' log probabilities [B], and the mean entropy."""
        if self.discrete:
            log_p = outputs.log_softmax(1)
            entropy = -(log_p.exp() * log_p).sum(1).mean()
            return log_p.gather(1, actions[:, None]).squeeze(1), entropy
        log_norm = (self.log_std + math.log(2 * math.pi) / 2).sum()
        distance = ((actions - outputs) / self.log_std.exp()).square().sum(1)
        return -distance / 2 - log_norm, log_norm + self.action_size / 2

    @torch.no_grad()
    def teach(self, observations: Tree) -> dict[str, np.ndarray]:
        """Columns for distillation."""
        outputs, values = self.actor_and_value(self.to_rows(observations))
        columns = {"values": (values * self.value_scale).cpu().numpy()}
        return columns | ({"logits": outputs.cpu().numpy()} if self.discrete else {})
