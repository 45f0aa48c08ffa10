"""Every transcript is found, and one that cannot be read or placed is reported to the project that it may belong to."""

import os
import re
from pathlib import Path

import pytest

from support import transcripts as t
from support.command import run
from support.helpers import stored

TALK = ["Why do the rota mails arrive twice?", "Both cron hosts run the mailer."]
HOSTS = {
    "claude-code": ".claude/projects/{name}/a.jsonl",
    "codex": ".codex/sessions/2026/a.jsonl",
    "pi": ".pi/agent/sessions/-{name}--/a.jsonl",
    "gemini": ".gemini/tmp/{hash}/chats/a.jsonl",
    "copilot": ".copilot/session-state/a/events.jsonl",
    "cursor": ".cursor/projects/{bare}/agent-transcripts/a.jsonl",
}
BY_PROJECT = ["claude-code", "pi", "gemini", "cursor"]
every_host = pytest.mark.parametrize("host", HOSTS)


def usual_path(host, folder=None):
    folder = folder or Path.cwd()
    name, hash = re.sub(r"[^A-Za-z0-9]", "-", str(folder)), t.gemini([], cwd=folder)[0]["projectHash"]
    path = Path.home() / HOSTS[host].format(name=name, bare=re.sub("-+", "-", name).strip("-"), hash=hash)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def session(host, talk=TALK):
    return t.write(usual_path(host), t.FORMATS[host](talk, cwd=Path.cwd()))


def read(memory, *paths):
    """The texts, and the reason for each path that was skipped."""
    results = memory.consolidate(paths or None).sessions
    return stored(memory), {each.source: each.detail for each in results if each.status == "skipped"}


@every_host
def test_a_session_that_opens_with_a_long_paste_is_found(opened, host):
    session(host, ["a line of a log\n" * 20_000 + TALK[0], TALK[1]])
    (prompt, reply), skipped = read(opened(settings={"memories.maxCallsPerRun": 0}))
    assert (prompt.endswith(TALK[0]), reply, skipped) == (True, TALK[1], {})


def test_a_session_that_opens_with_a_screenshot_is_found(opened):
    picture = {"type": "image", "source": {"type": "base64", "data": "QUJD" * 500_000}}
    session("claude-code", [[picture, {"type": "text", "text": TALK[0]}], TALK[1]])
    assert read(opened()) == (TALK, {})


@pytest.mark.parametrize("opening", [{"type": "file-history-snapshot"}, {"sessionId": "s", "operation": "popAll"}])
def test_a_session_that_opens_with_much_bookkeeping_is_found(opened, opening):
    t.write(usual_path("claude-code"), [*[opening] * 200, *t.claude_code(TALK, cwd=Path.cwd())])
    assert read(opened()) == (TALK, {})


def test_a_gemini_subagent_is_found(opened):
    (records,) = t.gemini(TALK, "child", Path.cwd())
    t.write(usual_path("gemini").parent / "parent/child.jsonl", [records | {"kind": "subagent"}])
    assert read(opened()) == (TALK[1:], {})


@every_host
def test_an_extension_in_capitals_is_found(opened, host):
    file = session(host)
    file.rename(file.with_suffix(".JSONL"))
    assert read(opened()) == (TALK, {})


@every_host
@pytest.mark.parametrize("level", [0, 1, 2], ids=["file", "folder", "its parent"])
def test_a_link_is_followed(opened, tmp_path, host, level):
    file = session(host)
    link = [file, *file.parents][level]
    link.symlink_to(link.rename(tmp_path / "synced"))
    assert read(opened()) == (TALK, {})


@pytest.mark.parametrize("is_named", [False, True])
def test_links_that_loop_or_lead_to_one_file_twice_give_it_once(opened, is_named):
    file = session("claude-code")
    for name, target in {"here": ".", "up": "..", "top": "/", "b.jsonl": "a.jsonl", "../again": file.parent}.items():
        (file.parent / name).symlink_to(target)
    assert [each.source for each in opened().consolidate(file.parents[1] if is_named else None).sessions] == [file]


def test_an_edited_codex_thread_is_whole_across_a_linked_folder(opened, tmp_path):
    first = t.write_rollout(Path.home() / ".codex", t.codex_thread([*TALK, "Mistake", "Made it"], cwd=Path.cwd()))
    t.codex_edit(first, 1, ["Again", "Done"], 10_000)
    first.parent.symlink_to(first.parent.rename(tmp_path / "synced"))
    assert read(opened()) == ([*TALK, "Again", "Done"], {})


@every_host
@pytest.mark.parametrize("level", [0, 1, 2, -1], ids=["file", "folder", "its parent", "the host's folder"])
def test_a_link_that_leads_nowhere_is_reported(opened, tmp_path, host, level):
    file = session(host)
    link = [file, *(each for each in file.parents if Path.home() in each.parents)][level]
    link.rename(tmp_path / "elsewhere")
    link.symlink_to(tmp_path / "unmounted")
    _, skipped = read(opened())
    assert list(skipped) == [link]
    assert "unmounted, which leads nowhere" in skipped[link]


def test_a_link_to_itself_is_reported_in_a_folder_that_was_named(opened, tmp_path):
    t.write(tmp_path / "in/a.jsonl", t.pi(TALK, cwd=Path.cwd()))
    (tmp_path / "in/b.jsonl").symlink_to("b.jsonl")
    texts, skipped = read(opened(), tmp_path / "in")
    assert (texts, list(skipped)) == (TALK, [tmp_path / "in/b.jsonl"])


def test_a_folder_that_may_not_be_listed_is_reported(opened, monkeypatch):
    folder, scandir = session("claude-code").parent, os.scandir

    def refuse(path):  # Permissions would not stop a test that runs as root.
        if str(path) == str(folder):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    assert read(opened()) == ([], {folder: "cannot be read: Permission denied"})


@every_host
@pytest.mark.parametrize(
    "content", [b"\0" * 500, b'{"v": 9, "text": "Said in a format of the future"}\n'], ids=range(2)
)
def test_a_file_that_cannot_be_read_is_reported(opened, host, content):
    usual_path(host).write_bytes(content)
    assert "not a transcript" in read(opened())[1][usual_path(host)]


@pytest.mark.slow
def test_a_session_of_a_subfolder_that_cannot_be_read_is_reported(opened):
    Path("Web App").mkdir()
    file = usual_path("claude-code", Path.cwd() / "Web App")
    file.write_text("{torn")
    assert list(read(opened())[1]) == [file]


def test_a_session_that_names_no_folder_is_reported_and_can_be_named(opened):
    memory, file = opened(), t.write(usual_path("codex"), t.codex(TALK)[1:])
    assert "does not say which folder" in read(memory)[1][file]
    assert read(memory, file) == (TALK, {})


@pytest.mark.parametrize("host", BY_PROJECT)
def test_another_project_s_damage_is_not_reported(opened, tmp_path, host):
    (tmp_path / "api-two").mkdir()
    file = usual_path(host, tmp_path / "api-two")
    file.write_text("{torn")
    file.with_name("b.jsonl").symlink_to("nowhere")
    assert read(opened()) == ([], {})


def test_a_host_s_other_files_are_not_reported(opened):
    folder = session("claude-code").parent
    t.write(folder / "sessions-index.json", [{"entries": [{"firstPrompt": TALK[0]}]}])
    t.write(folder / "a/subagents/agent-1.meta.json", [{"prompt": "Look it up"}])
    t.write(folder / "a/subagents/workflows/w/journal.jsonl", [{"prompt": "Look it up"}])
    t.write(folder / "a/tool-results/r.json", t.messages(TALK))
    t.write(folder / "titles.jsonl", [{"type": "summary", "summary": "Rota mails"}])
    t.write(folder / "begun.jsonl", [])
    (folder / "memory").symlink_to("nowhere")
    (folder / "notes.md").symlink_to("nowhere")
    assert read(opened()) == (TALK, {})


def test_the_command_names_what_it_skipped_and_reads_the_rest():
    session("claude-code").with_name("b.jsonl").write_text("{torn")
    printed = run("--backend", "local", "consolidate", terminal=True).output
    assert "b.jsonl" in printed
    assert "1 digested, 1 skipped" in printed


def test_a_file_that_cannot_be_read_fails_consolidate_but_not_setup():
    usual_path("codex").write_text("{torn")
    assert "a.jsonl" in run("setup", "codex", "--yes").stdout
    assert "line 1 is not a valid JSON record" in run("consolidate", code=2).stderr


def test_codex_s_folders_are_not_listed_again_for_each_file(opened, monkeypatch):
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    for start in range(8):
        file = t.write_rollout(Path.home() / ".codex", t.codex_thread(TALK, start, Path.cwd()))
    assert len(opened().consolidate().sessions) == 8
    assert listed.count(str(file.parent)) <= 3
