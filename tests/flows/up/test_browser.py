"""A teammate who has only the two links and the password. The tests share one `up`."""

import json
import os
import re
import subprocess
import sys
from http.server import BaseHTTPRequestHandler

import pytest
from browsing import (
    chromium,
    fill,
    log_in_to_prefect,
    new_page,
    open_results,
    screenshot,
    submit,
    submit_form,
)
from manual import ROOT, blocks_of
from projects import finish
from remote_servers import serving
from served import Up
from troubles import TROUBLED, all_end, call_off, order, stalled_worker

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect

# After one update, the student soon drops the pole. After 300 it does not.
POLE = """\
[env]
id = "CartPole-v1"
max_episode_steps = 100

[expert]
algo = "load"
source = "balance.py:act"

[demos]
steps = 1000

[students.bc]
updates = 1
hidden = [32]

[evaluation]
episodes = 10

[promotion]
episodes = 10
"""
WEAK, GOOD = "models:/pole-bc/1", "models:/pole-bc/2"
STALL_IN_DEMOS = 3000  # env steps: more than the expert takes


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(json.loads(body)["text"])
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def up(new_project):
    project = new_project()
    project.write("pole.toml", POLE)
    project.write("balance.py", (ROOT / "examples/own/balance.py").read_text())
    project.write(
        "troubled.toml", TROUBLED.partition("[students.dt")[0] + "[evaluation]\nepisodes=2"
    )
    up = Up(project, "pole.toml", "troubled.toml", "--host", "127.0.0.2", login="team:sesame")
    up.start()
    yield up
    up.close()


@pytest.fixture(scope="module")
def told(up):
    """What the manual's automation has posted."""
    with serving(Chat) as chat:
        (script,) = (b.text for b in blocks_of(ROOT / "docs/team.md") if "Automation(" in b.text)
        script = script.replace("https://HOST", chat.url)
        script = script.replace("allow_private_urls=False", "allow_private_urls=True")
        api = {"PREFECT_API_URL": f"{up.prefect}/api", "PREFECT_API_AUTH_STRING": up.login}
        subprocess.run([sys.executable, "-c", script], env=os.environ | api, check=True)
        yield chat.requests


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, up, told):
    page = new_page(browser, up.prefect, up.mlflow, login=up.login)
    log_in_to_prefect(page, re.search(r"Serving pole: (\S+)", up.introduction)[1], up.login)
    page.get_by_role("button", name="Run", exact=True).wait_for()
    yield page
    page.close()


def page_of(up, name):
    return f"{up.prefect}/v2/deployments/deployment/{up.deployment(name)['id']}"


def ends(page, up, run_id, state="Completed"):
    """Its message, once the page that watches it has seen the end."""
    # Wait on the page, not on the API: its requests stand still while Playwright is not called.
    end = page.get_by_text(re.compile("^(Completed|Failed|Crashed|Cancelled)$")).first
    expect(end).to_be_visible(timeout=1_200_000)
    final = up.final_state(run_id)
    assert final["name"] == state, final["message"]
    return final["message"]


def follow(results, title, words):
    results.get_by_role("paragraph").filter(has_text=title).get_by_role("link", name=words).click()


def tells(up, told, event, words):
    (message,) = up.until(lambda: [text for text in told if words in text])
    (found,) = up.until(lambda: [e for e in up.events() if words in e["payload"]["message"]])
    assert found["event"] == f"demoflow.{event}"
    assert f" {up.prefect}/v2/runs/flow-run/" in message


def champion(up):
    return up.project.mlflow.get_registered_model("pole-bc").aliases.get("champion")


def in_a_terminal(up, *arguments):
    login = {"PREFECT_API_AUTH_STRING": up.login}
    return finish(up.project.start(*arguments, own_server=True, env=login))


def test_a_run_says_who_is_champion_and_its_links_open(page, up, told):
    page.get_by_role("link", name="Deployments", exact=True).first.click()
    expect(page.get_by_role("link", name="Tune", exact=True)).to_be_visible()  # on the first page
    page.get_by_placeholder("Search deployments").fill("pole")
    page.get_by_role("link", name="pole", exact=True).click()
    page.wait_for_url("**/deployment/*")
    run_id = submit_form(page, page.url, Overrides="--set evaluation.episodes=10")
    message = ends(page, up, run_id)
    assert re.fullmatch(rf"bc: return [\d.]+\. {WEAK} is now the champion\.", message)
    expect(page.get_by_text("any task or subflow runs")).to_have_count(0)  # watched from its start
    page.get_by_role("tab", name="Logs").click()
    screenshot(page, "run")
    tells(up, told, "champion.promoted", f"{WEAK} is now the champion.")

    assert [artifact["key"] for artifact in up.post("artifacts/filter")] == ["results"]
    results = open_results(page)
    expect(results).to_contain_text("There was no champion.")
    expect(results).to_contain_text("6 ran, 0 cached")
    screenshot(page, "results")
    here = page.url
    follow(results, "Open:", "the report")
    expect(page.get_by_role("heading", name="Scores")).to_be_visible()
    assert page.url.startswith(f"{up.mlflow}/")
    assert up.http.get(page.url, auth=None).status_code == 401
    page.goto(here)
    follow(results, "Datasets:", "demos")
    expect(page.get_by_text("10 episodes").first).to_be_visible()
    page.goto(here)
    results.get_by_role("row", name=WEAK).get_by_role("link").click()
    expect(page.get_by_role("heading", name="Version 1")).to_be_visible()


def test_a_cached_run_shows_its_last_line_without_a_reload(page, up):
    run_id = submit_form(page, page_of(up, "pole"), Seeds="0-0")
    page.get_by_role("tab", name="Logs").click()
    assert ends(page, up, run_id).endswith(f"{WEAK} is the champion already.")
    expect(page.get_by_text("The results are under Artifacts")).to_be_visible(timeout=5000)
    up.until(lambda: list(up.tasks(run_id).values()) == ["Cached"] * 6)
    assert len(up.events()) == 1


def test_a_sweeps_best_model_is_promoted_and_rolled_back(page, up, told):
    page.goto(f"{up.prefect}/v2/runs/flow-run/{up.runs()[0]['id']}")
    follow(open_results(page), "This experiment:", "Sweep")
    fill(page, Grid="students.bc.updates=1,300")
    screenshot(page, "sweep-form")
    assert ends(page, up, submit(page)).startswith("2 variants.")
    results = open_results(page)
    expect(results.get_by_role("row", name=GOOD)).to_contain_text("updates=300")
    screenshot(page, "sweep")
    assert results.evaluate("page => page.scrollWidth <= page.clientWidth")
    assert champion(up) == 1
    compare = results.get_by_role("link", name="compare the students").evaluate("a => a.href")
    expect(results.get_by_role("row", name="P(better)")).to_contain_text("verdict")

    here = page.url
    follow(results, "Without a terminal:", "its form")
    expect(page.get_by_label("Grid")).to_have_value("students.bc.updates=1,300")
    expect(page.get_by_label("Seeds")).to_have_value("1,2")
    page.goto(here)
    follow(results, "The best is pole-bc/2, bc (students.bc.updates=300), return 100.0:", "Promote")
    fill(page, Episodes="10")
    screenshot(page, "promote-form")
    crowned = f"{GOOD} is now the champion, in place of {WEAK}."
    assert (ends(page, up, submit(page)), champion(up)) == (crowned, 2)
    tells(up, told, "champion.promoted", crowned)
    page.get_by_role("tab", name="Details").click()
    expect(page.get_by_text(crowned).first).to_be_visible()
    expect(page.get_by_text("champion promoted").first).to_be_visible()
    screenshot(page, "promoted")
    results = open_results(page)
    expect(results).to_contain_text("confidence")
    screenshot(page, "promotion")

    follow(results, "pole-bc/2:", "Roll back")
    undone = f"{GOOD} is no longer the champion. {WEAK} is the champion again."
    assert (ends(page, up, submit(page)), champion(up)) == (undone, 1)
    tells(up, told, "champion.rolled-back", undone)

    page.goto(compare)
    expect(page.locator('[role=gridcell][col-id="metrics.`mean_score`"]')).to_have_count(2)


def test_a_model_is_evaluated_once_its_form_is_right(page, up):
    page.goto(f"{page_of(up, 'Evaluate')}/run")
    page.get_by_role("button", name="Submit").click()
    expect((missing := page.get_by_text("'model' is a required property")).first).to_be_visible()
    screenshot(page, "wrong-field")
    fill(page, Model="pole-bc/1", Episodes="0")
    expect(page.locator("input:out-of-range")).to_have_accessible_name("Episodes (Optional)")
    fill(page, Episodes="3")
    page.get_by_role("button", name="Submit").click()  # this one only clears the error
    expect(missing).to_have_count(0)
    message = ends(page, up, submit(page))
    score = in_a_terminal(up, "evaluate", WEAK, "--episodes", 3, "--json").json["mean_score"]
    assert message == f"{WEAK}: return {score:.1f}."
    expect(open_results(page).get_by_role("row", name=WEAK)).to_contain_text(f"{score:.1f}")
    up.until(lambda: "evaluate pole-bc/1: from a terminal" in (run["name"] for run in up.runs()))


def test_a_setting_is_tuned(page, up):
    page.goto(f"{page_of(up, 'Tune')}/run")
    page.get_by_label("Experiment", exact=False).first.click()
    page.get_by_role("option", name="pole", exact=True).click()
    run_id = submit(page, Params="students.bc.lr=log:1e-4:1e-2", Trials="2")
    assert ends(page, up, run_id).startswith("The best of 2 scored trials is trial ")
    expect(results := open_results(page)).to_contain_text("--set students.bc.lr=")
    screenshot(page, "tune")
    follow(results, "Without a terminal:", "its form")
    expect(page.get_by_label("Overrides")).to_have_value(re.compile("students.bc.lr="))
    assert page.url.startswith(page_of(up, "pole"))


def test_a_wrong_override_is_explained_without_a_reload(page, up, told):
    run_id = submit_form(
        page, page_of(up, "pole"), Overrides="demos.steps=9\nstudents.bc.updatse=5"
    )
    page.get_by_role("tab", name="Logs").click()
    message = ends(page, up, run_id, "Failed")
    assert re.match(r"Overrides: students.bc.updatse: .* Did you mean 'updates'", message)
    expect(page.get_by_text(message).first).to_be_visible(timeout=5000)
    expect(page.get_by_text("pole (seed 0; demos.steps=9, bc.updatse=5)").first).to_be_visible()
    tells(up, told, "run.failed", message)


def test_a_paused_run_resumes_by_itself_and_refreshes_nothing_twice(page, up):
    def expert():
        (manifest,) = (
            json.loads(file.read_text())
            for file in up.project.workspace.glob("stages/expert/*/manifest.json")
            if "Troubled" in file.read_text()
        )
        return manifest["id"]

    order(up.project, "stall", after=STALL_IN_DEMOS)
    fields = {"Refresh": "expert", "Overrides": "demos.steps=4000"}
    run_id = submit_form(page, page_of(up, "troubled"), **fields)
    worker, trained = stalled_worker(up.project, up.process), expert()
    expect(page.get_by_text("Running", exact=True).first).to_be_visible()
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name="Pause").click()
    page.get_by_role("dialog").get_by_role("spinbutton").fill("10")
    page.get_by_role("button", name="Pause Flow Run").click()
    all_end([worker])
    call_off(up.project)
    assert up.final_state(run_id)["name"] == "Completed"
    assert "Suspended" in [
        state["name"] for state in up.get(f"flow_run_states/?flow_run_id={run_id}")
    ]
    assert expert() == trained


def test_a_duplicate_runs(page, up):
    page.goto(f"{page_of(up, 'pole')}/duplicate")
    expect(page.get_by_label("Name", exact=True)).to_have_value("pole")
    page.get_by_label("Name", exact=True).fill("copy")
    page.get_by_role("button", name="Save").click()
    page.get_by_text("Deployment created").wait_for()
    assert up.final_state(up.submit("copy"))["name"] == "Completed"


def test_what_terminals_did_meanwhile_is_shown_after_a_restart_on_other_ports(browser, up, told):
    first, old_mlflow = up.runs()[0]["id"], up.mlflow
    up.stop()
    lone = in_a_terminal(up, "run", "pole.toml", "--set", "students.bc.updates=200", "--json")
    winner = lone.json["promotions"][0]["champion"]
    assert told[-1].startswith(f"{winner} is now the champion")
    refusal = in_a_terminal(up, "promote", WEAK, "--episodes", 10)
    up.start()
    assert up.mlflow != old_mlflow and not up.deployment("copy")["paused"]
    tells(up, told, "challenger.refused", f"{WEAK} is not promoted over {winner}")

    page = new_page(browser, up.prefect, up.mlflow, login=up.login)
    log_in_to_prefect(page, up.prefect, up.login)
    (run,) = (run for run in up.runs() if run["name"] == "promote pole-bc/1: from a terminal")
    up.final_state(run["id"])
    page.goto(f"{up.prefect}/v2/runs/flow-run/{run['id']}")
    results = open_results(page)
    assert refusal.stdout.count("\n") > 1
    for line in filter(None, refusal.stdout.splitlines()):
        expect(results).to_contain_text(line)

    page.goto(f"{up.prefect}/v2/runs/flow-run/{first}")
    follow(open_results(page), "Open:", "this run in MLflow")
    expect(page.get_by_text("pole (seed 0; evaluation.episodes=10)").first).to_be_visible()
    assert page.url.startswith(f"{up.mlflow}/#/experiments/")
