"""What the benchmarks share: run the real command, measure it, and print Markdown."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

DEMOFLOW = str(Path(sys.executable).with_name("demoflow"))


@dataclass(frozen=True)
class Measured:
    result: dict
    seconds: float
    gigabytes: float  # the peak over all of the command's processes, with shared pages counted once

    def scores(self, policy, field="mean_return", protocol="default"):
        """One for each seed."""
        return [
            score[field]
            for score in self.result["scores"]
            if (score["policy"], score["protocol"]) == (policy, protocol)
        ]

    def metrics(self, stage, name):
        return [s["metrics"][name] for s in self.result["stages"] if s["name"] == stage]

    def digests(self, seed):
        return {s["name"]: s["digest"] for s in self.result["stages"] if s["seed"] == seed}


def run(experiment, *options, workspace=None):
    """`demoflow run`, in an empty workspace unless one is given. A failed stage has no scores."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        command = [DEMOFLOW, "run", str(experiment), *map(str, options), "--json"]
        environment = os.environ | {"DEMOFLOW_WORKSPACE": str(workspace or scratch)}
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, env=environment)
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(1)
        seconds = time.perf_counter() - started
        output.seek(0)
        return Measured(json.load(output), seconds, peak / 1e9)


def memory_of(process):
    total = 0
    with contextlib.suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.rss)
    return total


def numbers(values, digits=0):
    return ", ".join(f"{value:,.{digits}f}".replace("-", "−") for value in values)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
