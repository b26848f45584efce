"""Demos as a student sees them: split, rid of outliers, and cut into batches."""

from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from gymnasium import Space

from ..base.episode import EpisodeTable
from ..base.errors import InputError
from ..base.monitor import warn
from ..base.packing import Packer
from ..base.spaces import Tree
from ..base.student_config import StudentConfig, Window
from ..nets.codec import make_codec
from ..nets.images import load_backbones
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy
from .learner import Batch
from .normalisers import (
    MAX_FITTED_VALUES,
    fit_action_scale,
    observation_moments,
    require_precision,
    spread,
)
from .outliers import clean_actions, clean_rewards
from .resident import resident_if_it_fits, send
from .split import held_out_spans

MAX_HELD_OUT_STEPS = 20_000  # scored at each validation
GATHERED_VALUES = 2**16  # small batches are made many at a time, which costs little more than one


def returns_to_go(rewards: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each step's own reward plus the later ones of its episode, undiscounted."""
    episodes = np.split(rewards.astype(np.float64), offsets[1:-1])
    return np.concatenate([episode[::-1].cumsum()[::-1] for episode in episodes])


class Labeler(Protocol):
    """The expert, for a config that `needs_expert`."""

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree]: ...


class TrainingData:
    """A learner may use `observation_space`, `action_space`, `device`, `fit` and `column`."""

    def __init__(
        self,
        table: EpisodeTable,
        config: StudentConfig,
        seed: int,
        device: str = "cpu",
        labeler: Labeler | None = None,
    ) -> None:
        self.labeler = labeler
        self.table, self.config, self.seed, self.device = table, config, seed, _indexed(device)
        self.observation_space, self.action_space = table.observation_space, table.action_space
        self.action_codec = make_codec(table.action_space)
        self.windows = config.windows(table.observation_space)
        self.packers = _packers(table.observation_space, apart="pictures" in self.windows)
        self.vector_packer = Packer(table.observation_space, "vectors")
        self.image_packer = Packer(table.observation_space, "pictures")
        self.lengths = np.diff(table.step_offsets)
        self.episode_of = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        needs = (*config.needs, "logits") if config.labels == "probabilities" else config.needs
        self.endings = self._endings()
        self.rewards = clean_rewards(table)
        self.columns = {name: self._make_column(name) for name in ("actions", *needs)}
        usable = self._usable_steps()
        # Where windows end. One over transitions must not reach a last step that is left out.
        self._stops = table.step_offsets[1:]
        if self.windows.keys() & {"next_observations", "terminated"}:
            self._stops = self._stops - (~usable[self._stops - 1] & (self.lengths > 1))
        self._split(usable)
        for name in self.columns.keys() & {"actions", "played_actions"}:
            self.columns[name], outliers = clean_actions(self.columns[name], self.action_codec)
            self.leave_out(outliers, "their action holds an outlier")
        require_precision(self)
        self._order = (-1, self.training_steps)
        self.resident = resident_if_it_fits(table, self.device)

    def _split(self, usable: np.ndarray) -> None:
        """Every student, whatever its seed and its choice of episodes, has the same held out."""
        table, config, held = self.table, self.config, np.zeros_like(usable)
        actions = self.action_codec.flatten(table.actions)
        spans = held_out_spans(table, actions, config.validation.fraction)
        for episode, start, stop in spans:
            held[table.step_offsets[episode] :][start:stop] = True
        whole = [span.episode for span in spans if not span.start]
        self.held_out_episodes = np.array(whole, int)
        self.held_out_blocks = [span for span in spans if span.start]  # of long episodes
        rest, returns = np.setdiff1d(np.arange(len(self.lengths)), whole), self._returns()
        chosen = config.choose_episodes(
            self.lengths[rest].tolist(), None if returns is None else returns[rest].tolist()
        )
        self.training_episodes = rest[list(chosen)]
        trained = np.isin(self.episode_of, self.training_episodes) & ~held
        self.training_steps = np.flatnonzero(trained & usable)
        self.held_out_steps = np.flatnonzero(held & usable)
        if not len(self.training_steps):
            raise InputError("No step of the demos has all that this student needs.")

    def leave_out(self, steps: np.ndarray, reason: str) -> None:
        """From training and from the held-out figures. Call it before any batch is drawn."""
        if len(steps) and len(kept := np.setdiff1d(self.training_steps, steps)):
            self.training_steps = kept
            self.held_out_steps = np.setdiff1d(self.held_out_steps, steps)
            episode = self.episode_of[steps[0]]
            step = steps[0] - self.table.step_offsets[episode]
            warn(
                f"Left out {len(steps):,} of the demos' {len(self.episode_of):,} steps, as "
                f"{reason}. The first is step {step} of episode {episode}."
            )

    def column(self, name: str) -> np.ndarray:
        """The training part of `actions`, or of a column that the config `needs`."""
        return self.columns[name][self.training_steps]

    def episode_returns(self) -> np.ndarray | None:
        """Of the training episodes."""
        returns = self._returns()
        return None if returns is None else returns[self.training_episodes]

    def _returns(self) -> np.ndarray | None:
        starts = self.table.step_offsets[:-1]
        return None if self.rewards is None else np.add.reduceat(self.rewards, starts)

    def vectors(self, steps: np.ndarray) -> np.ndarray:  # [N] -> [N, size]
        """All that these steps observe, but for pictures."""
        return self.vector_packer.pack_rows(self.table.observations, self.rows(steps))

    def pictures(self, steps: np.ndarray) -> np.ndarray:  # [N] -> [N, bytes]
        return self.image_packer.pack_rows(self.table.observations, self.rows(steps))

    def rows(self, steps: np.ndarray) -> np.ndarray:
        """Where these steps' observations are in the table."""
        table, episodes = self.table, self.episode_of[steps]
        return steps - table.step_offsets[episodes] + table.observation_offsets[episodes]

    @cached_property
    def observation_moments(self) -> Moments:
        return observation_moments(self)

    def fit(self, policy: NetworkPolicy, normalize: bool = True) -> None:
        """Fit the policy's normalisers on the training episodes, and move it to the device."""
        if normalize:
            policy.encoder.fit(self.observation_moments)
        fit_action_scale(policy, self, self.columns["actions"])
        load_backbones(policy)
        policy.to(self.device)

    def batch(self, update: int, share: slice = slice(None)) -> Batch:
        return next(self.batches(range(update, update + 1), share))

    def batches(self, updates: range, share: slice = slice(None)) -> Iterator[Batch]:
        """They run through a new shuffle each epoch, and each depends on its update alone."""
        size = self.config.batch_size
        together = max(1, GATHERED_VALUES // (size * self._sample_size))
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
                self._order = (epoch, self._epoch(np.random.default_rng([self.seed, 1, epoch])))
            pieces.append(self._order[1][position : position + wanted])
            start, wanted = start + len(pieces[-1]), wanted - len(pieces[-1])
        return np.concatenate(pieces)

    def _epoch(self, generator: np.random.Generator) -> np.ndarray:
        """Every step once; or as in VIPER (Bastani et al., 2018), more of those that matter."""
        steps, tie_weight = self.training_steps, self.config.tie_weight
        if tie_weight == 1 or "logits" not in self.columns:
            return generator.permutation(steps)
        probabilities = torch.from_numpy(self.column("logits")).double().softmax(-1).numpy()
        weights = tie_weight + (1 - tie_weight) * np.ptp(probabilities, axis=-1)
        return generator.choice(steps, len(steps), p=weights / weights.sum())

    def held_out_batches(self) -> Iterator[Batch]:
        window = self.config.window or 1
        most = min(MAX_HELD_OUT_STEPS // window, MAX_FITTED_VALUES // self._sample_size)
        steps = spread(self.held_out_steps[::window], max(1, most))
        size = max(self.config.batch_size, min(256 // window, 2**23 // self._sample_size))
        for start in range(0, len(steps), size):
            yield self.gather(steps[start : start + size])

    def gather(self, steps: np.ndarray, share: slice = slice(None)) -> Batch:
        """These steps, or the windows around them. A rank's `share` keeps the whole's weights."""
        return {name: column[0] for name, column in self._gather(steps[None], share).items()}

    def read(self, name: str, steps: np.ndarray) -> np.ndarray:
        """One column of `gather`, which reads no other."""
        return self._values(name, self._window(steps, self.windows.get(name))[0])

    @cached_property
    def _sample_size(self) -> int:
        """The observed numbers in one sample."""
        return sum(p.size * self.windows.get(n, Window()).size for n, p in self.packers.items())

    def _gather(self, steps: np.ndarray, share: slice) -> Batch:  # [batches, B]
        windows = {window: self._window(steps, window) for window in {None, *self.windows.values()}}
        real = windows[self.windows.get("actions")][1].astype(np.float32)
        weights = real / real.sum(tuple(range(1, real.ndim)), keepdims=True)
        batch = {"weights": send(weights[:, share], self.device)}
        for name in (*self.packers, *self.columns):
            rows, real = windows[window := self.windows.get(name)]
            batch[name] = self._on_device(name, rows[:, share])
            if window and window.edges == "pad":
                batch[f"{name}_mask"] = send(real[:, share], self.device)
        return batch

    def _window(self, steps: np.ndarray, window: Window | None) -> tuple[np.ndarray, np.ndarray]:
        """The steps [..., K] that stand in each one's window, and which of them are no padding."""
        if window is None:
            return steps, np.ones(steps.shape, bool)
        episodes = self.episode_of[steps][..., None]
        first, stop = self.table.step_offsets[episodes], self._stops[episodes]
        start = steps[..., None] - window.before
        if window.edges == "shift":
            start = np.maximum(np.minimum(start, stop - window.size), first)
        wanted = start + np.arange(window.size)
        inside = wanted.clip(first, stop - 1)
        return inside, (inside == wanted) | (window.edges == "repeat")

    def _values(self, name: str, steps: np.ndarray) -> np.ndarray:
        if not (observed := self._observed(name, steps)):
            return self.columns[name][steps]
        packer, rows = observed
        return packer.pack_rows(self.table.observations, rows).reshape(*steps.shape, packer.size)

    def _on_device(self, name: str, steps: np.ndarray) -> torch.Tensor:
        if self.resident and (observed := self._observed(name, steps)):
            return self.resident.pack_rows(*observed).unflatten(0, steps.shape)
        return send(self._values(name, steps), self.device)

    def _observed(self, name: str, steps: np.ndarray) -> tuple[Packer, np.ndarray] | None:
        """For a column of observations: its packer, and the table's rows for these steps."""
        successors = name == "next_observations"
        if not (successors or name in self.packers):
            return None
        rows = self.rows(steps)
        if successors:
            return self.packers["observations"], (rows + self.columns[name][steps]).ravel()
        return self.packers[name], rows.ravel()

    def _endings(self) -> np.ndarray:
        endings, config = self.table.endings, self.config
        if assumed := config.assumed_ending():
            return np.where(endings == "unknown", assumed, endings)
        if "terminated" in config.needs and (endings == "unknown").mean() > 0.5:
            can_assume = type(config).assumed_ending is not StudentConfig.assumed_ending
            raise InputError(
                f"'{config.algo}' needs to know how episodes ended, which most of these demos do "
                "not record."
                + can_assume
                * " Set its unknown_endings to 'terminated' or 'truncated'."
            )
        return endings

    def _usable_steps(self) -> np.ndarray:
        usable = np.ones(len(self.episode_of), bool)
        if "terminated" in self.columns:
            usable[self.table.step_offsets[1:] - 1] &= self.endings != "unknown"
        if "next_observations" in self.columns:  # a terminal step needs no successor
            usable &= (self.columns["next_observations"] > 0) | self._terminated()
        return usable

    def _terminated(self) -> np.ndarray:
        terminated = np.zeros(len(self.episode_of), bool)
        terminated[self.table.step_offsets[1:] - 1] = self.endings == "terminated"
        return terminated

    def _make_column(self, name: str) -> np.ndarray:
        table = self.table
        if name in ("actions", "played_actions"):
            intended = name == "actions" and self.config.labels != "played"
            if intended and "intended_actions" in table.extras:  # as the env's, or flat already
                flat = torch.tensor(table.extras["intended_actions"], dtype=self.action_codec.dtype)
                return flat.reshape(-1, *self.action_codec.shape).numpy()
            return self.action_codec.flatten(table.actions)
        if name == "timesteps":
            return np.arange(len(self.episode_of)) - table.step_offsets[self.episode_of]
        if name == "terminated":
            return self._terminated()
        if name == "next_observations":  # how many rows ahead it is: 0 where it is unknown
            ahead = np.ones(len(self.episode_of), np.int8)
            ahead[table.step_offsets[1:] - 1] = np.diff(table.observation_offsets) - self.lengths
            return ahead
        if name == "rewards" and self.rewards is not None:
            return self.rewards.astype(np.float32)
        if name == "returns_to_go" and self.rewards is not None:
            return returns_to_go(self.rewards, table.step_offsets).astype(np.float32)
        if name == "logits" and name in table.extras:
            return table.extras[name] / self.config.temperature
        if name in table.extras:
            return table.extras[name]
        missing = "rewards" if name == "returns_to_go" else name
        raise InputError(f"'{self.config.algo}' needs {missing}, which these demos do not record.")


def _indexed(device: str) -> torch.device:
    """With this rank's own GPU named, as the thread that reads ahead would take the first."""
    return (
        torch.device("cuda", torch.cuda.current_device())
        if device == "cuda"
        else torch.device(device)
    )


def _packers(space: Space, apart: bool) -> dict[str, Packer]:
    if not apart:
        return {"observations": Packer(space)}
    return {"observations": Packer(space, "vectors"), "pictures": Packer(space, "pictures")}
