"""Real trials: entered, kept, compared and promoted on."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lottery import LOTTERY, always, champion, promote
from registered import publish
from scipy import stats

from demoflow.artifacts.interop.trial_table import read_trial_table
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.trials import find_tried_version, mirror_trials, record_trial
from demoflow.rl_core.base.errors import InputError
from demoflow.rl_core.base.trial_statistics import Outcome, ab_test, fisher_p_value

OLD, NEW = "models:/made-arm/1", "models:/made-arm/2"


@pytest.fixture(scope="module")
def two_versions(new_project):
    project, project.first = new_project(), None
    assert [publish(project, "arm", always(name)) for name in ("base", "best")] == [OLD, NEW]
    assert project.call("promote", OLD).status == 0
    return project


@pytest.fixture
def lab(new_project, two_versions):
    """Two versions with no env and no score. The first is the champion."""
    lab = new_project().copy_from(two_versions)

    def add(uri, successes, episodes, *more):
        counts = "--successes", successes, "--episodes", episodes
        return lab.call("trials", "add", uri, *counts, *more, "--json").json

    lab.add, lab.promote = add, lambda *more: promote(lab, NEW, *more)
    lab.totals = lambda: {
        total["model"]: (total["successes"], total["episodes"])
        for total in lab.call("trials", "list", "--json").json["totals"]
    }
    return lab


def record(lab, uri, outcomes, against=None):
    home = Workspace(lab.workspace)
    version, other = find_tried_version(uri, home), against and find_tried_version(against, home)

    def store(success):
        record_trial(home, version, success, source="a robot", against=other)

    with ThreadPoolExecutor(4) as robots:
        list(robots.map(store, outcomes))
    mirror_trials(home, [version])


def test_trials_stay_with_their_version_reach_mlflow_and_can_be_taken_back(lab):
    lab.add("models:/made-arm@champion", 3, 6, "--task", "<b>pour</b> | tea")
    record(lab, OLD, [True] * 4)
    wrong = lab.add(NEW, 1, 50)["entries"][0]["id"]
    lab.mlflow.set_registered_model_alias("made-arm", "champion", 2)
    assert lab.call("gc", "--yes").status == 0
    assert lab.totals() == {OLD: (7, 10), NEW: (1, 50)}

    exact = stats.binomtest(7, 10).proportion_ci()
    first, _ = lab.call("compare", OLD, NEW, "--json").json["trials"]["entries"]
    assert first["model"] == OLD and first["interval"] == pytest.approx(list(exact))
    assert first["tasks"]["<b>pour</b> | tea"]["episodes"] == 6
    version = lab.mlflow.get_model_version("made-arm", 1)
    assert version.tags["trials"] == "7 of 10 succeeded (0.35 to 0.93)"
    assert r"&#60;b&#62;pour&#60;/b&#62; \| tea: 3 of 6" in version.description
    assert version.description.startswith("7/10 trials\n\n**Real trials:** 7 of 10")
    metrics = lab.mlflow.get_run(version.run_id).data.metrics
    assert (metrics["trials"], metrics["trial_success_rate_low"]) == (10, pytest.approx(exact.low))

    assert "Removed 50 trials" in lab.call("trials", "remove", wrong).stdout
    version = lab.mlflow.get_model_version("made-arm", 2)
    assert lab.totals() == {OLD: (7, 10)} and version.tags["trials"] == "none"
    assert math.isnan(lab.mlflow.get_run(version.run_id).data.metrics["trial_success_rate"])

    lab.mlflow.delete_model_version("made-arm", 1)  # put back, it has another number
    assert publish(lab, "arm", always("base")) == "models:/made-arm/3"
    assert lab.mlflow.get_model_version("made-arm", 3).tags["trials"].startswith("7 of 10")


def test_wrong_input_adds_nothing(lab):
    lab.write("two.csv", f"model,success\n{OLD},1\n{NEW},0\n")
    lab.write("bad.csv", "success\n1\nmaybe\n")
    for arguments, message in [
        (["add", OLD, "--successes", 11, "--episodes", 10], "from 0 to the 10 episodes"),
        (["add", OLD, "--successes", 0, "--episodes", 0], "Episodes must be from 1"),
        (["add", OLD, "--successes", 1], "Give either"),
        (["add", "models:/made-arm/7", "--successes", 1, "--episodes", 1], "no such version"),
        (["add", OLD, "two.csv"], "names other versions"),
        (["add", OLD, "bad.csv"], "row 3: 'maybe' is no outcome"),
        (["add", OLD, "absent.csv"], "There is no file"),
        (["remove", "../mlflow"], "There is no entry"),
    ]:
        outcome = lab.call("trials", *arguments)
        assert (outcome.status, outcome.stdout) == (2, "") and message in outcome.stderr
    assert lab.totals() == {}
    assert lab.call("trials", "add", "two.csv").status == 0
    assert lab.totals() == {OLD: (1, 1), NEW: (0, 1)}


def test_a_files_rows_count_once(lab):
    def add(name, text, uri="models:/made-arm@champion"):
        return lab.call("trials", "add", uri, lab.write(name, text))

    assert "Added 3 trials" in add("log.csv", "day,success\n1,1\n1,1\n1,0\n").stdout
    assert "Nothing was added" in add("copy.csv", "Day;Success\n1;1\n1;1\n1;0").stdout
    grown = "day,success\n1,1\n1,1\n1,0\n1,1\n"
    assert "Added 1 trial " in add("log.csv", grown).stdout
    assert "the same sheet" in add("log (1).csv", grown + "2,0\n").stderr
    assert "trials remove" in add("log.csv", "day,success\n1,0\n").stderr
    lab.mlflow.set_registered_model_alias("made-arm", "champion", 2)
    assert "Nothing was added" in add("log.csv", grown).stdout
    assert add("log.csv", grown + "2,1\n").status == 2
    assert "Added 4 trials" in add("other.csv", grown).stdout
    assert lab.totals() == {OLD: (3, 4), NEW: (3, 4)}

    sheet = "task,success,takeover,note\nPour,1,1,\npour,1,0,\npour,0,,\n"
    assert "A takeover counts as a failure, which changed 1." in add("b.csv", sheet).stdout
    assert "Added 1 trial " in add("b.csv", sheet[:-1] + "slipped\nPOUR,1,,\nAverage,1\n").stdout
    (total,) = lab.call("trials", "list", NEW, "--json").json["totals"]
    assert [(t, r["successes"], r["episodes"]) for t, r in total["tasks"].items()] == [
        ("Pour", 2, 4)
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("task,success\ncafé,1\ncafé,0\ncafé,1", "utf-8"),
        (
            "sep=;\r\nTrials of May\r\n;\r\nTask;Success (0/1)\r\ncafé;1,0\r\ncafé;0\r\ncafé;1\r\n",
            "cp1252",
        ),
        (
            "Trial\tOutcome\tTask\n1\tYes\tcafé\n\n2\tfail\t café\n3\tTRUE\tcafé\nTotal\t2\t\n",
            "utf-16",
        ),
        ('"task","successes","episodes","success"\r"café","2.0","3","67%"\r', "utf-8-sig"),
    ],
)
def test_a_file_reads_as_spreadsheets_save_it(tmp_path, text, encoding):
    (file := tmp_path / "trials.csv").write_bytes(text.encode(encoding))
    _, tasks, successes, episodes, *_ = zip(*read_trial_table(file), strict=True)
    assert ({*tasks}, sum(successes), sum(episodes)) == ({"café"}, 2, 3)


@pytest.mark.parametrize(
    "text",
    [
        "success,episodes\n1,1\n0,2\n",
        "successes;episodes\n1;1.000\n",
        "day,success\n1,\n",
        "trial,success\n1,1\n2,0\n,1\n",
        "a,b\n1,2",
    ],
)
def test_an_unclear_file_is_refused(tmp_path, text):
    (file := tmp_path / "trials.csv").write_text(text)
    with pytest.raises(InputError, match="Nothing was added"):
        read_trial_table(file)


def test_each_test_on_further_trials_is_stricter_and_asking_again_is_free(lab):
    lab.add(OLD, 4, 10), lab.add(NEW, 9, 10)
    first, again = lab.promote(), lab.promote()
    exact = stats.fisher_exact([[9, 1], [4, 6]], alternative="greater").pvalue  # 0.029
    assert not first["promoted"] and first["trial_test"]["p_value"] == pytest.approx(exact)
    assert (first["decided"], again["decided"]) == (True, False)
    assert again["trial_test"] == first["trial_test"]

    lab.add(OLD, 0, 1)
    second = lab.promote()["trial_test"]
    assert second["looks"] == 2 and 0.05 / 6 < second["p_value"] < 0.05 / 2
    assert champion(lab, "made-arm") == OLD
    lab.add(OLD, 3, 10), lab.add(NEW, 9, 10)
    assert "18 of 20 real trials" in lab.promote()["reason"] and champion(lab, "made-arm") == NEW


def test_trials_are_compared_within_tasks(lab):
    lab.add(OLD, 10, 10, "--task=easy"), lab.add(OLD, 20, 100, "--task=hard")
    lab.add(NEW, 0, 1)
    assert "no real trials of the same task" in lab.call("promote", NEW).stderr
    lab.add(NEW, 90, 100, "--task=easy"), lab.add(NEW, 1, 10, "--task=hard")
    assert "no gain" in lab.promote()["reason"]  # although 83% of all succeed, against 27%
    (pair,) = lab.call("compare", OLD, NEW, "--json").json["trials"]["pairs"]
    assert (pair["first"], pair["difference"]) == (OLD, pytest.approx(0.1))

    lab.add(NEW, 190, 190, "--task=hard")
    lab.add(OLD, 20, 20, "--task=pour"), lab.add(NEW, 10, 20, "--task=pour")
    assert "significantly worse on pour (0.50 against 1.00)" in lab.promote()["reason"]
    assert lab.promote("--waive-task", "pour")["promoted"]


def test_a_blind_test_decides_before_other_trials(lab):
    record(lab, NEW, [True] * 7, against=OLD), record(lab, OLD, [False] * 7, against=NEW)
    assert "Cannot tell yet" in lab.promote()["reason"]
    record(lab, NEW, [True], against=OLD), record(lab, OLD, [False], against=NEW)
    lab.add(OLD, 50, 50), lab.add(NEW, 30, 50)
    decision = lab.call("promote", NEW, "--json").json
    assert decision["promoted"] and decision["trial_test"]["method"] == "blind A/B"
    assert "blind A/B" in lab.call("compare", OLD, NEW).stdout


def test_with_an_env_trials_decide_only_when_asked(lab):
    simulated = publish(lab, "arm", always("lucky"), LOTTERY)
    asked = "promote", simulated, "--score", "trials", "--json"
    assert "no real trials of the same task" in lab.call(*asked).stderr
    lab.add(OLD, 2, 20), lab.add(simulated, 18, 20)
    assert "fresh episodes" in lab.call("promote", simulated, "--episodes", 8).stdout
    assert lab.call(*asked).json["promoted"]


def test_the_ab_test_keeps_its_error_rate_when_looked_at_after_each_trial():
    generator = np.random.default_rng(0)

    def trials(rates, count):
        arms = generator.integers(2, size=count)
        return list(map(Outcome, arms, generator.random(count) < np.array(rates)[arms]))

    equal = [trials([0.6, 0.6], 300) for _ in range(400)]
    results = list(map(ab_test, equal))
    wrong = [result.verdict in ("first", "second") for result in results]
    assert 0 < np.mean(wrong) <= 0.05
    # A verdict stays once it is given, so the last look has seen every earlier one's.
    for outcomes in (equal[wrong.index(True)], equal[wrong.index(False)]):
        looks = [ab_test(outcomes[:count]).verdict in ("first", "second") for count in range(301)]
        assert looks == sorted(looks)
    assert np.mean([ab_test(trials([0.5, 0.9], 100)).verdict == "second" for _ in range(50)]) > 0.8
    assert ab_test(trials([0.95, 0.95], 300)).verdict == "equivalent"


def test_fishers_test_over_tasks_is_exact():
    # In each task, one of the 6 ways to place two successes among four trials is as extreme.
    assert fisher_p_value([(2, 2, 0, 2), (2, 2, 0, 2)]) == pytest.approx(1 / 36)
