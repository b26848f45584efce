"""`demoflow up` with its real servers, through their APIs. The tests share one."""

import re
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from projects import TINY, call, computed, digests, finish
from served import FORMS, Up
from troubles import TROUBLED, all_end, call_off, descendants, order, stalled_worker

STAGES = ["expert", "demos", "bc", "evaluate:random", "evaluate:expert", "evaluate:bc"]
EVALUATION = "[evaluation]\nepisodes = 4\n"
EXPERT_ONLY = TROUBLED.replace("troubled_env", "unwatched").partition("[students")[0] + EVALUATION
# A served run lingers for up to 11 s, so that an open page gets its logs. None is open here.
UNWATCHED = "import sys, troubled_env\nsys.modules['__main__'].PAGE_POLL_SECONDS = 0\n"


@pytest.fixture(scope="module")
def shared_up(new_project):
    """Its project has run once before, with no server, and has the result as `first`.

    Its folder's name means something in a URL, and its prefect.db began as a damaged one.
    """
    project = new_project("why? My%20Project")
    project.write(".demoflow/prefect/prefect.db", "SQLite format 3\0")
    project.write("tiny.toml", TINY.partition("[students.dt]")[0] + EVALUATION)
    project.write("unwatched.py", UNWATCHED)
    for name in ("troubled", "nightly"):
        project.write(f"{name}.toml", EXPERT_ONLY)
    outcome = finish(project.start("run", "tiny.toml", "--json", own_server=True))
    assert outcome.status == 0, outcome.stderr
    project.first, project.warned = outcome.json, outcome.stderr
    up = Up(project, "tiny.toml", "troubled.toml", "nightly.toml")
    yield up
    up.close()


@pytest.fixture
def up(shared_up):
    shared_up.start()
    return shared_up


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        yield other_program.getsockname()[1]


def stall_a_run(up, seed):
    """Its id, and its processes, once its expert is halfway through training."""
    servers = set(descendants(up.process))
    order(up.project, "stall")
    run_id = up.submit("troubled", seeds=str(seed))
    worker = stalled_worker(up.project, up.process)
    family = set(descendants(up.process)) - servers
    assert worker in family
    up.until(lambda: up.project.runs("status = 'RUNNING' and tags.`demoflow.kind` = 'expert'"))
    return run_id, family


def test_it_prints_where_both_uis_are(up):
    assert re.fullmatch(
        r"Prefect  http://127\.0\.0\.1:\d+\nMLflow   http://127\.0\.0\.1:\d+\n"
        r"Login    demoflow:[0-9a-f]{32}\n",
        "".join(up.printed),
    )
    assert "Prefect" in up.http.get(up.prefect, follow_redirects=True).text
    assert "<title>MLflow</title>" in up.http.get(up.mlflow).text


def test_both_servers_need_the_login_which_only_the_user_can_read(up):
    for url in (f"{up.prefect}/api/admin/version", f"{up.mlflow}/version"):
        logins = (None, ("demoflow", "wrong"), up.http.auth)
        assert [up.http.get(url, auth=login).status_code for login in logins] == [401, 401, 200]
    password = up.login.partition(":")[2].encode()
    files = (path for path in up.project.workspace.rglob("*") if path.is_file())
    (kept,) = (path for path in files if password in path.read_bytes())
    assert kept.stat().st_mode & 0o777 == 0o600


def test_a_command_that_names_the_servers_finds_the_login(up):
    named = {"PREFECT_API_URL": f"{up.prefect}/api", "MLFLOW_TRACKING_URI": up.mlflow}
    outcome = finish(up.project.start("run", "tiny.toml", "--json", own_server=True, env=named))
    assert outcome.status == 0 and outcome.json["mlflow_run_id"], outcome.stderr


def test_an_alias_that_is_set_in_the_ui_is_backed_up_at_once(up):
    alias = {"name": "tiny-bc", "alias": "staging", "version": "1"}
    url = f"{up.mlflow}/ajax-api/2.0/mlflow/registered-models/alias"
    up.http.post(url, json=alias).raise_for_status()
    with closing(sqlite3.connect(up.project.workspace / "mlflow.backup")) as backup:
        aliases = backup.execute("SELECT alias FROM registered_model_aliases").fetchall()
    assert aliases == [("staging",)]


def test_every_recipe_and_file_is_a_deployment(up):
    from demoflow.flows.settings.recipe_book import recipe_files

    names = {deployment["name"] for deployment in up.post("deployments/filter")}
    assert names == {*recipe_files(), *FORMS, "tiny", "troubled", "nightly"}
    fields = up.deployment("tiny")["parameter_openapi_schema"]["properties"]
    assert list(fields) == ["seeds", "overrides", "refresh", "jobs", "experiment"]
    assert "expert, demos, bc, evaluation" in fields["refresh"]["description"]


def test_an_earlier_run_is_visible_in_both(up):
    earlier = up.runs()[0]
    assert (earlier["name"], earlier["state_name"]) == ("tiny (seed 0)", "Completed")
    assert up.tasks(earlier["id"]) == dict.fromkeys(STAGES, "Completed")
    query = {"run_id": up.project.first["mlflow_run_id"]}
    run = up.http.get(f"{up.mlflow}/api/2.0/mlflow/runs/get", params=query).json()["run"]
    assert {"key": "prefect.flow_run_id", "value": earlier["id"]} in run["data"]["tags"]


def test_its_databases_are_in_the_workspace_and_the_damaged_one_was_set_aside(up):
    home = up.project.workspace / "prefect"
    (aside,) = home.glob("prefect.db.damaged-*")
    assert f"set aside as {aside}" in up.project.warned
    assert (home / "prefect.db").stat().st_size > 10**5
    assert not any(
        up.project.folder.with_name(name).exists() for name in ("why", "why? My Project0")
    )


def test_the_run_command_uses_its_server(up):
    temporary_log = up.project.workspace / "prefect" / "server.log"
    temporary_log.unlink()
    outcome = finish(up.project.start("run", "tiny.toml", "--json", own_server=True))
    assert outcome.status == 0, outcome.stderr
    assert not computed(outcome.json) and digests(outcome.json) == digests(up.project.first)
    assert not temporary_log.exists()

    tags = up.project.mlflow.get_run(outcome.json["mlflow_run_id"]).data.tags
    up.until(lambda: up.tasks(tags["prefect.flow_run_id"]) == dict.fromkeys(STAGES, "Cached"))


def test_a_second_one_on_the_workspace_points_to_the_first(up):
    outcome = up.project.call("up", "--prefect-port", 0, "--mlflow-port", 0)
    assert outcome.status == 2 and "already running" in outcome.stderr
    assert up.prefect in outcome.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "example.com", "Origin": "http://example.com"},  # its name leads to 127.0.0.1
    ],
)
def test_other_sites_are_refused(up, headers):
    for server, path in [
        (up.prefect, "api/deployments/filter"),
        (up.mlflow, "api/2.0/mlflow/experiments/search"),
    ]:
        url, body = f"{server}/{path}", {"max_results": 1} if server == up.mlflow else {}
        assert up.http.post(url, json=body, headers={"Origin": server}).status_code == 200
        answer = up.http.post(url, json=body, headers=headers)
        assert answer.status_code == 403 and "access-control-allow-origin" not in answer.headers


def test_a_link_from_another_site_opens(up):
    click = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}
    assert up.http.get(up.mlflow, headers=click).status_code == 200


def test_requests_that_meet_in_the_database_all_succeed(up):
    """The UI would not try again."""
    path = f"deployments/{up.deployment('tiny')['id']}/create_flow_run"
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2200-01-01T00:00:00Z"}}
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda n: up.post(path, name=f"n{n}", state=later), range(12)))
    stored = up.runs(flow_runs={"expected_start_time": {"after_": "2199-01-01T00:00:00Z"}})
    assert len(stored) == 12
    assert {run["id"]: run["name"] for run in stored} == {
        run["id"]: f"n{n}" for n, run in enumerate(runs)
    }


def test_a_cron_schedule_reaches_prefect_with_its_time_zone(up):
    table = '[schedule]\ncron = "30 3 29 2 *"\ntimezone = "asia/tokyo"\n'  # seldom due
    up.project.write("nightly.toml", EXPERT_ONLY + table)
    schedule = up.until(lambda: up.deployment("nightly")["schedules"])[0]["schedule"]
    assert (schedule["cron"], schedule["timezone"]) == ("30 3 29 2 *", "Asia/Tokyo")


def test_a_schedule_fires_skips_late_runs_and_follows_its_file(up):
    def runs(*states):
        named, state = {"name": {"any_": ["nightly"]}}, {"state": {"name": {"any_": states}}}
        return [run["id"] for run in up.runs(deployments=named, flow_runs=state)]

    order(up.project, "stall")
    up.project.write("nightly.toml", EXPERT_ONLY + "[schedule]\ninterval = 1\n")
    stalled_worker(up.project, up.process)
    up.until(lambda: len(runs("Skipped")) >= 3)
    (first,) = runs("Pending", "Running")  # though there is room for two

    changed = EXPERT_ONLY.replace("\nepisodes = 4", "\nepisodes = 3")
    up.project.write("nightly.toml", changed + "[schedule]\ninterval = 1\n")
    call_off(up.project)
    second = up.until(lambda: runs("Pending", "Running", "Completed")[1:])[0]
    up.project.write("nightly.toml", changed)
    assert [up.final_state(run)["type"] for run in (first, second)] == ["COMPLETED"] * 2
    only_scored = dict.fromkeys(["evaluate:random", "evaluate:expert"], "Completed")
    up.until(lambda: up.tasks(second) == {"expert": "Cached", "demos": "Cached"} | only_scored)

    up.until(lambda: not up.deployment("nightly")["schedules"])
    up.until(lambda: not runs("Scheduled", "Late", "Pending", "Running"))


def test_cancel_stops_training_and_caches_nothing(up):
    def stored():
        return {path for path in up.project.workspace.glob("stages/*/*") if not path.suffix}

    before = stored()
    run_id, family = stall_a_run(up, seed=1)
    up.until(lambda: up.tasks(run_id) == {"expert": "Running"})
    up.post(f"flow_runs/{run_id}/set_state", state={"type": "CANCELLING"})
    assert up.final_state(run_id)["type"] == "CANCELLED"
    all_end(family)
    up.until(lambda: not up.project.runs("status = 'RUNNING'"))
    up.until(lambda: up.tasks(run_id)["expert"] in ("Cancelled", "Crashed"))
    assert len(up.project.runs("status = 'KILLED' and params.seed = '1'")) == 1
    assert before and stored() == before
    call_off(up.project)


def test_pause_stops_training_and_resume_goes_on_with_it(up):
    order(up.project, "stall")
    run_id = up.submit("troubled", seeds="3", overrides="checkpoint_seconds=0")
    worker = stalled_worker(up.project, up.process)
    family = [worker, worker.parent()]
    as_the_ui = {"type": "PAUSED", "name": "Suspended", "state_details": {"pause_reschedule": True}}
    up.post(f"flow_runs/{run_id}/set_state", state=as_the_ui, force=True)
    all_end(family)
    up.until(lambda: not up.project.runs("status = 'RUNNING'"))
    assert up.get(f"flow_runs/{run_id}")["state_name"] == "Suspended"

    call_off(up.project)
    up.post(f"flow_runs/{run_id}/resume")
    assert up.final_state(run_id)["type"] == "COMPLETED"
    (expert,) = up.project.runs("tags.`demoflow.kind` = 'expert' and params.seed = '3'")
    assert expert.data.metrics["resumed_from"] > 0
    assert up.get(f"flow_runs/{run_id}")["name"].count("troubled (seed 3)") == 1


@pytest.mark.slow
def test_a_run_whose_process_is_killed_emits_an_event(up):
    order(up.project, "stall")
    run_id = up.submit("troubled", seeds="4")
    stalled_worker(up.project, up.process).parent().kill()
    assert up.final_state(run_id)["type"] == "CRASHED"
    call_off(up.project)
    (event,) = up.until(lambda: [e for e in up.events() if run_id in e["payload"]["url"]])
    assert event["event"] == "demoflow.run.failed"


@pytest.mark.slow
def test_a_run_is_started_although_the_answer_to_its_claim_was_lost(up):
    from demoflow.flows.up.deployment_runner import CLAIMED

    path = f"deployments/{up.deployment('tiny')['id']}/create_flow_run"
    run_id = up.post(path, state={"type": "PENDING", "message": CLAIMED})["id"]
    assert up.final_state(run_id)["type"] == "COMPLETED"


def test_sigterm_during_a_run_leaves_nothing_running(up):
    run_id, _ = stall_a_run(up, seed=2)
    family = descendants(up.process)
    up.process.terminate()
    outcome = finish(up.process)
    assert outcome.status == 0 and "Traceback" not in outcome.stderr, outcome.stderr
    all_end(family)
    assert not up.project.runs("status = 'RUNNING'")
    with closing(sqlite3.connect(up.project.workspace / "prefect" / "prefect.db")) as database:
        states = dict(database.execute("SELECT id, state_type FROM flow_run"))
    assert states[run_id] == "CANCELLED"
    call_off(up.project)


@pytest.mark.parametrize(("taken", "free"), [("prefect", "mlflow"), ("mlflow", "prefect")])
def test_a_taken_port_is_named(tmp_path, taken_port, taken, free):
    ports = (f"--{taken}-port", taken_port, f"--{free}-port", 0)
    outcome = call("up", "--workspace", tmp_path, *ports)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert outcome.stderr == (
        f"Error: Port {taken_port} is taken or not allowed. Choose another with --{taken}-port.\n"
    )


@pytest.mark.parametrize(
    ("variables", "asked_for"),
    [
        ({}, "both need passwords"),
        ({"PREFECT_SERVER_API_AUTH_STRING": "a:b"}, "MLFLOW_TRACKING_USERNAME and"),
        ({"MLFLOW_TRACKING_USERNAME": "a", "MLFLOW_TRACKING_PASSWORD": "b"}, "Set PREFECT_SERVER"),
        ({"PREFECT_SERVER_API_AUTH_STRING": "a:"}, "should be USER:PASSWORD"),
    ],
)
def test_another_address_needs_both_passwords(
    tmp_path, monkeypatch, taken_port, variables, asked_for
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    # The port is taken, so that no server could start even if the check were broken.
    outcome = call("up", "--workspace", tmp_path, "--host", "0.0.0.0", "--prefect-port", taken_port)
    assert outcome.status == 2 and asked_for in outcome.stderr


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "give either cron, or interval"),
        ('cron = "0 3 * * *"\ninterval = 60', "give either cron, or interval"),
        ("interval = 0", "schedule.interval"),
        ('cron = "0 3 * *"', "should have five fields"),
        ('cron = "0 25 * * *"', "is not a valid cron line"),
        ('cron = "0 0 30 2 *"', "is not a valid cron line"),
        ('cron = "@daily"\ntimezone = "Europe/Pariss"', "Did you mean"),
    ],
)
def test_a_wrong_schedule_is_explained(tmp_path, taken_port, table, message):
    (file := tmp_path / "nightly.toml").write_text(f"{TINY}[schedule]\n{table}\n")
    outcome = call("up", file, "--workspace", tmp_path, "--prefect-port", taken_port)
    assert outcome.status == 2 and message in outcome.stderr
