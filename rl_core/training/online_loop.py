"""The loop that trains every expert: stopping, validation, checkpoints and progress."""

import time
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from ..base.expert_config import ExpertConfig
from ..base.monitor import Averages, Monitor
from ..base.state import State, Stateful
from ..data.learner import OnlineLearner
from ..data.replay import Ring
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..nets.tape import verify_tapes
from .averaging import WeightAverage
from .collector import Collector
from .randomness import DefaultGenerators
from .validation import Target, Validator, Weights, copy_weights

LOG_POINTS = 100
MAX_SNAPSHOTS = 16


class Snapshot(TypedDict):
    """Earlier weights, for demos of lower quality."""

    step: int
    mean_return: float
    weights: Weights


@dataclass(frozen=True)
class TrainedExpert:
    policy: NetworkPolicy  # with the best validated weights
    metrics: dict[str, Any]
    snapshots: list[Snapshot]
    history: dict[str, np.ndarray]  # see Collector.history


def _target_of(config: ExpertConfig) -> Target | None:
    if config.target_score is not None:
        return Target(config.target_score, "scores")
    return None if config.target_return is None else Target(config.target_return)


def resume_metrics(steps: int, exact: bool, monitor: Monitor) -> dict[str, Any]:
    if not exact:
        monitor.warn(
            "The env did not repeat its episodes from their seeds, so the resume is not exact."
        )
    return {"resumed_from": steps, "resumed_exactly": exact}


class OnlineLoop(Stateful):
    saved = (
        "learner",
        "collector",
        "validator",
        "generator",
        "snapshots",
        "averages",
        "weight_average",
        "steps",
        "seconds",
    )

    def __init__(
        self,
        config: ExpertConfig,
        learner: OnlineLearner,
        pool: EnvPool,
        validation_pool: EnvPool,
        seed: int,
        generator: DefaultGenerators,
        score: str,
    ) -> None:
        self.config, self.learner, self.generator = config, learner, generator
        self.collector = Collector(pool, learner.policy, config, seed)
        validation, target = config.validation, _target_of(config)
        self.validator = Validator(
            validation_pool,
            learner.policy,
            target,
            validation.episodes,
            validation.confirm_episodes if target else 0,
            validation.margin,
            score,
        )
        self.snapshots: list[Snapshot] = []
        self.averages = Averages()
        self.weight_average = WeightAverage(learner.policy, config.average_weights)
        self.steps = 0
        self.seconds = 0.0

    @property
    def budget(self) -> int:
        return self.config.whole_steps(self.config.max_steps)

    def run(self, monitor: Monitor) -> TrainedExpert:
        resumed = {}
        if (state := monitor.load_checkpoint()) is not None:
            self.load_state_dict(state)
            resumed = resume_metrics(self.steps, not self.collector.lost, monitor)
        return self.finish(self.train(monitor, self.budget), resumed)

    def load_state_dict(self, state: State) -> None:
        """A lost episode is truncated, so that no target joins it to the next."""
        super().load_state_dict(state)
        back = self.config.num_envs - np.array(self.collector.lost, int)  # to each one's last step
        for ring in vars(self.learner).values():
            if isinstance(ring, Ring) and "ended" in ring.columns:
                ring.columns["ended"][(ring.added - back) % ring.capacity] = True

    def train(self, monitor: Monitor, until: int) -> bool:
        """Up to that step, where it validates, or until the target is confirmed: then True."""
        config, learner, collector, budget = self.config, self.learner, self.collector, self.budget
        started = time.perf_counter() - self.seconds
        if not self.steps:
            self._validate(monitor)
        validate_every = config.validation.every or max(500, budget // 40)
        log_every = max(1, budget // LOG_POINTS)
        averages, confirmed = self.averages, False

        while self.steps < until and not confirmed:
            transitions, returns = collector.step(learner.explore(collector.observations))
            averages.add(learner.learn(transitions))
            self.weight_average.update()
            for episode_return in returns:
                averages.add({"training_return": episode_return})
            self.steps += config.num_envs
            monitor.progress(self.steps, budget)
            validating = self._passed(validate_every) or self.steps == until
            saving = monitor.checkpoint_due()
            if validating or saving:
                verify_tapes()
            if validating or self._passed(log_every):
                monitor.log(self.steps, averages.pop(f"step {self.steps:,}"))
            if validating:
                confirmed = self._validate(monitor)
            self.seconds = time.perf_counter() - started
            if saving and not confirmed:
                monitor.save_checkpoint(self.state_dict())
        return confirmed

    def finish(self, confirmed: bool, resumed: dict[str, Any]) -> TrainedExpert:
        started = time.perf_counter() - self.seconds
        self.weight_average.swap()
        metrics = {
            "env_steps": self.steps,
            "stop_reason": "target" if confirmed else "budget",
            **self.validator.keep_best(),
            "validation_episodes": len(self.validator.best_returns),
            "train_seconds": time.perf_counter() - started,
            **resumed,
        }
        policy = self.learner.policy.eval()
        return TrainedExpert(policy, metrics, self.snapshots, self.collector.history())

    def _passed(self, interval: int) -> bool:
        return self.steps % interval < self.config.num_envs

    def _validate(self, monitor: Monitor) -> bool:
        with self.weight_average.applied():
            metrics, confirmed = self.validator.validate()
            weights, mean_return = copy_weights(self.learner.policy), metrics["validation_return"]
        monitor.log(self.steps, metrics)
        self.snapshots.append({"step": self.steps, "mean_return": mean_return, "weights": weights})
        if len(self.snapshots) > MAX_SNAPSHOTS:  # keep the widest spread of scores
            self.snapshots.sort(key=lambda snapshot: snapshot["mean_return"])
            gaps = np.diff([snapshot["mean_return"] for snapshot in self.snapshots])
            del self.snapshots[int(gaps.argmin()) + 1]
        return confirmed
