"""`tune`'s search against random search, with the same number of trials.

Each trial trains BC on Pendulum for 1,000 updates, and is judged by validation episodes. The winner
then plays other episodes. The search and the training loop are those of `demoflow tune`, called in
one process, so that there is time to repeat each study.
"""

import argparse
import time
from functools import cache

import gymnasium as gym
import numpy as np
import torch
from measuring import print_heading, print_row
from scipy import stats

from demoflow.flows.plan.search import Param, Search
from demoflow.flows.settings.documents import setting_value
from demoflow.rl_core import Episode, fit
from demoflow.rl_core.base import seeds
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.rollouts import evaluate

ENV, UPDATES, BATCH = "Pendulum-v1", 1_000, 4
SPACE = ["lr=log:1e-5:1", "batch_size=logint:4:256", "hidden=[8],[32],[32,32],[64,64]"]


def swing_up(observation):
    """Pump energy until the pole is near the top, and then hold it there."""
    cos, sin, spin = observation
    if cos > 0.85:
        return np.clip([-10 * np.arctan2(sin, cos) - 2 * spin], -2, 2)
    return np.clip([spin * (15 * (1 - cos) - spin**2 / 2)], -2, 2)


def record(count):
    env, episodes = gym.make(ENV), []
    for seed in range(count):
        observations, actions, rewards = [env.reset(seed=10**6 + seed)[0]], [], []
        for _ in range(200):
            actions.append(swing_up(observations[-1]).astype(np.float32))
            observation, reward, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        columns = map(np.array, (observations, actions, rewards))
        episodes.append(Episode(*columns, ending="truncated"))
    return episodes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=10)
    parser.add_argument("--trials", type=int, default=24)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    demos, pool = record(40), EnvPool(EnvConfig(id=ENV))

    @cache  # as the stages are: both searches begin with the same random trials
    def trained(values, seed):
        settings = {key: setting_value(value) for key, value in values}
        settings |= {"updates": UPDATES, "seed": seed, "validation": {"every": UPDATES}}
        policy = fit("bc", demos, progress=False, **settings)
        return policy, np.mean(evaluate(pool, policy, seeds.VALIDATION[:20]).returns)

    def study(sampler, seed):
        """The trials' median validation return, the winner's, and its return on new episodes."""
        search, trials = Search(list(map(Param.parse, SPACE)), seed, sampler), []
        while len(trials) < arguments.trials:
            for number, values in [search.ask() for _ in range(BATCH)]:
                trials.append(trained(tuple(values.items()), seed))
                search.tell(number, trials[-1][1])
        policy, best = max(trials, key=lambda trial: trial[1])
        played = evaluate(pool, policy, seeds.EVALUATION[:100]).returns
        return np.median([score for _, score in trials]), best, np.mean(played)

    results = {
        sampler: np.array([study(sampler, seed) for seed in range(arguments.studies)])
        for sampler in ("tpe", "random")
    }
    results["tpe − random"] = results["tpe"] - results["random"]
    print_heading("Search", "Median trial", "Winner, validation", "Winner, evaluation")
    for name, rows in results.items():
        errors = stats.sem(rows) * stats.t.ppf(0.975, len(rows) - 1)
        cells = (f"{mean:.0f} ± {e:.0f}" for mean, e in zip(rows.mean(0), errors, strict=True))
        print_row(name, *(cell.replace("-", "−") for cell in cells))
    wins = int((results["tpe − random"][:, 2] > 0).sum())
    losses = int((results["tpe − random"][:, 2] < 0).sum())
    expert = np.mean([episode.total_reward for episode in demos])
    print(f"\nTPE's winner was better in {wins} of {arguments.studies} studies, worse in {losses}.")
    print(f"The demonstrations score {expert:.0f}. {time.process_time():.0f} s of CPU.")


if __name__ == "__main__":
    main()
