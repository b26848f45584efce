"""Our loops against SBX's, Stable-Baselines3's and d3rlpy's: the same work, in turns, on a core."""

import argparse
import json
import math
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

from measuring import print_heading, print_row

HERE = Path(__file__).resolve().parent


class Work(NamedTuple):
    title: str
    unit: str
    count: int  # units in a turn; 0 for a race to a target, whose turns are seeds


WORKS = {
    "sbx_dqn": Work("DQN, Acrobot", "updates", 8_000),
    "sbx_sac": Work("SAC, Pendulum", "updates", 2_500),
    "sbx_ppo": Work("PPO, Pendulum", "steps", 40_960),
    "sbx_dqn_race": Work("DQN to 475 on CartPole", "s", 0),
    "sbx_sac_race": Work("SAC to −200 on Pendulum", "s", 0),
    "dqn": Work("DQN, Acrobot", "updates", 4_000),
    "sac": Work("SAC, Pendulum", "updates", 2_000),
    "ppo": Work("PPO, Pendulum", "steps", 40_960),
    "bc": Work("BC", "updates", 2_000),
    "iql": Work("IQL", "updates", 500),
    "td3bc": Work("TD3+BC", "updates", 500),
    "cql": Work("CQL", "updates", 100),
    "dt_vectors": Work("DT, vectors", "updates", 20),
    "dt_pong": Work("DT, Pong", "updates", 1),
    "dt_acting": Work("DT acting on Pong", "steps", 300),
    "dqn_race": Work("DQN to 475 on CartPole", "s", 0),
    "sac_race": Work("SAC to −200 on Pendulum", "s", 0),
}


class Side:
    """A process that does works on request."""

    def __init__(self, python, script):
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        self.process = subprocess.Popen(
            [python, HERE / script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | one_thread,
        )

    def __call__(self, name, **arguments):
        print(json.dumps([name, arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def peers_python(folder):
    """Installs the peers on first use."""
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qr", HERE / "peers.txt"], check=True)
        (folder / "installed").touch()
    return python


def has_bfloat16():
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "bf16" in flags.read_text()


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def compile_time(name, theirs, models=1):
    """For each model. SBX's other figures leave it out."""
    return f"{theirs('compile_seconds') / models:.1f} s" if name.startswith("sbx") else ""


def compare_rates(name, work, ours, theirs, turns, precision="float32"):
    options = {} if precision == "float32" else {"precision": precision}
    warm_up = max(1, work.count // 10)
    ours(name, count=warm_up, **options), theirs(name, count=warm_up)
    times = [
        (ours(name, count=work.count, **options), theirs(name, count=work.count))
        for _ in range(turns)
    ]
    rates = [work.count / median(side) for side in zip(*times, strict=True)]
    ratios, note = [peer / own for own, peer in times], compile_time(name, theirs)
    if name.startswith("dt"):
        achieved = ours("operations", work=name) * rates[0]
        peak = ours("matrix_rate", precision=precision)
        note = f"{achieved / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
    print_row(
        work.title + (f", {precision}" if options else ""),
        *(f"{figure(rate)} {work.unit}/s" for rate in rates),
        f"**{median(ratios):.2f}×**",
        f"{min(ratios):.1f}–{max(ratios):.1f}",
        note,
    )


def compare_times(name, work, ours, theirs, seeds):
    """A seed that never reaches the target counts as endless."""
    times = [[side(name, seed=seed) or math.inf for side in (ours, theirs)] for seed in seeds]
    own, peer = zip(*times, strict=True)
    cells = [f"{figure(median(s))} s ({figure(min(s))}–{figure(max(s))})" for s in (own, peer)]
    ratio = f"**{median(peer) / median(own):.1f}×**"
    note = compile_time(name, theirs, len(seeds))
    print_row(work.title, *(c.replace("inf", "never") for c in cells), ratio, "", note)


def compare(name, ours, theirs, turns):
    if not (work := WORKS[name]).count:
        compare_times(name, work, ours, theirs, range(turns))
        return
    compare_rates(name, work, ours, theirs, turns)
    if name in ("dt_vectors", "dt_pong") and has_bfloat16():
        compare_rates(name, work, ours, theirs, turns, "bfloat16")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--turns", type=int, default=5, help="of each side; for a race, its seeds")
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers", metavar="VENV")
    parser.add_argument("--core", type=int, default=0)
    arguments = parser.parse_args()
    python = peers_python(arguments.peers)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {arguments.core})
    ours = Side(sys.executable, "peers_ours.py")
    for is_sbx, names in groupby(arguments.works, lambda name: name.startswith("sbx")):
        theirs = Side(python, "peers_sbx.py" if is_sbx else "peers_theirs.py")
        print(f"\n{theirs('versions')}")
        last = "It first compiles for" if is_sbx else "Of the matrix rate"
        print_heading("Work", "demoflow", "Peer", "Ratio", "Spread", last)
        for name in names:
            compare(name, ours, theirs, arguments.turns)
        theirs.close()
    ours.close()
    if not has_bfloat16():
        print("\nThis CPU has no bfloat16, so those rows are left out.")


if __name__ == "__main__":
    main()
