"""`demoflow tune`: its search, and a study on the real flow."""

import math
import shlex

import pytest
from projects import TINY, call, computed, score, stage

from demoflow.flows.plan.search import Param, Search

pytest.importorskip("optuna")

SPACE = ("--param", "students.bc.lr=log:1e-4:1e-1", "--param", "students.bc.hidden=[4],[8,8]")


def test_a_study_scores_trials_by_validation_and_resumes_from_the_cache(warm):
    def tune(*options):
        few = ("--set", "students.bc.validation={episodes=3, every=10}", "--batch", 2)
        outcome = warm.call("tune", "tiny.toml", *SPACE, *few, *options)
        assert outcome.status == 0, outcome.stderr
        return outcome

    versions = warm.versions()
    first = tune("--trials", 2, "--json").json
    best, run = first["best"], first["run"]
    assert best["score"] == max(trial["score"] for trial in first["trials"])
    assert best["score"] == stage(run, "bc")["metrics"]["validation_return"]
    # Only the winner is evaluated and registered, and nothing before the student runs again.
    assert computed(run) == {"evaluate:bc"} and warm.versions() == sorted(
        [*versions, ("tiny-bc", 2)]
    )
    kinds = [path.parent.name for path in warm.workspace.glob("stages/*/*")]
    assert [kinds.count(kind) for kind in ("expert", "student", "evaluation")] == [1, 4, 5]
    for trial in first["trials"]:
        params = warm.mlflow.get_run(trial["mlflow_run_id"]).data.params
        assert float(params["students.bc.lr"]) == trial["params"]["students.bc.lr"]

    longer = tune("--trials", 3, "--jobs", 2)
    assert longer.stderr.count(": started") <= 2  # the third trial, and its evaluation if it won
    for trial in first["trials"]:
        lr = trial["params"]["students.bc.lr"]
        assert f"trial {trial['number']} (students.bc.lr={lr}," in longer.stderr
    command = shlex.split(longer.stdout.splitlines()[-1])
    again = warm.call(*command[1:], "--json").json
    assert computed(again) == set() and score(again, "bc")["model_uri"] in longer.stdout


def test_a_trial_that_diverges_costs_no_other(warm):
    space = ("--param", "students.bc.lr=1e30,1e-3", "--set", "students.bc.validation.every=20")
    outcome = warm.call("tune", "tiny.toml", *space, "--trials", 4, "--json")
    scores = {t["params"]["students.bc.lr"]: t["score"] for t in outcome.json["trials"]}
    assert outcome.status == 0 and scores[1e30] is None and scores[1e-3] > 0
    assert "--set students.bc.validation.episodes=20" in outcome.json["best"]["set"]


def tried(sampler, seed=0):
    """The distances of 40 trials from the best rate, in decades."""
    search, distances = Search([Param.parse("lr=log:1e-8:1")], seed, sampler), []
    for _ in range(10):
        for number, values in [search.ask() for _ in range(4)]:
            distances.append(abs(math.log10(float(values["lr"])) + 2))
            search.tell(number, None if float(values["lr"]) > 0.3 else -distances[-1])
    return distances


def test_the_search_closes_in_and_repeats_itself():
    assert tried("tpe") == tried("tpe") != tried("tpe", seed=1)
    # Uniform draws are 2.5 decades off on average.
    assert sum(tried("tpe")[20:]) / 20 < 1.5 < sum(tried("random")[20:]) / 20


@pytest.mark.parametrize("spec", ["uniform:0.999:0.9999", "log:0.99:0.999", "logint:8:512"])
def test_values_are_short_varied_and_within_their_range(spec):
    search = Search([Param.parse(f"x={spec}")], sampler="random")
    values = [search.ask()[1]["x"] for _ in range(20)]
    low, high = map(float, spec.split(":")[1:])
    assert all(low <= float(value) <= high and len(value) <= 8 for value in values)
    assert len(set(values)) > 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--param students.bc.lr", "--param takes KEY="),
        ("--param students.bc.lr=1e-4:1e-2", "log:LOW:HIGH"),
        ("--param students.bc.lr=log:0:1", "must be above 0"),
        ("--param students.bc.lr=uniform:1:nan", "LOW must be below HIGH"),
        ("--param students.bc.lr=uniform:-1:1", "With students.bc.lr=-1.0"),
        ("--param students.bc.rl=1,2", "Did you mean 'lr'"),
        ("--param students.bcc.lr=1,2", "Did you mean 'bc'"),
        ("--param students.bc.batch_size=uniform:8:64", "batch_size: should be a valid integer"),
        ("--param students.bc.lr=1,2 --param students.dt.lr=1,2", "Name it with --policy"),
        ("--param env.max_episode_steps=10,99 --policy bc", "not among the settings that train"),
        ("--param students.bc.validation.episodes=1,9", "changes how a trial is judged"),
        ("--param students.dt.target_return=1,9", "only when the policy is evaluated"),
        ("--param students.bc.lr=1,2 --trials 0", "--trials must be from 1"),
    ],
)
def test_a_wrong_study_is_refused_before_anything_starts(tmp_path, options, message):
    (file := tmp_path / "tiny.toml").write_text(TINY)
    outcome = call("tune", file, *options.split(), "--workspace", tmp_path / "workspace")
    assert outcome.status == 2 and message in outcome.stderr
    assert not (tmp_path / "workspace").exists()
