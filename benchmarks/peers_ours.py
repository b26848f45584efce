"""Our side of peers.py: the loops that stages run, with their journal and checkpoints on."""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import peers_common as common
import torch
from gymnasium.spaces import Box, Discrete

from demoflow.artifacts.store.journal import Journal
from demoflow.flows.plan.graph import load_graph
from demoflow.rl_core.algorithms import EXPERTS, STUDENTS, learner_of
from demoflow.rl_core.base.episode import Episode, EpisodeTable, stack_frames
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.nets.products import onednn_linear, suits_onednn
from demoflow.rl_core.training.offline import train_student
from demoflow.rl_core.training.online import train_expert
from demoflow.rl_core.training.start import Start

FRAMES = Box(0, 255, (4, 84, 84), "uint8")
# The peers validate nothing while they are timed. We cannot do less, so that time is left out.
LEAST_VALIDATION = {"every": 10**9, "episodes": 1, "confirm_episodes": 1}
PONG_DT = {"context": 30, "blocks": 6, "heads": 8, "width": 128, "dropout": 0.1, "normalize": False}
PLAIN_DT = {"best_return": False}  # the peer has no such head
OFFLINE = {"hidden": [128, 128], "batch_size": 256}


def journaled(train, *arguments):
    """The CPU seconds that it takes, without an expert's validations; and its result."""
    validate, validations, results = Start.validate, [], []

    def timed(start):
        started, result = time.process_time(), validate(start)
        validations.append(time.process_time() - started)
        return result

    with tempfile.TemporaryDirectory() as folder, patch.object(Start, "validate", timed):
        monitor = Journal(Path(folder), checkpoint_seconds=60)
        seconds = common.cpu_seconds(lambda: results.append(train(*arguments, monitor=monitor)))
    return seconds - sum(validations), results[0]


def expert(algo, env, **settings):
    """Not on CartPole, which we alone step as arrays."""
    config = EXPERTS[algo].config(**settings, validation=LEAST_VALIDATION, anneal=False)
    return journaled(train_expert, learner_of(config), config, EnvConfig(id=env), 0)[0]


def dqn(count, max_grad_norm=10):
    plain = {"double": False, "dueling": False, "gap": 0, "n_step": 1, "loss": "huber"}
    plain |= {"max_grad_norm": max_grad_norm}
    rhythm = {"warmup_steps": 64, "steps_per_round": 8, "updates_per_round": 5, "batch_size": 64}
    steps = 64 + count * 8 // 5
    return expert("dqn", "Acrobot-v1", hidden=[128, 128], max_steps=steps, **plain, **rhythm)


def sbx_dqn(count):
    return dqn(count, max_grad_norm=0)  # SBX's does not clip


def sac(count):
    rhythm = {"num_envs": 1, "warmup_steps": 128, "steps_per_round": 1, "updates_per_round": 1}
    return expert("sac", "Pendulum-v1", hidden=[128, 128], max_steps=128 + count, **rhythm)


def ppo(count):
    rhythm = {"num_envs": 8, "steps_per_round": 1024, "epochs": 4, "batch_size": 256}
    return expert("ppo", "Pendulum-v1", hidden=[64, 64], max_steps=count, **rhythm)


def vector_table(continuous):
    episodes = [
        Episode(*parts, ending="truncated")
        for parts in zip(*common.vector_demos(continuous), strict=True)
    ]
    return EpisodeTable.of(episodes, Box(-9, 9, (4,)), Box(-1, 1) if continuous else Discrete(2))


def frame_table():
    episodes = [
        Episode(stack_frames(frames, 4), actions, rewards)
        for frames, actions, rewards in zip(*common.frame_demos(), strict=True)
    ]
    return EpisodeTable.of(episodes, FRAMES, Discrete(6))


def student(algo, table, **settings):
    config = STUDENTS[algo].config(**settings, validation={"fraction": 0})
    return journaled(train_student, learner_of(config), config, table, 0)


def bc(count):
    settings = {"hidden": [128, 128, 64], "batch_size": 64}
    return student("bc", vector_table(False), updates=count, **settings)[0]


def iql(count):
    return student("iql", vector_table(True), updates=count, **OFFLINE)[0]


def td3bc(count):
    return student("td3bc", vector_table(True), updates=count, **OFFLINE)[0]


def cql(count):
    return student("cql", vector_table(True), updates=count, draws=4, **OFFLINE)[0]


def dt_vectors(count, precision="float32"):
    shape = {"context": 20, "blocks": 3, "heads": 1, "width": 128, "dropout": 0.1}
    rest = {"updates": count, "batch_size": 64, "precision": precision}
    return student("dt", vector_table(True), **PLAIN_DT, **shape, **rest)[0]


def dt_pong(count, precision="float32"):
    rest = {"updates": count, "batch_size": 128, "precision": precision}
    return student("dt", frame_table(), **PLAIN_DT, **PONG_DT, **rest)[0]


def dt_acting(count):
    policy = student("dt", frame_table(), updates=1, batch_size=1, **PLAIN_DT, **PONG_DT)[1].policy
    frames, _, rewards = common.frame_demos()
    stacks = stack_frames(frames[0], 4)

    def play(steps):
        for step in steps:
            actions = policy.act(stacks[step : step + 1])
            policy.observe(actions, rewards[0, step : step + 1])

    play(range(30))  # fills the context
    return common.cpu_seconds(lambda: play(range(30, 30 + count)))


def race(recipe, target, seed):
    """With a recipe's own expert. None if it never gets there."""
    experiment, episodes = load_graph(recipe).experiment, common.VALIDATION_EPISODES
    rule = {"every": common.VALIDATION_EVERY, "episodes": episodes, "confirm_episodes": episodes}
    settings = experiment.expert.model_dump() | {"target_return": target}
    config = type(experiment.expert)(**settings | {"validation": rule | {"margin": 0}})
    seconds, trained = journaled(train_expert, learner_of(config), config, experiment.env, seed)
    return seconds if trained.metrics["stop_reason"] == "target" else None


def dqn_race(seed):
    return race("cartpole-dqn", 475, seed)


def sac_race(seed):
    return race("pendulum", -200, seed)


sbx_sac, sbx_ppo, sbx_dqn_race, sbx_sac_race = sac, ppo, dqn_race, sac_race


def matrix_rate(precision="float32"):
    """Floating-point operations in a CPU second."""
    a, b = torch.randn(2, 1024, 1024).to(getattr(torch, precision))
    product = onednn_linear if suits_onednn(a, b) else torch.mm
    return 2 * 1024**3 / min(common.cpu_seconds(lambda: product(a, b)) for _ in range(10))


def operations(work):
    """Those of one unit of a work, in matrix products and convolutions."""
    from torch.utils.flop_counter import FlopCounterMode

    def counted(count):
        # It counts only torch's own products.
        plain = patch("demoflow.rl_core.nets.products.mkl_is_slow", lambda: False)
        with plain, FlopCounterMode(display=False) as counter:
            globals()[work](count)
        return counter.get_total_flops()

    return counted(2) - counted(1) if work == "dt_acting" else counted(1)


if __name__ == "__main__":
    common.serve(globals())
