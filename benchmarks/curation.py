"""What `data check` finds and what it leaves alone, how long it takes, and what dropping gains."""

import argparse
import json
import subprocess
import tempfile
import time
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from curation_faults import TUNED, UNSEEN
from gymnasium.spaces import Box
from measuring import DEMOFLOW, numbers, print_heading, print_row, run

from demoflow.artifacts import DatasetWriter, open_dataset
from demoflow.rl_core import fit

SPOILED, WORST, UNSEEN_DEMOS = 20, 25, 30
IN_ACTIONS = {name: fault for name, fault in TUNED.items() if "actions" in name or "axes" in name}
FAULTS = {"all": TUNED, "actions": IN_ACTIONS}
EXPERIMENT = """
[env]
id = "gym_pusht/PushT-v0"

[demos]
source = "spoiled"

[datasets.curated]
from = "demos"
drop_worst = {worst}

[evaluation]
score = "max_reward"
episodes = 50
"""
STUDENT = """
[students.{name}]
datasets = ["{dataset}"]
algo = "bc"
history = 2
horizon = 16
execute = 8
relative_to = "[0:2]"
angles = ["[4]"]
feature_function = "demoflow.flows.recipes.pusht_features:corners"
differences = true
hidden = [256, 256]
updates = 4000
validation.fraction = 0
"""


def demoflow(*arguments):
    command = [DEMOFLOW, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def check(path):
    """The episodes, worst first, and the command's seconds."""
    started = time.perf_counter()
    episodes = demoflow("data", "check", path)["episodes"]
    return sorted(episodes, key=lambda e: e["quality"]), time.perf_counter() - started


def spoil(pusht, faults, seed, path):
    """Writes a dataset, and gives the fault of each spoiled episode."""
    rng, episodes = np.random.default_rng(seed), [replace(e, schema=None) for e in pusht]
    # A copy is of one of the first episodes, which stay as they are.
    chosen = rng.choice(np.arange(SPOILED, len(episodes)), SPOILED, replace=False).tolist()
    names = dict(zip(chosen, np.resize(rng.permutation(list(faults)), SPOILED), strict=True))
    for other, (index, name) in enumerate(names.items()):
        episodes[index] = faults[name](episodes[index], episodes[other], rng)
    with DatasetWriter(path, Box(-np.inf, np.inf, (5,)), Box(0, 512, (2,))) as writer:
        for episode in episodes:
            writer.add(replace(episode, actions=episode.actions.clip(0, 512)))
    return names


def ranking(pusht, seeds, scratch):
    print_heading("Faults", f"Among the worst {WORST}", "Others flagged", "Seconds", "Missed")
    for title, faults in (("tuned on", TUNED), ("unseen", UNSEEN)):
        found, others, seconds, missed = [], [], [], []
        for seed in seeds:
            spoiled = spoil(pusht, faults, seed, path := scratch / f"{title}-{seed}")
            ranked, taken = check(path)
            found.append(sum(e["index"] in spoiled for e in ranked[:WORST]))
            others.append(sum(bool(e["flags"]) for e in ranked if e["index"] not in spoiled))
            missed += [spoiled[e["index"]] for e in ranked[WORST:] if e["index"] in spoiled]
            seconds.append(taken)
        print_row(title, numbers(found), numbers(others), f"{max(seconds):.1f}", ", ".join(missed))


def flags(paths):
    print_heading("Dataset", "Episodes", "Flagged", "Flags", "Seconds")
    for path in paths:
        ranked, seconds = check(path)
        counts = Counter(flag for episode in ranked for flag in episode["flags"])
        kinds = ", ".join(f"{count} {flag}" for flag, count in counts.most_common())
        flagged = sum(bool(episode["flags"]) for episode in ranked)
        print_row(path.name, len(ranked), flagged, kinds, f"{seconds:.1f}")


def students(pusht, faults, seeds, scratch):
    """Each seed spoils other episodes. The curated student does not know which."""
    datasets, scores = {"all": "demos", "without-worst": "curated"}, []
    text = EXPERIMENT.format(worst=WORST)
    text += "".join(STUDENT.format(name=name, dataset=of) for name, of in datasets.items())
    for seed in seeds:
        (folder := scratch / f"students-{seed}").mkdir()
        spoil(pusht, faults, seed, folder / "spoiled")
        (folder / "pusht.toml").write_text(text)
        measured = run(folder / "pusht.toml", "--seeds", seed, workspace=scratch / "workspace")
        scores.append([measured.scores(name, "mean_score")[0] for name in datasets])
    print_heading("Trained on", "Each seed", "Mean")
    for name, column in zip(datasets, np.transpose(scores), strict=True):
        print_row(name, numbers(column, 2), f"{column.mean():.2f}")


def errors(pusht, seeds, scratch):
    """Students' errors on unspoiled episodes that neither saw, which vary far less than scores."""
    settings, table = tomllib.loads(STUDENT.format(name="bc", dataset=""))["students"]["bc"], []
    algo, _ = settings.pop("algo"), settings.pop("datasets")
    for seed in seeds:
        order = np.random.default_rng(seed).permutation(len(pusht))
        unseen, demos = ([pusht[int(i)] for i in part] for part in np.split(order, [UNSEEN_DEMOS]))
        spoil(demos, TUNED, seed, path := scratch / f"errors-{seed}")
        spoiled, (ranked, _) = open_dataset(path), check(path)
        kept = [spoiled[index] for index in sorted(e["index"] for e in ranked[WORST:])]
        policies = [fit(algo, each, seed=seed, **settings) for each in (spoiled, kept)]
        table.append([action_error(policy, unseen) for policy in policies])
    print_heading("Trained on", "Pixels from the demonstrator's actions, each seed", "Mean")
    for name, column in zip(("all", "without-worst"), np.transpose(table), strict=True):
        print_row(name, numbers(column, 2), f"{column.mean():.2f}")


def action_error(policy, episodes):
    """The mean distance over the chunks that it would execute."""
    distances = []
    for episode in episodes:
        for step in range(0, len(episode) - policy.execute, policy.execute):
            chunk = policy.act_after(episode.observations[: step + 1])
            gaps = chunk - episode.actions[step : step + policy.execute]
            distances.append(np.linalg.norm(gaps, axis=1).mean())
    return np.mean(distances)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pusht", help="pusht_cchi_v7_replay.zarr")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--clean", type=Path, nargs="*", default=[], help="more datasets to check")
    parser.add_argument("--students", choices=FAULTS, help="needs the pusht extra")
    parser.add_argument("--errors", action="store_true", help="students' errors on unseen demos")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        demoflow(
            "data", "import", arguments.pusht, scratch / "pusht", "--observation-keys", "state"
        )
        pusht = open_dataset(scratch / "pusht")
        if arguments.students:
            students(pusht, FAULTS[arguments.students], arguments.seeds, scratch)
        elif arguments.errors:
            errors(pusht, arguments.seeds, scratch)
        else:
            ranking(pusht, arguments.seeds, scratch)
            flags([pusht.path, *arguments.clean])


if __name__ == "__main__":
    main()
