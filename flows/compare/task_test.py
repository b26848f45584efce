"""The test of a candidate that has tasks: it must gain overall, and lose none of the champion's."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ...rl_core.base.comparison import score_difference
from ...rl_core.base.statistics import by_task
from ...rl_core.rollout.score_document import ScoreDocument
from ..settings.promotion_config import PromotionConfig
from ..terminal.documents import PairedTest, TaskComparison
from ..terminal.tables import listed
from .significance import paired_test

MIN_EPISODES = 10  # for each task, by default
MAX_RETESTS, RETEST_EPISODES = 8, 50
WAIVE = "To allow that, use --waive-task or promotion.waive_tasks."


class Scorer(Protocol):
    """The candidate's scores, and on the same episodes the champion's or a random policy's."""

    def __call__(
        self, tasks: Sequence[str], seed: int, episodes: int, against_random: bool = False
    ) -> Sequence[ScoreDocument]: ...


def episodes_for_each(tasks: int, config: PromotionConfig) -> int:
    if "episodes" in config.model_fields_set:
        return config.episodes
    return max(MIN_EPISODES, math.ceil(config.episodes / tasks))


def seeds_needed(episodes: int) -> int:
    """With those of the retest."""
    return episodes + max(episodes, RETEST_EPISODES)


def task_test(
    ours: Sequence[str], theirs: Sequence[str], score: Scorer, seed: int, config: PromotionConfig
) -> tuple[bool, str, PairedTest | None]:
    """Whether the candidate, with the tasks `ours`, beats the champion, and why."""
    shared, new = [t for t in ours if t in theirs], [t for t in ours if t not in theirs]
    lacking = [task for task in theirs if task not in ours]
    if lost := [task for task in lacking if task not in config.waive_tasks]:
        return False, f"It lacks the champion's {_tasks(lost)}. {WAIVE}", None
    episodes = episodes_for_each(len(ours), config)
    won, is_no_worse, reasons, test = False, True, [], None
    if pair := score(shared, seed, episodes) if shared else ():
        won, reason, test = paired_test(pair[0], pair[1], seed, config)
        test["tasks"] = _task_comparisons(*pair)
        reasons.append(reason)
        is_no_worse = not _is_lower(
            _tables(*pair), 1 - config.confidence, pair[0].get("episode_tasks")
        )
    if new and not won and is_no_worse:  # a champion that is perfect could else never be replaced
        candidate, random = score(new, seed, episodes, against_random=True)
        won, reason, _ = paired_test(candidate, random, seed, config)
        reasons.append(f"Its {_tasks(new)}, which the champion lacks, ran against a random policy.")
        reasons.append(reason)
    elif new:
        reasons.append(f"Left out, as the champion lacks them: its {_tasks(new)}.")
    if won and test and (worse := _retest(test, pair, score, config)):
        won = False
        reasons.append(f"But it got significantly worse on the {_tasks(worse)}. {WAIVE}")
    compared = test.get("tasks", []) if test else []
    if fell := [
        t for t in compared if t["name"] in config.waive_tasks and t["candidate"] < t["champion"]
    ]:
        reasons.append(f"As you allowed, it fell on the {_tasks(list(map(_fall_words, fell)))}.")
    if lacking:
        reasons.append(f"It lacks the champion's {_tasks(lacking)}, as you allowed.")
    return won, " ".join(reasons), test


def _retest(
    test: PairedTest, first: Sequence[ScoreDocument], score: Scorer, config: PromotionConfig
) -> list[str]:
    """Runs the tasks that fell most on new episodes, and gives those that are worse there too.

    A few episodes cannot tell one task's fall from the noise of 50. The retest rests on its own
    episodes alone, so Bonferroni's correction counts only the tasks that are retested.
    """
    tables = _task_tables(*first)
    fallen = [t for t in tables if t not in config.waive_tasks and _fell(tables[t], config)]
    if not (fallen := sorted(fallen, key=lambda task: _z_score(tables[task]))[:MAX_RETESTS]):
        return []
    episodes = seeds_needed(test["episodes"]) - test["episodes"]
    second = score(fallen, test["seed"] + test["episodes"], episodes)
    tables, level = _task_tables(*second), (1 - config.confidence) / len(fallen)
    retested = _task_comparisons(*second)
    for task in retested:
        scores = tables[task["name"]]
        task["worse"] = _fell(scores, config) and _is_lower(scores, level)
    others = [task for task in test.get("tasks", ()) if task["name"] not in tables]
    test["tasks"] = sorted([*retested, *others], key=_order)
    return [_fall_words(task) for task in retested if task["worse"]]


def _fall_words(task: TaskComparison) -> str:
    return f"{task['name']} ({task['candidate']:.3g} against {task['champion']:.3g})"


def _task_comparisons(candidate: ScoreDocument, champion: ScoreDocument) -> list[TaskComparison]:
    comparisons = [
        TaskComparison(
            name=name,
            candidate=float(ours.mean()),
            champion=float(theirs.mean()),
            episodes=ours.size,
            worse=False,
        )
        for name, (ours, theirs) in _task_tables(candidate, champion).items()
    ]
    return sorted(comparisons, key=_order)


def _order(task: TaskComparison) -> tuple[bool, float]:
    return not task["worse"], task["candidate"] - task["champion"]


def _tables(candidate: ScoreDocument, champion: ScoreDocument) -> np.ndarray:  # [2, 1, episodes]
    return np.array([[candidate["scores"]], [champion["scores"]]])


def _task_tables(candidate: ScoreDocument, champion: ScoreDocument) -> dict[str, np.ndarray]:
    return by_task(_tables(candidate, champion), candidate.get("episode_tasks", []))


def _fell(tables: np.ndarray, config: PromotionConfig) -> bool:
    ours, theirs = tables.mean((1, 2))
    return bool(ours < theirs - config.task_margin * abs(theirs))


def _z_score(tables: np.ndarray) -> float:
    """For rates it is McNemar's."""
    gains = (tables[0] - tables[1]).ravel()
    return float(gains.sum() / math.hypot(*gains))


def _is_lower(tables: np.ndarray, level: float, tasks: Sequence[str] | None = None) -> bool:
    """By a one-sided paired test with this error rate."""
    _, interval = score_difference(tables[1], tables[0], 1 - 2 * level, tasks)
    return interval is not None and interval[0] > 0


def _tasks(names: Sequence[str]) -> str:
    return f"task{'s' * (len(names) > 1)} {listed(names)}"
