"""The loop that trains every student: stopping, validation, checkpoints and progress."""

import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from .algorithms import STUDENTS
from .config import EnvConfig, StudentConfig
from .env_pool import EnvPool
from .episode import EpisodeTable
from .errors import InputError, StageError
from .learner import Learner
from .monitor import Averages, Monitor
from .network_policy import NetworkPolicy
from .randomness import TorchGenerator
from .references import load_reference
from .state import Stateful
from .training_data import TrainingData
from .validation import Validator, judging

LOG_POINTS = 100


@dataclass(frozen=True)
class TrainedStudent:
    policy: NetworkPolicy
    metrics: dict[str, Any]


def plays_episodes(config: StudentConfig) -> bool:
    return config.validation.episodes is not None or config.validation.stop_return is not None


def train_student(
    config: StudentConfig,
    demos: EpisodeTable,
    seed: int,
    env: EnvConfig | None = None,
    device: str = "cpu",
    monitor: Monitor | None = None,
) -> TrainedStudent:
    """Keeps the last weights, or the best ones if validation plays episodes in `env`."""
    with ExitStack() as stack:
        generator = stack.enter_context(TorchGenerator(seed))
        data = TrainingData(demos, config, seed, device)
        learner = load_reference(STUDENTS[config.algo].learner)(config, data)
        validator = None
        if plays_episodes(config):
            if env is None:
                raise InputError("Validation that plays episodes needs an [env].")
            pool, validation = stack.enter_context(EnvPool(env)), config.validation
            episodes = validation.episodes or 20
            validator = Validator(pool, learner.policy, validation.stop_return, episodes)
        return OfflineLoop(config, learner, data, validator, generator).run(monitor or Monitor())


class OfflineLoop(Stateful):
    saved = ("learner", "validator", "generator", "averages", "updates", "seconds")

    def __init__(
        self,
        config: StudentConfig,
        learner: Learner,
        data: TrainingData,
        validator: Validator | None,
        generator: TorchGenerator,
    ) -> None:
        self.config, self.learner, self.data = config, learner, data
        self.validator, self.generator = validator, generator
        self.averages = Averages()
        self.updates = 0
        self.seconds = 0.0

    def run(self, monitor: Monitor) -> TrainedStudent:
        config, learner = self.config, self.learner
        metrics: dict[str, Any] = {}
        if (state := monitor.load_checkpoint()) is not None:
            self.load_state_dict(state)
            metrics["resumed_from"] = self.updates
        started = time.perf_counter() - self.seconds
        validate_every = config.validation.every or max(1, config.updates // 10)
        log_every = max(1, config.updates // LOG_POINTS)
        averages, reached = self.averages, False

        while self.updates < config.updates and not reached:
            averages.add(learner.update(self.data.batch(self.updates)))
            self.updates += 1
            monitor.progress(self.updates, config.updates)
            validating = self.updates % validate_every == 0 or self.updates == config.updates
            if validating or self.updates % log_every == 0:
                monitor.log(self.updates, averages.pop(f"update {self.updates:,}"))
            if validating:
                scores = self._held_out()
                if self.validator:
                    scores["validation_return"], reached = self.validator.validate()
                monitor.log(self.updates, scores)
            if not reached and monitor.checkpoint_due():
                self.seconds = time.perf_counter() - started
                monitor.save_checkpoint(self.state_dict())

        if self.validator:
            self.validator.keep_best()
            metrics["validation_return"] = self.validator.best_return
        if not all(parameter.isfinite().all() for parameter in learner.policy.parameters()):
            raise StageError("Training diverged: the last weights hold NaN. Try a lower lr.")
        metrics |= self._held_out()
        metrics |= {
            "updates": self.updates,
            "stop_reason": "target" if reached else "budget",
            "train_seconds": time.perf_counter() - started,
        }
        return TrainedStudent(learner.policy.eval(), metrics)

    def _held_out(self) -> dict[str, float]:
        """The learner's `validate` metrics, as means over the held-out steps."""
        validate = getattr(self.learner, "validate", None)
        sums, steps = defaultdict(float), 0
        with judging(self.learner.policy):
            for batch in self.data.held_out_batches() if validate else ():
                count = int(batch["weights"].count_nonzero())
                steps += count
                for name, value in validate(batch).items():  # type: ignore[misc]
                    sums[f"held_out_{name}"] += float(value) * count
        return {name: total / steps for name, total in sums.items()}
