"""What demoflow costs beside the learning itself, each against its own baseline in one run."""

import argparse
import contextlib
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from measuring import DEMOFLOW, print_heading, print_row, run

from demoflow.artifacts.store.workspace import Workspace, turn_telemetry_off
from demoflow.flows.servers.prefect_server import TemporaryServer

IMPORT_TORCH = (sys.executable, "-c", "import torch")


def seconds(*command, env=None, status=0):
    started = time.perf_counter()
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return time.perf_counter() - started


def starts(workspace, turns):
    for command, status in [("--help", 0), ("recipes", 0), ("run cartpole --set lr=1", 2)]:
        took = median(seconds(DEMOFLOW, *command.split(), status=status) for _ in range(turns))
        print_row(f"`demoflow {command}`", f"{took:.2f} s")


def timeline(*arguments, workspace, env=None):
    """Seconds until a command first shows anything, until it prints, and until it ends; and that.

    None of its processes may outlive it.
    """
    variables = os.environ | {"DEMOFLOW_WORKSPACE": str(workspace)} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    started = time.perf_counter()
    with subprocess.Popen([DEMOFLOW, *arguments], env=variables, **pipes) as command:
        select.select([command.stdout, command.stderr], [], [])
        shown = time.perf_counter() - started
        select.select([command.stdout], [], [])
        printed = time.perf_counter() - started
        output, errors = command.communicate()
    ended = time.perf_counter() - started
    assert command.returncode == 0, errors
    for process in psutil.process_iter(["environ", "cmdline"]):
        is_ours = (process.info["environ"] or {}).get("DEMOFLOW_WORKSPACE") == str(workspace)
        assert not is_ours, f"left behind: {process.info['cmdline']}"
    return shown, printed, ended, output


def print_in_imports(title, pairs):
    """Each pair is seconds, and those of an `import torch` that was timed beside them."""
    ours, torch = map(median, zip(*pairs, strict=True))
    ratio = median(a / b for a, b in pairs)
    print_row(title, f"{ratio:.2f} torch imports ({ours:.1f} s against {torch:.1f} s)")


def first(workspace, turns):
    """Recording the demos and running the evaluations count as overhead here."""
    shown, pairs = [], []
    for turn in range(turns):
        start, _, ended, output = timeline(
            "run", "cartpole", "--json", workspace=workspace / str(turn)
        )
        stages = json.loads(output)["stages"]
        training = sum(stage["metrics"].get("train_seconds", 0) for stage in stages)
        shown.append(start)
        pairs.append((ended - training, seconds(*IMPORT_TORCH)))
    print_row("A first `run cartpole`, until its first line", f"{median(shown):.2f} s")
    print_in_imports("All of it but its `train_seconds`", pairs)


def cached(workspace, turns):
    def compare(title, moment, env=None):
        arguments = {"workspace": workspace, "env": env}
        pairs = [
            (timeline("run", "cartpole", **arguments)[moment], seconds(*IMPORT_TORCH))
            for _ in range(turns)
        ]
        print_in_imports(title, pairs)

    run("cartpole", workspace=workspace)
    own = {"DEMOFLOW_WORKSPACE": str(workspace)}
    plans = [
        (seconds(DEMOFLOW, "plan", "cartpole", env=own), seconds(*IMPORT_TORCH))
        for _ in range(turns)
    ]
    print_in_imports("`plan cartpole`", plans)
    compare("A cached `run cartpole`, until it ends", 2)
    server = TemporaryServer(Workspace(workspace))
    try:
        server.wait()
        api = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.auth}
        compare("With a server up, until its table", 1, api)
        compare("With a server up, until it ends", 2, api)
    finally:
        server.stop()


def tracking(workspace, turns):
    """CPU seconds of the command and Prefect's server, and of checkpoints, while a stage trains."""
    long = ("--set", "expert.target_return=null", "--set", "expert.max_steps=1e7")
    env = os.environ | {"DEMOFLOW_WORKSPACE": str(workspace)}
    command = psutil.Popen([DEMOFLOW, "run", "pendulum", *long], env=env, stderr=subprocess.DEVNULL)
    try:
        while not list(workspace.glob("stages/expert/*/progress")):
            time.sleep(0.5)
        time.sleep(10)
        family = [command, *command.children(recursive=True)]
        before = [sum(process.cpu_times()[:2]) for process in family]
        time.sleep(60)
        used = [sum(p.cpu_times()[:2]) - start for p, start in zip(family, before, strict=True)]
    finally:
        command.terminate()
        command.wait()
    share = (sum(used) - max(used)) / max(used)
    print_row("The command and its server, beside a stage that trains", f"{share:.1%}")


def checkpoints(workspace, turns):
    from demoflow.artifacts.store.journal import Journal
    from demoflow.flows.plan.graph import load_graph
    from demoflow.rl_core.algorithms import learner_of
    from demoflow.rl_core.training.online import train_expert

    class Timed(Journal):
        def save_checkpoint(self, state):
            started = time.perf_counter()
            super().save_checkpoint(state)
            costs.append(time.perf_counter() - started)

    # It only collects, so it fills the replay much faster than any training does.
    changes = {"algo": "dqn", "max_steps": 10**9, "warmup_steps": 10**9}
    changes |= {"validation": {"every": 10**9, "episodes": 1}}
    experiment = load_graph({"env": {"id": "PongNoFrameskip-v4"}, "expert": changes}).experiment
    costs, journal = [], Timed(workspace, checkpoint_seconds=15)
    journal.progress = lambda done, total: len(costs) < 3 or sys.exit()
    with contextlib.suppress(SystemExit):
        train_expert(
            learner_of(experiment.expert), experiment.expert, experiment.env, 0, monitor=journal
        )
    print_row("Checkpoints of a filling pixel replay", f"{median(costs) / 15:.1%}")


def jobs(workspace, turns):
    one, two = (run("pendulum", "--seeds", "0,1,2,3", "--jobs", jobs) for jobs in (1, 2))
    same = all(one.digests(seed) == two.digests(seed) for seed in range(4))
    times = f"{one.seconds / two.seconds:.2f}× ({two.seconds:.0f} s against {one.seconds:.0f} s)"
    digests = "the same" if same else "OTHER"
    print_row("`--jobs 2` on four seeds of `pendulum`", f"{times}, {digests} digests")


def growth(workspace, turns):
    from demoflow.artifacts import DatasetWriter, open_dataset
    from demoflow.rl_core import TrainingData
    from demoflow.rl_core.envs.config import EnvConfig
    from demoflow.rl_core.envs.pool import EnvPool
    from demoflow.rl_core.rollout.demos import Recorder
    from demoflow.rl_core.rollout.demos_config import DemosConfig
    from demoflow.rl_core.rollout.function_policy import FunctionPolicy
    from demoflow.rl_core.students.dt_config import DTConfig

    def costs(steps):
        started, path = time.process_time(), workspace / str(steps)
        with EnvPool(EnvConfig(id="CartPole-v1")) as pool:
            spaces = pool.observation_space, pool.action_space
            source = Path(__file__).resolve().parent.parent / "examples" / "own" / "balance.py"
            expert = FunctionPolicy(*spaces, f"{source}:act")
            with DatasetWriter(path, *spaces) as writer:
                for episodes in Recorder(
                    pool, lambda _: expert, DemosConfig(steps=steps), 0
                ).batches():
                    for episode in episodes:
                        writer.add(episode)
        collected = time.process_time()
        data = TrainingData(open_dataset(path).table(), DTConfig(), 0)
        for _ in data.batches(range(steps // 32)):
            pass
        return collected - started, time.process_time() - collected

    titles = ("Collecting", "Opening, and sampling an epoch of")
    for title, small, large in zip(titles, costs(100_000), costs(1_000_000), strict=True):
        print_row(f"{title} 1,000,000 steps against 100,000", f"{large / small:.1f}×")


def crowded(workspace, turns):
    file = workspace / "tiny.json"
    expert = {"max_steps": 64, "steps_per_round": 32, "validation": {"confirm_episodes": 2}}
    settings = {"env": {"id": "CartPole-v1"}, "expert": expert, "demos": {"steps": 50}}
    file.write_text(json.dumps(settings | {"students": {"bc": {"updates": 2}}}))
    run(file, workspace=workspace)
    commands = [(DEMOFLOW, "--workspace", workspace, name, file) for name in ("plan", "compare")]
    before = [median(seconds(*command) for _ in range(turns)) for command in commands]
    for number in range(1000):  # copies, as a thousand runs would take an hour
        kind = ("expert", "demos", "student", "evaluation")[number % 4]
        original = next((workspace / "stages" / kind).iterdir())
        subprocess.run(["cp", "-r", original, original.with_name(f"{number:032x}")], check=True)
    for command, alone in zip(commands, before, strict=True):
        ratio = median(seconds(*command) for _ in range(turns)) / alone
        print_row(f"`{command[3]}` among 1,000 more stage folders", f"{ratio:.2f}×")


def main():
    parts = {
        f.__name__: f for f in (starts, first, cached, tracking, checkpoints, jobs, growth, crowded)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    turn_telemetry_off()
    print_heading("What", "Measured")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.turns)


if __name__ == "__main__":
    main()
