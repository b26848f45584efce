"""A learner of your own: cloning with label smoothing. And an encoder of your own."""

import torch
from torch import nn

from demoflow.rl_core import NetworkPolicy, StudentConfig


class SmallPolicy(NetworkPolicy):
    def __init__(self, observation_space, action_space, width):
        # Settings that are passed on are stored, and the policy is rebuilt from them.
        super().__init__(observation_space, action_space, width=width)
        self.layers = nn.Sequential(
            nn.Linear(self.encoder.size, width), nn.Tanh(), nn.Linear(width, self.action_size)
        )

    def forward(self, rows):
        return self.layers(self.encoder(rows))


class SmoothedCloning:
    class Config(StudentConfig):
        continuous = False  # so an env with continuous actions is refused before any training

        width: int = 32
        smoothing: float = 0.1

    def __init__(self, config, data):
        self.smoothing = config.smoothing
        self.policy = SmallPolicy(data.observation_space, data.action_space, config.width)
        data.fit(self.policy)  # its normalisers, and its device
        self.optimizer = torch.optim.Adam(self.policy.parameters(), config.lr)

    def validate(self, batch):
        logits, actions = self.policy(batch["observations"]), self.policy.from_env(batch["actions"])
        return {
            "loss": nn.functional.cross_entropy(logits, actions, label_smoothing=self.smoothing)
        }

    def update(self, batch):
        metrics = self.validate(batch)
        self.optimizer.zero_grad()
        metrics["loss"].backward()
        self.optimizer.step()
        return metrics

    def state_dict(self):
        return {"policy": self.policy.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.policy.load_state_dict(state["policy"])
        self.optimizer.load_state_dict(state["optimizer"])


class Features(nn.Module):
    """Gets raw observations as float tensors, and gives [batch, features]."""

    def __init__(self, observation_space):
        super().__init__()
        self.norm = nn.BatchNorm1d(observation_space.shape[0])

    def forward(self, observations):
        scaled = self.norm(observations)
        return torch.cat([scaled, scaled.sin()], dim=1)
