"""The examples run, and the docs agree with the code."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from afterword._system import limits

from support import ROOT
from support.helpers import cli
from support.programs import host_program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def commands(page, language):
    lines = re.findall(r"^(?:\$ )?afterword (.*)", "".join(blocks(page, language)), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def run(*arguments):
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [pytest.param(block, id=page.stem) for page in PAGES for block in blocks(page, "python")]
)
def test_python_examples_run(source):
    run("-c", source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.stem) for page in PAGES if commands(page, "sh") and page.stem != "hindsight"]
)
def test_shell_examples_run(page, tmp_path, monkeypatch):
    """There are no sessions to read, so the real Claude Code is asked only who is logged in."""
    (tmp_path / "claude").symlink_to(host_program("claude"))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")
    if page.stem not in ("README", "hosts"):  # The other pages take it that memory is on.
        cli("use", "local", code=0)
    for arguments in commands(page, "sh"):
        if arguments != ["ui"]:  # It serves until it is stopped.
            cli(*arguments, *["--yes"] * (arguments == ["setup"]), code=0)


@pytest.mark.slow
def test_commands_that_are_shown_with_their_output_have_valid_options():
    """They name ids that no test's store has, so they are only parsed."""
    shown = [arguments for page in PAGES for arguments in commands(page, "console")]
    assert shown
    for arguments in shown:
        cli(*arguments, "--help", code=0)


@pytest.mark.slow
def test_the_demo_prints_a_briefing_with_commands_rules_and_history():
    printed = run(ROOT / "examples/demo.py")
    assert "- `make test` works here" in printed
    assert "“From now on, make small commits, one for each behaviour change.” (2026-03-02)\n" in printed
    assert "The latest session (2026-03-09) committed" in printed


@pytest.mark.slow
def test_the_agent_loop_remembers_and_swaps():
    assert re.search(
        r"(?s)swapped to local.*From memory: We deploy with Nomad.*swapped to off.*nothing",
        run(ROOT / "examples/agent_loop.py"),
    )


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)$", path.read_text("utf-8").lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], page


def test_every_limit_is_stated():
    numbers = re.findall(r"\d+(?:,\d{3})*", (ROOT / "docs/limits.md").read_text("utf-8"))
    values = {name: value for name, value in vars(limits).items() if name.isupper()}
    assert values
    assert [name for name, value in values.items() if f"{value:,}" not in numbers] == []
