"""A pixel student's memory and sampling time, on frames of noise, which do not compress at all."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from measuring import print_heading, print_row

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core.base.episode import Episode, stack_frames

LENGTH, UPDATES = 1000, 100


def write(path, steps):
    generator, spaces = np.random.default_rng(0), (Box(0, 255, (4, 84, 84), np.uint8), Discrete(3))
    with DatasetWriter(path, *spaces, frame_stack=4) as writer:
        for _ in range(steps // LENGTH):
            frames = np.frombuffer(generator.bytes((LENGTH + 1) * 84 * 84), np.uint8)
            actions, rewards = generator.integers(3, size=LENGTH), generator.random(LENGTH)
            writer.add(Episode(stack_frames(frames.reshape(-1, 84, 84), 4), actions, rewards))


def train(path):
    import torch

    from demoflow.rl_core import TrainingData
    from demoflow.rl_core.students.dt import DT

    torch.set_num_threads(1)
    config = load_experiment("pong", ["students.dt.labels=played"]).students["dt"]
    data = TrainingData(open_dataset(path).table(scratch=path.parent), config, 0)
    learner, sampling, learning = DT(config, data), 0.0, 0.0
    for update in range(UPDATES):
        started = time.perf_counter()
        batch = data.batch(update)
        sampled = time.perf_counter()
        learner.update(batch)
        sampling, learning = sampling + sampled - started, learning + time.perf_counter() - sampled
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, sampling / learning


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", type=int, default=[50_000, 500_000])
    print_heading("Steps", "On disk", "Peak memory", "Sampling, as a share of an update")
    for steps in parser.parse_args().steps:
        with (
            tempfile.TemporaryDirectory() as folder,
            multiprocessing.Pool(1, maxtasksperchild=1) as fresh,
        ):
            path = Path(folder) / "demos.zarr"
            fresh.apply(write, (path, steps))
            peak, share = fresh.apply(train, (path,))
            size = open_dataset(path).stored_bytes
            print_row(f"{steps:,}", f"{size / 1e9:.2f} GB", f"{peak / 1e9:.2f} GB", f"{share:.1%}")


if __name__ == "__main__":
    main()
