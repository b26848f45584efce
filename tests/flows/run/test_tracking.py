"""A real MLflow server: what a run does when it fails, and what its pages show."""

import contextlib
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from browsing import chromium, new_page
from projects import computed, score, stage, wait_for

from demoflow.artifacts.store.workspace import Workspace
from demoflow.artifacts.tracking.runs import Tracker
from demoflow.artifacts.tracking.version_tags import tags_of
from demoflow.flows.run.execution import Execution
from demoflow.flows.run.naming import run_name
from demoflow.flows.servers.links import mlflow_link
from demoflow.flows.servers.mlflow_server import MlflowServer
from demoflow.tasks.follower import Follower


@pytest.fixture(scope="module")
def served(new_project, finished):
    """Its `second` run trained another BC, on the cached demos."""
    project = new_project().copy_from(finished)
    listener = socket.create_server(("127.0.0.1", 0))
    project.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = MlflowServer(Workspace(project.workspace), listener)
    try:
        server.wait()
        project.second = project.run("--set", "students.bc.lr=3e-4")
        yield project
    finally:
        server.stop()


@contextlib.contextmanager
def troubled(project, refusal):
    """Runs reach the server through a proxy, which answers with `refusal(path)` if there is one."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if status := refusal(self.path):
                answer = httpx.Response(status)
            else:
                kind = {"Content-Type": "application/json"}
                answer = client.request(self.command, self.path, content=body, headers=kind)
            self.send_response(answer.status_code)
            self.send_header("Content-Length", str(len(answer.content)))
            self.end_headers()
            self.wfile.write(answer.content)

        do_GET = do_POST = do_PATCH = do_DELETE = forward

        def log_message(self, *_):
            pass

    with (
        httpx.Client(base_url=project.url, trust_env=False, timeout=120) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.server_port}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr("demoflow.artifacts.tracking.session.PAUSE_SECONDS", 0.01)
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            proxy.shutdown()


def test_an_outage_is_waited_out_at_the_end_and_the_promotion_is_decided(served, monkeypatch):
    monkeypatch.setattr("demoflow.artifacts.tracking.session.PATIENCE_SECONDS", (600, 600))
    refusals = [429, 503, 429, 502, 429]
    changes = ("--set=name=busy", "--set=promotion.policies=bc", "--set=students.dt=null")
    with troubled(served, lambda path: "/api/" in path and refusals and refusals.pop()):
        outcome = served.call("run", "tiny.toml", "--json", *changes)
    assert (outcome.status, refusals) == (0, []) and outcome.stderr.count("Warning") == 1
    assert "busy or restarting (429)" in outcome.stderr
    assert score(outcome.json, "bc")["model_uri"] == "models:/busy-bc/1"
    assert outcome.json["promotions"][0]["promoted"]
    assert served.mlflow.get_run(outcome.json["mlflow_run_id"]).info.status == "FINISHED"


def test_a_promotion_that_an_outage_leaves_undecided_fails_the_run(served, monkeypatch):
    monkeypatch.setattr("demoflow.artifacts.tracking.session.PATIENCE_SECONDS", (0, 0))
    with troubled(served, lambda _: 429):
        outcome = served.call("run", "tiny.toml", "--json", "--set", "promotion.policies=bc")
    assert outcome.status == 1 and "promote:bc: Not decided." in outcome.stderr
    assert len(outcome.json["scores"]) == 4


def test_a_lasting_fault_is_named_and_fails_the_run_but_loses_no_result(served):
    with troubled(served, lambda path: "/model-versions/create" in path and 403):
        outcome = served.call("run", "tiny.toml", "--json", "--set", "name=barred")
    (error,) = outcome.json["errors"]
    assert outcome.status == 1 and "it refuses these credentials" in error
    assert computed(outcome.json) == set() and len(outcome.json["scores"]) == 4
    assert served.call("compare", "barred").status == 0


def test_names_tell_seeds_and_overrides_apart(served):
    def name_of(entry):
        return served.mlflow.get_run(entry["mlflow_run_id"]).info.run_name

    runs = (served.first, served.second)
    scores, names = zip(*(name_of(run).split(" │ ") for run in runs), strict=True)
    assert names == ("tiny (seed 0)", "tiny (seed 0; bc.lr=3e-4)")
    assert f"{score(served.second, 'bc')['mean_score']:.1f} bc" in scores[1]
    assert [name_of(stage(run, "bc")) for run in runs] == ["bc (seed 0)", "bc (seed 0; lr=3e-4)"]


def test_a_name_is_short_and_holds_no_secret():
    assert run_name("x", range(9), ["students.bc.lr=1"]) == "x (seeds 0,1,…,8; bc.lr=1)"
    assert "secret" not in run_name("x", [0], ["demos.source=https://me:secret@example.org/a"])


def test_in_a_browser_a_version_leads_to_its_cached_demos_and_their_expert(served):
    assert computed(served.second) == {"bc", "evaluate:bc"}
    with chromium() as browser:
        from playwright.sync_api import expect

        page = new_page(browser, served.url)
        page.goto(mlflow_link(served.url, "models/tiny-bc/versions/2"))
        expect(
            page.get_by_text(re.compile(r"Score: return [\d.]+ .* over 4 episodes"))
        ).to_be_visible()
        for name in ("demos", "expert"):
            link = page.get_by_role("link", name=f"{name} (seed 0)", exact=True).first
            expect(link).to_have_attribute(
                "href", re.compile(stage(served.first, name)["mlflow_run_id"])
            )
            page.goto(link.evaluate("link => link.href"))
            expect(page.get_by_role("heading", name=f"{name} (seed 0)")).to_be_visible()

        model = tags_of(served.mlflow.get_model_version("tiny-bc", 2))["model_id"]
        experiment = served.mlflow.get_logged_model(model).experiment_id
        page.goto(mlflow_link(served.url, f"experiments/{experiment}/models/{model}"))
        expect(page.get_by_role("link", name=re.compile("tiny-bc")).first).to_be_visible()
        expect(page.get_by_text(stage(served.first, "demos")["digest"][:8]).first).to_be_visible()
        expect(page.get_by_role("link", name="expert (seed 0)")).to_be_visible()
        expect(page.get_by_role("row").nth(1)).to_contain_text("mean_score")


def test_no_stage_waits_for_mlflow_and_all_is_recorded_once_it_answers(warm, monkeypatch):
    def evaluations():
        return len([path for path in warm.workspace.glob("stages/evaluation/*") if not path.suffix])

    def start_late(*arguments):
        wait_for(lambda: evaluations() > before, seconds=60)
        return start(*arguments)

    before, start = evaluations(), Tracker.start_parent
    monkeypatch.setattr(Tracker, "start_parent", start_late)
    result = warm.run("--set", "students.bc.lr=3e-4")
    assert computed(result) == {"bc", "evaluate:bc"} and ("tiny-bc", 2) in warm.versions()
    parent = warm.mlflow.get_run(result["mlflow_run_id"])
    bc, scored = (
        warm.mlflow.get_run(stage(result, n)["mlflow_run_id"]) for n in ("bc", "evaluate:bc")
    )
    assert bc.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert warm.mlflow.get_metric_history(bc.info.run_id, "loss")
    assert parent.info.start_time < bc.info.start_time < bc.info.end_time < scored.info.end_time


def test_an_interruption_does_not_wait_for_an_mlflow_that_hangs(warm, monkeypatch):
    def interrupt(*_):
        wait_for(hanging.is_set, seconds=60)
        raise KeyboardInterrupt

    def hang(*_):
        hanging.set()
        waited_out.append(not released.wait(60))
        raise ConnectionError

    hanging, released, waited_out = threading.Event(), threading.Event(), []
    monkeypatch.setattr(Tracker, "start_parent", hang)
    monkeypatch.setattr(Execution, "stage_done", interrupt)
    assert warm.call("run", "tiny.toml", "--set", "students.bc.lr=3e-4").status == 130
    released.set()
    assert wait_for(lambda: waited_out) == [False]


def test_a_server_that_never_answers_is_waited_for_once(warm, monkeypatch):
    monkeypatch.setattr("demoflow.artifacts.tracking.session.PATIENCE_SECONDS", (1, 600))
    monkeypatch.setattr("demoflow.artifacts.tracking.session.PAUSE_SECONDS", 20)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mute.getsockname()[1]}")
        outcome = warm.call("run", "tiny.toml", "--set", "students.dt=null")
        assert outcome.status == 0 and "MLflow is still away" in outcome.stderr
        mute.setblocking(False)
        mute.accept()[0].close()
        with pytest.raises(BlockingIOError):  # no second request is waiting
            mute.accept()


def test_a_stage_that_fails_before_mlflow_answers_still_has_its_run(warm, monkeypatch):
    def start_late(*arguments):
        wait_for(failed.is_set, seconds=60)
        return start(*arguments)

    failed, start, fail = threading.Event(), Tracker.start_parent, Follower.fail
    monkeypatch.setattr(Tracker, "start_parent", start_late)
    monkeypatch.setattr(Follower, "fail", lambda *a, **k: failed.set() or fail(*a, **k))
    assert warm.call("run", "tiny.toml", "--set", "students.bc.lr=1e30").status == 1
    assert len(warm.runs("status = 'FAILED' and tags.`demoflow.stage` = 'bc'")) == 1
