"""The loop that trains every expert: starts, stopping, checkpoints and progress."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..base.expert_config import ExpertConfig
from ..base.monitor import Monitor
from ..base.state import State, Stateful
from ..data.learner import OnlineLearner, Task
from ..envs.config import EnvConfig
from ..envs.making import frame_stack
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..nets.tape import retry_without_tapes, verify_tapes
from .randomness import DefaultGenerators
from .start import Snapshot, Start

LOG_POINTS = 100


@dataclass(frozen=True)
class TrainedExpert:
    policy: NetworkPolicy  # with the best validated weights
    metrics: dict[str, Any]
    snapshots: list[Snapshot]
    history: dict[str, np.ndarray]  # see Collector.history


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
    env = env.for_expert().with_kwargs(config.env_kwargs)
    # Each learner anneals over the steps that it will have if it is the one to go on.
    own = config.model_copy(update={"max_steps": config.max_steps - config.discarded_steps})
    with ExitStack() as stack:
        # Two, as the leader's episodes wait while another start is tried.
        pools = [stack.enter_context(EnvPool(env)) for _ in range(min(config.trials, 2))]
        validation_pool = stack.enter_context(EnvPool(env))
        generator = stack.enter_context(DefaultGenerators(seed, device))

        def begin(number: int, pools_in_use: list[EnvPool]) -> Start:
            pool = next(pool for pool in pools if pool not in pools_in_use)
            spaces, own_seed = (pool.observation_space, pool.action_space), _seed_of(seed, number)
            task = Task(*spaces, own_seed, torch.device(device), pool.env, frame_stack(env))
            learner = build(own, task)
            learner.policy.schema = pool.schema
            return Start(own, learner, pool, validation_pool, own_seed, score)

        return OnlineLoop(config, begin, generator, monitor or Monitor()).run()


def _seed_of(seed: int, start: int) -> int:
    """Not `seed + start`, which another of the experiment's seeds would share."""
    return int(np.random.default_rng([seed, start]).integers(2**31)) if start else seed


class OnlineLoop(Stateful):
    """Tries `config.trials` starts in turn, and trains the one that validated best to the end."""

    saved = ("generator", "tried", "steps", "seconds")

    def __init__(
        self,
        config: ExpertConfig,
        begin: Callable[[int, list[EnvPool]], Start],
        generator: DefaultGenerators,
        monitor: Monitor,
    ) -> None:
        self.config, self.begin, self.generator, self.monitor = config, begin, generator, monitor
        self.budget = config.whole_steps(config.max_steps - config.discarded_steps)  # of one start
        self.starts: dict[int, Start] = {}  # by number: the leader, and the one on trial
        self.tried = 0
        self.steps, self.seconds = 0, 0.0  # of all starts together

    def run(self) -> TrainedExpert:
        config, resumed, confirmed = self.config, self._resume(), False
        trial_steps = config.trial_steps if config.trials > 1 else self.budget
        while self.tried < config.trials and not confirmed:
            confirmed = self._train(self._start(self.tried), trial_steps)
            best = max(self.starts, key=lambda number: self.starts[number].best_score)
            leader = self.tried if confirmed else best
            self.starts = {leader: self.starts[leader]}
            self.tried += 1
        [(leader, start)] = self.starts.items()
        confirmed = confirmed or self._train(start, self.budget)

        started = time.perf_counter() - self.seconds
        metrics = {
            "env_steps": self.steps,
            "stop_reason": "target" if confirmed else "budget",
            **start.keep_best(),
            "train_seconds": time.perf_counter() - started,
            **resumed,
        }
        if config.trials > 1:
            metrics["start"] = leader
        policy = start.learner.policy.eval()
        return TrainedExpert(policy, metrics, start.snapshots, start.collector.history())

    def _start(self, number: int) -> Start:
        if number not in self.starts:
            pools_in_use = [start.collector.pool for start in self.starts.values()]
            self.starts[number] = self.begin(number, pools_in_use)
        return self.starts[number]

    def _train(self, start: Start, until: int) -> bool:
        """Up to that step of its own, where it validates. True if it confirms the target first."""
        config, monitor, confirmed = self.config, self.monitor, False
        validate_every = config.validation.every or max(500, self.budget // 40)
        log_every = max(1, self.budget // LOG_POINTS)
        total = config.discarded_steps + self.budget
        started = time.perf_counter() - self.seconds
        if not start.steps:
            monitor.log(self.steps, start.validate()[0])
        while start.steps < until and not confirmed:
            start.step()
            self.steps += config.num_envs
            monitor.progress(self.steps, total)
            validating = start.passed(validate_every) or start.steps == until
            saving = monitor.checkpoint_due()
            if validating or saving:
                verify_tapes()
            if validating or start.passed(log_every):
                monitor.log(self.steps, start.averages.pop(f"step {self.steps:,}"))
            if validating:
                metrics, confirmed = start.validate()
                monitor.log(self.steps, metrics)
            self.seconds = time.perf_counter() - started
            if saving and not confirmed:
                monitor.save_checkpoint(self.state_dict())
        return confirmed

    def state_dict(self) -> State:
        # Each under its own key: a checkpoint skips the blocks that it has under the same one.
        starts = {str(number): start.state_dict() for number, start in self.starts.items()}
        return super().state_dict() | {"starts": starts}

    def _resume(self) -> dict[str, Any]:
        if (state := self.monitor.load_checkpoint()) is None:
            return {}
        for number in sorted(map(int, state["starts"])):
            self._start(number).load_state_dict(state["starts"][str(number)])
        self.load_state_dict(state)  # last, as building a learner draws from the generators
        exact = not any(start.collector.lost for start in self.starts.values())
        if not exact:
            self.monitor.warn(
                "The env did not repeat its episodes from their seeds, so the resume is not exact."
            )
        return {"resumed_from": self.steps, "resumed_exactly": exact}
