"""Tables and comparisons go by `evaluation.score`, and say what would settle a doubt."""

import inspect
import json
import shlex

import numpy as np
import pytest
from probe_envs import Cue
from projects import score
from registered import made_up, scored

from demoflow.artifacts.tracking.version_tags import tags_of
from demoflow.flows.compare.comparison_tables import describe_comparison
from demoflow.flows.compare.entries import Entry
from demoflow.flows.compare.ranking import compare
from demoflow.flows.terminal.description import print_description
from demoflow.flows.terminal.json_values import valid_json
from demoflow.rl_core.base.comparison import difference, seeds_to_decide

CUE = """
[env]
id = "cue.py:Cue"

[expert]
source = "answer.py:act"

[demos]
steps = 80

[students.copy]
updates = 60
lr = 0.03
hidden = [8]

[evaluation]
episodes = 8
score = "success"
reference = { random = -1, expert = 3 }
"""


def test_a_run_goes_by_its_score_and_reference_and_the_advised_command_adds_seeds(project):
    imports = "import gymnasium as gym, numpy as np\nfrom gymnasium.spaces import Box, Discrete\n"
    project.write("cue.py", imports + inspect.getsource(Cue))
    project.write("answer.py", "def act(observation):\n    return int(observation[0] > 0)\n")
    project.write("cue.toml", CUE)
    result = project.run("--set", "demos.steps=60", experiment="cue.toml")
    copy = score(result, "copy")
    assert (copy["score_name"], copy["mean_score"], copy["normalized_score"]) == ("success", 1, 0.5)
    tags = tags_of(project.mlflow.get_model_version("cue-copy", 1))
    assert (tags["score_name"], tags["normalized_score"]) == ("success", "0.5")

    headings, *rows = project.call("compare", "cue").stdout.splitlines()[2:7]
    assert headings.split()[:4] == ["policy", "algo", "seeds", "success"]
    assert any(row.split()[:4] == ["copy", "bc", "1", "1.00"] for row in rows)
    (pair,) = project.call("compare", "cue", "--json").json["groups"][0]["pairs"]
    (command,) = pair["advice"]["commands"]
    assert command == "demoflow run cue.toml --set demos.steps=60 --seeds 1,2"

    table = project.call(*shlex.split(command)[1:]).stdout
    assert table.split()[:4] == ["policy", "algo", "seed", "success"] and "normalised" in table
    entries = project.call("compare", "cue/copy", "--json").json["groups"][0]["entries"]
    assert [model["seed"] for model in entries[0]["models"]] == [0, 1, 2]


def test_the_order_is_the_scores_and_other_scores_are_not_ranked_with_it():
    def entry(name, returns, successes):
        return Entry(name, [scored([returns] * 6, successes, "success")])

    entries = [entry("rich", 9.0, [0.0] * 6), entry("right", 1.0, [1.0] * 6)]
    comparison = compare([*entries, made_up("other", [[5.0] * 6])])
    (pair,) = comparison["groups"][0]["pairs"]
    assert (pair["first"], pair["difference"], pair["verdict"]) == ("right", 1, "better")
    assert comparison["differences"] == ["evaluation.score"]


def test_the_advised_number_of_seeds_is_the_first_that_would_decide(capsys):
    def seeds(count):
        """With the mean 116 and the standard deviation 200, whatever their number."""
        steps = np.arange(count) - (count - 1) / 2
        return (116 + 200 * steps / steps.std(ddof=1))[:, None].repeat(2, 1)

    def decided(count):
        return difference(np.full((count, 2), 300.0), seeds(count))[1][0] > 0

    more = seeds_to_decide(np.full((3, 2), 300.0), seeds(3), 0.95, 50)
    assert decided(3 + more) and not decided(2 + more)
    sides = [made_up("a", np.full((3, 2), 300.0)), made_up("b", seeds(3))]
    print_description(describe_comparison(compare(sides)))
    assert f"a against b: about {more} more seeds would decide" in capsys.readouterr().out
    (pair,) = compare([sides[1], made_up("c", seeds(3) + 1)])["groups"][0]["pairs"]
    assert pair["advice"]["reason"].startswith("Not even 50 more seeds")


@pytest.mark.filterwarnings("error")
def test_huge_rewards_give_finite_intervals_and_valid_json():
    returns = np.random.default_rng(0).normal(1, 0.1, (2, 3, 5)) * 1e200
    comparison = compare([made_up("a", 2 * returns[0]), made_up("b", returns[1])])
    assert comparison["groups"][0]["pairs"][0]["verdict"] == "better"
    assert json.loads(json.dumps(comparison, allow_nan=False)) == valid_json(comparison)
