"""The loop that trains every expert: stopping, validation, checkpoints and progress."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch

from ..base.expert_config import ExpertConfig
from ..base.monitor import Averages, Monitor
from ..base.state import Stateful
from ..data.learner import OnlineLearner, Task
from ..envs.config import EnvConfig
from ..envs.making import frame_stack
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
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
    played: dict[str, np.ndarray]  # see Collector.played


def target_of(config: ExpertConfig) -> Target | None:
    if config.target_score is not None:
        return Target(config.target_score, "scores")
    return None if config.target_return is None else Target(config.target_return)


def train_expert(
    build: Callable[[Any, Task], OnlineLearner],
    config: ExpertConfig,
    env: EnvConfig,
    seed: int,
    device: str = "cpu",
    monitor: Monitor | None = None,
    score: str = "return",
) -> TrainedExpert:
    """Train until the target is confirmed or the budget is spent."""
    env = env.for_expert().with_kwargs(config.env_kwargs)
    with (
        EnvPool(env) as pool,
        EnvPool(env) as validation_pool,
        DefaultGenerators(seed) as generator,
    ):
        spaces = pool.observation_space, pool.action_space
        task = Task(*spaces, seed, torch.device(device), pool.env, frame_stack(env))
        learner = build(config, task)
        loop = OnlineLoop(config, learner, pool, validation_pool, seed, generator, score)
        return loop.run(monitor or Monitor())


class OnlineLoop(Stateful):
    saved = (
        "learner",
        "collector",
        "validator",
        "generator",
        "snapshots",
        "averages",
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
        validation, target = config.validation, target_of(config)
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
        self.steps = 0
        self.seconds = 0.0

    def run(self, monitor: Monitor) -> TrainedExpert:
        config, learner, collector = self.config, self.learner, self.collector
        resumed = self._resume(monitor)
        started = time.perf_counter() - self.seconds
        if not resumed:
            self._validate(monitor)
        budget = max(1, config.max_steps // config.num_envs) * config.num_envs
        validate_every = config.validation.every or max(500, budget // 40)
        log_every = max(1, budget // LOG_POINTS)
        averages, confirmed = self.averages, False

        while self.steps < budget and not confirmed:
            transitions, returns = collector.step(learner.explore(collector.observations))
            averages.add(learner.learn(transitions))
            for episode_return in returns:
                averages.add({"training_return": episode_return})
            self.steps += config.num_envs
            monitor.progress(self.steps, budget)
            validating = self._passed(validate_every) or self.steps == budget
            if validating or self._passed(log_every):
                monitor.log(self.steps, averages.pop(f"step {self.steps:,}"))
            if validating:
                confirmed = self._validate(monitor)
            if not confirmed and monitor.checkpoint_due():
                self.seconds = time.perf_counter() - started
                monitor.save_checkpoint(self.state_dict())

        metrics = {
            "env_steps": self.steps,
            "stop_reason": "target" if confirmed else "budget",
            **self.validator.keep_best(),
            "validation_episodes": len(self.validator.best_returns),
            "train_seconds": time.perf_counter() - started,
            **resumed,
        }
        return TrainedExpert(learner.policy.eval(), metrics, self.snapshots, collector.played())

    def _resume(self, monitor: Monitor) -> dict[str, Any]:
        state = monitor.load_checkpoint()
        if state is None:
            return {}
        self.load_state_dict(state)
        if not self.collector.exact:
            monitor.warn(
                "The env did not repeat its episodes from their seeds, so the resume is not exact."
            )
        return {"resumed_from": self.steps, "resumed_exactly": self.collector.exact}

    def _passed(self, interval: int) -> bool:
        return self.steps % interval < self.config.num_envs

    def _validate(self, monitor: Monitor) -> bool:
        metrics, confirmed = self.validator.validate()
        monitor.log(self.steps, metrics)
        weights, mean_return = copy_weights(self.learner.policy), metrics["validation_return"]
        self.snapshots.append({"step": self.steps, "mean_return": mean_return, "weights": weights})
        if len(self.snapshots) > MAX_SNAPSHOTS:  # keep the widest spread of scores
            self.snapshots.sort(key=lambda snapshot: snapshot["mean_return"])
            gaps = np.diff([snapshot["mean_return"] for snapshot in self.snapshots])
            del self.snapshots[int(gaps.argmin()) + 1]
        return confirmed
