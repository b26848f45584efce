"""CPU seconds of `fit`, and of an expert's training, with the tape and without it.

python benchmarks/tape.py
"""

import time
from unittest.mock import patch

import numpy as np
import torch
from measuring import print_heading, print_row

from demoflow.rl_core import fit
from demoflow.rl_core.algorithms import expert_algorithm, learner_of
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.nets import recording, tape
from demoflow.rl_core.training.online import train_expert

STEPS = 5_000
VARIANTS = {
    "With the tape": lambda: patch.object(tape, "MAX_BYTES", tape.MAX_BYTES),
    "Without its NumPy kernels": lambda: patch.object(recording, "IN_NUMPY", {}),
    "Without the tape": lambda: patch.object(tape, "MAX_BYTES", 0),
}


def student(algo, updates):
    generator = np.random.default_rng(0)
    observations = generator.normal(size=(STEPS, 4)).astype(np.float32)
    demos = {
        "observations": observations,
        "actions": np.tanh(observations[:, :2]),
        "rewards": generator.normal(size=STEPS),
        "timeouts": np.arange(STEPS) % 100 == 99,
    }
    return lambda: fit(algo, demos, updates=updates, progress=False)


def expert(algo, env, **settings):
    config = expert_algorithm(algo).config(**settings, validation={"episodes": 2})
    return lambda: train_expert(learner_of(config), config, EnvConfig(id=env), 0)


def cpu_seconds(train):
    """For each variant, the least of three runs, taken in turns."""
    seconds = {name: [] for name in VARIANTS}
    for name in 3 * list(VARIANTS):
        with VARIANTS[name]():
            started = time.process_time()
            train()
            seconds[name].append(time.process_time() - started)
    return [min(each) for each in seconds.values()]


if __name__ == "__main__":
    torch.set_num_threads(1)
    student("bc", 10)()  # imports
    trainings = {
        "BC, 4,000 updates": student("bc", 4_000),
        "IQL, 1,000 updates": student("iql", 1_000),
        "DQN on CartPole, 5,000 steps": expert("dqn", "CartPole-v1", max_steps=5_000),
        "SAC on Pendulum, 3,000 steps": expert("sac", "Pendulum-v1", max_steps=3_000),
    }
    print_heading("Training", *VARIANTS)
    for name, train in trainings.items():
        print_row(name, *(f"{seconds:.2f} s" for seconds in cpu_seconds(train)))
