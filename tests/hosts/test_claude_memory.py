"""Importing Claude Code's own memory files."""

import json
import re
from pathlib import Path

import pytest

from support import transcripts as t
from support.command import run, run_json
from support.helpers import consolidate, files_holding
from support.hosts import write_settings
from support.repositories import git, repository
from support.scripted_model import ScriptedModel

DESCRIPTION = "Integration tests: use the café's real database"
BODY = "Never mock Postgres in integration tests.\n\n**Why:** a mock hid a broken migration."
FILE = f"""---
name: real-database
description: {DESCRIPTION}
metadata:
  type: feedback
  modified: 2026-03-01T09:30:00Z
---

{BODY}
"""
TEXT = f"{DESCRIPTION}\n\n{BODY}"
INDEX = "# Memory index\n\n- [Real database](database.md) — no mocks\n"


@pytest.fixture(autouse=True)
def _on(configure):
    configure("memory.backend: local\nmemories.embeddingModel: none")


@pytest.fixture
def folder():
    write_settings("notes/MEMORY.md", INDEX)
    return write_settings("notes/database.md", FILE).parent


def imported(folder):
    return run_json("import", folder)["imported"]


def current():
    return [each for each in run_json("list") if not each["superseded"]]


def texts():
    return [each["text"] for each in current()]


def test_a_file_becomes_a_model_s_note_and_is_not_changed(folder):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}
    assert imported(folder) == 1
    (note,) = run_json("list", "--kind", "claude-code")
    assert (note["text"], note["speaker"], note["ref"]) == (TEXT, "summariser", "database.md")
    assert note["at"].startswith(("2026-03-01", "2026-02-28"))
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()} == before


def test_it_is_recalled_for_a_prompt_and_is_in_no_briefing(folder, opened, session_file):
    imported(folder)
    pitfall = ("pitfall", "The nightly export times out on large accounts.", "timing out on large accounts")
    memory = opened(model=(model := ScriptedModel(pitfall)), background=False)
    assert "Postgres" not in memory.briefing()
    consolidate(memory, session_file(["The nightly export is timing out on large accounts.", "Yes"]))
    assert pitfall[1] in memory.briefing()
    assert "Postgres" not in memory.briefing()
    assert not any("Postgres" in prompt for prompt in model.prompts)  # or a note could be merged into it, and be lost
    assert "Never mock" in opened().session().context_for("Should I mock Postgres in the integration tests?")


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        FILE.encode("cp1252"),
        FILE.replace("é", "e\u0301").encode(),
        ("\n" + FILE.replace("\n", "  \n") + "\n\n").encode(),
        FILE.replace(DESCRIPTION, json.dumps(DESCRIPTION)).encode(),
        FILE.replace(DESCRIPTION, ">-\n  " + DESCRIPTION.replace(": ", ":\n  ")).encode(),
        FILE.replace("---\n", "---\n\n", 1).encode(),
        TEXT.encode(),
    ],
    ids=range(10),
)
def test_a_file_reads_the_same_however_it_was_saved(folder, saved):
    (folder / "database.md").write_bytes(saved)
    imported(folder)
    assert texts() == [TEXT]
    (folder / "database.md").write_text(FILE, "utf-8")
    assert imported(folder) == 0


def test_facts_in_the_index_are_kept_and_its_links_are_not(folder):
    (folder / "MEMORY.md").write_text(f"{INDEX}- Deploys go out on Tuesdays.\n", "utf-8")
    imported(folder)
    assert sorted(texts()) == ["# Memory index\n\n- Deploys go out on Tuesdays.", TEXT]


@pytest.mark.slow
def test_a_renamed_file_doubles_nothing_and_an_edited_one_replaces_its_note(folder):
    imported(folder)
    (folder / "copy.md").write_text(FILE, "utf-8")
    assert imported(folder) == 0
    (folder / "database.md").write_text("Use SQLite in tests.")
    assert [imported(folder), imported(folder)] == [1, 0]
    assert texts() == ["Use SQLite in tests."]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["forget", "correct", "delete its line"])
def test_a_note_that_the_user_took_out_does_not_come_back(folder, home, how):
    imported(folder)
    id = current()[0]["id"]
    if how == "forget":
        run("forget", id, "--yes")
    elif how == "correct":
        run("retain", "--replaces", id, "Stubs are fine now.")
    else:
        run("consolidate")
        (file,) = home.glob("memories/*/MEMORY.md")
        file.write_text(re.sub(r".*Never mock.*\n", "", file.read_text("utf-8")), "utf-8")
        run("consolidate")
    assert imported(folder) == 0
    (folder / "renamed.md").write_text(FILE, "utf-8")
    (folder / "database.md").write_text(f"{FILE}\nThis holds in CI too.", "utf-8")
    assert imported(folder) == 0
    assert "Never mock" not in "".join(texts())


def test_secrets_and_terminal_controls_are_neither_shown_nor_stored(folder, home, monkeypatch):
    monkeypatch.setenv("HINDSIGHT_API_TOKEN", "marmalade-sandwich")
    token = "ghp_" + "a1B2c3D4e5F6" * 3
    (folder / "keys.md").write_text(f"\x1b[2JDeploy with {token} or marmalade-sandwich")
    said = run("import", folder).output
    assert "Deploy with" in said
    for hidden in (token, "marmalade"):
        assert hidden not in said
        assert files_holding(home, hidden) == []
    assert "\x1b" not in said


def test_a_file_that_cannot_be_read_is_named_and_the_rest_is_imported(folder):
    (folder / "huge.md").write_text("word " * 20_001)
    (folder / "binary.md").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0")
    (folder / "empty.md").write_bytes(b"")
    (folder / "link.md").symlink_to("nowhere.md")
    said = run("import", folder).stderr
    assert re.findall(r"skipped \S*/(\w+)\.md", said) == ["link", "binary", "huge"]
    assert texts() == [TEXT]


def test_another_kind_of_folder_is_refused(folder):
    Path("README.md").write_text("# The project\nIt exports invoices.")
    assert "has no MEMORY.md" in run("import", ".", code=2).stderr
    for number in range(1000):
        (folder / f"{number}.md").touch()
    assert "over 1,000 files" in run("import", folder, code=2).stderr
    assert texts() == []


def test_a_terminal_is_shown_the_notes_and_may_say_no(folder):
    assert "Never mock Postgres" in " ".join(run("import", folder, stdin="n\n", terminal=True, code=130).output.split())
    assert texts() == []


def test_with_hindsight_nothing_doubles_or_comes_back(fake, configure, folder):
    configure("memory.backend: hindsight")
    assert [imported(folder), imported(folder)] == [1, 0]
    (note,) = current()
    run("forget", note["id"], "--yes")
    assert imported(folder) == 0


def found_by_setup(cwd=None):
    (Path.home() / ".claude").mkdir(exist_ok=True)
    return run_json("setup", "--yes", cwd=cwd)["imported"]


@pytest.mark.slow
class TestFinding:
    @pytest.fixture(autouse=True)
    def _no_model_to_offer(self, configure):
        configure("memory.backend: local\nmemories.embeddingModel: none\nmemories.model: none")

    def slug(self, path):
        return re.sub(r"[^A-Za-z0-9]", "-", str(path))

    def test_a_worktree_s_subfolder_shares_the_folder_of_a_repository_with_punctuation(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(Path.home() / "work"))
        root = repository(tmp_path / "my_app.v2 (é🙂)")
        git(root, "worktree", "add", tmp_path / "tree")
        (tmp_path / "tree/src").mkdir()
        write_settings(f"work/projects/{self.slug(tmp_path)}-my-app-v2------/memory/a.md", "Ours.")
        write_settings(f"work/projects/{self.slug(tmp_path)}-my-app-v2-------old/memory/a.md", "Another's.")
        assert found_by_setup(tmp_path / "tree/src") == 1
        assert run_json("list", cwd=root)[0]["text"] == "Ours."

    def test_a_long_path_is_found_by_its_start(self, tmp_path):
        root = repository(tmp_path / ("x" * 200))
        write_settings(f".claude/projects/{self.slug(root)[:200]}-1a2b3c/memory/a.md", "Ours.")
        assert found_by_setup(root) == 1

    def test_the_user_s_setting_moves_it(self, folder):
        write_settings(".claude/settings.json", json.dumps({"autoMemoryDirectory": "~/notes"}))
        assert found_by_setup() == 1

    def test_a_project_s_setting_counts_only_once_the_project_is_trusted(self, folder):
        t.write(Path(".claude/settings.local.json"), [{"autoMemoryDirectory": str(folder)}])
        assert found_by_setup() == 0
        write_settings(".claude.json", json.dumps({"projects": {str(Path.cwd()): {"hasTrustDialogAccepted": True}}}))
        assert found_by_setup() == 1
