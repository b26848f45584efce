"""Scores for each task: shown worst first, and seen by promotion."""

from functools import partial

import lottery
import numpy as np
import pytest
from lottery import always, champion
from registered import publish, scored
from scipy import stats

from demoflow.flows.compare.comparison_tables import describe_comparison
from demoflow.flows.compare.entries import Entry
from demoflow.flows.compare.ranking import compare
from demoflow.flows.compare.task_test import task_test
from demoflow.flows.settings.promotion_config import PromotionConfig
from demoflow.flows.terminal.description import Table
from demoflow.rl_core.base.statistics import mean_interval
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.rollout.tasks import Task

# What the policies `base`, `lucky` and `slight` get in each task.
PAYS = {"lift": (10, 90, 10), "pour": (10, 3, 10), "wipe": (10, 9.5, 10), "new": (0, 0, 10)}


def add(project, policy, *names):
    def task(name):
        payouts = [[pay] for pay in (*PAYS[name], 0, 0)]
        return Task(name, EnvConfig(id="Lottery-v0", kwargs={"payouts": payouts}), (name,))

    return publish(project, "bet", always(policy), tasks=list(map(task, names)))


def test_a_task_that_got_worse_or_is_missing_stops_a_promotion(project):
    promote = partial(lottery.promote, project)
    base = add(project, "base", "lift", "pour", "wipe")
    assert promote(base)["promoted"]
    lucky = add(project, "lucky", "lift", "pour", "wipe")
    decision = promote(lucky)
    assert decision["test"]["least_gain"] > 20 and champion(project) == base
    assert "worse on the task pour (3 against 10)." in decision["reason"]  # wipe is within 10%
    assert [task["name"] for task in decision["test"]["tasks"]] == ["pour", "wipe", "lift"]
    assert not promote(lucky)["decided"]
    assert "wipe (9.5 against 10)" in promote(lucky, "--task-margin", 0)["reason"]
    assert (
        "lacks the champion's task pour" in promote(add(project, "lucky", "lift", "wipe"))["reason"]
    )

    wider = promote(add(project, "slight", "lift", "new", "pour", "wipe"))
    assert wider["promoted"] and "Its task new, which the champion lacks" in wider["reason"]
    assert project.call("promote", "made-bet", "--rollback").status == 0
    assert "Did you mean 'pour'" in project.call("promote", lucky, "--waive-task", "puor").stderr
    waived = project.call("promote", lucky, "--waive-task", "pour", "--json").json
    assert waived["promoted"] and "fell on the task pour (3 against 10)" in waived["reason"]


def document(tasks, scores):  # [tasks, episodes]
    by_task = {"tasks": dict(zip(tasks, scores.mean(1).tolist(), strict=True))}
    episodes = {"episode_tasks": np.repeat(tasks, scores.shape[1]).tolist()}
    return scored(scores.ravel().astype(float).tolist()) | by_task | episodes


def test_among_50_tasks_noise_seldom_stops_a_promotion_and_a_real_fall_does():
    generator, names = np.random.default_rng(0), [str(task) for task in range(50)]

    def wins(first_task):
        ours, theirs = np.full((2, 50, 1), 0.6)
        ours[:15], theirs[1:15], ours[0], theirs[0] = 1, 0, first_task, 1

        def score(tasks, seed, episodes):
            rows, draws = list(map(int, tasks)), generator.random((2, len(tasks), episodes))
            return [
                document(tasks, d < p[rows]) for d, p in zip(draws, (ours, theirs), strict=True)
            ]

        return task_test(names, names, score, 0, PromotionConfig())[0]

    assert np.mean([wins(1.0) for _ in range(60)]) >= 0.9
    assert not any(wins(0.3) for _ in range(60))


def test_differences_between_tasks_are_no_variance():
    scores = np.array([[1.0, 2, 3], [101, 102, 103]])
    half = stats.t.ppf(0.975, 4) * np.sqrt(1 / 6)
    tasks = list("aaabbb")
    assert mean_interval(scores.ravel(), tasks=tasks) == pytest.approx((52 - half, 52 + half))

    entries = [
        Entry("ours", [document(["easy", "hard"], scores[::-1])], policy="ours"),
        Entry("theirs", [document(["easy", "hard"], np.zeros((2, 3)))], policy="theirs"),
    ]
    comparison = compare(entries)
    (pair,) = comparison["groups"][0]["pairs"]
    assert pair["interval"] == pytest.approx((52 - half, 52 + half))
    assert list(pair["tasks"].items()) == [("hard", 2), ("easy", 102)]
    *_, table = (b for b in describe_comparison(comparison).blocks if isinstance(b, Table))
    assert table.rows == [["hard", "2.00", "0.00"], ["easy", "102.0", "0.00"]]
