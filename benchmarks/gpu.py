"""Every GPU measurement in one command: the CUDA tests, `pong-dt`'s speed beside a plain torch
loop, `cartpole` on each device, and `pong-dt` to its end."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from large_data import write
from measuring import numbers, print_heading, print_row, run
from torch.utils.flop_counter import FlopCounterMode

from demoflow.artifacts import open_dataset
from demoflow.flows.settings.experiment import load_experiment
from demoflow.rl_core import TrainingData
from demoflow.rl_core.students.dt import DT

WARMUP = 5


def updates_per_second(update, batches, device):
    """Sampling included."""
    for done, batch in enumerate(batches):
        if done == WARMUP:
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            update(batch)
    torch.get_device_module(device).synchronize()
    return (done + 1 - WARMUP) / (time.perf_counter() - started)


def plain_update(learner, device):
    """The same network and loss, with no graph, and torch's own AdamW."""
    parameters = list(learner.policy.parameters())
    optimizer = torch.optim.AdamW(parameters, learner.config.lr)

    def update(batch):
        optimizer.zero_grad()
        learner.losses({name: x.to(device) for name, x in batch.items()})["loss"].backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()

    return update


def bfloat16_rate(device):
    """FLOP a second in a large matrix product: what this card gives at best."""
    side = 8192 if device == "cuda" else 256
    x = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    return 2 * side**3 * updates_per_second(lambda _: x @ x, range(WARMUP + 50), device)


def race(table, config, device, updates):
    data, host = TrainingData(table, config, 0, device), TrainingData(table, config, 0)
    with FlopCounterMode(display=False) as counter:
        DT(config, data).losses(data.batch(0))["loss"].backward()
    best, turns = bfloat16_rate(device), range(WARMUP + updates)
    loops = {
        "demoflow": (DT(config, data).update, data.batches(turns)),
        "plain torch, our batches": (plain_update(DT(config, data), device), data.batches(turns)),
        "plain torch, host batches": (plain_update(DT(config, data), device), host.batches(turns)),
    }
    print(f"\nAn update is {counter.get_total_flops() / 1e12:.3f} TFLOP.")
    print_heading("Loop", "Updates a second", f"Share of {best / 1e12:.0f} TFLOP/s in bfloat16")
    for name, (update, batches) in loops.items():
        rate = updates_per_second(update, batches, device)
        print_row(name, f"{rate:.1f}", f"{rate * counter.get_total_flops() / best:.1%}")


def tests(given):
    command = [sys.executable, "-m", "pytest", "-qm", "cuda", "tests/rl_core"]
    subprocess.run(command, cwd=Path(__file__).parents[1])


def speed(given):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder) / "demos", given.steps)
        table = open_dataset(Path(folder) / "demos").table(scratch=Path(folder))
        config = load_experiment("pong-dt", given.set).students["dt"]
        race(table, config, given.device, given.updates)


def cartpole(given):
    print_heading("cartpole on", "Seconds for its expert, BC and DT")
    for device in dict.fromkeys(["cpu", given.device]):
        result = run("cartpole", "--set", f"device={device}")
        seconds = [result.metrics(name, "train_seconds") for name in ("expert", "bc", "dt")]
        print_row(device, numbers(np.ravel(seconds), 1))


def pong_dt(given):
    never_stops = "students.dt.validation.stop_return=22"
    result = run("pong-dt", *(f"--set={change}" for change in [never_stops, *given.set]))
    scores = [result.scores("dt", protocol=name)[0] for name in ("default", "sticky")]
    updates, seconds = (result.metrics("dt", name)[0] for name in ("updates", "train_seconds"))
    print_heading(
        "Score, and with sticky actions", "The demos'", "Updates", "A second", "Whole run"
    )
    rate, minutes = f"{updates / seconds:.0f}", f"{result.seconds / 60:.0f} min"
    demos = numbers(result.metrics("demos", "mean_return"), 1)
    print_row(numbers(scores, 1), demos, f"{updates:,}", rate, minutes)


PARTS = {"tests": tests, "speed": speed, "cartpole": cartpole, "pong-dt": pong_dt}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda", help="cpu only shows that this script runs")
    parser.add_argument("--steps", type=int, default=50_000, help="frames of noise to train on")
    parser.add_argument("--updates", type=int, default=250)
    parser.add_argument("--set", action="append", default=[], help="changes to pong-dt")
    given = parser.parse_args()
    if given.device == "cuda":
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for part in given.only:
        PARTS[part](given)


if __name__ == "__main__":
    main()
