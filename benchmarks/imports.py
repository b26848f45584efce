"""Time `demoflow data import` on made-up files of growing size."""

import argparse
import gzip
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measuring import DEMOFLOW, print_heading, print_row

LENGTH = 1000
COLUMNS = ["--episode-key=unit", "--time-key=time", "--observation-keys=x*"]
COLUMNS += ["--action-key=action", "--reward-key=reward"]


def d4rl(path, steps):
    """Shaped and compressed as HalfCheetah's are."""
    generator = np.random.default_rng(0)
    observations = generator.standard_normal((steps + 1, 17), np.float32)
    columns = {
        "observations": observations[:-1],
        "next_observations": observations[1:],
        "actions": generator.uniform(-1, 1, (steps, 6)).astype(np.float32),
        "rewards": generator.standard_normal(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(1, steps + 1) % LENGTH == 0,
    }
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            file.create_dataset(name, data=values, compression="gzip", compression_opts=1)


def dqn_replay(path, steps):
    """One buffer of plain frames with one moving dot."""
    path.mkdir()
    episodes, rows = steps // LENGTH, LENGTH + 3
    frames = np.zeros((rows, 84, 84), np.uint8)
    frames[3:] = 87
    frames[np.arange(3, rows), np.arange(LENGTH) % 84, np.arange(LENGTH) % 83] = 236
    pieces = {
        "$store$_observation": (frames, episodes),
        "$store$_action": (np.arange(rows, dtype=np.int32) % 6, episodes),
        "$store$_reward": (np.zeros(rows, np.float32), episodes),
        "$store$_terminal": ((np.arange(rows) == rows - 1).astype(np.uint8), episodes),
        "add_count": (np.array([episodes * rows]), 1),
        "invalid_range": (np.array([0]), 1),
    }
    for name, (piece, times) in pieces.items():
        header = np.lib.format.header_data_from_array_1_0(piece)
        header["shape"] = (times * len(piece), *piece.shape[1:])
        with gzip.open(path / f"{name}_ckpt.0.gz", "wb", compresslevel=1) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(times):
                file.write(piece.tobytes())


def table(path, steps):
    """A CSV of 100 units' interleaved rows."""
    import duckdb

    names = ("x1", "x2", "x3", "x4", "action", "reward")
    values = ", ".join(f"round(random(), 4) AS {name}" for name in names)
    rows = duckdb.sql(
        f"SELECT i // 100 AS time, i % 100 AS unit, {values} FROM range({steps}) t(i)"
    )
    rows.write_csv(str(path))


def lerobot(path, steps):
    """One episode, so one video."""
    from gymnasium.spaces import Box

    from demoflow.artifacts import DatasetWriter
    from demoflow.rl_core import Episode

    frame = np.zeros((96, 96, 3), np.uint8)
    frames = np.stack([frame + step % 200 for step in range(steps)])
    spaces = Box(0, 255, frame.shape, np.uint8), Box(-1, 1, (2,))
    with DatasetWriter(path.with_name("own"), *spaces) as writer:
        writer.add(Episode(frames, np.sin(np.arange(2 * steps, dtype="f")).reshape(steps, 2), None))
    export = ["data", "export", path.with_name("own"), path, "--format=lerobot", "--fps=30"]
    subprocess.run([DEMOFLOW, *export], check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help="of d4rl, dqn_replay, table and lerobot; or all")
    formats = parser.parse_args().formats
    print_heading("Source", "Steps", "CPU seconds", "Peak memory")
    for write, name, sizes in (
        (d4rl, "D4RL, 17 observed numbers", (100_000, 1_000_000, 3_000_000)),
        (dqn_replay, "DQN Replay, 84×84 frames", (100_000, 1_000_000)),
        (table, "CSV, 8 columns", (1_000_000, 10_000_000)),
        (lerobot, "LeRobot, one 96×96 video", (2_000, 20_000)),
    ):
        if formats and write.__name__ not in formats:
            continue
        for steps in sizes:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder) / ("source.csv" if write is table else "source")
                # Written elsewhere, as a child's peak memory starts from its parent's.
                writer = multiprocessing.Process(target=write, args=(source, steps))
                writer.start()
                writer.join()
                command = [DEMOFLOW, "data", "import", source, Path(folder) / "dataset"]
                command += COLUMNS if write is table else []
                quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
                _, status, usage = os.wait4(subprocess.Popen(command, **quiet).pid, 0)
                assert status == 0
                seconds = usage.ru_utime + usage.ru_stime
                print_row(name, f"{steps:,}", f"{seconds:.1f}", f"{usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
