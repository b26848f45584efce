"""The plain network that several students train."""

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor

from .features import text_columns
from .network_policy import NetworkPolicy
from .networks import make_mlp


class MLPPolicy(NetworkPolicy):
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden: Sequence[int] = (128, 128),
        activation: str = "relu",
        squash: bool = False,
        **encoding: Any,
    ) -> None:
        shape = {"hidden": hidden, "activation": activation, "squash": squash}
        super().__init__(observation_space, action_space, **shape, **encoding)
        text = text_columns(self.encoder)
        self.network = make_mlp(self.encoder.size, self.action_size, self.settings, text)
        self.squash = squash and not self.action_codec.logits

    def forward(self, rows: Tensor) -> Tensor:
        outputs = self.network(self.encoder(rows))
        return outputs.tanh() if self.squash else outputs
