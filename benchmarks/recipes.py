"""Recipes' scores, time and memory. Each seed starts from an empty workspace."""

import argparse
from statistics import fmean

from measuring import numbers, print_heading, print_row, run

BASIC = ["cartpole", "cartpole-dqn", "cartpole-distill", "cartpole-mixed", "pendulum"]


def print_recipe(recipe, runs):
    scores = {(s["policy"], s["protocol"]): s for each in runs for s in each.result["scores"]}
    minutes = numbers([each.seconds / 60 for each in runs], 1)
    costs = [minutes, f"{max(each.gigabytes for each in runs):.1f} GB"]
    for (policy, protocol), score in scores.items():
        values = [value for each in runs for value in each.scores(policy, "mean_score", protocol)]
        digits = {"return": 0 if abs(fmean(values)) > 25 else 1}.get(score["score_name"], 3)
        name = policy + f" ({protocol})" * (protocol != "default")
        cells = numbers(values, digits), numbers([fmean(values)], digits)
        if policy != "random":
            print_row(f"`{recipe}`", name, *cells, *costs)
            costs = ["", ""]
    for error in (error for each in runs for error in each.result.get("errors", ())):
        print_row(f"`{recipe}`", "failed", error, "", "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=BASIC)
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    seeds, options = arguments.seeds.split(","), [f"--set={change}" for change in arguments.set]
    scored = f"Seeds {', '.join(seeds)}"
    print_heading("Recipe", "Policy", scored, "Mean", "Minutes", "Peak memory")
    for recipe in arguments.recipes:
        print_recipe(recipe, [run(recipe, "--seeds", seed, *options) for seed in seeds])


if __name__ == "__main__":
    main()
