"""What both sides of peers.py share: the made-up demos, the stopping rule, and how they are asked.

It runs in either environment, so it imports nothing of demoflow or of the peers.
"""

import json
import os
import sys
import time

import numpy as np

VALIDATION_EPISODES, VALIDATION_EVERY = 20, 1_000
FIRST_VALIDATION_SEED = 2**30
MAX_STEPS = 100_000  # of a race to a target


def vector_demos(continuous):
    """100 episodes of 200 steps: observations [E, T, 4], actions and rewards."""
    generator = np.random.default_rng(0)
    observations = generator.standard_normal((100, 200, 4), np.float32)
    actions = np.tanh(observations[..., :1]) if continuous else (observations[..., 0] > 0) * 1
    return observations, actions, generator.random((100, 200), np.float32)


def frame_demos():
    """4 episodes of 500 single frames, with 6 actions."""
    generator = np.random.default_rng(0)
    frames = generator.integers(256, size=(4, 500, 84, 84), dtype=np.uint8)
    return frames, np.arange(2000).reshape(4, 500) % 6, generator.random((4, 500), np.float32)


def cpu_seconds(action):
    started = time.process_time()
    action()
    return time.process_time() - started


def serve(works):
    """Answers each line `[work, arguments]` with what that work returns: its CPU seconds."""
    import torch

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    torch.set_num_threads(1)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(works[name](**arguments)), file=replies, flush=True)
