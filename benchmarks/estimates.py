"""Estimates against the truth, in envs that the estimator is not shown.

Eight operators log each env. They share one controller, but each sees the state through a random
distortion of its own, and they explore. Twelve students learn from those logs. Each is estimated
from the logs alone, with the default settings, and then played in the env.

With --narrow, they are also estimated from episodes of the best operator alone, who does not
explore. Those are the cases that set the limit on the OOD share.
"""

import argparse
import itertools

import gymnasium as gym
import numpy as np
import torch
from estimates_envs import PROBLEMS
from measuring import print_heading, print_row
from scipy import stats

from demoflow.flows.compare.significance import estimated_difference
from demoflow.rl_core import Episode, fit
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.estimation.config import EstimateConfig
from demoflow.rl_core.estimation.rollouts import estimate_returns

EXPLORATION = 0.2  # an operator's share of random actions
DISTORTIONS = np.linspace(0, 1, 8)


def operate(problem, distortion, exploration, steps, generator):
    env, sizes = gym.make(problem.env), problem.distortion
    mixing = distortion * generator.normal(size=(len(sizes), len(sizes)))
    env.action_space.seed(int(generator.integers(2**31)))
    episodes = []
    while steps > 0:
        observations = [env.reset(seed=int(generator.integers(10**6, 10**9)))[0]]
        actions, rewards, terminated, truncated = [], [], False, False
        while not (terminated or truncated):
            seen = observations[-1] + sizes * (mixing @ (observations[-1] / sizes))
            explores = generator.random() < exploration
            actions.append(env.action_space.sample() if explores else problem.control(*seen))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        columns = map(np.array, (observations, actions, rewards))
        episodes.append(Episode(*columns, ending="terminated" if terminated else "truncated"))
        steps -= len(actions)
    return episodes


def true_return(policy, problem, envs):
    seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    going, total = list(range(len(envs))), 0.0
    policy.reset(seeds=going)
    for _ in range(gym.spec(problem.env).max_episode_steps):
        actions = policy.act(np.array(seen), going)
        steps = [envs[i].step(action) for i, action in zip(going, actions, strict=True)]
        policy.observe(actions, rewards := np.array([step[1] for step in steps]), going)
        total += rewards.sum()
        going = [i for i, step in zip(going, steps, strict=True) if not step[2]]
        if not (seen := [step[0] for step in steps if not step[2]]):
            break
    return total / len(envs)


def prepare(problem, seed):
    """The logs, the narrow logs, the students, and their true returns."""
    generator, env = np.random.default_rng(seed), gym.make(problem.env)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    operators = [operate(problem, d, EXPLORATION, problem.steps, generator) for d in DISTORTIONS]
    logs = list(itertools.chain(*operators))
    narrow = operate(problem, 0, 0, 2 * problem.steps, generator)

    def train(algo, episodes, **settings):
        return fit(algo, episodes, progress=False, seed=seed, lr=3e-3, **spaces, **settings)

    small = {"hidden": (32, 32), "updates": 600}
    students = {f"bc of {i}": train("bc", own, **small) for i, own in enumerate(operators)}
    students["bc"] = train("bc", logs, **small)
    students["top bc"] = train("bc", logs, top_fraction=0.2, **small)
    iql = {"gamma": 0.98, "expectile": 0.8, "beta": 3, "batch_size": 128}
    students["iql"] = train("iql", logs, hidden=(32, 32), updates=2000, **iql)
    dt = {"batch_size": 32, "lr": 1e-3, "expectile": 0.999, "time_embedding": True}
    students["dt"] = train("dt", logs, width=32, blocks=1, context=3, updates=600, **dt)
    envs = [gym.make(problem.env).unwrapped for _ in range(problem.episodes)]
    truth = [true_return(student, problem, envs) for student in students.values()]
    tables = (EpisodeTable.of(episodes, *spaces.values()) for episodes in (logs, narrow))
    return *tables, students, np.array(truth)


def tally(estimates, truth):
    values = np.array([estimate["value"] for estimate in estimates])
    given = [(e, true) for e, true in zip(estimates, truth, strict=True) if e["low"] is not None]
    pairs = list(itertools.combinations(np.argsort(-values), 2))
    confidence = 1 - 0.05 / len(pairs)  # as `compare` has it
    intervals = {
        (a, b): estimated_difference([estimates[a]], [estimates[b]], confidence)[1]
        for a, b in pairs
    }
    decided = [pair for pair, interval in intervals.items() if interval and interval[0] > 0]
    return {
        "correlation": stats.spearmanr(values, truth).statistic if np.ptp(values) else 0,
        "error": np.abs(values - truth).mean() / np.ptp(truth),
        "policies": len(truth),
        "given": len(given),
        "held": sum(e["low"] <= true <= e["high"] for e, true in given),
        "pairs": len(pairs),
        "decided": len(decided),
        "wrong": sum(truth[a] < truth[b] for a, b in decided),
    }


def print_summary(title, tallies):
    print_heading(
        *(title, "Rewards", "Rank correlation", "Mean error", "No interval"),
        *("Truth in interval", "Pairs: cannot tell", "Wrong order"),
    )
    for name, seeds in {**tallies, "all": sum(tallies.values(), [])}.items():  # noqa: RUF017
        total = {key: sum(seed[key] for seed in seeds) for key in seeds[0]}
        print_row(
            name,
            PROBLEMS[name].kind if name in PROBLEMS else "",
            ", ".join(f"{seed['correlation']:.2f}" for seed in seeds) if name in PROBLEMS else "",
            f"{total['error'] / len(seeds):.0%}",
            f"{total['policies'] - total['given']} of {total['policies']}",
            f"{total['held']} of {total['given']}",
            f"{1 - total['decided'] / total['pairs']:.0%}",
            total["wrong"],
        )


def covers(estimate, true):
    """Whether its interval would, whatever its OOD share."""
    low, high = estimated_difference([estimate | {"straying": 0}], [], 0.95)[1]
    return low <= true <= high


def print_by_ood_share(cases):
    print_heading("OOD", "Policies", "Truth in the members' interval", "With the bias bound")
    for low, high in itertools.pairwise([0, 0.02, 0.1, 0.25, 0.5, 1.001]):
        ours = [(e, true) for e, true in cases if low <= e["straying"] < high]
        held = [
            sum(covers(e | change, true) for e, true in ours) for change in ({"bias": [0, 0]}, {})
        ]
        print_row(f"{low:.0%} to {high:.0%}", len(ours), *held)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS, help=f"of {', '.join(PROBLEMS)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[4, 5, 6])
    parser.add_argument("--narrow", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tallies, cases = {"Logs": {}, "Narrow logs": {}}, []
    for name, seed in itertools.product(arguments.problems, arguments.seeds):
        logs, narrow, students, truth = prepare(PROBLEMS[name], seed)
        # An operator who never runs out of time does not show the env's limit.
        limit = gym.spec(PROBLEMS[name].env).max_episode_steps
        sources = {"Logs": (logs, EstimateConfig())}
        if arguments.narrow:
            sources["Narrow logs"] = narrow, EstimateConfig(horizon=limit)
        for title, (table, config) in sources.items():
            estimates = estimate_returns(students, table, config, Monitor())
            print_heading(f"{title} of {name}, seed {seed}", "True", "Estimate", "95%", "OOD")
            for student, true, e in zip(students, truth, estimates, strict=True):
                span = "" if e["low"] is None else f"{e['low']:.4g} to {e['high']:.4g}"
                print_row(student, f"{true:.4g}", f"{e['value']:.4g}", span, f"{e['straying']:.0%}")
            tallies[title].setdefault(name, []).append(tally(estimates, truth))
            cases += zip(estimates, truth, strict=True)
    for title in sources:
        print_summary(title, tallies[title])
    print_by_ood_share(cases)


if __name__ == "__main__":
    main()
