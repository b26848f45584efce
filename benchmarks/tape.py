"""An update's CPU time with the tape, in plain torch, and with `torch.compile`.

python benchmarks/tape.py [bc iql dqn sac]
"""

import os
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import cache
from statistics import median
from unittest.mock import patch

import torch
from measuring import print_heading, print_row
from peers_ours import vector_table
from threadpoolctl import threadpool_limits

from demoflow.rl_core import Optimizer, TrainingData
from demoflow.rl_core.algorithms import EXPERTS, STUDENTS, learner_of
from demoflow.rl_core.data.learner import Task
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.nets import kernels, tape
from demoflow.rl_core.training.start import Start

TURNS, UPDATES = 15, 20
ENVS = {"dqn": "CartPole-v1", "sac": "Pendulum-v1"}
minimize, compiled = Optimizer.minimize, cache(torch.compile)


def minimize_compiled(optimizer, losses, batch):
    """The loss and its gradient are compiled. The flat Adam step is the same in all variants."""
    return minimize(optimizer, compiled(losses), batch)


VARIANTS = {
    "Tape": nullcontext,
    "Tape, with torch's kernels only": lambda: patch.multiple(
        kernels, _product=lambda *_, out: [], numpy_kernels=lambda *_: []
    ),
    "Plain torch": lambda: patch.object(tape, "MAX_BYTES", 0),
    "`torch.compile`": lambda: patch.object(Optimizer, "minimize", minimize_compiled),
}


def student(algo):
    data = TrainingData(vector_table(True), STUDENTS[algo].config(), 0)
    return learner_of(data.config)(data.config, data), list(data.batches(range(UPDATES)))


def expert(algo):
    config, cpu = EXPERTS[algo].config(), torch.device("cpu")
    with EnvPool(EnvConfig(id=ENVS[algo])) as pool:
        task = Task(pool.observation_space, pool.action_space, 0, cpu, pool.env, 1)
        learner = learner_of(config)(config, task)
        start = Start(config, learner, pool, pool, 0, "return")
        for _ in range(100):  # of its warm-up
            start.step()
    return learner, learner.replay.sample(learner.generator, UPDATES, config.batch_size, cpu)


def cpu_seconds(variant, learner, batches):
    with VARIANTS[variant]():
        started = time.process_time()
        for batch in batches:
            learner.update(batch)
        return time.process_time() - started


def compare(algo):
    """With default settings. The first turn records or compiles, and is timed apart."""
    learners = {name: expert(algo) if algo in ENVS else student(algo) for name in VARIANTS}
    for name, (learner, _) in learners.items():
        for optimizer in vars(learner).values():
            if isinstance(optimizer, Optimizer):
                optimizer._taped = "compile" not in name
    first = {}
    for name in VARIANTS:
        started = sum(os.times()[:4])  # with the C++ compiler's processes
        cpu_seconds(name, *learners[name])
        first[name] = sum(os.times()[:4]) - started
    turns = [[cpu_seconds(name, *learners[name]) for name in VARIANTS] for _ in range(TURNS)]
    ratios = [median(turn[i] / turn[0] for turn in turns) for i in range(1, len(VARIANTS))]
    print_row(
        algo,
        f"{median(turn[0] for turn in turns) / UPDATES * 1e6:,.0f} µs",
        *(f"{ratio:.2f}×" for ratio in ratios),
        f"{first['Tape']:.2f} s; {first['`torch.compile`']:.0f} s",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_heading("Update", *VARIANTS, "The first turn, taped; compiled")
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": folder, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        for algo in sys.argv[1:] or ["bc", "iql", "dqn", "sac"]:
            compare(algo)
