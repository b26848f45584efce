"""Experiments whose demos or expert come by URL, or in an archive."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from foreign_files import diffusion_policy, imitation
from projects import computed, finish, score, stage
from remote_servers import Web, serving

from demoflow.flows import run_experiment

pytest.importorskip("aiohttp")

CARTPOLE = '[env]\nid = "CartPole-v1"\nmax_episode_steps = 30\n[evaluation]\nepisodes = 4\n'
STUDENT = "[students.bc]\nupdates = 2\nhidden = [8]\nvalidation.episodes = 1\n"


@pytest.fixture
def web(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    with serving(Web) as server:
        for name, value in (("a.npz", 0.0), ("b.npz", 0.1)):
            file = imitation(tmp_path / name, obs=np.full((7, 4), value))
            server.objects[name] = file.read_bytes()
        yield server


def signed(web, name, number):
    """Each secret starts with `hunter`."""
    host = web.url.replace("://", f"://hunter:hunter{number}@")
    return f"{host}/{name}?X-Amz-Credential=hunter&X-Amz-Signature=hunter{number}"


def assert_no_secret(project, outcomes):
    assert not any("hunter" in outcome.stdout + outcome.stderr for outcome in outcomes)
    for path in Path(project.workspace).rglob("*"):
        assert "hunter" not in str(path), path
        assert not (path.is_file() and b"hunter" in path.read_bytes()), path


def test_a_signed_url_runs_by_its_content_and_leaves_no_secret(project, web):
    """With the workspace's own Prefect server, whose database is searched too."""

    def run(*options):
        command = project.start("run", "tiny.toml", "--json", *options, own_server=True)
        outcomes.append(finish(command))
        return outcomes[-1]

    outcomes = []
    project.write("tiny.toml", f'[demos]\nsource = "{signed(web, "a.npz", 0)}"\n')
    first = run("--set", f"demos.source={signed(web, 'a.npz', 1)}").json
    assert stage(first, "demos")["metrics"]["steps"] == 5
    again = run("--set", f"demos.source={signed(web, 'a.npz', 2)}").json
    assert (computed(again), again["mlflow_run_id"]) == (set(), first["mlflow_run_id"])

    web.objects["a.npz"] = web.objects["b.npz"]
    outcomes.append(project.call("plan", "tiny.toml"))
    assert "a.npz changed" in outcomes[-1].stdout
    assert stage(run().json, "demos")["digest"] != stage(first, "demos")["digest"]

    url = signed(web, "a.npz", 3)
    for wrong in (url, f"seeds={url}", f"demos.source={url}#path=x", f"demos.options={url}"):
        outcomes.append(project.call("run", "tiny.toml", "--set", wrong))
    outcomes.append(project.call("run", "tiny.toml", url))
    project.write("tiny.toml", f"[demos]\nsource = {url}\n")
    outcomes.append(project.call("run", "tiny.toml"))
    assert [outcome.status for outcome in outcomes[-6:]] == [2] * 6
    assert list(project.workspace.rglob("prefect.db"))
    assert_no_secret(project, outcomes)


def test_a_sweep_and_a_study_ask_for_each_url_once_and_show_no_secret(project, web):
    project.write("tiny.toml", f'{CARTPOLE}{STUDENT}[demos]\nsource = "{signed(web, "a.npz", 0)}"')
    web.tags, size = False, len(web.objects["a.npz"])  # so that each asking is a download
    choices = f"demos.source={signed(web, 'a.npz', 1)},{signed(web, 'b.npz', 2)}"
    sweep = project.call("sweep", "tiny.toml", "--grid", choices, "--json")
    assert len({stage(run, "demos")["digest"] for run in sweep.json["runs"]}) == 2
    asked, web.sent = web.sent["a.npz"], {}
    assert asked <= 3 * size  # its size is asked for by GET, before and after
    report = project.call("report", "tiny", "--episodes", 0)
    assert report.status == 0, report.stderr
    assert not any(b"hunter" in file.read_bytes() for file in project.folder.glob("*.html"))
    outcomes = [sweep, report, project.call("compare", "tiny")]
    if pytest.importorskip("optuna"):
        study = "--param", "students.bc.lr=1e-3,1e-4", "--trials", 2
        source = "--set", f"demos.source={signed(web, 'a.npz', 3)}"
        outcomes.append(project.call("tune", "tiny.toml", *study, *source))
        assert (outcomes[-1].status, web.sent["a.npz"]) == (0, asked)
    assert_no_secret(project, outcomes)


def test_each_call_from_python_sees_the_object_as_it_is(project, web):
    with project.entered():
        first = run_experiment({"demos": {"source": f"{web.url}/a.npz"}})
        web.objects["a.npz"] = web.objects["b.npz"]
        second = run_experiment({"demos": {"source": f"{web.url}/a.npz"}})
    assert stage(first, "demos")["digest"] != stage(second, "demos")["digest"]


def test_an_archive_gives_the_demos_that_its_folder_does(project):
    diffusion_policy(project.folder / "pusht" / "x.zarr", [4] * 5)
    for kind in ("zip", "gztar"):
        shutil.make_archive(project.folder / "pusht", kind, project.folder, "pusht")
    project.write("tiny.toml", '[demos]\nsource = "pusht/x.zarr"\n')
    digest = stage(project.run(), "demos")["digest"]
    for source in ("pusht.zip", "pusht.zip#path=pusht/x.zarr", "pusht.tar.gz"):
        assert stage(project.run("--set", f"demos.source={source}"), "demos")["digest"] == digest


def test_an_archived_policy_is_an_expert_by_url(project, finished, web, tmp_path):
    policy = Path(stage(finished.first, "expert")["path"])
    archive = shutil.make_archive(tmp_path / "teacher", "zip", policy.parent, policy.name)
    web.objects["teacher.zip"] = Path(archive).read_bytes()
    expert = f'[expert]\nsource = "{signed(web, "teacher.zip", 0)}"\n[demos]\nsteps = 10\n'
    project.write("tiny.toml", CARTPOLE + expert)
    outcome = project.call("run", "tiny.toml", "--json")
    expected = score(finished.first, "expert")["returns"]
    assert score(outcome.json, "expert")["returns"] == expected
    assert computed(project.run("--set", f"expert.source={archive}#path=policy")) == set()
    assert_no_secret(project, [outcome])
