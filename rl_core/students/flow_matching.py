"""Flow matching (Lipman et al., 2023) over chunks of actions, as in π0 (Black et al., 2024).

A network learns the velocity that carries noise to a demonstrated chunk along a straight line.
Acting follows it from fresh noise, and so draws one of the demonstrated ways, where regression
would give their average.

Unlike π0, the network is a small residual MLP and times are uniform. As in Diffusion Policy (Chi
et al., 2023), the weights are averaged, and a chunk past its episode's end repeats the last action.
"""

import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from ..data.angles import with_found_angles
from ..data.learner import Batch, Metrics
from ..data.pauses import leave_out_pauses
from ..data.training_data import TrainingData
from ..nets.chunks import ChunkPolicy
from ..nets.features import text_columns
from ..nets.networks import ResidualMLP
from .flow_matching_config import FlowMatchingConfig
from .supervised import Supervised

FREQUENCIES = 8  # at which the network sees the time


def straight_path(noise: Tensor, chunks: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """The points at `times` [B] on the way from noise to chunks [B, H, A], and the velocities."""
    velocities = chunks - noise
    return noise + times[:, None, None] * velocities, velocities


class FlowPolicy(ChunkPolicy):
    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.flow_steps, self.noise_scale = settings["flow_steps"], settings["noise_scale"]
        self.noise_shape = (self.horizon, self.action_size)
        size = self.horizon * self.action_size
        inputs, text = self.feature_size + size + 2 * FREQUENCIES, text_columns(self.encoder)
        self.network = ResidualMLP(inputs, settings["width"], settings["blocks"], size, text)

    def velocity(self, features: Tensor, points: Tensor, times: Tensor) -> Tensor:  # [B, H, A]
        multiples = torch.arange(1, FREQUENCIES + 1, device=times.device).to(times)
        phases = times[:, None] * (math.pi / 2) * multiples
        inputs = torch.cat([features, points.flatten(1), phases.sin(), phases.cos()], dim=1)
        return self.network(inputs).view_as(points)

    def generate(self, features: Tensor, noise: Tensor | None) -> Tensor:
        assert noise is not None
        points = self.noise_scale * noise
        for step in range(self.flow_steps):  # Euler's method
            times = points.new_full(points.shape[:1], step / self.flow_steps)
            points = points + self.velocity(features, points, times) / self.flow_steps
        return points


class FlowMatching(Supervised[FlowMatchingConfig, FlowPolicy]):
    def __init__(self, config: FlowMatchingConfig, data: TrainingData) -> None:
        spaces = data.observation_space, data.action_space
        own = config.model_dump(include={"width", "blocks", "flow_steps", "noise_scale"})
        policy = data.init or FlowPolicy(*spaces, **own, **with_found_angles(config.chunking, data))
        if not config.recurrent:  # which can count a pause's steps
            leave_out_pauses(data, config.horizon, max(config.history, config.executed))
        data.fit(policy, config.normalize)
        if config.recurrent:
            data.use_sequences()
        super().__init__(config, policy)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        policy, draws = self.policy, self.config.draws
        features = self._features(batch).repeat(draws, 1)
        chunks = policy.to_chunks(batch["actions"], batch["observations"]).repeat(draws, 1, 1)
        times = torch.rand(len(chunks), device=chunks.device)
        points, velocities = straight_path(torch.randn_like(chunks), chunks, times)
        errors = (policy.velocity(features, points, times) - velocities).square().mean(2)
        return {"loss": (errors * batch["weights"].repeat(draws, 1)).sum() / draws}

    def validate(self, batch: Batch) -> Metrics:
        """With the same noise each time, which leaves the training's own draws as they were."""
        policy = self.policy
        actions = policy.from_env(policy.unwrap_angles(batch["actions"], batch["observations"]))
        with torch.random.fork_rng(devices=[actions.device] if actions.is_cuda else []):
            (torch.cuda if actions.is_cuda else torch.default_generator).manual_seed(0)
            drawn = policy.plan(
                self._features(batch), batch["observations"], torch.randn_like(actions)
            )
            errors = policy.action_codec.agreement(drawn, actions, policy.action_scale)
            metrics = {name: (values * batch["weights"]).sum() for name, values in errors.items()}
            return self.losses(batch) | metrics

    def _features(self, batch: Batch) -> Tensor:
        return self.policy.features(
            batch["observations"], batch["pictures"], batch.get("positions")
        )
