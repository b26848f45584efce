"""The recipes whose policy is told its task: success, also with another task's instruction."""

import argparse
import resource
import tempfile
from statistics import fmean

import gymnasium as gym
import torch
from measuring import numbers, print_heading, print_row, run

from demoflow.artifacts import load_policy
from demoflow.flows.settings.documents import read_document
from demoflow.flows.settings.recipe_book import recipe_files
from demoflow.rl_core.envs.config import EnvConfig
from demoflow.rl_core.envs.pool import EnvPool
from demoflow.rl_core.rollout.instructing import instructed
from demoflow.rl_core.rollout.rollouts import evaluate

ROWS = ["metaworld-mt10", "metaworld-mt50", "GoToLocal", "PickupLoc", "PutNextLocal"]
MISINSTRUCTED = range(1_000_000, 1_000_100)  # reset seeds, which the tasks share out


class AnotherMission(gym.ObservationWrapper):
    """Shows the mission of the next seed's episode."""

    def reset(self, *, seed, options=None):
        self.other = self.env.reset(seed=seed + 1)[0]["mission"]
        return super().reset(seed=seed)

    def observation(self, observation):
        return observation | {"mission": self.other}


def with_another_mission(policy, env_id):
    with EnvPool(EnvConfig(id=env_id, wrappers=f"{__file__}:AnotherMission")) as pool:
        return evaluate(pool, policy, MISINSTRUCTED).success_rate


def with_another_instruction(policy, recipe):
    """Each task gets that of the task half way round the list."""
    settings, rates = read_document(recipe_files()[recipe]), []
    tasks = list(settings["tasks"].values())
    for i, task in enumerate(tasks):
        with EnvPool(EnvConfig(**settings["env"]).with_kwargs(task["env"]["kwargs"])) as pool:
            told = instructed(pool, policy, [tasks[i - len(tasks) // 2]["instruction"]])
            rates.append(evaluate(pool, told, MISINSTRUCTED[i :: len(tasks)]).success_rate)
    return fmean(rates)


def measure(row, seed, workspace):
    """A row is a recipe, or a level of BabyAI."""
    level = None if row in recipe_files() else f"BabyAI-{row}-v0"
    experiment = ["babyai", f"--set=env.id={level}"] if level else [row]
    with tempfile.TemporaryDirectory() as empty:
        before = cpu_seconds()
        measured = run(*experiment, "--seeds", seed, workspace=workspace or empty)
        cpu = cpu_seconds() - before
        assert not (errors := measured.result.get("errors")), errors
        (stage,) = (stage for stage in measured.result["stages"] if stage["name"] == "bc")
        policy = load_policy(stage["path"], sample=stage["acting"]["sample"])
    wrong = with_another_mission(policy, level) if level else with_another_instruction(policy, row)
    (score,) = (score for score in measured.result["scores"] if score["policy"] == "bc")
    worst = sorted(score.get("tasks", {}).items(), key=lambda pair: pair[1])[:3]
    others = [measured.scores(name, "mean_score")[0] for name in ("expert", "random")]
    return [
        *(numbers([value], 3) for value in (score["mean_score"], wrong, *others)),
        ", ".join(f"{name} {value:.2f}" for name, value in worst if value < 1),
        *(numbers([value], 1) for value in (measured.seconds / 60, cpu / 60)),
        f"{measured.gigabytes:.1f} GB",
    ]


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help="recipes, or levels of BabyAI")
    parser.add_argument("--seeds", default="1,2,3")
    parser.add_argument("--workspace", help="default: an empty one for each run")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    scores = "Success", "Another's instruction", "Expert", "Random", "Worst tasks"
    print_heading("Recipe or level", "Seed", *scores, "Minutes", "CPU minutes", "Peak memory")
    for row in arguments.rows:
        for seed in arguments.seeds.split(","):
            print_row(row, seed, *measure(row, seed, arguments.workspace))


if __name__ == "__main__":
    main()
