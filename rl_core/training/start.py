"""One of an expert's starts: a learner with its envs, its validation and its snapshots."""

from typing import TypedDict

import numpy as np

from ..base.expert_config import ExpertConfig
from ..base.monitor import Averages
from ..base.state import State, Stateful
from ..data.learner import OnlineLearner
from ..data.replay import Ring
from ..envs.pool import EnvPool
from .averaging import WeightAverage
from .collector import Collector
from .validation import Target, Validator, Weights, copy_weights

MAX_SNAPSHOTS = 16


class Snapshot(TypedDict):
    """Earlier weights, for demos of lower quality."""

    step: int
    mean_return: float
    weights: Weights


class Start(Stateful):
    saved = ("learner", "collector", "validator", "snapshots", "averages", "ema", "steps")

    def __init__(
        self,
        config: ExpertConfig,
        learner: OnlineLearner,
        pool: EnvPool,
        validation_pool: EnvPool,
        seed: int,
        score: str,
    ) -> None:
        self.config, self.learner = config, learner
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
        self.ema = WeightAverage(learner.policy, config.average_weights)
        self.steps = 0

    @property
    def best_score(self) -> float:
        """Summed over the validation episodes that every start has run."""
        return sum(self.validator.best_scores[: self.config.validation.episodes])

    def step(self) -> None:
        actions = self.learner.explore(self.collector.observations)
        transitions, returns = self.collector.step(actions)
        self.averages.add(self.learner.learn(transitions))
        self.ema.update()
        for episode_return in returns:
            self.averages.add({"training_return": episode_return})
        self.steps += self.config.num_envs

    def passed(self, interval: int) -> bool:
        """Whether the last step passed a multiple of so many env steps."""
        return self.steps % interval < self.config.num_envs

    def validate(self) -> tuple[dict[str, float], bool]:
        """Takes a snapshot too. Gives the metrics, and whether they confirm the target."""
        with self.ema.applied():
            metrics, confirmed = self.validator.validate()
            weights, mean_return = copy_weights(self.learner.policy), metrics["validation_return"]
        self.snapshots.append({"step": self.steps, "mean_return": mean_return, "weights": weights})
        if len(self.snapshots) > MAX_SNAPSHOTS:  # keep the widest spread of scores
            self.snapshots.sort(key=lambda snapshot: snapshot["mean_return"])
            gaps = np.diff([snapshot["mean_return"] for snapshot in self.snapshots])
            del self.snapshots[int(gaps.argmin()) + 1]
        return metrics, confirmed

    def keep_best(self) -> dict[str, float]:
        self.ema.swap()
        metrics = self.validator.keep_best()
        return metrics | {"validation_episodes": len(self.validator.best_returns)}

    def load_state_dict(self, state: State) -> None:
        """A lost episode is truncated, so that no target joins it to the next."""
        super().load_state_dict(state)
        back = self.config.num_envs - np.array(self.collector.lost, int)  # to each one's last step
        for ring in vars(self.learner).values():
            if isinstance(ring, Ring) and "ended" in ring.columns:
                ring.columns["ended"][(ring.added - back) % ring.capacity] = True


def _target_of(config: ExpertConfig) -> Target | None:
    if config.target_score is not None:
        return Target(config.target_score, "scores")
    return None if config.target_return is None else Target(config.target_return)
