"""Kill a pipeline at random moments, damage random files, and count how often it ends right."""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from measuring import DEMOFLOW, print_heading, print_row

from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.mlflow_client import connect
from demoflow.flows.servers.prefect_server import TemporaryServer

EXPERIMENT = """
checkpoint_seconds = 0.1
env = { id = "CartPole-v1", max_episode_steps = 50 }
expert = { algo = "dqn", max_steps = 4_000, hidden = [32], validation.confirm_episodes = 20 }
demos = { steps = 10_000, num_envs = 2, mix = [{}, { checkpoint = 0.3, noise = 0.2 }] }
students.bc = { updates = 1_500, hidden = [32] }
students.dt = { updates = 150, context = 3, width = 16, dropout = 0.1 }
evaluation.episodes = 10
"""


class Bench:
    def __init__(self, folder, server):
        self.folder, self.file = folder, folder / "trial.toml"
        self.file.write_text(EXPERIMENT)
        self.env = os.environ | {
            "PREFECT_API_URL": server.url,
            "PREFECT_API_AUTH_STRING": server.auth,
        }
        self.whole = folder / "whole"
        self.unbroken = self.outcome(self.whole)
        self.points = self.curves(self.whole)

    def start(self, workspace):
        command = [DEMOFLOW, "run", self.file, "--json", "--workspace", workspace]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

        def heed_ctrl_c():  # a background job is made to ignore it
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        return psutil.Popen(command, env=self.env, preexec_fn=heed_ctrl_c, **pipes)

    def outcome(self, workspace):
        process = self.start(workspace)
        stdout, self.stderr = process.communicate()
        return None if process.returncode else json.loads(stdout)["stages"]

    def curves(self, workspace):
        """Each stage's logged losses, once for each run that it has."""
        client = connect(Workspace(workspace))
        ids = [experiment.experiment_id for experiment in client.search_experiments()]
        runs = client.search_runs(ids, "tags.`demoflow.kind` != 'experiment'")
        if client.search_runs(ids, "status = 'RUNNING'"):
            return "a run is left running"
        points = [
            (r.info.run_name, sorted((m.step, m.value) for m in history))
            for r in runs
            for history in [client.get_metric_history(r.info.run_id, "loss")]
        ]
        return sorted(points), sorted((v.name, v.version) for v in client.search_model_versions())

    def ends_right(self, workspace):
        stages = self.outcome(workspace)
        right = stages and [s["digest"] for s in stages] == [s["digest"] for s in self.unbroken]
        if not right:
            print(self.stderr, file=sys.stderr)
        return bool(right)

    def kills(self, generator, count, in_a_row):
        """Each round starts from nothing, is killed several times, and then runs to its end."""
        right, places = 0, Counter()
        work = sum(stage["seconds"] for stage in self.unbroken)
        while places.total() < count:
            workspace, made, clean = self.folder / f"killed-{places.total()}", 0, True
            while made < min(in_a_row, count - places.total() + made):
                process = self.start(workspace)
                # Mostly at work, where there is something to lose; sometimes while it starts.
                if generator.random() < 0.9:
                    any(line.endswith("started\n") for line in process.stderr)
                time.sleep(generator.uniform(0, work / 2))
                if process.poll() is not None:
                    break
                family = process.children(recursive=True)
                process.send_signal(
                    generator.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
                )
                process.communicate()
                clean &= all_end(family)
                partial = next(workspace.glob("stages/*/*.partial"), None)
                places[partial.parent.name if partial else "between stages"] += 1
                made += 1
            if clean and self.ends_right(workspace) and self.curves(workspace) == self.points:
                right += made
                shutil.rmtree(workspace)
            else:
                print(f"Wrong after the kills in {workspace}", file=sys.stderr)
        return right, ", ".join(f"{place} {times}" for place, times in places.most_common())

    def damages(self, generator, count):
        """Each round damages one file in every stage output, and runs again."""
        right, kinds, workspace = 0, Counter(), self.whole
        while kinds.total() < count:
            folders = sorted(workspace.glob("stages/*/*"))[: count - kinds.total()]
            files = [
                generator.choice(sorted(f for f in folder.rglob("*") if f.is_file()))
                for folder in folders
            ]
            for file in files:
                kinds[damage(file, generator)] += 1
            if self.ends_right(workspace):
                slots = [Slot(Workspace(workspace), f.parent.name, f.name) for f in folders]
                for file, slot in zip(files, slots, strict=True):
                    right += str(file) in self.stderr and slot.usable() is not None
        return right, ", ".join(f"{kind} {times}" for kind, times in kinds.most_common())


def damage(file, generator):
    data, kind = bytearray(file.read_bytes()), generator.choice(["deleted", "cut", "flipped"])
    place = generator.randrange(len(data))
    data[place] ^= 1 << generator.randrange(8)
    file.write_bytes(data[:place] if kind == "cut" else data)
    if kind == "deleted":
        file.unlink()
    return kind


def all_end(processes):
    deadline = time.monotonic() + 15
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--in-a-row", type=int, default=10, help="most kills before a run ends")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator, folder = random.Random(arguments.seed), Path(tempfile.mkdtemp()).resolve()
    server = TemporaryServer(Workspace(folder / "server"))
    try:
        server.wait()
        bench = Bench(folder, server)
        print_heading("Trouble", "Ended right", "Of which")
        killed, places = bench.kills(generator, arguments.kills, arguments.in_a_row)
        print_row("Kills", f"{killed} of {arguments.kills}", places)
        damaged, kinds = bench.damages(generator, arguments.files)
        print_row("Damaged files", f"{damaged} of {arguments.files}", kinds)
    finally:
        server.stop()
    if (killed, damaged) != (arguments.kills, arguments.files):
        sys.exit(f"The workspaces are kept in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
