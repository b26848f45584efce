"""Scores beyond the basic recipes': defaults, the reference's settings, BitFlip, and poor demos."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from measuring import numbers, print_heading, print_row, run

from demoflow.rl_core.base.statistics import t_interval

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
# The mean returns that the RL Baselines3 Zoo publishes in its benchmark.md.
ZOO = {
    ("Acrobot-v1", "ppo"): -73.5,
    ("Acrobot-v1", "dqn"): -76.6,
    ("MountainCar-v0", "ppo"): -110.4,
    ("MountainCar-v0", "dqn"): -100.8,
    ("Pendulum-v1", "ppo"): -172.2,
    ("Pendulum-v1", "sac"): -157.0,
    ("MountainCarContinuous-v0", "ppo"): 88.3,
    ("LunarLander-v3", "ppo"): 242.1,
    ("Hopper-v5", "ppo"): None,
    ("Hopper-v5", "sac"): None,
}


def defaults(options, envs):
    print_heading("Env", "Expert", "Its return", "BC's", "The RL Zoo's")
    for (env, algo), published in ZOO.items():
        if envs and not {env, algo, f"{env}:{algo}"} & set(envs):
            continue
        settings = {"env": {"id": env}, "expert": {"algo": algo, "max_steps": 150_000}}
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "defaults.json"
            file.write_text(json.dumps(settings | {"students": {"bc": {}}}))
            measured = run(file, *options)
        scores = [measured.scores("expert"), measured.scores("bc"), [published] * bool(published)]
        print_row(env, algo, *(numbers(values, 1) for values in scores))


def reference(options):
    print_heading("File", "Expert's steps", "Expert", "Student")
    for file in sorted(EXAMPLES.glob("reference-*.toml")):
        measured = run(file, *options)
        students = {s["name"] for s in measured.result["stages"] if s["kind"] == "student"}
        columns = [measured.metrics("expert", "env_steps"), measured.scores("expert")]
        print_row(f"`{file.name}`", *map(numbers, [*columns, *map(measured.scores, students)]))


def bits(options):
    print_heading("Bits", "Env steps", "Training, s", "Expert's success", "BC's")
    for count in (15, 20, 50):
        measured = run("bitflip", "--set", f"env.kwargs.n_bits={count}", *options)
        steps, seconds = (measured.metrics("expert", n) for n in ("env_steps", "train_seconds"))
        rates = [numbers(measured.scores(name, "success_rate"), 3) for name in ("expert", "bc")]
        print_row(count, "; ".join(f"{n:,}" for n in steps), numbers(seconds), *rates)


def dagger(options):
    """DAgger starts from one episode, and asks for the rest of its labels over 16 rounds."""
    print_heading("Labels", "Policy", "Mean return on each seed", "Mean")
    with tempfile.TemporaryDirectory() as workspace:
        for labels in (600, 800, 1000):
            asked = f"students.dagger.labels_per_round={(labels - 200) // 16}"
            budget = ("--set", f"demos.steps={labels}", "--set", asked)
            measured = run("pendulum-dagger", *budget, *options, workspace=workspace)
            for name in ("bc", "dagger"):
                values = measured.scores(name)
                print_row(f"{labels:,}", name, numbers(values), numbers([fmean(values)]))


def mixed(options):
    measured = run("pendulum-mixed", *options)
    print_heading("Policy", "Mean return on each seed", "Mean", "95% interval over seeds")
    policies = dict.fromkeys(score["policy"] for score in measured.result["scores"])
    rows = {"demos": measured.metrics("demos", "mean_return")}
    for name, values in (rows | {p: measured.scores(p) for p in policies if p != "random"}).items():
        interval = numbers(t_interval(values) or ()).replace(", ", " to ")
        print_row(name, numbers(values), numbers([fmean(values)]), interval)


def main():
    tables = {table.__name__: table for table in (reference, bits, dagger, mixed)}
    tables["defaults"] = lambda options: defaults(options, arguments.envs)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=list(tables))
    parser.add_argument("envs", nargs="*", help="for the defaults: ENV, ALGO or ENV:ALGO")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--jobs", default="2")
    arguments = parser.parse_args()
    tables[arguments.table](("--seeds", arguments.seeds, "--jobs", arguments.jobs))


if __name__ == "__main__":
    main()
