"""`demoflow gc` frees what nothing needs, and only that."""

import io
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from projects import computed, finish, stage
from remote_servers import Web, serving
from troubles import FINDS_THE_ENV, TROUBLED, call_off, ended_afterwards, order, stalled_worker
from videos import video_set

from demoflow.artifacts.garbage import free, survey
from demoflow.artifacts.store.outputs import Slot
from demoflow.artifacts.store.pins import pinning
from demoflow.artifacts.store.workspace import Workspace
from demoflow.flows.plan.forecast import remember
from demoflow.flows.plan.graph import load_graph

CHANGE = ("--set", "demos.steps=100")
OUTDATED = {"demos", "bc", "dt", "evaluate:bc", "evaluate:dt"}


@pytest.fixture(scope="module")
def changed(new_project, finished):
    project = new_project().copy_from(finished)
    project.second = project.run(*CHANGE)
    assert computed(project.second) == OUTDATED
    return project


@pytest.fixture
def littered(new_project, changed):
    return new_project().copy_from(changed)


def gone(project):
    """The first run's stages whose outputs are no longer there."""
    folders = {s["name"]: Path(s["path"]).parts[-3:-1] for s in project.first["stages"]}
    return {
        n
        for n, parts in folders.items()
        if not project.workspace.joinpath("stages", *parts).exists()
    }


@pytest.mark.parametrize(
    ("options", "answer", "freed"),
    [
        (["--dry-run", "--yes"], "y\n", False),
        ([], "", False),
        ([], "n\n", False),
        ([], "Y\n", True),
    ],
)
def test_it_asks_first(littered, monkeypatch, options, answer, freed):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    outcome = littered.call("gc", *options)
    assert outcome.status == 0 and "MLflow's database" in outcome.stdout
    assert ("in 6 folders? [y/N]" in outcome.stderr) == (not options)
    assert gone(littered) == (OUTDATED if freed else set())


def test_the_latest_run_stays_cached_and_older_models_still_load(littered):
    reports = sorted(littered.workspace.glob("reports/*"), key=lambda path: path.stat().st_mtime)
    assert littered.call("gc", "--yes", "--json").json["freed_bytes"] > 0
    assert [report.exists() for report in reports] == [False, True]
    assert computed(littered.call("plan", "tiny.toml", "--json", *CHANGE).json) == set()
    assert littered.call("evaluate", "models:/tiny-bc/1", "--episodes", 1).status == 0
    assert "Nothing to free" in littered.call("gc").stdout


def test_an_aliased_model_keeps_what_it_was_made_from(littered):
    littered.mlflow.set_registered_model_alias("tiny-bc", "champion", "1")
    littered.call("gc", "--yes")
    assert gone(littered) == {"dt", "evaluate:dt"}


def test_a_running_command_keeps_its_own_and_checkpoints_go_once_old(littered):
    littered.write("other.toml", "checkpoint_seconds = 0\n" + TROUBLED)
    order(littered, "stall")
    with ended_afterwards(littered.start("run", "other.toml", env=FINDS_THE_ENV)) as command:
        stalled_worker(littered, command)
        (partial,) = littered.workspace.glob("stages/*/*.partial")
        folders = littered.call("gc", "--yes", "--older-than", 0, "--json").json["folders"]
        assert {"path": str(partial), "kept_for": "a running command"}.items() <= next(
            folder for folder in folders if folder["what"] == "checkpoint"
        ).items()
        command.terminate()
        finish(command)
    call_off(littered)

    assert "kept for resuming" in littered.call("gc", "--yes").stdout and partial.exists()
    long_ago = time.time() - 8 * 86_400
    for path in (partial, *partial.iterdir()):
        os.utime(path, (long_ago, long_ago))
    assert "Freed" in littered.call("gc", "--yes").stdout and not partial.exists()


@pytest.mark.parametrize("ended", [False, True])
def test_a_stage_that_a_run_takes_up_after_the_survey_is_kept(littered, ended):
    workspace = Workspace(littered.workspace)
    wanted = Slot(workspace, "demos", Path(stage(littered.first, "demos")["path"]).parent.name)
    unneeded = [item for item in survey(workspace, 7) if not item.kept_for]
    with ExitStack() as run:
        run.enter_context(pinning(workspace))(wanted.key)
        if ended:
            demos = load_graph(littered.folder / "tiny.toml").stages[1]
            remember(workspace, "another", 0, demos, wanted.read())
            run.close()
        stages = [item for item in free(workspace, unneeded, 7) if item.what != "report"]
        assert len(stages) == len(OUTDATED) - 1
    assert gone(littered) == OUTDATED - {"demos"}


def test_a_checkpoint_keeps_the_dataset_that_it_was_training_on(littered):
    only_bc = ("--set", "students.dt=null")
    assert littered.call("run", "tiny.toml", *only_bc, "--set", "students.bc.lr=1e30").status == 1
    littered.run(*only_bc, *CHANGE)
    littered.call("gc", "--yes")
    assert gone(littered) == OUTDATED - {"demos"}
    littered.call("gc", "--yes", "--older-than", 0)
    assert gone(littered) == OUTDATED


def test_a_download_and_its_unpacked_copy_are_kept_only_while_the_latest_run_reads_them(
    littered, changed, monkeypatch
):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run_on(name, result):
        demos = Path(stage(result, "demos")["path"])
        archive = shutil.make_archive(littered.folder / name, "gztar", demos.parent, demos.name)
        web.objects[f"{name}.tar.gz"] = Path(archive).read_bytes()
        littered.write("packed.toml", f'demos.source = "{web.url}/{name}.tar.gz"')
        littered.run(experiment="packed.toml")
        return set(littered.workspace.glob("downloads/*/"))

    with serving(Web) as web:
        earlier = run_on("earlier", littered.first)
        latest = run_on("latest", changed.second) - earlier
    littered.call("gc", "--yes")
    assert len(earlier) == len(latest) == 2
    assert set(littered.workspace.glob("downloads/*/")) == latest


def test_students_share_decoded_frames_which_are_freed_once_nothing_runs(project):
    video_set(project.folder / "robot", size=(240, 320))
    student = "algo = 'bc'\nupdates = 2\nbatch_size = 4\nchannels = [4, 4, 4]\n"
    text = f"[demos]\nsource = 'robot'\n[students.a]\n{student}[students.b]\n{student}lr = 0.01\n"
    project.write("robot.toml", "estimate.enabled = false\n" + text)
    assert computed(project.run(experiment="robot.toml")) >= {"a", "b"}

    def frames(*options):
        folders = project.call("gc", "--json", *options).json["folders"]
        (found,) = (folder for folder in folders if folder["what"] == "frames")
        return found

    assert frames("--dry-run")["bytes"] == pytest.approx(43 * 96 * 128 * 3, rel=0.01)
    with pinning(Workspace(project.workspace)) as pin:
        pin("0" * 32)
        assert frames("--yes")["kept_for"] == "a running command"
    assert frames("--yes")["freed"] and not list(project.workspace.glob("frames/*"))
    assert not computed(project.run(experiment="robot.toml"))
