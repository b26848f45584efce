"""A policy that is a torch network, and can be stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from ..base.errors import InputError
from ..base.language import language_of
from ..base.packing import key_of, packer_for
from ..base.policy import Envs, EpisodeGenerators, Tasks
from ..base.schema import Schema, name_key
from ..base.spaces import ActionMask, Tree, leaf_at, text_paths
from .codec import DiscreteCodec, make_codec
from .features import make_encoder


class NetworkPolicy(nn.Module):
    """Subclasses give `forward`: packed observations to logits, or to actions scaled to ±1.

    A stored policy is rebuilt as `cls(observation_space, action_space, **settings)` before its
    weights are loaded, so pass those settings on to this constructor, as JSON values.
    """

    action_centre: Tensor
    action_scale: Tensor

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.settings = settings
        self.sample, self.sampling_temperature = False, 1.0
        self.schema = Schema.of(observation_space, action_space)  # its demos may know more
        self.code_folder: Path | None = None  # of one that was loaded: the code that it bundles
        self.action_codec = codec = make_codec(action_space)
        self.discrete, self.action_size = isinstance(codec, DiscreteCodec), codec.size
        self.packer = packer_for(observation_space, settings)
        self.language = language_of(observation_space)
        if unread := [p for p in text_paths(observation_space) if p not in self.language.inputs]:
            raise InputError(
                f"The observation's '{key_of(unread[0]) or 'observation'}' is Text, which only a "
                "student reads, as its words come from demos. For an expert, list the other parts "
                "in env.expert_observe, or load a function. A learner of your own must build its "
                "policy from `data.observation_space`."
            )
        self.encoder = self.build_encoder()
        masks = (part for part in self.packer.parts if isinstance(part.space, ActionMask))
        self.mask_part = next(masks, None)
        self._generators = EpisodeGenerators(stream=1)
        self.register_buffer("action_centre", torch.tensor(codec.centre, dtype=torch.float32))
        self.register_buffer("action_scale", torch.tensor(codec.scale, dtype=torch.float32))

    def build_encoder(self) -> Any:
        return make_encoder(self.observation_space, self.settings)

    def forward(self, rows: Tensor) -> Tensor:  # [B, row size] -> [B, action_size]
        raise NotImplementedError

    def perturbed(self, rows: Tensor, noise: Tensor) -> Tensor:
        """Outputs whose best actions are a draw, given the codec's `noise`."""
        return self.action_codec.perturb(self(rows), noise)

    def apply_mask(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Rules out the actions that the observations' mask forbids, if they have one."""
        if not self.mask_part:
            return outputs
        return self.action_codec.masked(outputs, rows[..., self.mask_part.columns])

    # Its instructions.

    @property
    def needs_tasks(self) -> bool:
        return self.language.needs_tasks

    @property
    def instructions(self) -> tuple[str, ...]:
        """The task sentences that it trained on."""
        return self.language.tasks

    def check_tasks(self, sentences: Sequence[str]) -> None:
        """Refuses one that it cannot know."""
        self.language.check_tasks([sentences] if isinstance(sentences, str) else sentences)

    def encode_instructions(self, observations: Tree, tasks: Tasks = None) -> list[np.ndarray]:
        """Codes [B, size] for each Text part, and then for the tasks if it reads them."""
        return list(self.language.encode(observations, tasks).values())

    # Between the env's forms and the network's.

    def to_env(self, actions: np.ndarray) -> Tree:
        return self.action_codec.to_env(actions, self.action_centre, self.action_scale)

    def from_env(self, actions: Tensor) -> Tensor:
        """From flat actions, as a batch has them."""
        return self.action_codec.from_env(actions, self.action_centre, self.action_scale)

    def check_observations(self, observations: Tree) -> None:
        """They are read by position, so a DataFrame's columns must not be in another order."""
        self.packer.check(observations)
        for part in (part for part in self.schema.observations if part.kind != "text"):
            columns = getattr(leaf_at(observations, part.path), "columns", None)
            if part.names and columns is not None:
                given, wanted = ([name_key(str(n)) for n in each] for each in (columns, part.names))
                if any(a != b and a in wanted for a, b in zip(given, wanted, strict=True)):
                    order = ", ".join(part.names)
                    raise InputError(f"Give the columns of '{part.name}' in the order: {order}.")

    def pack(self, observations: Tree, tasks: Tasks = None) -> np.ndarray:  # [B, row size]
        rows, codes = self.packer.pack(observations), self.encode_instructions(observations, tasks)
        return np.hstack([rows, *codes]) if codes else rows

    def to_rows(self, observations: Tree, tasks: Tasks = None) -> Tensor:
        self.check_observations(observations)
        return torch.tensor(self.pack(observations, tasks), device=self.action_scale.device)

    def to_parts(self, observations: Tree, tasks: Tasks = None) -> list[Tensor]:
        """What a row is joined from: each part of the packer's, then each instruction's codes."""
        self.check_observations(observations)
        parts = [self.packer.values(observations, part) for part in self.packer.parts]
        parts += self.encode_instructions(observations, tasks)
        return [torch.tensor(part, device=self.action_scale.device) for part in parts]

    # The Policy protocol.

    def reset(self, envs: Envs = None, seeds: Sequence[int] | None = None) -> None:
        self._generators.reset(envs, seeds)

    def act(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tree:
        return self.best_actions(self.action_outputs(observations, envs, tasks))

    def observe(self, actions: Tree, rewards: np.ndarray, envs: Envs = None) -> None:
        pass

    @torch.no_grad()
    def action_outputs(
        self, observations: Tree, envs: Envs = None, tasks: Tasks = None
    ) -> Tensor:  # [B, action_size]
        """The outputs that it acts on: masked, and with its noise if it samples."""
        rows = self.to_rows(observations, tasks)
        outputs = self.perturbed(rows, self._noise(envs, len(rows))) if self.sample else self(rows)
        return self.apply_mask(outputs, rows)

    def sampled(self, outputs: Tensor, envs: Envs) -> Tensor:
        """If it samples, outputs whose best discrete actions are a draw."""
        if not self.sample:
            return outputs
        return self.action_codec.perturb(outputs, self._noise(envs, len(outputs)))

    def best_actions(self, outputs: Tensor) -> Tree:
        return self.to_env(self.action_codec.best(outputs.float().cpu().numpy()))

    def _noise(self, envs: Envs, count: int) -> Tensor:  # [count, action_size]
        draws = [self.action_codec.noise(g, 1) for g in self._generators.of(envs, count)]
        return self.action_scale.new_tensor(self.sampling_temperature * np.concatenate(draws))
