"""Demos as a student sees them: split by episode, and cut into batches."""

from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from gymnasium.spaces import Discrete

from ..base.episode import EpisodeTable
from ..base.errors import InputError
from ..base.packing import Packer
from ..base.spaces import take
from ..base.student_config import StudentConfig
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy
from .learner import Batch

MAX_HELD_OUT_STEPS = 20_000  # scored at each validation
GATHERED_VALUES = 2**16  # small batches are made many at a time, which costs little more than one
MAX_FITTED_VALUES = 2**26  # observed numbers that a normaliser is fitted on


def returns_to_go(rewards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each step's own reward plus the later ones of its episode, undiscounted."""
    episodes = np.split(rewards.astype(np.float64), offsets[1:-1])
    return np.concatenate([episode[::-1].cumsum()[::-1] for episode in episodes])


class Labeller(Protocol):
    """The expert, for a config that `needs_expert`."""

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]: ...


class TrainingData:
    """A learner may use `observation_space`, `action_space`, `device`, `fit` and `column`."""

    def __init__(
        self,
        table: EpisodeTable,
        config: StudentConfig,
        seed: int,
        device: str = "cpu",
        coach: Labeller | None = None,
    ) -> None:
        self.coach = coach
        self.table, self.config, self.seed, self.device = table, config, seed, torch.device(device)
        self.observation_space, self.action_space = table.observation_space, table.action_space
        self.packer = Packer(table.observation_space)
        self.lengths = np.diff(table.step_offsets)
        self.episode_of = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        needs = (*config.needs, "logits") if config.labels == "probabilities" else config.needs
        self.endings = self._endings()
        self.columns = {name: self._make_column(name) for name in ("actions", *needs)}

        episodes = np.random.default_rng([seed, 0]).permutation(self._chosen_episodes())
        fraction = config.validation.fraction
        held = min(len(episodes) - 1, max(1, round(fraction * len(episodes)))) if fraction else 0
        self.held_out_episodes, self.training_episodes = episodes[:held], episodes[held:]
        self.training_steps = self._steps_of(self.training_episodes)
        self.held_out_steps = self._steps_of(self.held_out_episodes)
        if not len(self.training_steps):
            raise InputError("No step of the demos has all that this student needs.")
        self._order = (-1, self.training_steps)

    def column(self, name: str) -> np.ndarray:
        """The training part of `actions`, or of a column that the config `needs`."""
        return self.columns[name][self.training_steps]

    def episode_returns(self) -> np.ndarray | None:
        """Of the training episodes."""
        returns = self.table.returns()
        return None if returns is None else returns[self.training_episodes]

    @cached_property
    def observation_moments(self) -> Moments:
        count = max(1000, MAX_FITTED_VALUES // self.packer.size)
        steps, moments = _spread(self.training_steps, count), Moments()
        for piece in np.array_split(steps, 1 + len(steps) * self.packer.size // 2**22):
            moments.add(self._observations(piece))
        return moments

    def fit(self, policy: NetworkPolicy, normalize: bool = True) -> None:
        """Fit the policy's normalisers on the training episodes, and move it to the device."""
        if normalize:
            policy.encoder.fit(self.observation_moments)
        if not policy.bounded_actions.all():
            actions, free = self.column("actions"), torch.from_numpy(~policy.bounded_actions)
            policy.action_centre[free] = torch.from_numpy(actions.mean(0))[free]
            policy.action_scale[free] = torch.from_numpy(actions.std(0) + 1e-6)[free]
        policy.to(self.device)

    def batch(self, update: int, share: slice = slice(None)) -> Batch:
        return next(self.batches(range(update, update + 1), share))

    def batches(self, updates: range, share: slice = slice(None)) -> Iterator[Batch]:
        """They run through a new shuffle each epoch, and each depends on its update alone."""
        size = self.config.batch_size
        together = max(1, GATHERED_VALUES // (size * (self.config.window or 1) * self.packer.size))
        for first in updates[::together]:
            count = min(together, updates.stop - first)
            many = self._gather(self._shuffled(first * size, count * size).reshape(-1, size), share)
            for columns in zip(*(column.unbind() for column in many.values()), strict=True):
                yield dict(zip(many, columns, strict=True))

    def _shuffled(self, start: int, wanted: int) -> np.ndarray:
        pieces = []
        while wanted:
            epoch, position = divmod(start, len(self.training_steps))
            if self._order[0] != epoch:
                generator = np.random.default_rng([self.seed, 1, epoch])
                self._order = (epoch, generator.permutation(self.training_steps))
            pieces.append(self._order[1][position : position + wanted])
            start, wanted = start + len(pieces[-1]), wanted - len(pieces[-1])
        return np.concatenate(pieces)

    def held_out_batches(self) -> Iterator[Batch]:
        window = self.config.window or 1
        most = min(MAX_HELD_OUT_STEPS, 2**26 // self.packer.size)
        steps = _spread(self.held_out_steps[::window], max(1, most // window))
        size = max(self.config.batch_size, 256 // window)
        for start in range(0, len(steps), size):
            yield self.gather(steps[start : start + size])

    def gather(self, steps: np.ndarray, share: slice = slice(None)) -> Batch:
        """These steps, or the windows around them. A rank's `share` keeps the whole's weights."""
        return {name: column[0] for name, column in self._gather(steps[None], share).items()}

    def _gather(self, steps: np.ndarray, share: slice) -> Batch:  # [batches, B]
        real = np.ones(steps.shape, np.float32)
        if (window := self.config.window) is not None:
            # A window is centred on its step, and moved to fit inside the episode. If the episode
            # is shorter, padding follows it, where causal attention cannot see it.
            episodes = self.episode_of[steps]
            first, stop = self.table.step_offsets[episodes], self.table.step_offsets[episodes + 1]
            start = np.maximum(np.minimum(steps - window // 2, stop - window), first)
            steps = start[..., None] + np.arange(window)
            real = (steps < stop[..., None]).astype(np.float32)
            steps = np.minimum(steps, stop[..., None] - 1)
        weights = real / real.sum(tuple(range(1, real.ndim)), keepdims=True)
        steps, weights = steps[:, share], weights[:, share]
        batch = {"observations": self._observations(steps), "weights": weights}
        for name, column in self.columns.items():
            values = column[steps]
            batch[name] = (
                self._observations(steps, values) if name == "next_observations" else values
            )
        return {name: self._on_device(torch.from_numpy(values)) for name, values in batch.items()}

    def _on_device(self, values: torch.Tensor) -> torch.Tensor:
        if self.device.type == "cpu":
            return values
        return values.pin_memory().to(self.device, non_blocking=True)

    def _chosen_episodes(self) -> np.ndarray:
        episodes, returns = np.arange(len(self.lengths)), self.table.returns()
        if (fraction := getattr(self.config, "top_fraction", 1)) < 1:
            if returns is None:
                raise InputError("top_fraction needs rewards, which these demos do not record.")
            best = np.argsort(-returns, kind="stable")
            return np.sort(best[: max(1, round(fraction * len(episodes)))])
        if most := getattr(self.config, "demo_steps", None):
            return episodes[: max(1, np.count_nonzero(self.table.step_offsets[1:] <= most))]
        return episodes

    def _endings(self) -> np.ndarray:
        endings, assumed = self.table.endings, getattr(self.config, "unknown_endings", None)
        if assumed:
            return np.where(endings == "unknown", assumed, endings)
        if "terminated" in self.config.needs and (endings == "unknown").all():
            known = hasattr(self.config, "unknown_endings")
            raise InputError(
                f"'{self.config.algo}' needs to know how episodes ended, which these demos do not "
                "record." + known * " Set its unknown_endings to 'terminated' or 'truncated'."
            )
        return endings

    def _observations(self, steps: np.ndarray, ahead: np.ndarray | int = 0) -> np.ndarray:
        table, episodes = self.table, self.episode_of[steps]
        rows = steps - table.step_offsets[episodes] + table.observation_offsets[episodes] + ahead
        return self.packer.pack(take(table.observations, rows.ravel())).reshape(*steps.shape, -1)

    def _steps_of(self, episodes: np.ndarray) -> np.ndarray:
        chosen = np.isin(self.episode_of, episodes)
        if "terminated" in self.columns:
            chosen[self.table.step_offsets[1:] - 1] &= self.endings != "unknown"
        if "next_observations" in self.columns:  # a terminal step needs no successor
            chosen &= (self.columns["next_observations"] > 0) | self._terminated()
        return np.flatnonzero(chosen)

    def _terminated(self) -> np.ndarray:
        terminated = np.zeros(len(self.episode_of), bool)
        terminated[self.table.step_offsets[1:] - 1] = self.endings == "terminated"
        return terminated

    def _make_column(self, name: str) -> np.ndarray:
        table = self.table
        if name in ("actions", "played_actions"):
            intended = name == "actions" and self.config.labels != "played"
            actions = (
                table.extras.get("intended_actions", table.actions) if intended else table.actions
            )
            if isinstance(table.action_space, Discrete):
                return actions.astype(np.int64)
            return actions.reshape(len(actions), -1).astype(np.float32)
        if name == "timesteps":
            return np.arange(len(self.episode_of)) - table.step_offsets[self.episode_of]
        if name == "terminated":
            return self._terminated()
        if name == "next_observations":  # how many rows ahead it is: 0 where it is unknown
            ahead = np.ones(len(self.episode_of), np.int8)
            ahead[table.step_offsets[1:] - 1] = np.diff(table.observation_offsets) - self.lengths
            return ahead
        if name == "rewards" and table.rewards is not None:
            return table.rewards.astype(np.float32)
        if name == "returns_to_go" and table.rewards is not None:
            return returns_to_go(table.rewards, table.step_offsets).astype(np.float32)
        if name == "logits" and name in table.extras:
            return table.extras[name] / self.config.temperature
        if name in table.extras:
            return table.extras[name]
        missing = "rewards" if name == "returns_to_go" else name
        raise InputError(f"'{self.config.algo}' needs {missing}, which these demos do not record.")


def _spread(steps: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the steps, evenly spaced."""
    return steps if len(steps) <= most else steps[np.linspace(0, len(steps) - 1, most).astype(int)]
