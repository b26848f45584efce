"""Our students on D4RL's medium sets, beside CORL's published scores.

FOLDER holds `halfcheetah_medium-v2.hdf5` and its kin. By default the data is regenerated, by the
policy that each file holds, on today's envs. With --published, the files' own steps are used.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import numbers, print_heading, print_row, run

# The env, and D4RL's returns of a random policy and of an expert.
TASKS = {
    "halfcheetah": ("HalfCheetah-v5", -280.18, 12_135),
    "hopper": ("Hopper-v5", -20.27, 3_234.3),
    "walker2d": ("Walker2d-v5", 1.63, 4_592.3),
}
# From CORL's README: the last checkpoint, after a million updates.
CORL = {
    "halfcheetah": (42.4, 42.5, 42.2, 48.3, 48.1, 64.0),
    "hopper": (53.5, 55.5, 65.1, 67.5, 60.4, 102.3),
    "walker2d": (63.2, 67.3, 67.6, 80.9, 82.7, 85.8),
}
# ReBRAC's penalties on the actor and on the critics, and the number of actions.
PENALTIES = {"halfcheetah": (0.001, 0.01, 6), "hopper": (0.01, 0.01, 3), "walker2d": (0.05, 0.1, 6)}


def students(task):
    """In the order of CORL's columns."""
    wide = {"hidden": [256, 256], "batch_size": 256}
    cloning = wide | {"algo": "bc", "loss": "mse", "updates": 20_000}
    actor, critic, actions = PENALTIES[task]
    rebrac = {"alpha": 1 / (actor * actions), "critic_penalty": critic, "layer_norm": True}
    if task == "halfcheetah":  # so weak a penalty leaves it far more to learn
        rebrac |= {
            "updates": 125_000,
            "tau": 0.01,
            "schedule": "constant",
            "average_weights": 5e-4,
        }
    return {
        "bc": cloning,
        "top-bc": cloning | {"top_fraction": 0.1},
        "dt": {},
        "iql": {},
        "td3bc": {},
        "rebrac": {"algo": "td3bc", "updates": 60_000} | rebrac,
    }


def experiment(task, file, published, names):
    env, random, expert = TASKS[task]
    regenerated = {
        "expert": {"algo": "load", "source": str(file), "validation": {"episodes": 2}},
        "demos": {"steps": 1_000_000, "sample": True, "num_envs": 64, "seed": 0},
    }
    return ({"demos": {"source": str(file)}} if published else regenerated) | {
        "name": task,
        "env": {"id": env},
        "students": {name: table for name, table in students(task).items() if name in names},
        "evaluation": {"episodes": 30, "reference": {"random": random, "expert": expert}},
    }


def print_task(task, measured, names):
    _, random, expert = TASKS[task]

    def normalised(returns):
        return [100 * (value - random) / (expert - random) for value in returns]

    data = normalised(measured.metrics("demos", "mean_return"))[:1]
    print_row(task, "the data", numbers(data, 1), "", "")
    for name, theirs in zip(students(task), CORL[task], strict=True):
        if name in names and (scores := normalised(measured.scores(name))):
            minutes = fmean(measured.metrics(name, "train_seconds")) / 60
            print_row(task, name, numbers(scores, 1), theirs, f"{minutes:.1f}")


def main():
    everyone = ",".join(students("hopper"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--students", default=everyone, help=f"default: {everyone}")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--jobs", default="2")
    parser.add_argument("--workspace", help="keep the data and the students here")
    arguments = parser.parse_args()
    names, options = arguments.students.split(","), ("--seeds", arguments.seeds)
    ours = f"{'Published' if arguments.published else 'Regenerated'} data, seeds {arguments.seeds}"
    print_heading("Task", "Student", ours, "CORL", "Minutes of training")
    for task in arguments.tasks:
        source = arguments.folder.resolve() / f"{task}_medium-v2.hdf5"
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / f"{task}.json"
            file.write_text(json.dumps(experiment(task, source, arguments.published, names)))
            measured = run(file, *options, "--jobs", arguments.jobs, workspace=arguments.workspace)
        print_task(task, measured, names)


if __name__ == "__main__":
    main()
