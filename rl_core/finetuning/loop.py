"""The loop that fine-tunes a policy: rounds of episodes and updates, then a comparison."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

import numpy as np

from ..base import seeds
from ..base.errors import InputError
from ..base.monitor import Averages, Monitor, warn
from ..base.state import Stateful
from ..data.init import Init
from ..data.mixture import Demos
from ..envs.pool import EnvPool
from ..nets.network_policy import NetworkPolicy
from ..nets.tape import retry_without_tapes, verify_tapes
from ..rollout.tasks import Task
from ..training.offline import TrainedStudent
from ..training.randomness import DefaultGenerators
from .config import FinetuneConfig
from .critics import inherited_critics
from .exploration import Attempt, Explorer, explore
from .replay import Replay
from .residual import BASES, Residual, with_residual
from .safeguards import WINDOW, CollapseGuard, is_better
from .td3 import ResidualTD3
from .validation import MOST_ENVS, Envs, Validation

ROUNDS, LONGEST_ROUND = 50, 2_500  # a round has that share of the budget, or else this many steps
SHORTEST_CUT = 100  # steps
LOG_POINTS = 10  # few, so that each is the mean of many episodes
FITTED_ROWS = 10_000


@retry_without_tapes
def finetune(
    config: FinetuneConfig,
    init: Init,
    datasets: Sequence[Demos],
    tasks: Sequence[Task],
    seed: int,
    device: str = "cpu",
    monitor: Monitor | None = None,
    score: str = "return",
) -> TrainedStudent:
    """Gives the fine-tuned policy if it proves better than the init's, and otherwise that one."""
    if not (init.kind in BASES or isinstance(init.policy, Residual)):
        raise InputError(f"init: {config.refusal(init.kind)}")
    with ExitStack() as stack:
        generators = stack.enter_context(DefaultGenerators(seed, device))
        envs = [(stack.enter_context(EnvPool(task.env)), task.instructions) for task in tasks]
        loop = FinetuneLoop(config, init, datasets, envs, generators, device, score)
        policy, metrics = loop.run(monitor or Monitor())
    return TrainedStudent(policy, metrics, [[] for _ in datasets], {})


class FinetuneLoop(Stateful):
    saved = (
        *("learner", "replay", "guard", "generator", "generators"),
        *("averages", "curve", "steps", "updates", "episode_length", "seconds"),
    )

    def __init__(
        self,
        config: FinetuneConfig,
        init: Init,
        datasets: Sequence[Demos],
        envs: Envs,
        generators: DefaultGenerators,
        device: str,
        score: str,
    ) -> None:
        self.started = time.perf_counter()
        self.config, self.envs, self.generators = config, envs, generators
        self.generator = np.random.default_rng([generators.seed, seeds.TRAINING.start])
        start = copy_of(init, config)
        self.start = Validation(start.to(device), envs, score)
        self.start.extend(min(WINDOW, config.validation.episodes))
        goes_by_return = score == "return" and np.ptp(self.start.returns) > 0
        automatic = config.reward == "auto" and self.start.reports_success and not goes_by_return
        self.from_success = config.reward == "success" or automatic
        self.longest = self._longest_episode(datasets)
        self.guard = CollapseGuard(self._start_results, config.validation.episodes)

        self.is_new = not isinstance(start, Residual)  # so its actor has no scales yet
        hidden = config.by_reward(self.from_success).actor_hidden
        self.policy = policy = with_residual(start, init.kind, hidden).to(device)
        self.noise = config.noise or (0.2 if policy.settings["base"] == "flow-matching" else 0.4)
        self.replay = Replay(config, policy, self.from_success, self.generator)
        self.replay.add_datasets(datasets)
        self.inherited = None if self.from_success else inherited_critics(policy, init.critics)
        if init.critics and not self.inherited:
            warn(
                "The init's critics go on only for continuous actions, the env's rewards, and "
                "observations without images or text. These are new."
            )
        self.learner = ResidualTD3(config, policy, self.from_success, self.inherited)
        self.averages, self.curve = Averages(), list[float]()
        self.steps = self.updates = 0
        self.episode_length = min(self.longest, float(np.mean(self.start.lengths)))
        self.seconds = 0.0

    def run(self, monitor: Monitor) -> tuple[NetworkPolicy, dict[str, Any]]:
        budget, metrics = self.config.max_steps, {}
        if (state := monitor.load_checkpoint()) is not None:
            self.load_state_dict(state)
            self.started, metrics["resumed_from"] = time.perf_counter() - self.seconds, self.steps
        else:
            means = (np.mean(self.start.results(each, self.longest)) for each in (True, False))
            self._log(monitor, self._point(*means))
        while self.steps < budget:
            before = self.steps
            self.guard.watch(self._collect())
            self._learn(first_round=not before)
            self.learner.shrink(self.guard.caution)
            monitor.progress(self.steps, budget)
            logging = LOG_POINTS * self.steps // budget > LOG_POINTS * before // budget
            saving = monitor.checkpoint_due()
            if logging or saving:
                verify_tapes()
            if logging:
                self._log(monitor, self.averages.pop(f"step {self.steps:,}"))
            if saving:
                self.seconds = time.perf_counter() - self.started
                monitor.save_checkpoint(self.state_dict())

        tuned = Validation(self.policy, self.envs, self.start.score)
        kept = tuned if self._beats_start(tuned) else self.start
        if kept.reports_success:
            metrics["start_success"] = float(np.mean(self.start.successes))
            metrics["validation_success"] = float(np.mean(kept.successes))
        return kept.policy, metrics | {
            "kept": "fine-tuned" if kept is tuned else "start",
            "reward": "success" if self.from_success else "env",
            "critics": "the init's" if self.inherited else "new",
            "start_score": float(np.mean(self.start.scores)),
            "validation_score": float(np.mean(kept.scores)),
            "validation_return": float(np.mean(kept.returns)),
            "validation_episodes": len(kept.scores),
            "validation_steps": sum(self.start.lengths) + sum(tuned.lengths),
            f"lowest_{self.curve_name}": min(self.curve),
            "falls": self.guard.falls,
            "env_steps": self.steps,
            "updates": self.updates,
            "stop_reason": "budget",
            "train_seconds": time.perf_counter() - self.started,
        }

    @property
    def curve_name(self) -> str:
        return "training_success" if self.from_success else "training_return"

    def _point(self, success: Any, total: Any) -> dict[str, float]:
        """An episode that is cut for its failure has no whole return."""
        point = {"training_success": float(success)} if self.start.reports_success else {}
        return point | {self.curve_name: float(success if self.from_success else total)}

    def _log(self, monitor: Monitor, metrics: Mapping[str, float]) -> None:
        monitor.log(self.steps, metrics)
        self.curve += [metrics[self.curve_name]] if self.curve_name in metrics else []

    def _start_results(self, episodes: int) -> list[float]:
        """As if they were training episodes."""
        self.start.extend(episodes)
        return self.start.results(self.from_success, self.longest)

    def _longest_episode(self, datasets: Sequence[Demos]) -> int:
        """Failures would take most of the steps, so they are cut at twice a usual success."""
        start, tables = self.start, [demos.table for demos in datasets]
        lengths = [*compress(start.lengths, start.successes)]
        lengths += [n for t in tables for n in compress(np.diff(t.step_offsets), t.successes or [])]
        if not (self.from_success and lengths) or len(self.envs) > 1:
            return sys.maxsize
        return max(SHORTEST_CUT, 2 * int(np.median(lengths)))

    def _collect(self) -> list[float]:
        """A round of episodes in each task. Gives their successes, or their returns."""
        config, whole = self.config, list[Attempt]()
        steps = min(config.max_steps / ROUNDS, LONGEST_ROUND) / len(self.envs)
        count = int(np.clip(round(steps / self.episode_length), 1, MOST_ENVS))
        noise = self.noise / self.guard.caution if self.steps else 0.0  # it has no unit yet
        explorer = Explorer(self.policy, noise, self.generator)
        for pool, instructions in self.envs:
            if not (left := config.max_steps - self.steps):
                break
            count = min(count, math.ceil(left / self.episode_length))
            longest = min(self.longest, left // count)
            starts = self.generator.integers(seeds.TRAINING.start, seeds.TRAINING.stop, count)
            episodes = explore(pool, explorer, instructions, starts.tolist(), longest)
            for trajectory, successes, _ in episodes:
                self.steps += len(successes)
                rewarded = trajectory.rewarded_for(successes, config.gamma)
                self.replay.add(rewarded if self.from_success else trajectory)
            # Where the budget cuts some short, the others are no fair sample.
            if longest == self.longest or all(episode.ended for episode in episodes):
                whole += episodes
        if whole:
            self.episode_length = float(np.mean([len(episode.successes) for episode in whole]))
        points = [self._point(e.successes[-1], e.trajectory.rewards.sum()) for e in whole]
        for point in points:
            self.averages.add(point)
        return [point[self.curve_name] for point in points]

    def _learn(self, first_round: bool) -> None:
        """The updates that are due. They begin as the warm-up ends, when the scales are fitted."""
        config, actor = self.config, self.policy.actor
        if first_round and self.is_new:
            # Offsets from a position can be tiny. Other actions that hardly vary are a poor start.
            least = 1e-4 if self.policy.settings.get("relative_to") else 0.1
            actor.fit_unit(self.replay.sample(FITTED_ROWS)["proposals"], least)
        if self.steps < config.warmup_fraction * config.max_steps:
            return
        if not self.updates:
            rows = self.replay.sample(FITTED_ROWS)
            self.learner.fit_values(rows)
            if self.is_new:
                actor.fit_inputs(rows["features"], rows["proposals"])
        total = config.updates or math.ceil(config.max_steps / actor.steps)
        due = math.ceil(total * self.steps / config.max_steps)
        for batch in self.replay.batches(due - self.updates):
            self.updates += 1
            self.averages.add(self.learner.update(batch, self.updates / total, self.guard.falls))

    def _beats_start(self, tuned: Validation) -> bool:
        """On the same episodes, whose number doubles until they settle it."""
        start, most, episodes = self.start, self.config.validation.episodes, self.guard.episodes
        while True:
            for each in (start, tuned):
                each.extend(min(episodes, most))
            ours, theirs = (each.results(self.from_success) for each in (tuned, start))
            score_gains = np.subtract(tuned.scores, start.scores).tolist()
            better = is_better(np.subtract(ours, theirs).tolist(), score_gains, episodes >= most)
            if better is not None:
                break
            episodes *= 2
        if not better:
            warn(
                f"Fine-tuning did not clearly beat its start, so the start is kept. Over "
                f"{len(ours)} episodes, its mean {'success' if self.from_success else 'return'} "
                f"was {np.mean(ours):.6g}, and the start's {np.mean(theirs):.6g}."
            )
        return better


def copy_of(init: Init, config: FinetuneConfig) -> NetworkPolicy:
    """Which acts as the result will be scored."""
    theirs, settings = init.policy, init.settings
    settings |= {"execute": theirs.execute} if "execute" in settings else {}
    policy = type(theirs)(theirs.observation_space, theirs.action_space, **settings)
    policy.load_state_dict(theirs.state_dict())
    policy.schema, policy.code_folder = theirs.schema, theirs.code_folder
    policy.sample, policy.sampling_temperature = config.sample, config.sampling_temperature or 1.0
    return policy.eval()
