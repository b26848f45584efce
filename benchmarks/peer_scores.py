"""Our BC, DT and IQL against d3rlpy's: the same imported demos, updates and evaluation episodes."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from measuring import DEMOFLOW, numbers, print_heading, print_row, run
from peers import HERE, Side, peers_python

from demoflow.artifacts import open_dataset

# A DT has this small size on both sides, as d3rlpy's own would take an hour.
UPDATES = {"bc": 10_000, "dt": 1_500, "iql": 10_000}
SETTINGS = {
    "dt": {"context": 10, "width": 64, "batch_size": 32, "lr": 1e-3}
    | {"time_embedding": True, "expectile": 0.999},
    "iql": {"gamma": 0.98, "expectile": 0.8, "beta": 3, "batch_size": 128},
}
FILES = {"CartPole-v1": "cartpole_rollouts.npz", "Pendulum-v1": "pendulum_rollouts.npz"}
LIMITS = {"CartPole-v1": 500, "Pendulum-v1": 200}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds imitation's two rollouts files")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--peers", type=Path, default=HERE.parent / ".venv-peers", metavar="VENV")
    arguments = parser.parse_args()
    theirs = Side(peers_python(arguments.peers), "peers_theirs.py")
    print_heading("Demos", "Their mean", "Student", "Updates", "demoflow", "d3rlpy")
    for env, name in FILES.items():
        with tempfile.TemporaryDirectory() as scratch:
            demos, file, plain = (Path(scratch) / n for n in ("demos", "x.json", "plain.npz"))
            options = ["--env", env, "--max-episode-steps", str(LIMITS[env])]
            command = [DEMOFLOW, "data", "import", arguments.folder / name, demos, *options]
            subprocess.run(command, check=True, capture_output=True)
            dataset = open_dataset(demos)
            students = {n: SETTINGS.get(n, {}) | {"updates": UPDATES[n]} for n in UPDATES}
            settings = {"env": {"id": env}, "demos": {"source": str(demos)}, "students": students}
            file.write_text(json.dumps(settings))
            ours = run(file, "--seeds", arguments.seeds)
            columns = ("observations", "actions", "rewards", "terminated")
            arrays = {f"{c}{i}": getattr(e, c) for i, e in enumerate(dataset) for c in columns}
            np.savez(plain, count=len(dataset), **arrays)
            for algo, updates in UPDATES.items():
                task = {"algo": algo, "env": env, "file": str(plain), "updates": updates}
                task["target"] = float(np.quantile(dataset.returns(), 0.9))
                scores = [theirs("score", **task, seed=int(s)) for s in arguments.seeds.split(",")]
                peer = "it has no discrete IQL" if None in scores else numbers(scores)
                about = f"`{name}`", numbers([dataset.returns().mean()]), algo, f"{updates:,}"
                print_row(*about, numbers(ours.scores(algo)), peer)


if __name__ == "__main__":
    main()
