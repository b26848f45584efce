"""What fine-tuning learns from: its own episodes, and those of its datasets."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..base.episode import EpisodeTable
from ..base.monitor import warn
from ..base.parsing import about
from ..base.spaces import take
from ..base.state import Stateful
from ..data.images import as_seen
from ..data.learner import Batch
from ..data.mixture import Demos, joined
from ..data.replay import Ring
from .config import FinetuneConfig
from .residual import Residual
from .transitions import Trajectory, transitions

MOST_BYTES = 2**30  # of features, in each of the replays
BYTES_AT_ONCE = 2**22  # of features, in the batches that are drawn together


class Replay(Stateful):
    saved = ("online",)

    def __init__(
        self,
        config: FinetuneConfig,
        policy: Residual,
        from_success: bool,
        generator: np.random.Generator,
    ) -> None:
        self.config, self.policy, self.generator = config, policy, generator
        self.from_success, self.n_step = from_success, config.by_reward(from_success).n_step
        self.row_bytes = 2 * 4 * policy.actor.input_size
        self.online = Ring(min(config.max_steps, MOST_BYTES // self.row_bytes))
        self.datasets: list[Ring] = []
        self.weights: list[float] = []  # of the datasets

    def add(self, episode: Trajectory, ring: Ring | None = None) -> None:
        rows = transitions(self.policy, episode, self.config.gamma, self.n_step)
        (self.online if ring is None else ring).add(**rows)

    def add_datasets(self, datasets: Sequence[Demos]) -> None:
        """Of a large one, random episodes with as many steps as there will be of its own."""
        for demos in datasets:
            ring = Ring(self.online.capacity)
            with about(f"In {demos.owner}"):
                for episode in self._episodes(demos):
                    self.add(episode, ring)
                    if len(ring) == ring.capacity:
                        break
            if len(ring):
                self.datasets.append(ring)
                self.weights.append(demos.share or float(demos.table.step_offsets[-1]))
            else:
                missing = "success" if self.from_success else "rewards"
                warn(
                    f"Fine-tuning learns only from its own episodes, and not from {demos.owner}, "
                    f"which records no {missing}. `datasets = []` says so."
                )

    def batches(self, count: int) -> Iterator[Batch]:
        size = self.config.batch_size
        together = max(1, BYTES_AT_ONCE // (size * self.row_bytes))
        for first in range(0, count, together):
            rows = self.sample(size * min(together, count - first))
            for columns in zip(*(column.split(size) for column in rows.values()), strict=True):
                yield dict(zip(rows, columns, strict=True))

    def sample(self, count: int) -> Batch:
        """Up to half are the datasets', as in RLPD (Ball et al., 2023). A few demos get less."""
        logged, weights = sum(map(len, self.datasets)), np.array(self.weights)
        share = min(0.5, 2 * logged / (logged + len(self.online)))
        counts = self.generator.multinomial(count, [*share * weights / weights.sum(), 1 - share])
        rings = zip([*self.datasets, self.online], counts, strict=True)
        drawn = [(ring, ring.draw(self.generator, n)) for ring, n in rings]
        order, batch = self.generator.permutation(count), {}
        for name in self.online.columns:
            column = np.concatenate([ring.get(name, rows) for ring, rows in drawn])[order]
            batch[name] = torch.from_numpy(column).to(self.policy.action_scale.device)
        return batch

    def _episodes(self, demos: Demos) -> Iterator[Trajectory]:
        """Those that record what it learns from, in a random order."""
        policy, from_success, successes = (
            self.policy,
            self.from_success,
            demos.table.successes or [],
        )
        if from_success:
            usable = [i for i, success in enumerate(successes) if success is not None]
        else:
            usable = [] if demos.table.rewards is None else list(range(len(demos.table.endings)))
        if not usable:
            return
        table = joined([as_seen(demos, policy.schema, policy.packer)], policy.schema, self.config)
        for i in self.generator.permutation(usable).tolist():
            succeeded = from_success and bool(successes[i])
            episode = _trajectory(table, i, policy, succeeded or table.endings[i] == "terminated")
            if not (length := len(episode.actions)):
                continue
            if from_success:  # which is recorded for the last step alone
                last = np.arange(length) == length - 1
                episode = episode.rewarded_for(last & succeeded, self.config.gamma)
            yield episode


def _trajectory(table: EpisodeTable, i: int, policy: Residual, terminated: bool) -> Trajectory:
    """A last step with no next observation has a target only if it terminates."""
    rows = np.arange(*table.observation_offsets[i : i + 2])
    steps = np.arange(*table.step_offsets[i : i + 2])
    if len(rows) == len(steps):
        rows, steps = (np.append(rows, rows[-1]), steps) if terminated else (rows, steps[:-1])
    observations = policy.packer.pack_rows(table.observations, rows)
    if policy.language.size:
        sentence = table.tasks[i] if table.tasks else None
        codes = policy.encode_instructions(take(table.observations, rows), sentence)
        observations = np.hstack([observations, *codes])
    actions = policy.action_codec.flatten(take(table.actions, steps)) if len(steps) else steps
    rewards = np.zeros(len(steps)) if table.rewards is None else table.rewards[steps]
    return Trajectory(observations, actions, rewards, terminated)
