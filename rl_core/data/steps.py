"""The steps of a student's datasets: aligned, joined, and split into training and held-out."""

from collections.abc import Collection, Sequence

import numpy as np

from ..base.errors import InputError
from ..base.monitor import warn
from ..base.packing import Packer
from ..base.schema import Schema
from ..base.spaces import concatenate
from ..base.student_config import StudentConfig, Window
from ..nets.codec import make_codec
from .columns import Columns
from .mixture import Demos, aligned, joined
from .sampling import spread
from .split import held_out_spans


class Steps:
    """Steps and episodes are counted through all the datasets, end to end."""

    def __init__(
        self,
        datasets: Sequence[Demos],
        schema: Schema,
        config: StudentConfig,
        depth_images: Collection[str],
    ) -> None:
        self.datasets, self.schema, self.config = datasets, schema, config
        # Of every batch. Datasets that are pooled have one share together.
        self.shares = [demos.share for demos in datasets if demos.share] or [1.0]
        self.observation_space, self.action_space = schema.observation_space, schema.action_space
        self.action_codec = make_codec(self.action_space)
        self.windows = config.windows(self.observation_space)
        self.packer = Packer(self.observation_space, None, depth_images)
        self.vector_packer = Packer(self.observation_space, "vectors", depth_images)
        self.image_packer = Packer(self.observation_space, "images", depth_images)

        intended = () if config.labels == "played" else ("intended_actions",)
        converted = [aligned(d, schema, (*config.batch_columns, *intended)) for d in datasets]
        each = [Columns(demos, config, self.action_codec) for demos in converted]
        self.table = joined([demos.table for demos in converted])
        self.columns = concatenate([columns.values for columns in each])
        rewards = [columns.rewards for columns in each if columns.rewards is not None]
        self.rewards = np.concatenate(rewards) if len(rewards) == len(each) else None
        self.endings = np.concatenate([columns.endings for columns in each])
        self.starts = np.cumsum([0, *(columns.steps for columns in each)])  # of each dataset
        self.lengths = np.diff(self.table.step_offsets)
        self.episode_of = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)

        usable = np.concatenate([columns.usable for columns in each])
        # Where windows end. One over transitions must not reach a last step that is left out.
        self._stops = self.table.step_offsets[1:]
        if self.windows.keys() & {"next_observations", "terminated"}:
            self._stops = self._stops - (~usable[self._stops - 1] & (self.lengths > 1))
        self._split(usable)
        outliers = np.concatenate([columns.outliers for columns in each])
        self.leave_out(np.flatnonzero(outliers), "their action holds an outlier")

    def _split(self, usable: np.ndarray) -> None:
        """Every student holds out the same of a dataset, whatever its seed and other datasets."""
        fraction, held = self.config.validation.fraction, np.zeros_like(usable)
        self.held_out = [held_out_spans(demos.table, fraction) for demos in self.datasets]
        for demos, spans, first in zip(self.datasets, self.held_out, self.starts, strict=False):
            for episode, start, stop in spans:
                held[first + demos.table.step_offsets[episode] :][start:stop] = True
        returns, chosen = self._returns(), []
        for steps in self.by_share(np.flatnonzero(~held)):
            episodes = np.unique(self.episode_of[steps])
            own_returns = None if returns is None else returns[episodes].tolist()
            wanted = self.config.choose_episodes(self.lengths[episodes].tolist(), own_returns)
            chosen.append(episodes[list(wanted)])
        self.training_episodes = np.concatenate(chosen)
        trained = np.isin(self.episode_of, self.training_episodes) & ~held
        self.training_steps = np.flatnonzero(trained & usable)
        self.held_out_steps = np.flatnonzero(held & usable)
        for demos, steps in zip(self.datasets, self.by_share(self.training_steps), strict=False):
            if not len(steps):
                raise InputError(f"No step of {demos.owner} has all that this student needs.")

    def by_share(self, steps: np.ndarray) -> list[np.ndarray]:
        return np.split(steps, np.searchsorted(steps, self.starts[1 : len(self.shares)]))

    def leave_out(self, steps: np.ndarray, reason: str) -> None:
        """From training and from the held-out figures. Call it before any batch is drawn."""
        if not len(steps):
            return
        kept = np.setdiff1d(self.training_steps, steps)
        if all(map(len, self.by_share(kept))):
            self.training_steps = kept
            self.held_out_steps = np.setdiff1d(self.held_out_steps, steps)
            dataset = np.searchsorted(self.starts, steps[0], side="right") - 1
            first = self.datasets[dataset].locate(steps[0] - self.starts[dataset])
            warn(
                f"Left out {len(steps):,} of the demos' {len(self.episode_of):,} steps, as "
                f"{reason}. The first is {first}."
            )

    # What learners and normalisers read.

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

    def sample(self, most: int) -> np.ndarray:
        """Training steps to fit scales on: in order, and roughly by the datasets' shares."""
        groups = list(zip(self.by_share(self.training_steps), self.shares, strict=True))
        total = min(most, max(2000, min(len(steps) / share for steps, share in groups)))
        return np.concatenate(
            [spread(steps, max(1, int(total * share))) for steps, share in groups]
        )

    def vectors(self, steps: np.ndarray) -> np.ndarray:  # [...] -> [..., size]
        """All that these steps observe, but for images."""
        return self.packed(self.vector_packer, self.rows(steps))

    def images(self, steps: np.ndarray) -> np.ndarray:  # [...] -> [..., pixels]
        return self.packed(self.image_packer, self.rows(steps))

    def rows(self, steps: np.ndarray) -> np.ndarray:
        """Where these steps' observations are in the table."""
        table, episodes = self.table, self.episode_of[steps]
        return steps - table.step_offsets[episodes] + table.observation_offsets[episodes]

    def window(self, steps: np.ndarray, window: Window | None) -> tuple[np.ndarray, np.ndarray]:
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

    def packed(self, packer: Packer, rows: np.ndarray) -> np.ndarray:
        packed = packer.pack_rows(self.table.observations, rows.ravel())
        return packed.reshape(*rows.shape, packer.size)
