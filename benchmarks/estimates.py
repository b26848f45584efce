"""Fitted Q evaluation against the truth, in envs that it is not shown.

Eight operators log each env. They share one controller, but each sees the state through a random
distortion of its own, and they explore. Twelve students learn from those logs. Each is estimated
from the logs alone, with the default settings, and then played in the env.

With --narrow, the estimator gets only episodes of the best operator, who does not explore.
"""

import argparse
import itertools

import gymnasium as gym
import numpy as np
import torch
from measuring import print_heading, print_row
from scipy import stats

from demoflow.rl_core import Episode, fit
from demoflow.rl_core.base.episode import EpisodeTable
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.estimation.fqe import estimate_return
from demoflow.rl_core.play.rollouts import evaluate

STEPS, EXPLORATION, EPISODES = 5_000, 0.2, 50  # an operator's; its random actions; of the truth
DISTORTIONS = np.linspace(0, 1, 8)


def swing_up(cos, sin, spin):
    near_top = -10 * np.arctan2(sin, cos) - 2 * spin
    torque = near_top if cos > 0.85 else spin * (15 * (1 - cos) - spin**2 / 2)
    return np.clip([torque], -2, 2).astype(np.float32)


# Each env's controller, and the size of the distortion of each number that it observes.
ENVS = {
    "CartPole-v1": (
        lambda *state: int(np.dot(state, [0.1, 0.5, 10, 2]) > 0),
        [2, 2, 0.2, 2],
    ),
    "Pendulum-v1": (swing_up, [0.4, 0.4, 2]),
    "Acrobot-v1": (lambda *state: 2 * int(state[5] > state[4]), [2, 2, 2, 2, 4, 8]),
    "MountainCar-v0": (lambda _, speed: 2 * int(speed > 0), [0.5, 0.02]),
}


def operate(name, distortion, exploration, steps, generator):
    env, (control, sizes) = gym.make(name), ENVS[name]
    mixing = distortion * generator.normal(size=(len(sizes), len(sizes)))
    env.action_space.seed(int(generator.integers(2**31)))
    episodes = []
    while sum(map(len, episodes)) < steps:
        observations, actions, rewards = (
            [env.reset(seed=int(generator.integers(10**6, 10**9)))[0]],
            [],
            [],
        )
        terminated = truncated = False
        while not (terminated or truncated):
            seen = observations[-1] + sizes * (mixing @ (observations[-1] / sizes))
            explores = generator.random() < exploration
            actions.append(env.action_space.sample() if explores else control(*seen))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        columns = map(np.array, (observations, actions, rewards))
        episodes.append(Episode(*columns, ending="terminated" if terminated else "truncated"))
    return episodes


def prepare(name, seed):
    """The logs, the narrow logs, the students, and their true returns."""
    generator, env = np.random.default_rng(seed), gym.make(name)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    operators = [operate(name, d, EXPLORATION, STEPS, generator) for d in DISTORTIONS]
    logs, narrow = list(itertools.chain(*operators)), operate(name, 0, 0, 2 * STEPS, generator)

    def train(algo, episodes, **settings):
        return fit(algo, episodes, progress=False, seed=seed, lr=3e-3, **spaces, **settings)

    small = {"hidden": (32, 32), "updates": 600}
    students = {f"bc of {i}": train("bc", own, **small) for i, own in enumerate(operators)}
    students["bc"] = train("bc", logs, **small)
    students["top bc"] = train("bc", logs, top_fraction=0.2, **small)
    students["iql"] = train("iql", logs, hidden=(32, 32), updates=2000)
    students["dt"] = train("dt", logs, width=32, blocks=1, context=3, updates=600)
    with EnvPool(EnvConfig(id=name)) as pool:
        truth = [np.mean(evaluate(pool, s, range(EPISODES)).returns) for s in students.values()]
    tables = (EpisodeTable.of(episodes, *spaces.values()) for episodes in (logs, narrow))
    return *tables, students, np.array(truth)


def summary(estimates, truth):
    from demoflow.flows.compare.estimates import estimated_gap

    values = np.array([estimate["value"] for estimate in estimates])
    regret = (truth.max() - truth[values.argmax()]) / np.ptp(truth)
    covered = sum(e["low"] <= true <= e["high"] for e, true in zip(estimates, truth, strict=True))
    pairs = list(itertools.combinations(np.argsort(-values), 2))
    confidence = 1 - 0.05 / len(pairs)
    decided = [
        (a, b) for a, b in pairs if estimated_gap([estimates[a]], [estimates[b]], confidence).better
    ]
    straying = [estimate["straying"] for estimate in estimates]
    return (
        f"{truth.min():.0f} to {truth.max():.0f}".replace("-", "−"),
        f"{stats.spearmanr(values, truth).statistic:.2f}",
        f"{regret:.0%}",
        f"{np.abs(values - truth).mean() / np.ptp(truth):.0%}",
        f"{covered} of {len(truth)}",
        f"{len(decided)} of {len(pairs)}",
        sum(truth[a] < truth[b] for a, b in decided),
        f"{min(straying):.0%} to {max(straying):.0%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(ENVS)[:3], help=f"of {', '.join(ENVS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--narrow", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name in arguments.envs:
        logs, narrow, students, truth = prepare(name, arguments.seed)
        print_heading(name, "True return", "Estimate", "95% interval", "Straying", "Horizon")
        estimates = []
        for (title, student), true in zip(students.items(), truth, strict=True):
            estimates.append(e := estimate_return(student, narrow if arguments.narrow else logs))
            cells = (
                f"{e['value']:.0f}",
                f"{e['low']:.0f} to {e['high']:.0f}",
                f"{e['straying']:.0%}",
            )
            print_row(title, f"{true:.0f}", *cells, e["horizon"])
        rows.append((name, *summary(estimates, truth)))
    print_heading(
        *("Env", "True returns", "Rank correlation", "Best pick's regret", "Mean error"),
        *("Truth in interval", "Pairs decided", "Wrongly", "Straying"),
    )
    for row in rows:
        print_row(*row)


if __name__ == "__main__":
    main()
