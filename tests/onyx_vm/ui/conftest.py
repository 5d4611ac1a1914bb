"""The tests share one browser, and one store with one server of its page."""

import pytest
from playwright.sync_api import expect, sync_playwright
from support import page_runs
from support.needs import program
from support.project import Project
from support.server import ModelServer

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    page = browser.new_context(viewport={"width": 1400, "height": 1000}).new_page()
    page.set_default_timeout(60_000)
    faults, page.asked = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda request: page.asked.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    page.context.close()
    assert not faults


@pytest.fixture(scope="session")
def _site(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.home = tmp_path_factory.mktemp("home")
    with ModelServer([]) as project.server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ONYX_HOME", str(project.home))
            patch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
            project.server.configure(project.home)
            page_runs.prepare(project, project.server)
            project.address = project.start("ui").stdout.readline().strip()
        yield project
        project.close()


@pytest.fixture
def site(_site, home, monkeypatch):
    """A project with the runs of `page_runs`, its model `server`, and the `address` of its page."""
    monkeypatch.setenv("ONYX_HOME", str(_site.home))
    _site.server.script = page_runs.script
    return _site
