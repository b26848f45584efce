"""Trains an expert: one learner, or the best of several starts."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from ..base.expert_config import ExpertConfig
from ..base.monitor import Monitor
from ..base.state import State
from ..data.learner import OnlineLearner, Task
from ..envs.config import EnvConfig
from ..envs.making import frame_stack
from ..envs.pool import EnvPool
from ..nets.tape import retry_without_tapes
from .online_loop import OnlineLoop, TrainedExpert, resume_metrics
from .randomness import DefaultGenerators


@retry_without_tapes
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
    env, monitor = env.for_expert().with_kwargs(config.env_kwargs), monitor or Monitor()
    # Each learner anneals over the steps that it will have if it is the one to go on.
    own = config.model_copy(update={"max_steps": config.max_steps - config.discarded_steps})
    with ExitStack() as stack:
        pools = [stack.enter_context(EnvPool(env)) for _ in range(min(config.trials, 2))]
        validation_pool = stack.enter_context(EnvPool(env))
        generator = stack.enter_context(DefaultGenerators(seed, device))

        def begin(start: int, pool: EnvPool) -> OnlineLoop:
            own_seed = seed_of_start(seed, start)
            spaces = pool.observation_space, pool.action_space
            task = Task(*spaces, own_seed, torch.device(device), pool.env, frame_stack(env))
            learner = build(own, task)
            learner.policy.schema = pool.schema
            return OnlineLoop(own, learner, pool, validation_pool, own_seed, generator, score)

        if config.trials == 1:
            return begin(0, pools[0]).run(monitor)
        return Starts(config, begin, pools, monitor).run()


def seed_of_start(seed: int, start: int) -> int:
    """Not `seed + start`, which another of the experiment's seeds would share."""
    return int(np.random.default_rng([seed, start]).integers(2**31)) if start else seed


class Starts(Monitor):
    """Tries learners in turn, and trains the one that validated best to the end.

    It stands between them and the real monitor, so that their steps count as one training's.
    """

    def __init__(
        self,
        config: ExpertConfig,
        begin: Callable[[int, EnvPool], OnlineLoop],
        pools: list[EnvPool],  # two, as the leader's episodes wait while another is tried
        monitor: Monitor,
    ) -> None:
        self.config, self.begin, self.pools, self.monitor = config, begin, pools, monitor
        self.loops: dict[int, OnlineLoop] = {}  # by start: the leader, and the one on trial
        self.tried = 0
        self.steps, self.seconds = 0, 0.0  # of all but the loop that is training

    def run(self) -> TrainedExpert:
        config, resumed, confirmed = self.config, self._resume(), False
        while self.tried < config.trials and not confirmed:
            if self.tried not in self.loops:
                self._add(self.tried)
            self.steps = self.tried * config.trial_steps
            confirmed = self.loops[self.tried].train(self, config.trial_steps)
            self._keep(self.tried if confirmed else max(self.loops, key=self._score))
            self.tried += 1
        [(start, leader)] = self.loops.items()
        self.steps = (self.tried - 1) * config.trial_steps
        expert = leader.finish(confirmed or leader.train(self, leader.budget), resumed)
        expert.metrics["env_steps"] += self.steps
        expert.metrics["train_seconds"] += self.seconds
        expert.metrics["start"] = start
        return expert

    def _add(self, start: int) -> None:
        taken = [loop.collector.pool for loop in self.loops.values()]
        self.loops[start] = self.begin(start, next(p for p in self.pools if p not in taken))

    def _score(self, start: int) -> float:
        """Over the episodes that every start has run."""
        return sum(self.loops[start].validator.best_scores[: self.config.validation.episodes])

    def _keep(self, start: int) -> None:
        for loser in self.loops.keys() - {start}:
            self.seconds += self.loops.pop(loser).seconds

    def _resume(self) -> dict[str, Any]:
        if (state := self.monitor.load_checkpoint()) is None:
            return {}
        self.tried, self.seconds = state["tried"], state["seconds"]
        for start in sorted(map(int, state["loops"])):
            self._add(start)
        for start, loop in self.loops.items():
            loop.load_state_dict(state["loops"][str(start)])
        exact = not any(loop.collector.lost for loop in self.loops.values())
        return resume_metrics(state["steps"], exact, self.monitor)

    def progress(self, done: int, total: int) -> None:
        self.monitor.progress(self.steps + done, self.config.discarded_steps + total)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.monitor.log(self.steps + step, metrics)

    def checkpoint_due(self) -> bool:
        return self.monitor.checkpoint_due()

    def save_checkpoint(self, state: State) -> None:
        # Each under its own key: a checkpoint skips the blocks that it has under the same one.
        loops = {str(start): loop.state_dict() for start, loop in self.loops.items()}
        counts = {"tried": self.tried, "steps": self.steps + state["steps"]}
        self.monitor.save_checkpoint({"loops": loops, "seconds": self.seconds, **counts})
