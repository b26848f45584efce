"""Simulate 50 tasks of 10 episodes: how often a task stops a promotion, and intervals' coverage."""

import argparse

import numpy as np
from measuring import print_heading, print_row

from demoflow.flows.compare.task_test import task_test
from demoflow.flows.settings.promotion_config import PromotionConfig
from demoflow.rl_core.base.statistics import mean_interval

TASKS, EPISODES = [f"task-{i}" for i in range(50)], 10
IMPROVED = 15  # tasks that go from 0 to 1, so that the mean always gains and the tasks decide
RATES = {
    "all 0.5": np.full(50, 0.5),
    "all 0.95": np.full(50, 0.95),
    "from 0 to 1": np.linspace(0, 1, 50),
    "5 at 0.2, 45 at 1": np.repeat([1, 0.2], [45, 5]),
}


def is_stopped(ours, theirs, generator):
    """The two models' luck is independent, which is the hardest case for a paired test."""

    def score(tasks, seed, episodes):
        places = [TASKS.index(task) for task in tasks]
        return [
            document(tasks, generator.random((len(tasks), episodes)) < rates[places, None])
            for rates in (ours, theirs)
        ]

    return "significantly worse" in task_test(TASKS, TASKS, score, 0, PromotionConfig())[1]


def document(tasks, successes):
    return {
        "scores": successes.ravel().astype(float).tolist(),
        "score_name": "success",
        "episodes": successes.size,
        "mean_score": successes.mean(),
        "mean_return": successes.mean(),
        "tasks": dict(zip(tasks, successes.mean(1), strict=True)),
        "episode_tasks": np.repeat(tasks, successes.shape[1]).tolist(),
    }


def stopped_share(rates, fall, runs, generator):
    ours, theirs = rates.copy(), rates.copy()
    ours[1 : 1 + IMPROVED], theirs[1 : 1 + IMPROVED] = 1, 0
    if fall is not None:
        ours[0], theirs[0] = fall, 1
    return f"{np.mean([is_stopped(ours, theirs, generator) for _ in range(runs)]):.1%}"


def coverage(rates, runs, generator):
    tasks = np.repeat(TASKS, EPISODES).tolist()
    draws = generator.random((runs, len(tasks))) < rates.repeat(EPISODES)
    low, high = np.array([mean_interval(draw, tasks=tasks) for draw in draws.astype(float)]).T
    return f"{np.mean((low <= rates.mean()) & (rates.mean() <= high)):.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    generator, runs = np.random.default_rng(arguments.seed), arguments.runs
    falls = "No task is worse", "One falls from 1 to 0.7", "From 1 to 0.3"
    print_heading("The other tasks' rates", *falls, "Coverage")
    for name, rates in RATES.items():
        stopped = (stopped_share(rates, fall, runs, generator) for fall in (None, 0.7, 0.3))
        print_row(name, *stopped, coverage(rates, 5 * runs, generator))


if __name__ == "__main__":
    main()
