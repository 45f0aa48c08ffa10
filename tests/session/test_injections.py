"""The record of what each session was given, and that nothing forgotten stays in it."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from afterword import InputError, Item

from support import hooks
from support.command import run, run_json
from support.helpers import files_holding
from support.repositories import commit, git

NOTE, OTHER = "The staging database is called quokka.", "Releases are cut on Tuesdays."
FACT, QUESTION = "The walrus ledger was audited by the pelican team.", "Which team audited the walrus ledger?"
ERROR, FAILS = "error: unknown flag: --watch-dirs", {"command": "sitegen build --watch-dirs pages"}
SETTINGS = "memory.backend: local\nmemories.embeddingModel: none\n"


@pytest.fixture
def memory(configure, opened):
    configure(SETTINGS)
    return opened(background=False)


def given(memory, session="s"):
    return "\n".join(each.text for each in memory.injections(session))


def in_outbox(home, text):
    return [path for path in files_holding(home, text) if path.name.startswith("outbox.db")]


def remember(memory, session="old"):
    return memory.retain_many(
        [Item(FACT, speaker="user", session=session), Item("Noted.", "assistant", None, session)]
    )[0]


def learn_a_lesson(memory):
    failed = {"name": "bash", "arguments": FAILS, "status": "failed", "output": ERROR}
    worked = {"name": "bash", "arguments": {"command": "sitegen build --include pages"}, "status": "ok"}
    for number in range(2):
        with memory.session(f"earlier-{number}") as session:
            session.after_turn(f"Restyle banner {number}.", "It is restyled.", tool_calls=[failed, worked])
    memory.flush()


def test_yesterday_s_briefing_is_shown_as_it_was(memory):
    id = memory.retain(NOTE)
    remember(memory)
    then = memory.briefing()
    memory.session("s").before_turn("")
    memory.retain("The staging database is called wombat.", replaces=id)
    remember(memory, "later")
    (injection,) = memory.injections("s")
    assert (injection.trigger, injection.text) == ("start", then)
    assert id in injection.ids
    assert abs(injection.at - datetime.now(UTC)).total_seconds() < 60
    assert memory.briefing() != then


@pytest.mark.parametrize("way", ["system prompt", "kept", "not kept", "context_for", "hook"])
def test_a_hit_is_on_record_however_it_was_given(memory, configure, way):
    configure(f"{SETTINGS}memory.recallEveryTurn: true\n")
    id, session = remember(memory), memory.session("s")
    memory.retain_many(Item("Paint the shed.", "user", None, name) for name in "abc")  # These fill the briefing.
    memory.flush()
    if way == "hook":
        hooks.fire("UserPromptSubmit", "s", prompt=QUESTION)
    elif way == "context_for":
        session.context_for(QUESTION)
    else:
        if way != "system prompt":
            session.before_turn("")
        session.before_turn(QUESTION, keeps_context=way == "kept")
    (hit,) = [each for each in memory.injections("s") if each.ids == (id,)]
    assert (hit.trigger, hit.text) == ("prompt", FACT)
    assert hit.reason.endswith("Both speak of: audited, walrus, ledger, team.")


def test_a_remedy_is_on_record_with_its_error(memory):
    learn_a_lesson(memory)
    memory.session("s").after_tool("bash", FAILS, ERROR)
    (injection,) = memory.injections("s")
    assert injection.trigger == "error"
    assert "--include" in injection.text
    memory.forget(memory.retain(OTHER))
    assert memory.injections("s") == [injection]
    memory.forget(session="earlier-0")
    memory.forget(session="earlier-1")
    assert memory.injections("s") == []


@pytest.mark.slow
def test_a_note_on_a_file_names_the_file(memory):
    reason = "The carrier drops any pickup that is booked after 15:30, so later ones move to the next working day."
    git(".", "init", "-b", "main")
    commit(Path.cwd(), "Add labels", {"post/labels.py": "x = 1"})
    commit(Path.cwd(), f"Stop pickups at 15:30\n\n{reason}", {"post/pickup.py": "x = 1"})
    memory.consolidate()
    session = memory.session("s")
    session.before_turn("Some afternoon pickups never happen. Find out why.")
    assert session.after_tool("read", {"file_path": "post/pickup.py"})
    last = memory.injections("s")[-1]
    assert last.trigger == "file"
    assert "post/pickup.py" in last.reason
    assert reason in last.text


def test_a_subagent_s_briefing_is_listed_under_its_session_and_goes_with_it(memory, home):
    memory.retain(NOTE)
    hooks.fire("SessionStart", "s", source="startup")
    hooks.fire("SubagentStart", "s", agent_id="child")
    hooks.fire("SessionStart", "s/other", source="startup")
    assert [each.trigger for each in memory.injections("s")] == ["start", "subagent"]
    assert [each.trigger for each in memory.injections("s", offset=1, limit=1)] == ["subagent"]
    memory.forget(session="s")
    assert memory.injections("s") == []
    assert NOTE in given(memory, "s/other")


def test_a_briefing_that_was_prepared_keeps_its_sources(memory):
    id = memory.retain(NOTE)
    memory.retain(OTHER)
    hooks.prepare()
    hooks.fire("SessionStart", "s", source="startup")
    memory.forget(id)
    assert given(memory).splitlines()[1:] == [f"- {OTHER} ({datetime.now(UTC).astimezone().date()})"]


def test_what_was_cut_for_the_host_is_not_on_record(memory):
    for text in (NOTE, OTHER):
        memory.retain(text)
    memory.session("s").context_for("", briefing=True, fit=lambda block: block[: block.find(NOTE) + 5])
    assert OTHER in given(memory)
    assert "staging" not in given(memory)


def test_a_line_is_stored_once_for_all_sessions(memory, home):
    memory.retain(NOTE)
    for number in range(5):
        memory.session(f"s{number}").before_turn("")
    with closing(sqlite3.connect(home / "outbox.db")) as database:
        assert database.execute("SELECT count(*) FROM injected_lines").fetchone() == (1,)
    assert all(NOTE in given(memory, f"s{number}") for number in range(5))


def test_the_text_goes_after_ninety_days(memory, home, monkeypatch):
    id = memory.retain(NOTE)
    memory.session("s").context_for("", briefing=True)
    memory.retain(OTHER, replaces=id)
    later = time.time() + 91 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert memory.injections("s") == []
    memory.session("later").context_for("", briefing=True)
    with closing(sqlite3.connect(home / "outbox.db")) as database:
        assert "quokka" not in str(database.execute("SELECT text FROM injected_lines").fetchall())


def test_a_forgotten_note_leaves_the_rest_of_the_briefing(memory, home):
    id = memory.retain(NOTE)
    memory.retain(OTHER)
    remember(memory)
    before = memory.session("s").before_turn("") and given(memory)
    remember(memory, "later")
    memory.forget(id)
    assert given(memory).splitlines() == [line for line in before.splitlines() if NOTE not in line]
    assert id not in memory.injections("s")[0].ids
    assert files_holding(home, "quokka") == []


@pytest.mark.parametrize("what", ["prompt", "rule", "session", "project"])
def test_all_that_was_made_from_a_forgotten_thing_goes(memory, home, what):
    """The briefing has the rule and the session's opening, and a search gives the message."""
    with memory.session("old") as session:
        session.after_turn("From now on, never deploy the quokka service on Fridays.", "Understood.")
    memory.session("s").before_turn("")
    memory.session("t").context_for("When may the quokka service be deployed?")
    assert "quokka" in given(memory)
    assert "quokka" in given(memory, "t")
    ids = {"prompt": memory.list(kind="turn")[0].id, "rule": memory.list(kind="rule")[0].id}
    memory.forget(**{"session": {"session": "old"}, "project": {"project": True}}.get(what) or {"id": ids[what]})
    assert "quokka" not in given(memory) + given(memory, "t")
    assert files_holding(home, "quokka") == []


def test_a_global_note_goes_from_every_project_s_record(memory, opened, home):
    id, other = memory.retain(NOTE, everywhere=True), opened(project="other")
    other.retain(OTHER)
    memory.flush()
    other.session("s").before_turn("")
    assert NOTE in given(other)
    memory.forget(id)
    assert OTHER in given(other)
    assert files_holding(home, "quokka") == []


def test_each_user_has_a_record_of_their_own_until_erased(memory, home):
    ana = memory.for_user("ana")
    ana.retain(NOTE)
    ana.session("s").before_turn("")
    assert NOTE in given(ana)
    assert given(memory) == given(memory.for_user("bo")) == ""
    ana.erase()
    assert files_holding(home, "quokka") == []


@pytest.mark.parametrize("new_line", ["", "- The staging database is called wombat.\n"], ids=["deleted", "corrected"])
def test_an_edit_of_the_memory_file_takes_the_old_line(memory, home, new_line):
    for text in (NOTE, OTHER):
        memory.retain(text)
    memory.briefing()
    memory.session("s").context_for("", briefing=True)
    (file,) = home.glob("memories/*/MEMORY.md")
    file.write_text("".join(new_line if NOTE in line else line for line in file.read_text().splitlines(True)))
    assert "quokka" not in given(memory)
    assert OTHER in given(memory)
    assert in_outbox(home, "quokka") == []


def test_a_rule_that_is_deleted_from_the_memory_file_takes_its_quotations(memory, home):
    with memory.session("old") as session:
        session.after_turn("From now on, never deploy the quokka service on Fridays.", "Understood.")
    memory.briefing()
    memory.session("s").context_for("", briefing=True)
    assert given(memory).count("quokka") == 2
    (file,) = home.glob("memories/*/MEMORY.md")
    file.write_text("".join(line for line in file.read_text().splitlines(True) if "quokka" not in line))
    memory.status()
    assert in_outbox(home, "quokka") == []


def test_a_repair_applies_today_s_redaction(memory, configure, opened, home):
    memory.retain("The ticket for the outage is ACME-48151623.")
    memory.session("s").context_for("", briefing=True)
    configure(SETTINGS + "memory.secretPatterns: ['ACME-\\d+']\n")
    opened().check(repair=True)
    assert "The ticket for the outage" in given(memory)
    assert files_holding(home, "48151623") == []


def test_a_server_s_own_words_go_at_any_forget_even_while_it_is_down(fake, opened, home):
    fake.mental_models = [{"name": "Databases", "content": f"{NOTE}\n\nIt is small."}]
    memory = opened("hindsight", background=False)
    id = memory.retain(OTHER)
    remember(memory)
    memory.flush()
    memory.session("s").before_turn(QUESTION)
    assert [each.text for each in memory.injections("s")] == [memory.briefing(), FACT]
    fake.go_down()
    memory.forget(id)
    assert files_holding(home, "quokka") == []
    assert files_holding(home, "pelican") != []
    memory.forget(session="old")
    assert files_holding(home, "pelican") == []


def test_memory_that_is_off_has_no_record_and_makes_no_file(opened, home):
    memory = opened("off")
    assert memory.injections("s") == memory.changes() == memory.briefing_lines() == memory.team_notes() == []
    assert not home.exists()


@pytest.mark.parametrize("arguments", [{"session": ""}, {"session": "s", "limit": -1}, {"session": "s", "offset": "1"}])
def test_bad_arguments_are_refused(memory, arguments):
    with pytest.raises(InputError):
        memory.injections(**arguments)


def test_the_command_shows_the_record(memory):
    memory.retain(NOTE)
    with memory.session("yesterday") as session:
        session.before_turn("")
        session.after_turn("Paint the shed.", "It is painted.")
    assert NOTE in run("show", "yest", "--given").stdout
    (listed,) = run_json("show", "yesterday", "--given")
    assert list(listed) == ["at", "trigger", "reason", "text", "ids"]
    assert run_json("show", "yesterday")["injections"] == [listed]
    assert "--given" in run("show", "yesterday").stderr
    assert "No session" in run("show", "tomorrow", "--given", code=1).stderr
    assert "needs the id" in run("show", "--given", code=2).stderr
