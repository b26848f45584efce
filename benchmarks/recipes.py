"""The recipes' scores on several seeds, against their marks; and each recipe's time and memory."""

import argparse
import tempfile

from measuring import numbers, print_heading, print_row, run

SECONDS = {
    "cartpole": 90,
    "cartpole-dqn": 180,
    "cartpole-distill": 180,
    "pendulum": 180,
    "cartpole-mixed": 180,
}


def marks(recipe, measured, rerun):
    """Each row's name, values, mark, and which values meet it."""
    expert = measured.scores("expert")
    students = dict.fromkeys(s["name"] for s in measured.result["stages"] if s["kind"] == "student")
    if recipe == "pendulum":
        yield "expert", expert, "≥ −175", [value >= -175 for value in expert]
        for name in students:
            scores = measured.scores(name)
            near = [value >= teacher - 15 for value, teacher in zip(scores, expert, strict=True)]
            yield name, scores, "within 15 of the expert", near
    elif recipe == "cartpole-mixed":
        demos, high = measured.metrics("demos", "mean_return"), measured.scores("dt")
        low = rerun("--set", "students.dt.target_return=100").scores("dt")
        yield "demos", demos, "< 300", [value < 300 for value in demos]
        yield "bc", measured.scores("bc"), "none", [True] * len(demos)
        yield "dt, asked for 500", high, "≥ 450", [value >= 450 for value in high]
        yield "dt, asked for 100", low, "60–160", [60 <= value <= 160 for value in low]
    else:
        for name in ("expert", *students):
            scores = measured.scores(name)
            yield name, scores, "≥ 475", [value >= 475 for value in scores]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(SECONDS))
    parser.add_argument("--seeds", default="0,1,2,3,4")
    parser.add_argument("--jobs", default="2")
    arguments = parser.parse_args()
    seeds, digests = arguments.seeds.split(","), {}

    print_heading("Recipe", "Policy", f"Mean return on seeds {', '.join(seeds)}", "Mark", "Met")
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory() as workspace:

            def rerun(*options, recipe=recipe, workspace=workspace):
                common = ("--seeds", arguments.seeds, "--jobs", arguments.jobs)
                return run(recipe, *common, *options, workspace=workspace)

            measured = rerun()
            digests[recipe] = measured.digests(int(seeds[0]))
            for name, values, mark, met in marks(recipe, measured, rerun):
                print_row(f"`{recipe}`", name, numbers(values), mark, f"{sum(met)}/{len(seeds)}")

    print_heading("Recipe", "Time", "Share of its limit", "Peak memory", "Same digests")
    for recipe in arguments.recipes:
        alone = run(recipe, "--seeds", seeds[0])
        print_row(
            f"`{recipe}`",
            f"{alone.seconds:.0f} s",
            f"{alone.seconds / SECONDS[recipe]:.0%} of {SECONDS[recipe]} s",
            f"{alone.gigabytes:.2f} GB",
            "yes" if alone.digests(int(seeds[0])) == digests[recipe] else "NO",
        )


if __name__ == "__main__":
    main()
