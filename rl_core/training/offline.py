"""The loop that trains every student: stopping, validation, checkpoints and progress."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..base.episode import EpisodeTable
from ..base.errors import InputError, StageError
from ..base.monitor import Averages, Monitor
from ..base.policy import Policy
from ..base.state import Stateful
from ..base.student_config import StudentConfig
from ..data.init import Init
from ..data.learner import Batch, Learner
from ..data.mixture import Demos
from ..data.split import Span
from ..data.training_data import TrainingData
from ..envs.config import EnvConfig
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..nets.tape import TapeMismatch, retry_without_tapes, verify_tapes
from ..rollout.tasks import Task
from .averaging import WeightAverage
from .devices import resolve_precision
from .expert_labeler import ExpertLabeler
from .randomness import DefaultGenerators
from .ranks import Ranks
from .task_labeler import TaskLabeler
from .validation import Target, Validator, eval_mode

LOG_POINTS = 100
VALIDATION_EPISODES = 20


@dataclass(frozen=True)
class TrainedStudent:
    policy: NetworkPolicy
    metrics: dict[str, Any]
    held_out: list[list[Span]]  # for each dataset
    critics: Mapping[str, torch.Tensor]  # for a student that starts from this one


def validates_in_env(config: StudentConfig) -> bool:
    return config.validation.episodes is not None or config.validation.stop_return is not None


@retry_without_tapes
def train_student(
    learner_class: Callable[[Any, TrainingData], Learner],
    config: StudentConfig,
    datasets: EpisodeTable | Sequence[Demos],
    seed: int,
    env: EnvConfig | None = None,
    device: str = "cpu",
    monitor: Monitor | None = None,
    expert: Policy | Mapping[str, Policy] | None = None,  # with tasks, each one's
    score: str = "return",
    alone: bool = False,
    init: Init | None = None,
    tasks: Sequence[Task] = (),
) -> TrainedStudent:
    """Keeps the last weights, or the best ones if validation runs episodes in `env` or `tasks`.

    In a process group, every rank calls this, and rank 0's result is the student; unless `alone`.
    """
    if not (env or tasks) and (validates_in_env(config) or expert):
        raise InputError("A student that runs episodes while it trains needs an [env].")
    ranks = Ranks(alone)
    with ExitStack() as stack:
        generator = stack.enter_context(DefaultGenerators(seed, device))
        stack.enter_context(ranks.summing_gradients())
        labeler = validator = None
        if isinstance(expert, Mapping):
            labeler = TaskLabeler(tasks, expert)
        elif env and expert:
            labeler = ExpertLabeler(stack.enter_context(EnvPool(env)), expert)
        data = TrainingData(datasets, config, seed, device, labeler, init)
        learner = _build_learner(learner_class, data)
        if validates_in_env(config) and ranks.is_main:
            validation = config.validation
            envs = [replace(task, env=_validation_env(task.env, config)) for task in tasks]
            if env:
                envs = stack.enter_context(EnvPool(_validation_env(env, config)))
            target = None if validation.stop_return is None else Target(validation.stop_return)
            episodes = validation.episodes or VALIDATION_EPISODES
            validator = Validator(envs, learner.policy, target, episodes, score=score)
        loop = OfflineLoop(learner, data, validator, generator, ranks)
        return loop.run(monitor or Monitor())


def _validation_env(env: EnvConfig, config: StudentConfig) -> EnvConfig:
    limit = {"max_episode_steps": config.validation.max_episode_steps or env.max_episode_steps}
    return env.for_student().with_kwargs(config.validation.env_kwargs).model_copy(update=limit)


def _build_learner(
    learner_class: Callable[[Any, TrainingData], Learner], data: TrainingData
) -> Learner:
    learner, algo = learner_class(data.config, data), data.config.algo
    if not isinstance(policy := getattr(learner, "policy", None), NetworkPolicy):
        raise InputError(f"{algo} needs a `policy` that is a NetworkPolicy.")
    if data.init and policy not in data.started_from_init:
        raise InputError(f"init: {algo} does not take it. It must call `data.fit(self.policy)`.")
    policy.schema = data.schema
    return learner


def read_ahead(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Makes each batch in a thread, while a GPU works on the one before."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, batches, None)
        while (present := coming.result()) is not None:
            coming = thread.submit(next, batches, None)
            yield present


class OfflineLoop(Stateful):
    saved = ("learner", "validator", "generator", "averages", "ema", "updates", "seconds")

    def __init__(
        self,
        learner: Learner,
        data: TrainingData,
        validator: Validator | None,
        generator: DefaultGenerators,
        ranks: Ranks,
    ) -> None:
        self.config, self.learner, self.data = data.config, learner, data
        self.validator, self.generator, self.ranks = validator, generator, ranks
        self.averages = Averages()
        self.ema = WeightAverage(learner.policy, data.config.averaging_rate())
        self.updates = 0
        self.seconds = 0.0

    def run(self, monitor: Monitor) -> TrainedStudent:
        config, learner, ranks = self.config, self.learner, self.ranks
        metrics: dict[str, Any] = {}
        if (state := ranks.broadcast(monitor.load_checkpoint())) is not None:
            self.load_state_dict(state)
            metrics["resumed_from"] = self.updates
        started = time.perf_counter() - self.seconds
        validate_every = config.validation.every or max(1, config.updates // 10)
        log_every = max(1, config.updates // LOG_POINTS)
        averages, reached, device = self.averages, False, self.data.device.type
        precision = nullcontext()
        if resolve_precision(config.precision, device) == "bfloat16":
            # Its cache would keep old weights for a learner that takes several steps in an update.
            precision = torch.autocast(device, torch.bfloat16, cache_enabled=False)
        batches = self.data.batches(range(self.updates, config.updates), ranks.rows)

        for batch in batches if device == "cpu" or self.data.resident else read_ahead(batches):
            ranks.reseed(self.data.seed, self.updates)
            with precision:
                averages.add(ranks.sum(learner.update(batch)))
            self.ema.update()
            self.updates += 1
            monitor.progress(self.updates, config.updates)
            validating = self.updates % validate_every == 0 or self.updates == config.updates
            saving = monitor.checkpoint_due()
            if validating or saving:
                with precision:
                    self._verify_tapes()
            if validating or self.updates % log_every == 0:
                monitor.log(self.updates, averages.pop(f"update {self.updates:,}"))
            if validating and (reached := ranks.broadcast(self._validate(monitor))):
                break
            if saving:
                self.seconds = time.perf_counter() - started
                monitor.save_checkpoint(self.state_dict())

        self.ema.swap()
        if self.validator:
            metrics |= self.validator.keep_best()
        if not all(parameter.isfinite().all() for parameter in learner.policy.parameters()):
            raise StageError("Training diverged: the last weights hold NaN. Try a lower lr.")
        metrics |= self._held_out() | getattr(learner, "summary", dict)()
        metrics |= {
            "updates": self.updates,
            "stop_reason": "target" if reached else "budget",
            "train_seconds": time.perf_counter() - started,
        }
        critics = getattr(learner, "kept_tensors", dict)()
        return TrainedStudent(learner.policy.eval(), metrics, self.data.held_out, critics)

    def _verify_tapes(self) -> None:
        try:
            verify_tapes()
        except TapeMismatch as error:
            if self.ranks.count > 1:  # the others would not roll back with this one
                raise StageError(f"{error} Set world_size = 1, which redoes it.") from None
            raise

    def _validate(self, monitor: Monitor) -> bool:
        """Whether the present weights reach the target."""
        with self.ema.applied():
            monitor.log(self.updates, self._held_out())
            if not self.validator:
                return False
            metrics, reached = self.validator.validate()
        monitor.log(self.updates, metrics)
        return reached

    def _held_out(self) -> dict[str, float]:
        """The learner's `validate` metrics, as means over the held-out steps."""
        validate = getattr(self.learner, "validate", None)
        if not (validate and self.ranks.is_main):
            return {}
        sums, steps = defaultdict(float), 0
        with eval_mode(self.learner.policy):
            for batch in self.data.held_out_batches():
                count = int(batch["weights"].count_nonzero())
                steps += count
                for name, value in validate(batch).items():
                    sums[f"held_out_{name}"] += float(value) * count
        return {name: total / steps for name, total in sums.items()}
