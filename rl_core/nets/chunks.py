"""A policy that predicts `horizon` actions from `history` observations, and executes some."""

import sys
from collections.abc import Mapping, Sequence
from math import tau
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from ..base.errors import InputError
from ..base.policy import Envs, Tasks
from ..base.spaces import Tree
from .encoders import SplitRows
from .features import make_encoder
from .memory import History, MemoryPolicy, rows_at
from .recurrent import Recurrence


class ChunkPolicy(MemoryPolicy):
    """Subclasses give `generate`. A chunk is actions as offsets from an anchor, standardised.

    An action whose anchor is one of the `angles` is an angle too. The setting `wrapped_actions`
    lists these, each with the centre of the turn that it stays in, or None for its anchor's.

    A `recurrent` one sees every step of its episode, through an LSTM over the encoder's features.
    """

    chunk_mean: Tensor
    chunk_scale: Tensor
    anchor_columns: Tensor
    is_angle: Tensor
    turn_centres: Tensor  # NaN for an action that is not wrapped when acting

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.horizon, self.execute = settings["horizon"], settings["execute"]
        self.history = History(settings["history"])
        self.feature_size, self.recurrence = self.encoder.size, None
        if settings.get("recurrent"):
            self.recurrence = Recurrence(self.encoder.size, settings["lstm_size"])
            self.feature_size += self.recurrence.size
            self.history = History(sys.maxsize)  # it keeps no observations, only a state
            self.history.hold("state", np.arange(0), torch.zeros(0, *self.recurrence.state_shape))
        self.rows: SplitRows = self.encoder.rows
        self.vectors = self.rows.vectors
        self.anchor = settings["relative_to"] and self.vectors.columns_of(settings["relative_to"])
        if self.anchor and (self.action_codec.logits or len(self.anchor) != self.action_size):
            raise InputError(
                f"relative_to names {len(self.anchor)} numbers, which needs as many continuous "
                f"actions, and these are {action_space}."
            )
        self.register_buffer("chunk_mean", torch.zeros(self.horizon, self.action_size))
        self.register_buffer("chunk_scale", torch.ones(self.horizon, self.action_size))
        anchor = torch.tensor(self.anchor or [], dtype=torch.long)  # a list would be on the host
        self.register_buffer("anchor_columns", anchor, persistent=False)
        self.wrap_actions(dict(settings.get("wrapped_actions", ())))

    def build_encoder(self) -> Any:
        histories = self.settings["history"], self.settings["picture_history"]
        return make_encoder(self.observation_space, self.settings, *histories)

    def generate(self, features: Tensor, noise: Tensor | None) -> Tensor:
        """Chunks [B, horizon, action_size] for features [B, feature_size]."""
        raise NotImplementedError

    def features(self, vectors: Tensor, images: Tensor, positions: Tensor | None = None) -> Tensor:
        """Of windows of observations [B, steps, size]. A recurrent one takes whole episodes."""
        features = self.encoder(vectors, images)
        if self.recurrence and positions is None:
            raise InputError("A recurrent policy needs whole episodes, and this learner has steps.")
        return self.recurrence(features, positions) if self.recurrence else features

    def plan(self, features: Tensor, vectors: Tensor, noise: Tensor | None = None) -> Tensor:
        """Outputs [B, horizon, action_size], for the features of these windows of observations."""
        chunks = self.generate(features, noise)
        outputs = chunks * self.chunk_scale + self.chunk_mean + self._anchors(vectors)
        if self.mask_part:  # which is known for the first action alone
            mask = next(p for p in self.vectors.parts if p.path == self.mask_part.path)
            first = self.action_codec.masked(outputs[:, :1], vectors[:, -1:, mask.columns])
            return torch.cat([first, outputs[:, 1:]], dim=1)
        return outputs

    def to_chunks(self, actions: Tensor, vectors: Tensor) -> Tensor:
        """What `generate` should give, for continuous flat actions [B, horizon, action_size]."""
        return (self.offsets(actions, vectors) - self.chunk_mean) / self.chunk_scale

    def offsets(self, actions: Tensor, vectors: Tensor) -> Tensor:
        return self.from_env(self.unwrap_angles(actions, vectors)) - self._anchors(vectors)

    def _anchors(self, vectors: Tensor) -> Tensor | float:
        return self.from_env(vectors[:, -1:, self.anchor_columns]) if self.anchor else 0.0

    # Angles. `plan` and its labels go on smoothly from the anchor; only acting wraps them.

    def wrap_actions(self, centres: Mapping[int, float | None]) -> None:  # by action
        self.wrapped_actions = centres
        if centres:
            self.settings["wrapped_actions"] = [list(pair) for pair in sorted(centres.items())]
        columns = range(self.action_size)
        is_angle = torch.tensor([column in centres for column in columns])
        turn_centres = np.array([centres.get(column) for column in columns], np.float32)
        self.register_buffer("is_angle", is_angle, persistent=False)
        self.register_buffer("turn_centres", torch.from_numpy(turn_centres), persistent=False)

    def unwrap_angles(self, actions: Tensor, vectors: Tensor) -> Tensor:  # flat [B, horizon, size]
        """Each angle is moved by whole turns to lie near the one before, or near its anchor."""
        if not self.wrapped_actions:
            return actions
        changes = actions.diff(dim=1, prepend=vectors[:, -1:, self.anchor_columns])
        return actions - tau * (changes / tau).round().cumsum(1) * self.is_angle

    def _wrapped(self, outputs: Tensor) -> Tensor:  # [..., action_size]
        if not self.wrapped_actions:
            return outputs
        turns = (outputs * self.action_scale + self.action_centre - self.turn_centres) / tau
        moved = outputs - tau * turns.round() / self.action_scale
        return torch.where(self.turn_centres.isnan(), outputs, moved)

    # Acting.

    @property
    def remembers(self) -> bool:
        return self.history.length > 1 or self.horizon > 1 or self.noise_shape is not None

    def forward(self, rows: Tensor, positions: Tensor | None = None) -> Tensor:
        """For one that predicts one action from one observation, or from the episode so far."""
        vectors, images = self._split(rows[:, None])
        return self._wrapped(self.plan(self.features(vectors, images, positions), vectors)[:, 0])

    def recall(self, parts: Sequence[Tensor], **episode: Tensor) -> Tensor:
        if self.recurrence:
            rows = torch.cat([part.float().unsqueeze(-1).flatten(1) for part in parts], dim=1)
            vectors, images = self._split(rows[:, None])
            features, vectors = self.recurrence.last(self.encoder(vectors, images)), vectors[-1:]
        else:
            back = torch.arange(self.history.length - 1, -1, -1, device=parts[0].device)
            vectors, images = self._split(rows_at(parts, back)[None])
            features = self.encoder(vectors, images)
        noise = episode["noise"][None] if self.noise_shape else None
        return self._wrapped(self.plan(features, vectors, noise)[0, : self.execute])

    def describe(self) -> dict[str, Any]:
        whole_episode = {"context": None} if self.recurrence else {}
        return super().describe() | {"execute": self.execute} | whole_episode

    @torch.inference_mode()
    def action_outputs(self, observations: Tree, envs: Envs = None, tasks: Tasks = None) -> Tensor:
        if not self.remembers:
            return super().action_outputs(observations, envs, tasks)
        rows, history = self.to_rows(observations, tasks), self.history
        ids = history.admit(envs, len(rows))
        turns = self._turns(ids, rows[:, self.packer.size :])
        if self.recurrence:
            self._remember(ids, rows)
        else:
            history.put("rows", ids, rows)
        if len(due := ids[turns == 0]):
            history.hold("plan", due, self._plan_for(due))
        outputs = history.held("plan", ids)[torch.arange(len(ids)), torch.from_numpy(turns)]
        history.steps[ids] += 1
        return self.sampled(outputs, envs)

    def _turns(self, ids: np.ndarray, codes: Tensor) -> np.ndarray:
        """Each env's place in its chunk. A new instruction starts a new one."""
        history, steps = self.history, self.history.steps[ids]
        if self.language.size:
            told_at = torch.from_numpy(steps)  # the step at which its instruction was given
            if steps.any():
                same = (codes == history.held("codes", ids)).all(1).cpu()
                told_at = history.held("told_at", ids).where(same & (told_at > 0), told_at)
            history.hold("codes", ids, codes)
            history.hold("told_at", ids, told_at)
            steps = steps - told_at.numpy()
        return steps % self.execute

    def _remember(self, ids: np.ndarray, rows: Tensor) -> None:
        assert self.recurrence
        vectors, images = self._split(rows[:, None])
        state = self.history.held("state", ids).to(rows.device)
        features, state = self.recurrence.step(self.encoder(vectors, images), state)
        for name, values in (("state", state), ("features", features), ("vectors", vectors)):
            self.history.hold(name, ids, values)

    def _plan_for(self, ids: np.ndarray) -> Tensor:
        history, noise = self.history, None
        if self.recurrence:
            features, vectors = history.held("features", ids), history.held("vectors", ids)
        else:
            steps = np.maximum(history.steps[ids, None] + np.arange(1 - history.length, 1), 0)
            vectors, images = self._split(history.get("rows", ids, steps))
            features = self.encoder(vectors, images)
        if self.noise_shape:
            generators = self._generators.of(ids.tolist(), len(ids))
            draws = [g.standard_normal(self.noise_shape, np.float32) for g in generators]
            noise = self.action_scale.new_tensor(np.stack(draws))
        return self._wrapped(self.plan(features, vectors, noise).float())

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:  # [B, history, row size]
        """As the encoder takes them."""
        vectors, images = self.rows.split(rows)
        return vectors, images[:, -self.settings["picture_history"] :]
