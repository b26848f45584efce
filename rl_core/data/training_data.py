"""What a student is built from, and its batches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from ..base.episode import EpisodeTable
from ..base.spaces import Tree
from ..base.student_config import StudentConfig, Window
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy
from .init import Init, start_from_init
from .learner import Batch
from .mixture import Demos
from .normalisers import MAX_FITTED_VALUES, fit_policy, observation_moments, require_precision
from .preparation import require_observed_task, resolve
from .resident import resident_if_it_fits, send
from .sampling import Epochs, batch_steps, spread
from .steps import Steps

MAX_HELD_OUT_STEPS = 20_000  # scored at each validation
GATHERED_VALUES = 2**16  # small batches are made many at a time, which costs little more than one


class Labeler(Protocol):
    """The expert, for a config that `needs_expert`."""

    def correct(
        self, student: NetworkPolicy, steps: int, num_envs: int, generator: np.random.Generator
    ) -> tuple[np.ndarray, Tree]: ...


class TrainingData(Steps):
    """A learner may use the two spaces, `device`, `init`, `fit` and `column`."""

    def __init__(
        self,
        datasets: EpisodeTable | Sequence[Demos],
        config: StudentConfig,
        seed: int,
        device: str = "cpu",
        labeler: Labeler | None = None,
        init: Init | None = None,
    ) -> None:
        datasets = [Demos(datasets)] if isinstance(datasets, EpisodeTable) else datasets
        schema, config = resolve(datasets, config, init)
        settings = init.policy.settings if init else dict(config)
        super().__init__(datasets, schema, config, settings.get("depth_images", ()))
        self.seed, self.device, self.labeler = seed, _indexed(device), labeler
        self.init: Any = init and init.copy_for(config, schema)  # the policy to go on training
        self.init_kind = init and init.kind
        self.critics: Mapping[str, torch.Tensor] = init.critics if init else {}
        self.started_from_init: list[NetworkPolicy] = []
        self.packers = {"observations": self.packer}  # by their columns in a batch
        if "pictures" in self.windows:
            self.packers = {"observations": self.vector_packer, "pictures": self.image_packer}
        require_observed_task(self)
        require_precision(self)
        self.resident = resident_if_it_fits(self.table, self.device)

    @cached_property
    def observation_moments(self) -> Moments:
        return observation_moments(self)

    def fit(self, policy: NetworkPolicy, normalize: bool = True) -> None:
        """Fit the policy's normalisers, or give it the init's with its weights; and move it."""
        if self.init is None:
            fit_policy(policy, self, normalize)
        else:
            start_from_init(policy, self)
            self.started_from_init.append(policy)
        policy.to(self.device)

    # Batches. A rank takes its `rows` of each, which keep the weights that they have in the whole.

    def batch(self, update: int, rows: slice = slice(None)) -> Batch:
        return next(self.batches(range(update, update + 1), rows))

    def batches(self, updates: range, rows: slice = slice(None)) -> Iterator[Batch]:
        size = self.config.batch_size
        together = max(1, GATHERED_VALUES // (size * self._sample_size))
        for first in range(0, len(updates), together):
            steps = batch_steps(self._epochs, self.shares, updates[first : first + together], size)
            many = self._gather(steps, rows)
            for columns in zip(*(column.unbind() for column in many.values()), strict=True):
                yield dict(zip(many, columns, strict=True))

    def held_out_batches(self) -> Iterator[Batch]:
        window = self.config.window or 1
        most = min(MAX_HELD_OUT_STEPS // window, MAX_FITTED_VALUES // self._sample_size)
        steps = spread(self.held_out_steps[::window], max(1, most))
        size = max(self.config.batch_size, min(256 // window, 2**23 // self._sample_size))
        for start in range(0, len(steps), size):
            yield self.gather(steps[start : start + size])

    def gather(self, steps: np.ndarray, rows: slice = slice(None)) -> Batch:
        """These steps, or the windows around them."""
        return {name: column[0] for name, column in self._gather(steps[None], rows).items()}

    @cached_property
    def _epochs(self) -> list[Epochs]:
        groups = enumerate(self.by_share(self.training_steps))
        return [Epochs(steps, self._importance(steps), self.seed, i) for i, steps in groups]

    def _importance(self, steps: np.ndarray) -> np.ndarray | None:
        """As in VIPER (Bastani et al., 2018): steps count less where the expert's actions tie."""
        tie_weight = self.config.tie_weight
        if tie_weight == 1 or "logits" not in self.columns:
            return None
        probabilities = torch.from_numpy(self.columns["logits"][steps]).double().softmax(-1).numpy()
        return tie_weight + (1 - tie_weight) * np.ptp(probabilities, axis=-1)

    @cached_property
    def _sample_size(self) -> int:
        """The observed numbers in one sample."""
        return sum(p.size * self.windows.get(n, Window()).size for n, p in self.packers.items())

    def _gather(self, steps: np.ndarray, rows: slice) -> Batch:  # [batches, B]
        windows = {window: self.window(steps, window) for window in {None, *self.windows.values()}}
        real = windows[self.windows.get("actions")][1].astype(np.float32)
        weights = real / real.sum(tuple(range(1, real.ndim)), keepdims=True)
        batch = {"weights": send(weights[:, rows], self.device)}
        for name in (*self.packers, *self.columns):
            window = self.windows.get(name)
            wanted, real = windows[window]
            batch[name] = self._read(name, wanted[:, rows])
            if window and window.edges == "pad":
                batch[f"{name}_mask"] = send(real[:, rows], self.device)
        return batch

    def _read(self, name: str, steps: np.ndarray) -> torch.Tensor:
        if name in self.packers:
            packer, rows = self.packers[name], self.rows(steps)
        elif name == "next_observations":
            packer, rows = (
                self.packers["observations"],
                self.rows(steps) + self.columns[name][steps],
            )
        else:
            return send(self.columns[name][steps], self.device)
        if self.resident:
            return self.resident.pack_rows(packer, rows.ravel()).unflatten(0, rows.shape)
        return send(self.packed(packer, rows), self.device)


def _indexed(device: str) -> torch.device:
    """With this rank's own GPU named, as the thread that reads ahead would take the first."""
    if device == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(device)
