"""Settings and shortcuts for training on probe envs. They lean on no default that may be tuned."""

import copy

import numpy as np
from gymnasium.spaces import Box, Discrete

from demoflow.rl_core.algorithms import EXPERTS, STUDENTS, learner_of
from demoflow.rl_core.base.episode import Episode, EpisodeTable
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.base.policy import RandomPolicy
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.demos import record
from demoflow.rl_core.rollout.rollouts import evaluate
from demoflow.rl_core.training import offline, online
from demoflow.rl_core.usercode.memo import memoized_lookups

_EXPERT = {
    "num_envs": 8,
    "hidden": (32,),
    "lr": 1e-2,
    "anneal": True,
    "gamma": 0.9,
    "batch_size": 64,
    "normalize": True,
    "validation": {"every": 400, "episodes": 8, "confirm_episodes": 16, "margin": 2},
}
_REPLAY = {
    **_EXPERT,
    "replay_size": 1000,
    "warmup_steps": 64,
    "hold_steps": 2,
    "steps_per_round": 32,
    "updates_per_round": 8,
    "n_step": 1,
}
_CLIPPED = {
    **_EXPERT,
    "shared": False,
    "head_hidden": (),
    "activation": "tanh",
    "gae_lambda": 0.9,
    "steps_per_round": 64,
    "clip": 0.2,
    "normalize_advantages": True,
    "value_weight": 0.5,
    "entropy_weight": 0,
    "max_grad_norm": 0.5,
}
_STUDENT = {
    "updates": 100,
    "batch_size": 16,
    "lr": 1e-2,
    "optimizer": "adam",
    "schedule": "cosine",
    "warmup_updates": 0,
    "normalize": True,
    "labels": "played",
    "validation": {"fraction": 0.2},
}
SETTINGS = {
    "dqn": {
        **_REPLAY,
        "head_hidden": (),
        "target_every": 10,
        "tau": 1,
        "epsilon_start": 1,
        "epsilon_end": 0.1,
        "epsilon_decay_steps": 500,
    },
    "sac": {**_REPLAY, "tau": 0.1, "alpha": 0.02, "alpha_lr": 1e-3},
    "ppo": {**_CLIPPED, "epochs": 4},
    "offpolicy-ppo": {**_CLIPPED, "updates_per_round": 4, "replay_size": 128},
    "bc": {**_STUDENT, "hidden": (32,), "loss": "l1", "squash": False},
    "dagger": {**_STUDENT, "hidden": (32,), "loss": "l1", "squash": False},
    "iql": {**_STUDENT, "hidden": (32,), "gamma": 0.9, "expectile": 0.8, "beta": 3, "tau": 0.1},
    "td3bc": {**_STUDENT, "hidden": (32,), "gamma": 0.9, "alpha": 2.5, "tau": 0.1},
    "cql": {**_STUDENT, "hidden": (32,), "gamma": 0.9, "alpha": 0.1, "tau": 0.1, "actor_lr": 1e-2},
    "flow-matching": {**_STUDENT, "width": 32, "blocks": 1, "history": 2, "horizon": 2},
    "distill": {**_STUDENT, "hidden": (32,), "head_hidden": (), "value_weight": 1},
    "dt": {
        **_STUDENT,
        "context": 4,
        "width": 16,
        "blocks": 1,
        "heads": 2,
        "dropout": 0,
        "norm_first": True,
        "time_embedding": True,
        "loss": "l1",
    },
}

# Each algorithm with each kind of action that it takes: (algo, continuous).
EXPERT_CASES = [
    ("dqn", False),
    ("ppo", False),
    ("ppo", True),
    ("offpolicy-ppo", False),
    ("offpolicy-ppo", True),
    ("sac", True),
]
STUDENT_CASES = [("bc", False), ("bc", True), ("distill", False), ("dt", False), ("dt", True)]


def small(algo, **changes):
    return {**EXPERTS, **STUDENTS}[algo].config(**SETTINGS[algo] | changes)


def validated_once(algo, **changes):
    """After each validation a student records its tapes again, which costs many updates' time."""
    settings = SETTINGS[algo] | changes
    validation = settings["validation"] | {"every": settings["updates"]}
    return small(algo, **changes | {"validation": validation})


@memoized_lookups()  # as in a stage, or each env that is made follows its file's imports again
def train_expert(config, *arguments, **keywords):
    return online.train_expert(learner_of(config), config, *arguments, **keywords)


@memoized_lookups()
def train_student(config, *arguments, **keywords):
    return offline.train_student(learner_of(config), config, *arguments, **keywords)


def probe(name, max_episode_steps=None, **kwargs):
    return EnvConfig(id=f"probe_envs:{name}-v0", max_episode_steps=max_episode_steps, kwargs=kwargs)


@memoized_lookups()
def mean_return(env, policy, episodes=40):
    with EnvPool(env) as pool:
        return np.mean(evaluate(pool, policy, range(episodes)).returns)


@memoized_lookups()
def random_demos(env, episodes):
    with EnvPool(env) as pool:
        spaces = pool.observation_space, pool.action_space
        return EpisodeTable.of(record(pool, RandomPolicy(*spaces), range(episodes)), *spaces)


@memoized_lookups()
def cue_demos(continuous=False, swapped=False):
    """Perfect play of the Cue env, with a teacher's logits and values."""
    env = probe("Cue", continuous=continuous, swapped=swapped)
    with EnvPool(env) as pool:
        spaces = pool.observation_space, pool.action_space
        teacher = RandomPolicy(*spaces)

        def right(observations):
            return (observations[:, 0] > 0) ^ swapped

        def act(observations, envs=None):
            answers = right(observations).astype(np.int64)
            return (3 + 2 * answers[:, None]).astype(np.float32) if continuous else answers

        def teach(observations):
            logits = 2 * np.eye(2, dtype=np.float32)[right(observations).astype(int)]
            return {"logits": logits, "values": 20 + 10 * observations[:, 1]}

        teacher.act = act
        return EpisodeTable.of(record(pool, teacher, range(100, 140), teach), *spaces)


def numbered_demos(rewards, ending="terminated"):
    """An episode for each list of rewards. Step t of episode e observes 1000 e + t."""
    episodes = [
        Episode(
            1000 * e + np.arange(len(paid) + 1, dtype=np.float32)[:, None],
            np.arange(len(paid)) % 3,
            np.array(paid, np.float64),
            ending,
        )
        for e, paid in enumerate(rewards)
    ]
    return EpisodeTable.of(episodes, Box(0, np.inf, (1,)), Discrete(3))


class Checkpoints(Monitor):
    """Copies the state at step `save_at`, or starts from `state`."""

    def __init__(self, save_at=None, state=None):
        self.save_at, self.state = save_at, state
        self.points, self.warnings = [], []

    def progress(self, done, total):
        self.done = done

    def log(self, step, metrics):
        self.points += [(step, name, value) for name, value in metrics.items()]

    def warn(self, message):
        self.warnings.append(message)

    def checkpoint_due(self):
        return self.done == self.save_at

    def save_checkpoint(self, state):
        self.state = copy.deepcopy(state)

    def load_checkpoint(self):
        return self.state
