"""CartPole, step for step, until a file in the working folder orders some trouble.

So a test can stop a stage at an exact step, and compare its result with plain CartPole's.
"""

import errno
import json
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

# By way of /proc, which the cache does not watch: an order is no input of the stage.
ORDER, MET = Path("/proc/self/cwd/trouble.json"), Path("/proc/self/cwd/trouble.log")


class TroubledCartPole(CartPoleEnv):
    steps = 0  # of all envs in this process

    def reset(self, *, seed=None, options=None):
        self.counts = not 0 < 2**30 - (seed or 0) < 1000  # those check for independence
        return super().reset(seed=seed, options=options)

    def step(self, action):
        TroubledCartPole.steps += self.counts
        if (order := _order()) and self.steps >= order["after"]:
            with MET.open("a") as log:
                print(os.getpid(), file=log)
            _make_trouble(order)
        return super().step(action)


def _order():
    try:
        return json.loads(ORDER.read_text())
    except (OSError, ValueError):
        return None


def _make_trouble(order):
    if order["once"]:
        ORDER.unlink()
    match order["kind"]:
        case "stall":
            while ORDER.exists():
                time.sleep(0.05)
        case "death":
            os.kill(os.getpid(), signal.SIGKILL)
        case "io":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        case "bug":
            raise ValueError("the pole fell off")


gym.register("TroubledCartPole-v0", TroubledCartPole)
