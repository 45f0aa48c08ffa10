"""Why each line is in the briefing or left out, and what has changed."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from afterword import InputError, Item

from support import hooks
from support.command import run, run_json, screen
from support.helpers import files_holding
from support.repositories import commit, git

NOTE, OTHER = "The staging database is called quokka.", "Releases are cut on Tuesdays."
ERROR, FAILS = "error: unknown flag: --watch-dirs", "sitegen build --watch-dirs pages"


@pytest.fixture
def memory(configure, opened):
    configure("memory.backend: local\nmemories.embeddingModel: none\n")
    git(".", "init", "-b", "main")
    return opened(background=False)


def work(memory, session, *commands):
    """A command that is `FAILS` fails, unless it is given in a tuple."""
    calls = [
        {"name": "bash", "arguments": {"command": "".join(each)}}
        | ({"status": "failed", "output": ERROR} if each == FAILS else {"status": "ok"})
        for each in commands
    ]
    with memory.session(session) as opened:
        opened.after_turn(f"Restyle the banner of {session}.", "It is restyled.", tool_calls=calls)


def left_out(memory, host=None):
    return {line.text.partition(" (")[0]: line.reason for line in memory.briefing_lines(host) if not line.is_shown}


def test_the_shown_lines_are_the_briefing_with_sources_and_reasons(memory):
    id = memory.retain(NOTE)
    for session in "ab":
        work(memory, session, FAILS, "sitegen build --include pages")
    lines = memory.briefing_lines()
    assert [f"- {line.text}" for line in lines] == [each for each in memory.briefing().splitlines() if each[:1] == "-"]
    assert (lines[0].heading, lines[0].ids, lines[0].reason) == ("Saved notes", (id,), "You saved it.")
    lesson = next(line for line in lines if "--include" in line.text and "fails" in line.text)
    assert "2 sessions" in lesson.reason
    assert {memory.get(id).kind for id in lesson.ids} == {"line", "tool"}


def test_each_line_that_is_left_out_says_why(memory):
    gone, loaded, denied = "Fixtures are built by scripts/seed.py.", OTHER, "Always squash commits before merging."
    commit(Path.cwd(), "Start", {"scripts/seed.py": "", "CLAUDE.md": f"{loaded}\nNever squash commits before merging."})
    for text in (gone, loaded, denied):
        memory.retain(text)
    commit(Path.cwd(), "Drop the script", {"scripts/seed.py": None})
    reasons = left_out(memory, "claude-code")
    assert "gone" in reasons[gone]
    assert "loads" in reasons[loaded]
    assert "otherwise" in reasons[denied]
    assert set(left_out(memory, "gemini")) == set(left_out(memory)) == {gone, denied}


@pytest.mark.slow
def test_the_lines_for_a_host_are_those_that_its_hook_has_room_for(memory):
    memory.retain_many(Item(f"Service {number} keeps its ledger in bucket {number * 7919}.") for number in range(200))
    context = hooks.fire("SessionStart", "s", "codex")["hookSpecificOutput"]["additionalContext"]
    lines = memory.briefing_lines("codex")
    assert len(lines) == 200
    assert [f"- {line.text}" for line in lines if line.is_shown] == [x for x in context.splitlines() if x[:1] == "-"]
    assert len({line.reason for line in lines if not line.is_shown and "no room" in line.reason}) == 2


def test_what_the_user_removed_is_not_listed(memory):
    for session in "ab":
        work(memory, session, FAILS, "sitegen build --include pages")
    for line in memory.briefing_lines():
        memory.forget(line.ids[0])
    assert not any("sitegen" in line.text for line in memory.briefing_lines())
    assert not any(change.text for change in memory.changes())


def test_an_unknown_host_is_refused(memory):
    with pytest.raises(InputError, match="claude-code"):
        memory.briefing_lines("emacs")


def test_hindsight_s_lines_are_its_mental_models(fake, opened):
    fake.mental_models = [{"name": "Databases", "content": f"- {NOTE}\n\n{OTHER}"}]
    lines = opened("hindsight").briefing_lines("codex")
    assert [(each.heading, each.text, each.ids, each.is_shown) for each in lines] == [
        ("Databases", text, (), True) for text in (NOTE, OTHER)
    ]


@pytest.mark.parametrize("backend", ["local", "hindsight"])
def test_notes_are_learned_replaced_and_dropped(fake, configure, opened, home, backend):
    configure("memories.embeddingModel: none\n")
    memory = opened(backend)
    old, secret = memory.retain(NOTE), memory.retain("The door code is in the blue folder.")
    memory.flush()
    new = memory.retain("The staging database is called wombat.", replaces=old)
    memory.forget(secret)
    changes = memory.changes()
    assert [(each.kind, each.id) for each in changes] == [
        *[("dropped", secret), ("learned", new), ("replaced", old), ("learned", old)]
    ]
    assert (changes[0].text, changes[2].text) == ("", NOTE)
    assert "wombat" in changes[2].detail
    assert [each for start in range(5) for each in memory.changes(offset=start, limit=1)] == changes
    assert memory.changes(kind="replaced") == [changes[2]]
    assert memory.changes(since=changes[2].at - timedelta(microseconds=2)) == changes[:3]
    assert files_holding(home, "blue folder") == []


def test_a_line_that_was_deleted_from_the_memory_file_shows_no_text(memory, home):
    memory.retain(NOTE)
    memory.briefing()
    (file,) = home.glob("memories/*/MEMORY.md")
    file.write_text("".join(line for line in file.read_text().splitlines(True) if NOTE not in line))
    assert [(each.kind, each.text) for each in memory.changes()] == [("dropped", "")]


def test_only_a_repeat_of_a_failure_counts_and_once_for_each_session(memory, home):
    for session in "abc":
        work(memory, session, FAILS, FAILS)
    failures = memory.changes(kind="failed")
    assert [(each.session, each.text) for each in failures] == [("c", FAILS), ("b", FAILS)]
    assert "--watch-dirs" in failures[0].detail
    assert memory.get(failures[0].id).kind == "tool"
    memory.forget(session="a")
    assert [each.session for each in memory.changes(kind="failed")] == ["c"]
    memory.forget(project=True)
    assert files_holding(home, "watch-dirs") == []


def test_a_lesson_is_dropped_when_its_command_works_again(memory):
    for session in "ab":
        work(memory, session, FAILS, "sitegen build --include pages")
    (learned,) = memory.changes(kind="learned")
    assert memory.changes(kind="dropped") == []
    work(memory, "c", (FAILS,))
    (dropped,) = memory.changes(kind="dropped")
    assert (dropped.id, dropped.text) == (learned.id, learned.text)
    assert dropped.at > learned.at


def test_an_unknown_kind_is_refused(memory):
    with pytest.raises(InputError, match="learned"):
        memory.changes(kind="forgotten")


def test_pages_of_sessions_follow_their_last_messages_after_a_forget(memory):
    start = datetime(2026, 1, 1, tzinfo=UTC)
    days = {"a": (1, 9), "b": (2, 3), "c": (4, 5), "d": (0, 6), "e": (8,)}
    items = [Item(f"Day {day}.", "assistant", start + timedelta(day), name) for name in days for day in days[name]]
    memory.forget(memory.retain_many(items)[1])
    memory.forget(session="e")
    for size in (1, 2, 3):
        assert [each.id for at in range(0, 6, size) for each in memory.sessions(offset=at, limit=size)] == list("dcba")


def test_the_commands_give_reasons_and_changes(memory):
    id = memory.retain(NOTE)
    assert "  Why: You saved it." in screen("show", "--why")
    assert run("show", "--why").stdout.split("\t")[::3] == ["shown", "You saved it."]
    assert run_json("show", "--why", "--host", "codex")[0]["ids"] == [id]
    assert [each["kind"] for each in run_json("changes", "--since", "1w")] == ["learned"]
    assert f"  {NOTE}" in screen("changes")
    assert "--given" in run("show", id, "--why", code=2).stderr
