"""The whole loop: `python examples/robot/loop.py FOLDER`. It prints each command that it runs.

Three demos, three rounds of corrections, a blind A/B test and a promotion. Beside them, a policy
from further demos, of as many steps as the operator took over.
"""

import argparse
import contextlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

MODEL, ROUNDS = "models:/robot-bc", ["round1", "round2", "round3"]


def start(command):
    print(f"$ {command}", flush=True)
    program, *words = shlex.split(command)
    path = sys.executable if program == "python" else Path(sys.executable).with_name(program)
    return subprocess.Popen([path, *words], stdout=subprocess.PIPE, text=True)


def call(command, show=True):
    process = start(command)
    output, _ = process.communicate()
    print(output if show else "", end="", flush=True)
    if process.returncode:
        sys.exit(process.returncode)
    return output


@contextlib.contextmanager
def serve(arguments):
    """Gives its URL."""
    with start(f"demoflow serve {arguments} --port 0 --key-file robot.key") as server:
        try:
            yield server.stdout.readline().strip() or sys.exit(server.wait())
        finally:
            server.terminate()


def main(seed, episodes, trials):
    seeds = itertools.count(1000 * seed)  # so that no two commands share start states

    def train(recordings, name="robot"):
        sources = "".join(f" --set datasets.{each}.source={each}" for each in recordings)
        names = shlex.quote(f"students.bc.datasets={json.dumps(['demos', *recordings])}")
        call(f"demoflow run robot.toml --seeds {seed} --set name={name}{sources} --set {names}")

    def operate(url, options):
        return json.loads(call(f"python robot.py {url} {options} --seed {next(seeds)}"))

    def success_rate(url):
        return operate(url, f"--episodes {trials}")["unaided_successes"] / trials

    Path("robot_client.py").write_text(call("demoflow client", show=False))
    call(f"python demonstrate.py demos.zarr --episodes 3 --seed {next(seeds)}")
    train([])
    call(f"demoflow promote {MODEL}/1")

    steps = 0
    for number, recording in enumerate(ROUNDS, start=1):
        with serve(f"{MODEL}/{number} --record {recording}") as url:
            steps += operate(url, f"--episodes {episodes} --correct")["steps_taken_over"]
        train(ROUNDS[:number])

    with serve(f"{MODEL}@champion") as champion:
        before = success_rate(champion)
        with serve(f"{MODEL}@champion {MODEL}/4") as url:
            operate(url, "--episodes 200")
        call(f"demoflow promote {MODEL}/4")
        after = success_rate(champion)  # the server has followed the alias
    call("demoflow report robot")  # its Lineage traces the champion to every round

    call(f"python demonstrate.py more --steps {steps} --seed {next(seeds)}")
    train(["more"], name="plain")
    with serve("models:/plain-bc/1") as url:
        plain = success_rate(url)

    print(f"\nSuccess in {trials} trials with no operator:")
    print(f"{before:.2f}  3 demos")
    print(f"{after:.2f}  and 3 rounds of corrections, of {steps} steps")
    print(f"{plain:.2f}  or as many steps of further demos")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one, for the data and the workspace")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=20, help="in each round")
    parser.add_argument("--trials", type=int, default=100, help="for each success rate")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} already exists. Give a new folder.")
    shutil.copytree(Path(__file__).parent, options.folder)
    os.chdir(options.folder)
    # Version numbers start from 1 only in a registry of its own.
    os.environ["DEMOFLOW_WORKSPACE"] = ".demoflow"
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    main(options.seed, options.episodes, options.trials)
