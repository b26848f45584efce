"""MLflow's pages show the scores at 1280 px, to a user who has logged in and changed nothing."""

import html
import re

import pytest
from browsing import chromium, new_page, screenshot
from projects import finish, score
from served import Up

from demoflow.artifacts.tracking.text import number

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api").expect


def is_legible(locator, text):
    """Whether the element has this text on the screen, neither cut off nor covered."""
    return locator.evaluate(
        """(element, text) => {
            const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
            while (nodes.nextNode() && !nodes.currentNode.data.includes(text));
            const node = nodes.currentNode, end = node.data.indexOf(text) + text.length;
            const last = new Range();
            last.setStart(node, end - 1), last.setEnd(node, end);
            const box = last.getBoundingClientRect();
            const found = document.elementFromPoint(box.right - 1, box.top + box.height / 2);
            return found === node.parentElement;
        }""",
        text,
    )


def test_the_runs_the_versions_and_the_students_link_show_the_scores(warm):
    up = Up(warm, "tiny.toml")
    try:
        up.start()
        # The second is cached, so its students have their runs in the experiment `tiny`.
        changes = "--set=name=later", "--set=students.bc.lr=3e-2"
        results = [
            finish(warm.start("run", "tiny.toml", *c, "--json", own_server=True)).json
            for c in (changes[1:], changes)
        ]
        pages = [
            artifact["data"]
            for artifact in up.post("artifacts/filter", sort="CREATED_DESC")
            if artifact["key"] == "results"
        ]
        assert warm.call("promote", "models:/tiny-bc/2").status == 0
        assert (
            warm.call("trials", "add", "models:/tiny-bc/2", "--successes=9", "--episodes=10").status
            == 0
        )
        means = {name: score(results[0], name)["mean_score"] for name in ("bc", "dt")}
        with chromium() as browser:
            page = new_page(browser, up.prefect, up.mlflow, login=up.login)
            page.set_viewport_size({"width": 1280, "height": 720})
            home = f"{up.mlflow}/#/%s?workflowType=machine_learning"

            page.goto(home % f"experiments/{results[0]['mlflow_experiment_id']}/runs")
            best = number(max(means.values()))
            expect(run := page.get_by_role("link", name="bc.lr=3e-2").first).to_be_visible()
            screenshot(page, "mlflow-runs")
            assert is_legible(run, best)

            page.goto(home % "models/tiny-bc")
            expect(page.get_by_role("row", name="Version 2")).to_be_visible()
            screenshot(page, "mlflow-versions")
            for version, run in ((2, results[0]), (1, warm.first)):
                description = (
                    page.get_by_role("row", name=f"Version {version}").get_by_role("cell").last
                )
                assert is_legible(description, number(score(run, "bc")["mean_score"]))
            expect(page.get_by_role("row", name="Version 2")).to_contain_text("9/10 trials")

            for markdown, name in zip(pages, ("mlflow-cached", "mlflow-compare"), strict=True):
                (link,) = re.findall(r"\[compare the students\]\((.*?)\)", markdown)
                page.goto("about:blank")
                page.goto(up.mlflow + html.unescape(link).removeprefix("/mlflow"))
                cells = page.locator('[role=gridcell][col-id="metrics.`mean_score`"]')
                expect(cells).to_have_count(2)
                screenshot(page, name)
                shown = sorted(map(float, cells.all_inner_texts()))
                assert shown == pytest.approx(sorted(means.values()))
                expect(cells.last).to_be_in_viewport(ratio=0.9)
    finally:
        up.close()
