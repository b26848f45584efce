"""Chromium, driven by Playwright, and what a user does with it in Prefect's UI."""

import contextlib
import os
import re
import shutil

import pytest

PATIENCE = 180_000  # milliseconds


@contextlib.contextmanager
def chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH (on Debian: apt-get install chromium)")
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=PATIENCE)
    # Without a GPU, the WebGL of a run's timeline would keep a core busy.
    flags = ["--disable-gpu", "--disable-3d-apis", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=flags)
        try:
            yield browser
        finally:
            browser.close()


def new_page(browser, *servers, login=":"):
    """It reaches only these servers; and not MLflow's assistant, which looks for other programs."""
    page = browser.new_page(
        viewport={"width": 1280, "height": 1000},
        reduced_motion="reduce",
        http_credentials=dict(zip(("username", "password"), login.split(":"), strict=True)),
    )
    page.set_default_timeout(PATIENCE)
    # A run's timeline is drawn at every frame, by the processor.
    page.add_init_script(
        "requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 500);"
        "cancelAnimationFrame = clearTimeout"
    )
    ours = tuple(f"{server}/" for server in servers)
    page.route(
        lambda url: not url.startswith(ours) or "/mlflow/assistant/" in url,
        lambda route: route.abort(),
    )
    return page


def log_in_to_prefect(page, url, login):
    page.goto(url)
    page.locator("input[type=password]").fill(login)
    page.get_by_role("button", name="Login").click()
    page.locator("input[type=password]").wait_for(state="detached")


def submit_form(page, deployment_url, **fields):
    """Ends on the new run's page."""
    page.goto(deployment_url)
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    return submit(page, **fields)


def fill(page, **fields):
    """Of the form that is open."""
    for name, text in fields.items():
        page.get_by_label(re.compile(rf"^{name}( \(Optional\))?$")).fill(text)


def submit(page, **fields):
    """The form that is open. Ends on the new run's page."""
    fill(page, **fields)
    page.get_by_role("button", name="Submit").click()
    # The notice with this link goes away by itself, so there may be no time to click it.
    link = page.get_by_role("link", name="View run").evaluate("link => link.href")
    page.goto(link)
    return link.rpartition("/")[2]


def open_results(page):
    """From a run's page. Gives their text, once it is drawn."""
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("heading", name="results").click()
    results = page.get_by_test_id("markdown-display")
    results.get_by_role("link").first.wait_for()
    return results


def screenshot(page, name):
    """For the manual, and for looking at a failure. Only if DEMOFLOW_SCREENSHOTS names a folder."""
    if folder := os.environ.get("DEMOFLOW_SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=f"{folder}/{name}.png")
