"""A module's tests share one browser and one viewer. Each test has a project of its own in that viewer's agent dir."""

import os
import runpy
from types import SimpleNamespace

import pytest

from afterword import Memory

from support import ROOT
from support.browser import chromium, viewer

EXAMPLE = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/viewer.py")))


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop in this thread, which must not outlast these tests."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewer")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AFTERWORD_", "HINDSIGHT_", "XDG_"))]:
            patch.delenv(name)
        patch.setenv("HOME", str(folder))
        home = EXAMPLE.make_agent_dir(folder / "memory")
        variables = os.environ | {"AFTERWORD_HOME": str(home)}
    with viewer(cwd=folder, env=variables) as link, browser.new_context() as context:
        context.set_default_timeout(20_000)
        root = context.request.get(link).url.rsplit("/", 2)[0]
        yield SimpleNamespace(home=home, context=context, root=root)


@pytest.fixture
def project(shared, tmp_path):
    return EXAMPLE.make_project(shared.home, tmp_path)


@pytest.fixture
def memory(shared, project):
    with Memory.open(home=shared.home, cwd=project, background=False) as memory:
        yield memory


@pytest.fixture
def page(shared, memory):
    """The example's briefing. The test fails if a page breaks its content policy or asks for another origin."""
    faults, origin = [], shared.root.rpartition("/")[0]
    with shared.context.new_page() as page:
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
        page.goto(f"{shared.root}/{memory.scope.key}/")
        yield page
    assert faults == []
