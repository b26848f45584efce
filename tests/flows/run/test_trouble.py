"""Each kind of trouble gives one clear message, and keeps the work that was finished."""

import math
import os
import resource
import shutil
import socket
import subprocess

import pytest
from projects import DEMOFLOW, Outcome, call, computed, digests, finish, stage
from troubles import (
    FINDS_THE_ENV,
    TROUBLED,
    call_off,
    ended_afterwards,
    order,
    stalled_worker,
    victims,
)

EXPERT_ALONE = TROUBLED.partition("[students.bc]")[0] + "[evaluation]\nepisodes = 1\n"


def the_error(outcome, status=1):
    assert outcome.status == status and "Traceback" not in outcome.stderr, outcome.stderr
    (error,) = [line for line in outcome.stderr.splitlines() if line.startswith("Error: ")]
    assert outcome.stderr.endswith(error + "\n")
    return error


def test_a_file_that_does_not_fit_fails_its_stage_alone(warm):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, 2**22))

    wide = ("--set", "students.bc.hidden=[1100,1100]", "--set", "students.bc.updates=1")
    outcome = finish(warm.start("run", "tiny.toml", "--json", *wide, preexec_fn=small_disk))
    assert the_error(outcome).startswith("Error: bc: The disk is full")
    assert "Trying again" not in outcome.stderr
    kept = {key: digest for key, digest in digests(warm.first).items() if "bc" not in key[0]}
    assert digests(outcome.json) == kept and computed(outcome.json) == set()
    assert "RUNNING" not in {run.info.status for run in warm.runs()}


def test_a_workspace_that_cannot_be_written_is_named(project):
    (project.folder / "file").touch()
    outcome = project.call("run", "tiny.toml", "--workspace", "file/workspace")
    assert f"Cannot write to the workspace {project.folder}/file/workspace" in the_error(outcome)


def test_a_read_only_workspace_is_named_and_can_still_be_planned(warm):
    def without_privilege():  # root writes anywhere, but not in a namespace where it is nobody
        if os.geteuid() == 0:
            import ctypes

            if ctypes.CDLL(None).unshare(0x10000000):  # CLONE_NEWUSER
                os._exit(77)

    warm.workspace.chmod(0o555)
    try:
        outcome = finish(warm.start("run", "tiny.toml", preexec_fn=without_privilege))
        if outcome.status == 77:
            pytest.skip("root can write to any folder, and cannot give that up here")
        assert the_error(outcome).endswith(f"workspace {warm.workspace}: Permission denied.")
        assert computed(warm.call("plan", "tiny.toml", "--json").json) == set()
    finally:
        warm.workspace.chmod(0o755)


def test_a_diverged_student_is_not_retried_or_registered(warm):
    versions = warm.versions()
    outcome = warm.call("run", "tiny.toml", "--json", "--set", "students.bc.lr=1e30")
    assert the_error(outcome).startswith("Error: bc: Training diverged")
    assert outcome.stderr.count("bc: started") == 1 and warm.versions() == versions
    assert [score["policy"] for score in outcome.json["scores"]] == ["random", "expert", "dt"]
    failed = sorted(run.info.run_name for run in warm.runs("status = 'FAILED'"))
    assert failed == ["bc (seed 0; lr=1e30)", "tiny (seed 0; bc.lr=1e30)"]


def test_a_prefect_server_that_is_down_or_refuses_is_named(project):
    from prefect.settings import temporary_settings

    with socket.socket() as deaf, project.entered():
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/api"
        with temporary_settings({"api.url": url}):
            assert f"server at {url} cannot be reached" in the_error(call("run", "tiny.toml"))
        with temporary_settings({"api.auth_string": "demoflow:wrong"}):
            assert "Set PREFECT_API_AUTH_STRING" in the_error(call("run", "tiny.toml"))


def test_a_server_that_a_profile_names_is_used_and_said(project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/api"
        profiles = f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{url}"\n'
        env = {"PREFECT_HOME": str(project.write("home/profiles.toml", profiles).parent)}
        outcome = finish(project.start("run", "tiny.toml", own_server=True, env=env))
    assert f"Using Prefect's server at {url}, as Prefect's own settings say." in outcome.stderr
    assert "`prefect config unset PREFECT_API_URL`" in the_error(outcome)


def test_json_has_null_for_what_is_not_a_number(capsys):
    from demoflow.flows.cli.arguments import print_json

    print_json({"interval": (-math.inf, math.inf), "scores": [{"std": math.nan, "mean": 1e200}]})
    wanted = '{"interval": [null, null], "scores": [{"std": null, "mean": 1e+200}]}\n'
    assert capsys.readouterr().out == wanted


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [200, 2200, 4000])
def test_a_disk_that_fills_gets_one_message(project, kilobytes):
    """Before the databases are made, as the flow begins, and among its stages."""
    small = f'mount -t tmpfs -o size={kilobytes}k none .demoflow && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", small, "-"]
    if not shutil.which("unshare") or subprocess.call([*private, "true"], cwd=project.folder):
        pytest.skip("a small file system cannot be mounted here")
    command = [*private, DEMOFLOW, "run", "tiny.toml"]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=300)
    assert "The disk is full" in the_error(Outcome(done.returncode, done.stdout, done.stderr))
    assert "Prefect" not in done.stderr and len(done.stderr.splitlines()) < 25


@pytest.mark.slow
def test_a_prefect_server_that_dies_in_a_stage_loses_no_work(project):
    from demoflow.artifacts.store.workspace import Workspace
    from demoflow.flows.servers.prefect_server import TemporaryServer

    project.write("tiny.toml", EXPERT_ALONE)
    order(project, "stall")
    server = TemporaryServer(Workspace(project.folder / "elsewhere"))
    api = {"PREFECT_API_URL": server.url, "PREFECT_API_AUTH_STRING": server.auth}
    with ended_afterwards(server.process):
        server.wait()
        impatient = {"PREFECT_CLIENT_MAX_RETRIES": "0"}
        command = project.start("run", "tiny.toml", env=FINDS_THE_ENV | api | impatient)
        stalled_worker(project, command)
    with ended_afterwards(command):
        call_off(project)
        assert "stopped working" in the_error(finish(command))
    assert computed(project.run()) == set()


def test_a_worker_that_dies_is_replaced_and_its_stage_resumes(project, finished):
    project.write("tiny.toml", EXPERT_ALONE)
    order(project, "death", once=True)
    outcome = project.call("run", "tiny.toml", "--json", "--set", "checkpoint_seconds=0")
    assert outcome.status == 0 and "ended with SIGKILL" in outcome.stderr
    expert = stage(outcome.json, "expert")
    assert expert["digest"] == stage(finished.first, "expert")["digest"]
    assert expert["metrics"]["resumed_from"] > 0
    assert {run.info.status for run in project.runs()} == {"FINISHED"}


def test_a_bug_is_not_tried_again(project):
    project.write("tiny.toml", EXPERT_ALONE)
    order(project, "bug", after=1)
    outcome = project.call("run", "tiny.toml")
    assert outcome.status == 1 and "Traceback" not in outcome.stderr
    assert "the pole fell off" in outcome.stderr.partition("Error: expert: ")[2]
    assert len(victims(project)) == 2  # the expert, and the random policy's evaluation
