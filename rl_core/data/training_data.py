"""What a student is built from: its datasets, joined and split, and its batches."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ..base.episode import EpisodeTable
from ..base.errors import InputError
from ..base.language import Language, with_language
from ..base.monitor import warn
from ..base.packing import Packer, packer_for
from ..base.student_config import StudentConfig, Window, windows_of
from ..nets.codec import make_codec
from ..nets.moments import Moments
from ..nets.network_policy import NetworkPolicy
from .columns import interpolate_outliers, make_column, usable_steps
from .corrections import find_corrections
from .images import as_seen
from .init import Init, start_from_init
from .instructions import Instructions, episodes_by_task
from .learner import Batch
from .mixture import Demos, joined, resolve
from .normalisers import MAX_FITTED_VALUES, fit_policy, observation_moments, require_precision
from .resident import resident_if_it_fits, send
from .sampling import Epochs, batch_steps, spread
from .sequences import SequenceBatches
from .split import held_out_spans

MAX_FITTED_VECTORS = 2**22  # observed numbers that are no pixels, held at once to fit scales on
MAX_HELD_OUT_STEPS = 20_000  # scored at each validation
GATHERED_VALUES = 2**16  # small batches are made many at a time, which costs little more than one


class TrainingData:
    """A learner may use the two spaces, `device`, `init`, `fit` and `column`.

    Steps and episodes are counted through all the datasets, end to end.
    """

    def __init__(
        self,
        datasets: EpisodeTable | Sequence[Demos],
        config: StudentConfig,
        seed: int,
        device: str = "cpu",
        labeler: Any = None,  # an ExpertLabeler, for a config that `needs_expert`
        init: Init | None = None,
    ) -> None:
        self.datasets = [Demos(datasets)] if isinstance(datasets, EpisodeTable) else datasets
        self.seed, self.device, self.labeler = seed, _indexed(device), labeler
        schema, config = resolve(self.datasets, config, init)
        self.schema, self.config = schema, config
        self.observation_space, self.action_space = schema.observation_space, schema.action_space
        self.action_codec = make_codec(self.action_space)

        self.init_kind = init and init.kind
        self.init_language = init.policy.language if init else Language()
        self.critics: Mapping[str, torch.Tensor] = init.critics if init else {}
        self.started_from_init: list[NetworkPolicy] = []
        self.sequences: SequenceBatches | None = None

        encoding = init.policy.settings if init else getattr(config, "encoding", None)
        encoding = encoding if isinstance(encoding, dict) else dict(config)  # a user's own
        self.packer = packer_for(self.observation_space, encoding)
        self.vector_packer = packer_for(self.observation_space, encoding, "vectors")
        self.image_packer = packer_for(self.observation_space, encoding, "images")
        self.windows = windows_of(config, self.observation_space)
        self.packers = {"observations": self.packer}  # by their columns in a batch
        if "pictures" in self.windows:
            self.packers = {"observations": self.vector_packer, "pictures": self.image_packer}

        seen = [as_seen(demos, schema, self.packer) for demos in self.datasets]
        self.table = table = joined(seen, schema, config)
        self.columns = {
            n: make_column(n, table, config) for n in ("actions", *config.batch_columns)
        }
        self.usable = usable_steps(table, config)
        self.starts = np.cumsum([0, *(demos.table.step_offsets[-1] for demos in self.datasets)])
        # Of every batch. Datasets that are pooled have one share together.
        self.shares = [demos.share for demos in self.datasets if demos.share] or [1.0]
        lengths = np.diff(table.step_offsets)
        self.episode_of = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        # Where windows end. One over transitions must not reach a last step that is left out.
        self._stops = table.step_offsets[1:]
        if self.windows.keys() & {"next_observations", "terminated"}:
            self._stops = self._stops - (~self.usable[self._stops - 1] & (lengths > 1))

        self.corrections = find_corrections([d.table for d in self.datasets], config, schema.rate)
        if self.corrections:
            self.usable &= ~self.corrections.mistakes
        self._split()
        self._leave_out_outliers()
        self._read_instructions()
        # The policy to go on training.
        self.init: Any = init and init.copy_for(config, self.observation_space, self.action_space)
        require_precision(self)
        self.resident = resident_if_it_fits(table, self.device)

    def fit(self, policy: NetworkPolicy, normalize: bool = True) -> None:
        """Fit the policy's normalisers, or give it the init's with its weights; and move it."""
        if self.init is None:
            fit_policy(policy, self, normalize)
        else:
            start_from_init(policy, self)
            self.started_from_init.append(policy)
        policy.to(self.device)

    def column(self, name: str) -> np.ndarray:
        """The training part of `actions`, or of a column that the config `needs`."""
        return self.columns[name][self.training_steps]

    # Which steps are trained on.

    def _split(self) -> None:
        """A dataset's validation split is the same for every student and seed."""
        fraction, held = self.config.validation.fraction, np.zeros_like(self.usable)
        self.held_out = [held_out_spans(demos.table, fraction) for demos in self.datasets]
        for demos, spans, first in zip(self.datasets, self.held_out, self.starts, strict=False):
            for episode, start, stop in spans:
                held[first + demos.table.step_offsets[episode] :][start:stop] = True
        lengths, returns, chosen = np.diff(self.table.step_offsets), self.table.returns(), []
        for steps in self._by_share(np.flatnonzero(~held)):
            # For each task apart, as their returns cannot be compared.
            for episodes in episodes_by_task(self.table, np.unique(self.episode_of[steps])):
                own_returns = None if returns is None else returns[episodes].tolist()
                wanted = self.config.choose_episodes(lengths[episodes].tolist(), own_returns)
                chosen.append(episodes[list(wanted)])
        self.training_episodes = np.concatenate(chosen)
        trained = np.isin(self.episode_of, self.training_episodes) & ~held
        self.training_steps = np.flatnonzero(trained & self.usable)
        self.held_out_steps = np.flatnonzero(held & self.usable)
        for demos, steps in zip(self.datasets, self._by_share(self.training_steps), strict=False):
            if not len(steps):
                raise InputError(f"No step of {demos.owner} has all that this student needs.")

    def _by_share(self, steps: np.ndarray) -> list[np.ndarray]:
        return np.split(steps, np.searchsorted(steps, self.starts[1 : len(self.shares)]))

    def _leave_out_outliers(self) -> None:
        """Of each dataset's actions. Observations need no mending, as encoders clip them."""
        outliers, continuous = np.zeros_like(self.usable), self.action_codec.continuous
        for name in self.columns.keys() & {"actions", "played_actions"}:
            pieces = np.split(self.columns[name], self.starts[1:-1])
            outliers |= np.concatenate([interpolate_outliers(each, continuous) for each in pieces])
        self.leave_out(np.flatnonzero(outliers), "their action holds an outlier")

    def leave_out(self, steps: np.ndarray, reason: str) -> None:
        """From training and from the held-out figures. Call it before any batch is drawn."""
        if not len(steps):
            return
        kept = np.setdiff1d(self.training_steps, steps)
        if all(map(len, self._by_share(kept))):
            self.training_steps = kept
            self.held_out_steps = np.setdiff1d(self.held_out_steps, steps)
            dataset = np.searchsorted(self.starts, steps[0], side="right") - 1
            first = self.datasets[dataset].locate(steps[0] - self.starts[dataset])
            warn(
                f"Left out {len(steps):,} of the demos' {len(self.episode_of):,} steps, as "
                f"{reason}. The first is {first}."
            )

    def _read_instructions(self) -> None:
        episodes, text_encoder = self.training_episodes, self.config.text_encoder
        told = Instructions(self.table, self.schema, episodes, self.init_language, text_encoder)
        self.instructions, self.language = told, told.language
        self.observation_space = with_language(self.observation_space, self.language)
        self.held_out_steps = self.held_out_steps[told.known[self.rows(self.held_out_steps)]]

    # What normalisers read.

    @cached_property
    def observation_moments(self) -> Moments:
        return observation_moments(self)

    def normalizer_steps(self, most: int | None = None) -> np.ndarray:
        """Training steps to fit scales on: in order, and roughly by the datasets' shares."""
        most = most or max(1000, MAX_FITTED_VECTORS // max(1, self.vector_packer.size))
        groups = list(zip(self._by_share(self.training_steps), self.shares, strict=True))
        total = min(most, max(2000, min(len(steps) / share for steps, share in groups)))
        return np.concatenate(
            [spread(steps, max(1, int(total * share))) for steps, share in groups]
        )

    def vectors(self, steps: np.ndarray) -> np.ndarray:  # [...] -> [..., size]
        """All that these steps observe, but for images and text."""
        return self._packed(self.vector_packer, self.rows(steps))

    def images(self, steps: np.ndarray) -> np.ndarray:  # [...] -> [..., pixels]
        return self._packed(self.image_packer, self.rows(steps))

    def rows(self, steps: np.ndarray) -> np.ndarray:
        """Where these steps' observations are in the table."""
        table, episodes = self.table, self.episode_of[steps]
        return steps - table.step_offsets[episodes] + table.observation_offsets[episodes]

    def window(self, steps: np.ndarray, window: Window | None) -> tuple[np.ndarray, np.ndarray]:
        """The step indices [..., K] of each window, and a mask that is false on padding."""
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

    def _packed(self, packer: Packer, rows: np.ndarray) -> np.ndarray:
        packed = packer.pack_rows(self.table.observations, rows.ravel())
        return packed.reshape(*rows.shape, packer.size)

    # Batches. A rank takes its `rows` of each, which keep the weights that they have in the whole.

    def use_sequences(self) -> None:
        """For a recurrent policy: from now on, a batch is whole episodes."""
        steps = self.training_steps
        groups, importance = self._by_share(steps), self._importance(steps)
        self.sequences = SequenceBatches(self, groups, importance, self._sample_size)

    def batch(self, update: int, rows: slice = slice(None)) -> Batch:
        return next(self.batches(range(update, update + 1), rows))

    def batches(self, updates: range, rows: slice = slice(None)) -> Iterator[Batch]:
        if self.sequences:
            yield from self.sequences.training(updates, rows)
            return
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
        if self.sequences:
            yield from self.sequences.held_out(max(1, most))
            return
        steps = spread(self.held_out_steps[::window], max(1, most))
        size = max(self.config.batch_size, min(256 // window, 2**23 // self._sample_size))
        for start in range(0, len(steps), size):
            yield self.gather(steps[start : start + size])

    def gather(self, steps: np.ndarray) -> Batch:
        """These steps, or the windows around them."""
        return {name: column[0] for name, column in self._gather(steps[None], slice(None)).items()}

    @cached_property
    def _epochs(self) -> list[Epochs]:
        groups = enumerate(self._by_share(self.training_steps))
        return [Epochs(steps, self._importance(steps), self.seed, i) for i, steps in groups]

    def _importance(self, steps: np.ndarray) -> np.ndarray | None:
        """Corrections count more. As in VIPER (Bastani et al., 2018), an expert's ties less."""
        weights = self.corrections.weights(steps) if self.corrections else None
        tie_weight = self.config.tie_weight
        if tie_weight == 1 or "logits" not in self.columns:
            return weights
        probabilities = torch.from_numpy(self.columns["logits"][steps]).double().softmax(-1).numpy()
        sureness = tie_weight + (1 - tie_weight) * np.ptp(probabilities, axis=-1)
        return sureness if weights is None else sureness * weights

    @cached_property
    def _sample_size(self) -> int:
        """The observed numbers in one sample."""
        sizes = {name: packer.size for name, packer in self.packers.items()}
        sizes["observations"] += self.language.size
        return sum(size * self.windows.get(name, Window()).size for name, size in sizes.items())

    def _gather(self, steps: np.ndarray, rows: slice) -> Batch:  # [batches, B]
        windows = {window: self.window(steps, window) for window in {None, *self.windows.values()}}
        labelled, real = windows[self.windows.get("actions")]
        if self.corrections and labelled.ndim > steps.ndim:
            chunks = self.windows["actions"] != self.windows.get("observations")
            real = real & self.corrections.learned(labelled, chunks)
        real = real.astype(np.float32)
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
            return self._observed(self.packers[name], self.rows(steps))
        values = self.columns[name][steps]
        if name == "next_observations":
            return self._observed(self.packers["observations"], self.rows(steps) + values)
        return send(values, self.device)

    def _observed(self, packer: Packer, rows: np.ndarray) -> torch.Tensor:
        if self.resident:
            packed = self.resident.pack_rows(packer, rows.ravel()).unflatten(0, rows.shape)
        else:
            packed = send(self._packed(packer, rows), self.device)
        if packer is self.image_packer or not self.language.size:
            return packed
        return torch.cat([packed, send(self.instructions.codes(rows), self.device)], dim=-1)


def _indexed(device: str) -> torch.device:
    """With this rank's own GPU named, as the thread that reads ahead would take the first."""
    if device == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(device)
