"""`afterword setup` with no host: from an install to a first briefing."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from support import transcripts as t
from support.command import COLUMNS, run, run_json, screen
from support.helpers import files_holding
from support.hosts import write_settings

RULE = "From now on, always run the linter before you commit."
NOTE = "The staging database is restored from a snapshot every Sunday."
CLAUDE = """import json, sys
is_call = "--print" in sys.argv
open(sys.argv[0] + ".calls", "a").write("call\\n" * is_call)
print(json.dumps({"result": '{"notes": []}'} if is_call else {"loggedIn": True}))
"""


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """The only folder on PATH, so that the hosts of this machine are not found."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")
    return tmp_path / "bin"


@pytest.fixture
def model_calls(programs):
    """A stand-in for Claude Code, with a past session and a memory file. Gives the count of its model calls."""
    (programs / "claude.py").write_text(CLAUDE)
    (programs / "claude").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, str(programs / "claude.py")])} "$@"'
    )
    (programs / "claude").chmod(0o700)
    (calls := programs / "claude.py.calls").touch()
    project = ".claude/projects/" + re.sub(r"[^A-Za-z0-9]", "-", str(Path.cwd()))
    t.write(Path.home() / project / "s.jsonl", t.claude_code([RULE, "Understood."], cwd=Path.cwd()))
    write_settings(f"{project}/memory/staging.md", NOTE)
    return lambda: len(calls.read_text().splitlines())


def host_files():
    return {path: path.read_bytes() for path in Path.home().rglob("*") if path.is_file()}


def is_hooked(host):
    return bool(files_holding(Path.home(), f"hook {host}"))


@pytest.mark.slow
def test_yes_goes_from_an_install_to_the_briefing_and_chooses_no_model(model_calls, home):
    (Path.home() / ".codex").mkdir()
    done = run("setup", "--yes")
    assert [is_hooked(host) for host in ("claude-code", "codex", "gemini", "copilot")] == [True, True, False, False]
    assert RULE in done.stdout
    assert done.stdout.endswith(run("show").stdout)
    assert NOTE in run("recall", "staging snapshot").stdout
    assert "1 past session would take about 3 calls" in done.stderr
    assert "`afterword ui`" in done.stderr
    assert model_calls() == 0
    assert "model" not in (home / "config.yml").read_text()


@pytest.mark.slow
def test_a_second_run_changes_nothing(model_calls):
    first = run_json("setup", "--yes")
    files, listed = host_files(), run("list").stdout
    second = run_json("setup", "--yes")
    assert (first["hosts"], first["backend"], first["imported"]) == (["claude-code"], "local", 1)
    assert (first["sessions"], first["model"]["calls"]) == ({"digested": 1}, 3)
    assert (second["changes"], second["sessions"], second["imported"]) == ({}, {"unchanged": 1}, 0)
    assert RULE in first["summary"] == second["summary"]
    assert (host_files(), run("list").stdout) == (files, listed)


@pytest.mark.slow
def test_enter_accepts_every_step_but_the_model(model_calls):
    said = run("setup", stdin="\n" * 5, terminal=True).output
    assert said.index(NOTE[:30]) < said.index("Import them?") < said.index("about 3 calls") < said.index("Let Claude")
    assert said.index("Let Claude") < said.index(RULE) < said.index("afterword ui")
    assert model_calls() == 0


@pytest.mark.slow
@pytest.mark.parametrize("reads", [True, False])
def test_an_accepted_model_reads_the_past_only_if_that_was_accepted_too(model_calls, home, reads):
    run("--backend", "local", "consolidate")
    run("setup", stdin=f"y\ny\n{'y' if reads else 'n'}\ny\ny\n", terminal=True)
    assert "claude-code" in (home / "config.yml").read_text()
    assert bool(model_calls()) == reads


@pytest.mark.slow
def test_yes_does_not_spend_a_model_that_was_chosen_earlier(model_calls, configure):
    configure("memory.backend: local\nmemories.model: claude-code")
    assert "To go ahead, run `afterword consolidate`" in run("setup", "--yes").stderr
    assert model_calls() == 0


@pytest.mark.slow
def test_each_step_that_is_declined_is_left_as_a_command(model_calls):
    (Path.home() / ".codex").mkdir()
    said = " ".join(screen("setup", typed="n\ny\ny\nn\nn\n"))
    assert (is_hooked("claude-code"), is_hooked("codex")) == (False, True)
    assert run("list").stdout == ""
    for step in ("setup claude-code", "consolidate", "import ~/.claude/projects/"):
        assert f"`afterword {step}" in said


@pytest.mark.parametrize(
    "how", ["memory.backend: off", "memories.enabled: false", "memory.backend: mnemopi", "variable", "exclude"]
)
def test_an_explicit_off_or_an_exclusion_holds(model_calls, configure, home, monkeypatch, how):
    if how == "variable":
        monkeypatch.setenv("AFTERWORD_BACKEND", "off")
    else:
        configure(f"memory.exclude: [{json.dumps(str(Path.cwd()))}]" if how == "exclude" else how)
    result = run_json("setup", "--yes")
    assert result["backend"] == "off"
    assert re.search("stays off|is excluded", result["next"][0])
    assert not files_holding(home, "backend: local") + files_holding(home, "linter") + files_holding(home, "Sunday")


@pytest.mark.parametrize(("flags", "code"), [([], 2), (["--dry-run", "--yes"], 0)])
def test_with_no_terminal_or_in_a_dry_run_it_only_shows_the_change(model_calls, home, flags, code):
    before = host_files()
    done = run("setup", *flags, code=code)
    assert "hook claude-code" in done.stdout
    assert ("Add --yes" in done.stderr) == bool(code)
    assert run_json("setup", *flags, code=code)["dry_run"]
    assert host_files() == before
    assert not home.exists()


def test_with_no_host_and_no_past_it_says_so():
    lines = screen("setup", typed="y\ny\n")
    said = run("setup", "--yes").stderr
    for words in ("None of these is installed", "No transcripts", "no briefing yet", "`afterword setup` again"):
        assert words in said
    assert host_files() == {}
    assert max(len(line) for line in lines if "/" not in line) <= COLUMNS


def test_a_host_with_broken_settings_does_not_hold_up_the_others():
    broken = write_settings(".claude/settings.json", "{broken")
    (Path.home() / ".gemini").mkdir()
    result = run_json("setup", "--yes", code=2)
    assert (list(result["problems"]), result["backend"]) == (["claude-code"], "local")
    assert is_hooked("gemini")
    assert broken.read_text() == "{broken"


@pytest.mark.slow
def test_remove_takes_the_hooks_out_of_every_host_and_keeps_memory():
    for folder in (".claude", ".codex", ".copilot", ".gemini"):
        (Path.home() / folder).mkdir()
    run("setup", "--yes")
    run("retain", NOTE)
    run("setup", "--remove", code=2)
    assert is_hooked("copilot")
    run("setup", "--remove", "--yes")
    assert files_holding(Path.home(), "afterword") == []
    assert NOTE in run("list").stdout
    assert "Nothing was removed" in run("setup", "--remove").stderr


def test_a_named_host_gets_no_import_and_keeps_its_json(model_calls):
    assert run_json("setup", "claude-code", "--yes").keys() == {"changes", "dry_run"}
    assert run("list").stdout == ""
