"""Record the operator's demonstrations: `python demonstrate.py demos.zarr --episodes 3`."""

import argparse

import numpy as np
from arm import JOINTS, RATE, Arm, teleoperate
from gymnasium.spaces import Box, Dict

from demoflow.artifacts import DatasetWriter
from demoflow.rl_core import Episode, Schema

SCHEMA = Schema.of(
    Dict(joints=Box(-np.inf, np.inf, (2,)), socket=Box(-np.inf, np.inf, (2,))),
    Box(-1, 1, (2,)),
    names={"joints": JOINTS, "action": JOINTS},
    rate=RATE,
)


def demonstration(generator):
    arm = Arm(generator)
    seen, actions = [arm.observe()], []
    while not arm.ending:
        actions.append(teleoperate(arm))
        arm.move(actions[-1])
        seen.append(arm.observe())
    observations = {name: np.array([each[name] for each in seen]) for name in seen[0]}
    return Episode(observations, np.array(actions), None, arm.ending, success=arm.success)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination")
    parser.add_argument("--episodes", type=int, default=1, help="at least so many")
    parser.add_argument("--steps", type=int, default=0, help="and at least so many steps")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator = np.random.default_rng(options.seed)
    with DatasetWriter(options.destination, schema=SCHEMA) as writer:
        while writer.episodes < options.episodes or writer.steps < options.steps:
            writer.add(demonstration(generator))
    print(f"{writer.episodes} demonstrations, of {writer.steps} steps.")
