"""Plays a student's validation episodes in other processes, while a GPU goes on training.

Verdicts are reached in the order of their updates, and a stop keeps the weights that earned it. So
the student is the same however far training has run ahead.
"""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch

from ..base import seeds
from ..base.machine import usable_cores
from ..base.monitor import warn
from ..base.state import State
from ..envs.groups import START_SECONDS, Child, end_children
from ..envs.pool import EnvPool
from ..rollout import workers
from ..rollout.rollouts import evaluate
from .validation import Played, Validator, Weights, copy_weights, eval_mode

FEWEST_CORES = 8  # with fewer, the GPU plays the episodes sooner than they would
PATIENCE_SECONDS = 3600  # then the episodes are played here, where a hung env is named


def helpers_for(device: str) -> int:
    cores = usable_cores()
    return min(cores - 2, workers.MAX_PROCESSES) if device != "cpu" and cores >= FEWEST_CORES else 0


class Verdict(NamedTuple):
    update: int
    metrics: dict[str, float]
    reached: bool


class Round(NamedTuple):
    update: int
    weights: Weights
    helper: Child | None


class WeightsPlayer:
    """A helper's copy of the policy, on its CPU."""

    def __init__(self, validator: Validator) -> None:
        self.policy = copy.deepcopy(validator.policy).cpu()
        self.seeds, self.score = seeds.VALIDATION[: validator.episodes], validator.score

    def __call__(self, pool: EnvPool, weights: bytes, progress: Callable[[int], None]) -> Played:
        torch.set_num_threads(1)
        self.policy.load_state_dict(pickle.loads(weights))
        with eval_mode(self.policy):
            played = evaluate(pool, self.policy, self.seeds, score=self.score)
        return Played(played.returns, played.scores)


class ValidationQueue:
    """With no `helpers`, each round is played here when its verdict is asked for."""

    def __init__(self, validator: Validator, helpers: int = 0) -> None:
        self.validator, self.unstarted = validator, helpers
        self.rounds: list[Round] = []
        self.idle: list[Child] = []
        self.helped = 0  # rounds that helpers played

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        busy = [round_.helper for round_ in self.rounds if round_.helper]
        for helper in busy:
            helper.process.kill()
        end_children(busy + self.idle)

    def add(self, update: int, weights: Weights) -> None:
        helper = self.idle.pop() if self.idle else self._start_helper()
        self.rounds.append(Round(update, weights, helper))
        if helper:
            with contextlib.suppress(ConnectionError):  # `_collect` will find it gone
                helper.pipe.send(pickle.dumps(weights))  # by value, and not in shared memory
                helper.pipe.send(None)

    def verdicts(self, finish: bool) -> Iterator[Verdict]:
        """Those that are ready. It waits only to free a helper for the next round, or to finish."""
        while self.rounds:
            update, weights, helper = self.rounds[0]
            has_room = self.idle or self.unstarted
            if helper and has_room and not finish and not helper.pipe.poll():
                return
            played, policy = helper and self._collect(helper), self.validator.policy
            del self.rounds[0]
            trained = copy_weights(policy)
            policy.load_state_dict(weights)
            metrics, reached = self.validator.validate(played)
            policy.load_state_dict(trained)
            yield Verdict(update, metrics, reached)

    def _start_helper(self) -> Child | None:
        if not self.unstarted:
            return None
        try:
            start = pickle.dumps((self.validator.pool.config, WeightsPlayer(self.validator)))
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            self._give_up("The policy cannot be sent to another process")
            return None
        self.unstarted -= 1
        helper = Child.start(workers.__name__)
        with contextlib.suppress(ConnectionError):
            helper.pipe.send_bytes(start)
        return helper

    def _collect(self, helper: Child) -> Played | None:
        with contextlib.suppress(EOFError, OSError):
            if helper.pipe.poll(START_SECONDS + PATIENCE_SECONDS):
                played, warnings = helper.pipe.recv()
                for message in warnings:
                    warn(message)
                self.idle.append(helper)
                self.helped += 1
                return played
        self._give_up("A validating process failed")
        helper.process.kill()
        end_children([helper])
        return None

    def _give_up(self, why: str) -> None:
        self.unstarted = 0
        warn(f"{why}, so training waits while its validation episodes are played.", repeat=False)

    def state_dict(self) -> State:
        waiting = [{"update": update, "weights": weights} for update, weights, _ in self.rounds]
        return self.validator.state_dict() | {"waiting": waiting}

    def load_state_dict(self, state: State) -> None:
        self.validator.load_state_dict(state)
        for round_ in state["waiting"]:
            self.add(**round_)
