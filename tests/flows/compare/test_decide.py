"""One sweep, and what `compare`, `report` and MLflow make of it."""

import base64
import io
import json
import shutil
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from browsing import chromium
from PIL import Image
from projects import TINY, call, score, stage
from registered import made_up, small_dt
from scipy import stats

from demoflow.artifacts.store.results import read_results, save_latest, save_seed
from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.version_tags import tags_of
from demoflow.flows.compare.ranking import compare
from demoflow.flows.plan.grid import load_variants, stage_labels

NAME = "<img src=x onerror=alert(1)> {{7*7}} $a_$ [b]é"
RATES = ["1e-3", "1e30", "3e-2"]  # the second diverges


@pytest.fixture(scope="module")
def swept(new_project, finished):
    project = new_project().copy_from(finished)
    project.write("tiny.toml", f"name = {json.dumps(NAME)}\n{TINY}[promotion]\n")
    grid = f"students.bc.lr={','.join(RATES)}"
    options = ["--seeds", "0,1", "--json"]
    project.outcome = project.call("sweep", "tiny.toml", "--grid", grid, *options)
    project.by_rate = dict(zip(RATES, project.outcome.json["runs"], strict=True))
    return project


def means(run, policy):
    return [s["mean_return"] for s in run["scores"] if s["policy"] == policy]


def rows(comparison):
    return {entry["name"]: entry for group in comparison["groups"] for entry in group["entries"]}


# sweep


def test_shared_stages_run_once_and_a_failed_branch_loses_nothing_else(swept):
    runs = swept.by_rate
    assert [run["overrides"] for run in runs.values()] == [[f"students.bc.lr={r}"] for r in RATES]
    computed = Counter(s["name"] for run in runs.values() for s in run["stages"] if not s["cached"])
    # Seed 0 of the first variant was in the cache.
    assert [computed[name] for name in ("expert", "demos", "dt", "bc")] == [1, 1, 1, 3]

    assert swept.outcome.status == 1 and "Traceback" not in swept.outcome.stderr
    assert "bc (students.bc.lr=1e30, seed 1): Training diverged" in swept.outcome.stderr
    assert [len(means(run, "bc")) for run in runs.values()] == [2, 0, 2]
    assert len(means(runs["1e30"], "dt")) == 2
    status = [swept.mlflow.get_run(run["mlflow_run_id"]).info.status for run in runs.values()]
    assert status == ["FINISHED", "FAILED", "FINISHED"]
    assert not any(model.aliases for model in swept.mlflow.search_registered_models())


def test_a_stage_is_named_by_the_choices_that_reach_it(project):
    grid = ["students.bc.hidden=[8, 8],[4]", "demos.steps=50,60", "students.dt.target_return=1,2"]
    variants = load_variants(project.folder / "tiny.toml", grid)
    assert len(variants) == 8 and variants[0].graph.experiment.students["bc"].hidden == (8, 8)
    labels = stage_labels(variants)[0]
    assert (labels["expert"], labels["dt"]) == ("", "demos.steps=50")
    assert labels["evaluate:bc"] == "students.bc.hidden=[8, 8], demos.steps=50"
    assert labels["evaluate:dt"] == "demos.steps=50, students.dt.target_return=1"


@pytest.mark.parametrize(
    ("jobs", "threads", "cores", "fitting"),
    [(8, 1, 4, 4), (8, 3, 8, 2), (2, 1, 8, 2), (2, 4, 2, 1)],
)
def test_jobs_do_not_overfill_the_cores(finished, jobs, threads, cores, fitting):
    from demoflow.flows.run.execution import Execution
    from demoflow.flows.run.sweep_flow import jobs_that_fit

    variants = load_variants(finished.folder / "tiny.toml", [f"students.bc.threads={threads}"])
    assert jobs_that_fit(jobs, [Execution(variants[0].graph)], cores) == fitting


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["demos.steps"], "--grid takes KEY=A,B"),
        (["demos.steps=1,,2"], "--grid takes KEY=A,B"),
        (["students.bc.hidden=[8,[4]"], "--grid takes KEY=A,B"),
        (["demos.stepz=1,2"], "Did you mean 'steps'?"),
        (["students.dt.heads=2,3"], "With students.dt.heads=3: "),
        (["expert.algo=ppo", "env.id=CartPole-v1,CartPol"], "unknown env 'CartPol'"),
        (["students.bc.lr=1e-3,0.001"], "are the same settings"),
        (["demos.steps=1", "demos.steps=2"], "given twice"),
        (["seeds=0,1"], "Use --seeds"),
        ([f"demos.{key}={','.join(map(str, range(1, 41)))}" for key in ("steps", "seed")], "1,600"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_runs(tmp_path, grid, message):
    (tmp_path / "tiny.toml").write_text(TINY)
    options = [word for axis in grid for word in ("--grid", axis)]
    outcome = call("sweep", tmp_path / "tiny.toml", *options, "--workspace", tmp_path / "w")
    assert (outcome.status, outcome.stdout) == (2, "") and message in outcome.stderr
    assert not (tmp_path / "w").exists()


# MLflow's compare page


def test_students_runs_and_logged_models_share_their_names(swept):
    run, client = swept.by_rate["3e-2"], swept.mlflow
    metrics = {"mean_return", "interval_low", "train_seconds", "updates", "final_held_out_loss"}
    params = {"algo", "lr", "seed", "env.id", "demos.steps", "expert.algo"}
    for name in ("bc", "dt"):
        trained = stage(run, name, seed=1)
        data = client.get_run(trained["mlflow_run_id"]).data
        version = client.get_model_version(*trained["model_uri"].split("/")[1:])
        model = client.get_logged_model(tags_of(version)["model_id"])
        logged = {metric.key: metric.value for metric in model.metrics}
        assert metrics <= logged.keys() and logged.items() <= data.metrics.items()
        assert params <= model.params.keys() and model.params == data.params
        assert logged["mean_return"] == means(run, name)[1]
        for metric in metrics:
            assert len(client.get_metric_history(trained["mlflow_run_id"], metric)) == 1


# compare


def test_an_experiment_is_compared_over_its_seeds(swept):
    comparison = swept.call("compare", NAME, "--json").json
    assert comparison == swept.outcome.json["comparison"]
    assert comparison == swept.call("compare", "tiny.toml", "--json").json
    found, run = rows(comparison), swept.by_rate["3e-2"]
    students = ["bc (students.bc.lr=1e-3)", "bc (students.bc.lr=3e-2)", "dt"]
    assert {name: entry["seeds"] for name, entry in found.items()} == {
        "random": 1,
        **dict.fromkeys(["expert", *students], 2),
    }
    entry, values = found["expert"], means(run, "expert")
    assert entry["mean_return"] == np.mean(values) and entry["over"] == "seeds"
    assert entry["interval"] == pytest.approx(
        list(stats.ttest_1samp(values, 0).confidence_interval())
    )
    (group,) = comparison["groups"]
    assert len(group["pairs"]) == 6 and group["pair_confidence"] == 1 - 0.05 / 6

    printed = swept.call("compare", f"{NAME}/bc").stdout
    assert "cannot tell" in printed and students[1] in printed and "expert" not in printed


def test_models_are_compared_on_their_stored_episodes(swept):
    first, second = (score(swept.by_rate["3e-2"], name) for name in ("expert", "bc"))
    comparison = swept.call("compare", first["model_uri"], second["model_uri"], "--json").json
    (pair,) = comparison["groups"][0]["pairs"]
    if pair["first"] != first["model_uri"]:
        first, second = second, first
    wanted = stats.ttest_rel(first["returns"], second["returns"]).confidence_interval()
    assert pair["interval"] == pytest.approx(list(wanted))
    assert rows(comparison)[first["model_uri"]]["over"] == "episodes"


def test_seeds_add_up_and_protocols_are_never_ranked_together(new_project, swept):
    project = new_project().copy_from(swept)
    for seed in (1, 0):
        project.run("--seeds", seed, "--set", "name=later", "--set", "students.dt=null")
    assert rows(project.call("compare", "later", "--json").json)["bc"]["seeds"] == 2

    project.run("--set", "name=short", "--set", "evaluation.episodes=3")
    subjects = ("later/bc", "short/bc", "models:/short-dt/1")
    comparison = project.call("compare", *subjects, "--json").json
    assert comparison["differences"] == ["evaluation.episodes"]
    assert [len(group["pairs"]) for group in comparison["groups"]] == [0, 1]
    assert "Not ranked across these tables" in project.call("compare", *subjects).stdout


@pytest.mark.parametrize(
    ("subject", "message"),
    [
        ("tony", "Did you mean 'tiny'?"),
        ("tiny/bd", "Did you mean 'bc'?"),
        ("../tiny", "No experiment '..'"),
        ("models:/tiny-bc/7", "no such version"),
    ],
)
def test_compare_refuses(finished, subject, message):
    outcome = finished.call("compare", subject)
    assert (outcome.status, outcome.stdout) == (2, "") and message in outcome.stderr


def test_a_clear_gap_gets_a_verdict_and_equals_rarely_do():
    normal = np.random.default_rng(0).normal

    def entry(name, mean):
        return made_up(name, normal(mean, 5, (4, 1)) + normal(0, 5, (4, 10)))

    (group,) = compare([entry("low", 50), entry("high", 150)])["groups"]
    (pair,) = group["pairs"]
    assert (pair["first"], pair["verdict"], pair["probability_of_improvement"]) == (
        "high",
        "better",
        1,
    )
    assert group["entries"][0]["normalized_score"] == group["entries"][0]["mean_return"] / 200

    # The best of eight equals is well ahead of the worst, by chance alone.
    tables = (compare([entry(str(i), 100) for i in range(8)])["groups"][0] for _ in range(200))
    assert np.mean([any(p["verdict"] == "better" for p in t["pairs"]) for t in tables]) <= 0.05


def test_compare_reads_no_stage_and_no_database(finished, tmp_path):
    """Which is why it stays quick however much the workspace holds."""
    shutil.copytree(finished.workspace / "results", tmp_path / "results")
    printed = call("compare", "tiny", "--workspace", tmp_path).stdout
    at_home = finished.call("compare", "tiny").stdout.replace(
        " tiny.toml", f" {finished.folder}/tiny.toml"
    )
    assert printed.replace(f" --workspace {tmp_path}", "") == at_home and "one model" in printed

    (record,) = tmp_path.glob("results/*/*/0.json")
    record.write_text(record.read_text().replace('"episodes": 4', '"episodes": 5'))
    outcome = call("compare", "tiny", "--workspace", tmp_path)
    assert outcome.status == 1 and "Running 'tiny' again puts it back" in outcome.stderr


def test_a_failed_seed_is_named(finished, tmp_path):
    (variant,) = read_results(Workspace(finished.workspace), "tiny")
    (record,) = variant.pop("seeds")
    scores = [s for s in record["scores"] if s["policy"] != "bc"]
    home = Workspace(tmp_path)
    save_seed(home, "tiny", variant["id"], record)
    save_seed(home, "tiny", variant["id"], record | {"seed": 7, "scores": scores, "failed": ["bc"]})
    save_latest(home, "tiny", [variant])
    printed = call("compare", "tiny", "--workspace", tmp_path).stdout
    assert "bc leaves out the seeds that failed: 7." in printed and "dt leaves" not in printed


# report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.pictures = [], "", {}
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            kind, _, data = dict(attributes)["src"].partition(";base64,")
            assert kind.startswith("data:image/")
            self.pictures[dict(attributes)["alt"]] = base64.b64decode(data)

    def handle_data(self, data):
        self.text += data

    def picture(self, *words):
        (found,) = (data for alt, data in self.pictures.items() if all(w in alt for w in words))
        return found


def test_the_report_is_one_page_with_everything_and_is_logged(swept):
    result = swept.call("report", "tiny.toml", "--episodes", 2, "--json").json
    assert Path(result["path"]).parent == swept.folder
    page = Page(result["path"])
    assert NAME in page.text and not {"script", "link", "a", "iframe"} & {*page.tags}
    assert "Failed: bc (students.bc.lr=1e30), seed 0." in page.text
    run = swept.by_rate["3e-2"]
    assert stage(run, "demos", 1)["digest"][:8] in page.text
    assert stage(run, "bc", 1)["model_uri"] in page.text

    legend = ElementTree.fromstring(page.picture("bc: held-out loss")).itertext()
    assert {"students.bc.lr=1e-3", "students.bc.lr=3e-2"} <= {*legend}
    episodes = sum(stage(run, "demos", seed)["metrics"]["episodes"] for seed in (0, 1))
    assert page.picture(f"demos: {episodes} episodes of 2 seeds")
    assert b"return achieved" in page.picture("dt, seed", "2 episodes for each target")

    assert b"demonstrated" in page.picture("dt, seed", "the same action in", "held-out steps")

    best = max((s for s in run["scores"] if s["policy"] == "dt"), key=lambda s: s["mean_return"])
    for words, pick in (("best episode", max), ("worst episode", min)):
        steps = int(pick(best["returns"]))  # CartPole pays 1 a step
        film = Image.open(io.BytesIO(page.picture("dt, seed", words, f"in {steps} steps")))
        assert film.n_frames > 3

    artifacts = swept.mlflow.get_run(result["mlflow_run_id"]).info.artifact_uri
    logged = Path(artifacts.removeprefix("file://")) / "report.html"
    assert logged.read_bytes() == Path(result["path"]).read_bytes()


def test_on_a_phone_the_report_hides_nothing_and_its_plot_is_drawn_to_fit(swept, tmp_path):
    path = tmp_path / "page.html"
    assert swept.call("report", "tiny.toml", "--episodes", 0, "--output", path).status == 0
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.set_content(path.read_text("utf-8"))
        beyond = "cells => cells.filter(cell => cell.getBoundingClientRect().right > 390).length"
        assert page.locator("td:visible, img, p, pre").evaluate_all(beyond) == 0
        assert page.locator("figure.wide img").first.evaluate("i => i.width / i.naturalWidth") > 0.9


def test_a_report_says_what_is_gone(warm):
    shutil.rmtree(warm.workspace / "stages" / "student")
    for name in ("mlflow.db", "mlflow.backup"):
        warm.workspace.joinpath(name).unlink(missing_ok=True)
    outcome = warm.call("report", "tiny", "--output", "new/page.html", "--episodes", 0)
    assert outcome.status == 0 and "not logged to MLflow" in outcome.stderr
    assert "The files of bc, seed 0 are gone" in Page(warm.folder / "new/page.html").text


def test_predictions_follow_the_demonstrated_episode_not_the_policys_own():
    from gymnasium.spaces import Box

    from demoflow.flows.report.held_out import replay
    from demoflow.rl_core.base.episode import Episode

    generator = np.random.default_rng(0)
    observations, actions = (generator.uniform(-1, 1, (n, 2)).astype("f") for n in (7, 6))
    policy, rewards = small_dt(Box(-1, 1, (2,)), Box(-1, 1, (2,))), np.arange(6.0)
    demonstrated, predicted = replay(policy, Episode(observations, actions, rewards))
    wanted = [policy.act_after(observations[: t + 1], actions[:t], rewards[:t]) for t in range(6)]
    assert (demonstrated == actions).all()
    assert predicted == pytest.approx(np.concatenate(wanted), abs=1e-5)


def test_names_in_charts_stay_text():
    from demoflow.flows.report.charts import curves

    names = ["_hidden", "$\\oops{$", "</text><script>", "日本語"]
    uri = curves({name: [[(0, 0), (1, 1)]] for name in names}, "x", "y")
    assert {*names} <= {*ElementTree.fromstring(base64.b64decode(uri.split(",")[1])).itertext()}


def test_long_episodes_are_thinned_and_an_env_that_cannot_draw_gives_its_rewards():
    import probe_envs  # noqa: F401

    from demoflow.rl_core.base.policy import RandomPolicy
    from demoflow.rl_core.envs.config import EnvConfig
    from demoflow.rl_core.envs.pool import EnvPool
    from demoflow.rl_core.rollout.filming import MAX_FRAMES, film

    def shoot(env):
        with EnvPool(env) as pool:
            return film(env, RandomPolicy(pool.observation_space, pool.action_space), 1)

    blind = shoot(EnvConfig(id="Counter-v0"))
    assert (blind.rewards, blind.frames) == ([1, 2, 3, 4, 5], []) and "render_mode" in blind.problem
    long = shoot(EnvConfig(id="MountainCar-v0", max_episode_steps=MAX_FRAMES + 10))
    assert (long.stride, len(long.frames)) == (2, MAX_FRAMES // 2 + 6)  # with the last step
