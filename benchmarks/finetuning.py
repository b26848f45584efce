"""Fine-tuning by RL, beside its start; and with --controls, beside RL from nothing and cloning.

Push-T needs --pusht, the path of its demos, and HalfCheetah --d4rl, the folder of D4RL's files.
"""

import argparse
import json
import tempfile
from pathlib import Path

import d4rl
from measuring import numbers, print_heading, print_row, run

from demoflow.flows.settings.documents import read_document
from demoflow.flows.settings.recipe_book import recipe_files

ROWS = ["assembly", "box-close", "coffee-push", "stick-pull", "pusht", "halfcheetah"]


def experiment(row, arguments):
    """A row is one of Meta-World's tasks, `pusht` or `halfcheetah`."""
    if row == "halfcheetah":
        file = arguments.d4rl.resolve() / "halfcheetah_medium-v2.hdf5"
        settings = d4rl.experiment(row, file, False, ["td3bc"])
        settings["students"]["finetune"] = {"init": "td3bc", "max_steps": 100_000}
    elif row == "pusht":
        settings = read_document(recipe_files()["pusht-finetune"])
        settings["demos"]["source"] = str(arguments.pusht.resolve())
    else:
        settings = read_document(recipe_files()["metaworld-finetune"])
        settings["env"]["kwargs"]["env_name"] = f"{row}-v3"
    return settings


def controls(settings, updates):
    """SAC for as many env steps, on the env's own rewards; and the start for as many updates."""
    finetune = settings["students"]["finetune"]
    start = settings["students"][finetune["init"]] | {"updates": updates}
    longer = start | {"algo": start.get("algo", finetune["init"]), "init": finetune["init"]}
    sac = {"algo": "sac", "max_steps": finetune["max_steps"]}
    sac["validation"] = {"episodes": 3, "confirm_episodes": 3, "every": sac["max_steps"] // 5}
    shared = {name: settings[name] for name in ("env", "evaluation")}
    return {
        "expert": shared | {"expert": sac, "demos": {"episodes": 1, "num_envs": 1}},
        "longer": settings | {"students": settings["students"] | {"longer": longer}},
    }


def measure(row, settings, seed, workspace):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / f"{row}.json").write_text(json.dumps(settings))
        measured = run(file, "--seeds", seed, workspace=workspace)
    assert not (errors := measured.result.get("errors")), errors
    return measured


def print_run(row, seed, arguments, workspace):
    settings = experiment(row, arguments)
    measured = measure(row, settings, seed, workspace)
    (metrics,) = (s["metrics"] for s in measured.result["stages"] if s["name"] == "finetune")
    field, lowest = "success_rate", metrics.get("lowest_training_success")
    random, expert = 0, 1
    if row == "halfcheetah":
        field, lowest = "mean_return", metrics["lowest_training_return"]
        _, random, expert = d4rl.TASKS[row]
    start = measured.scores(settings["students"]["finetune"]["init"], field)
    scores = [*start, lowest, *measured.scores("finetune", field)]
    for name, control in controls(settings, metrics["updates"]).items():
        if arguments.controls:
            scores += measure(row, control, seed, workspace).scores(name, field)
    cells = [numbers([(score - random) / (expert - random)], 3) for score in scores]
    times = numbers([metrics["train_seconds"] / 60, measured.seconds / 60], 1)
    print_row(
        row, seed, metrics["kept"], metrics["falls"], metrics["validation_steps"], times, *cells
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--seeds", default="4,5,6")
    parser.add_argument("--controls", action="store_true")
    parser.add_argument("--pusht", type=Path)
    parser.add_argument("--d4rl", type=Path)
    parser.add_argument("--workspace", help="default: an empty one for each run")
    arguments = parser.parse_args()
    about = "Kept", "Falls", "Validation steps", "Minutes: the stage, the run"
    scores = ["Start", "Lowest", "End"] + ["SAC", "Start, trained on"] * arguments.controls
    print_heading("Task", "Seed", *about, *scores)
    for row in arguments.rows:
        for seed in arguments.seeds.split(","):
            with tempfile.TemporaryDirectory() as empty:
                print_run(row, seed, arguments, arguments.workspace or empty)


if __name__ == "__main__":
    main()
