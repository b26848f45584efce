"""A recurrent student's batches: whole episodes end to end. `positions` counts each one's steps.

Every step is seen, and those that are not to be learned from have no weight.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from .learner import Batch
from .resident import send
from .sampling import Epochs, batch_steps, spread

if TYPE_CHECKING:
    from .training_data import TrainingData

# A longer episode is cut into sequences, each of which starts with an empty memory.
MAX_STEPS = 1000
MAX_VALUES = 2**25  # observed numbers, which only large images reach. A batch's size is allowed


class Sequences:
    """Episodes of these lengths, each cut evenly into sequences of at most `longest` steps."""

    def __init__(self, lengths: np.ndarray, longest: int) -> None:
        sizes = np.ceil(lengths / np.ceil(lengths / longest)).astype(int)
        timesteps = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        self.positions = timesteps % np.repeat(sizes, lengths)
        self.offsets = np.append(np.flatnonzero(self.positions == 0), len(timesteps))
        self.lengths = np.diff(self.offsets)

    def holding(self, steps: np.ndarray) -> np.ndarray:
        """The numbers of those that hold any of these steps."""
        return np.unique(np.searchsorted(self.offsets, steps, side="right") - 1)

    def steps_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(*self.offsets[i : i + 2]) for i in numbers])


class SequenceBatches:
    """A batch has as many sequences as hold `batch_size` steps on average, and at least one."""

    def __init__(
        self,
        data: "TrainingData",
        steps_by_share: Sequence[np.ndarray],
        importance: np.ndarray | None,  # of each of the training steps
        sample_size: int,
    ) -> None:
        self.data, batch_size = data, data.config.batch_size
        self.longest = min(MAX_STEPS, max(batch_size, MAX_VALUES // sample_size))
        self.sequences = Sequences(np.diff(data.table.step_offsets), self.longest)
        self.weights = np.zeros(len(data.episode_of), np.float32)
        self.weights[data.training_steps] = 1 if importance is None else importance
        groups = [self.sequences.holding(steps) for steps in steps_by_share]
        self.epochs = [Epochs(numbers, None, data.seed, i) for i, numbers in enumerate(groups)]
        mean_length = np.dot(data.shares, [self.sequences.lengths[each].mean() for each in groups])
        self.count = max(1, round(batch_size / mean_length))

    def training(self, updates: range, rank: slice) -> Iterator[Batch]:
        count = max(self.count, rank.step or 1)  # each rank needs one
        for update in updates:
            (numbers,) = batch_steps(
                self.epochs, self.data.shares, range(update, update + 1), count
            )
            everyone, own = map(self.sequences.steps_of, (numbers, numbers[rank]))
            yield self._batch(own, self.weights[own] / self.weights[everyone].sum())

    def held_out(self, most_steps: int) -> Iterator[Batch]:
        held = np.zeros_like(self.weights)
        held[self.data.held_out_steps] = 1
        numbers = self.sequences.holding(self.data.held_out_steps)
        steps_in_all = max(most_steps, self.sequences.lengths[numbers].sum())
        numbers = spread(numbers, max(1, len(numbers) * most_steps // steps_in_all))
        for first in range(0, len(numbers), self.count):
            steps = self.sequences.steps_of(numbers[first : first + self.count])
            yield self._batch(steps, held[steps] / held[steps].sum())

    def _batch(self, steps: np.ndarray, weights: np.ndarray) -> Batch:
        """Each step's weight is divided among the actions that are predicted at it."""
        batch, device = self.data.gather(steps), self.data.device
        chunks = batch["weights"].reshape(len(steps), -1)  # 0 past an episode's end
        chunks = chunks / chunks.sum(1, keepdim=True).clamp(min=1e-20)
        chunks = chunks * send(weights, device)[:, None]
        positions = send(self.sequences.positions[steps], device)
        return {**batch, "weights": chunks.view_as(batch["weights"]), "positions": positions}
