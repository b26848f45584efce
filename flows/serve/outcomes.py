"""Episodes' outcomes as trials of their versions, and as an A/B test."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...artifacts.store.trials import TriedVersion, read_trials
from ...artifacts.store.workspace import Workspace
from ...artifacts.tracking.trials import ab_outcomes, mirror_trials, record_trial
from ...rl_core.base.trial_statistics import Outcome, ab_test, ab_words
from .models import Model

MIRROR_SECONDS = 5.0  # the trials of so long go to MLflow together


class Outcomes:
    """`pair` holds the two models of an A/B test. It goes on from their earlier blind trials."""

    def __init__(
        self, workspace: Workspace, pair: Sequence[Model], say: Callable[[str], None]
    ) -> None:
        self.workspace, self.pair, self.say = workspace, list(pair), say
        self._lock, self._mirror = threading.Lock(), ThreadPoolExecutor(1)
        self._closing = threading.Event()
        self._queued: dict[str, Future[None]] = {}  # each version's latest mirroring
        self._blind: list[Outcome] = []
        if pair and (first := pair[0].version) and (second := pair[1].version):
            self._blind = ab_outcomes(first, second, read_trials(workspace))

    def add(self, model: Model, success: bool, task: str | None, source: str) -> None:
        """A policy folder is no version, so its trials last only as long as the server."""
        rival = next((other.version for other in self.pair if other is not model), None)
        with self._lock:  # the test depends on the trials' order, so it is the stored one
            if version := model.version:
                record_trial(
                    self.workspace, version, success, source=source, task=task, against=rival
                )
                self._mirror_soon(version)
            if self.pair:
                self._blind.append(Outcome(self.pair.index(model), success, task))

    def standing(self) -> dict[str, Any]:
        """Until it is decided, only the count: each model's would tell which has just acted."""
        if not self.pair:
            return {}
        with self._lock:
            result, count = ab_test(self._blind), len(self._blind)
        if result.verdict is None:
            return {"decided": False, "verdict": f"Trials so far: {count}. More are needed."}
        words = ab_words(result, *(model.uri for model in self.pair))
        return {"decided": True, "verdict": f"Enough trials are in. {words}."}

    def close(self) -> None:
        self._closing.set()
        self._mirror.shutdown()

    def _mirror_soon(self, version: TriedVersion) -> None:
        """No robot waits for MLflow. One mirroring covers all the trials before it."""

        def mirror() -> None:
            self._closing.wait(MIRROR_SECONDS)
            mirror_trials(self.workspace, [version], self.say)

        if earlier := self._queued.get(version["model"]):
            earlier.cancel()
        self._queued[version["model"]] = self._mirror.submit(mirror)
