"""An agent dir of format 2, with its transcripts and an export. The fixture's README says what it holds."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from afterword import Memory

from support import ROOT
from support.helpers import files_holding

FIXTURE = ROOT / "tests/fixtures/format-2"
EXPORT = (FIXTURE / "export.jsonl").read_text(encoding="utf-8").splitlines()
EXPORTED = [json.loads(line) for line in EXPORT[1:]]
FORGOTTEN = {"message": "quokka", "call": "lemur", "note": "narwhal", "session": "wombat", "project": "pangolin"}
NEVER_STORED = {"config": "ocelot", "no hook": "okapi", "variable": "tapir", "switch": "ibex", "exclude": "gecko"}
GONE = FORGOTTEN | NEVER_STORED | {"user": "dingo"}


@pytest.fixture
def transcripts(tmp_path):
    """The transcripts, in the hosts' own folders and with new modification times."""
    for host in ("claude", "codex"):
        shutil.copytree(FIXTURE / "transcripts" / host, tmp_path / f"user/.{host}", copy_function=shutil.copyfile)
    return sorted((tmp_path / "user").rglob("*.jsonl"))


@pytest.fixture
def upgraded(fake, opened, home, transcripts):
    """Opens a copy of the agent dir, as if it had always been here. The fake server has its Hindsight address."""
    shutil.copytree(FIXTURE / "home", home)
    user = str(Path.home())
    for file in home.rglob("*.json"):
        file.write_text(file.read_text().replace("/srv/agent", str(home)).replace("/srv/user", user))
    with closing(sqlite3.connect(home / "outbox.db")) as db, db:
        db.execute("UPDATE pauses SET config = ? WHERE config IS NOT NULL", [str(home / "config.yml")])
        db.execute("UPDATE session_files SET transcript = replace(transcript, '/srv/user', ?)", [user])
    return lambda backend=None, cwd="/srv/billing", **options: opened(backend, cwd=cwd, **options)


def messages(memory):
    return {entry.id: (entry.session, entry.speaker, entry.text) for entry in memory.list() if entry.kind == "turn"}


def texts(memory):
    return [entry.text for entry in memory.list() if entry.kind != "global"]


def calls(memory):
    """How many tool calls each session has."""
    records = [json.loads(line) for line in list(memory.export())[1:]]
    attached = [each for record in records for each in record.get("details", {}).get("attached", ())]
    return Counter(each["session"] for each in attached if each["kind"] == "tool")


def test_every_message_and_note_keeps_its_id(upgraded):
    memory = upgraded()
    assert len(EXPORTED) > 60
    for record in EXPORTED:
        entry = memory.get(record["id"])
        assert (entry.text, entry.session) == (record["text"], record["session"])


def test_replacements_and_edits_hold_whether_or_not_they_had_been_read(upgraded):
    briefing = upgraded().briefing()
    for current in ("Kubernetes", "short commit messages", "Refunds go through the ledger", "numbered without gaps"):
        assert current in briefing
    assert "Nomad" not in briefing
    assert "Backups" not in briefing


def test_each_user_keeps_a_memory_and_an_erased_one_has_none(upgraded):
    memory = upgraded(project="support")
    for user, pet in (("ana", "greyhound"), ("ben", "tortoise")):
        said = [f"I adopted a {pet}.", "Congratulations.", "yes", "Done.", "yes", "Done.", f"Has a {pet}."]
        assert texts(memory.for_user(user)) == said
    assert texts(memory.for_user("cy")) == texts(memory) == []


def test_an_open_conversation_goes_on_and_may_repeat_itself(upgraded):
    ana = upgraded(project="support", user="ana")
    with ana.session("chat-ana") as session:
        session.after_turn("yes", "Done.")
    assert texts(ana).count("yes") == 3


@pytest.mark.slow
def test_queued_writes_and_a_forget_reach_the_server(upgraded, fake):
    memory = upgraded("hindsight", project="team")
    memory.deliver(retry=True)
    for text in ("releases go out on Tuesdays", "Who reviews the schema?", "Priya reviews the schema."):
        assert "".join(fake.texts()).count(text) == 1
    status = memory.status()
    assert (status.queued, status.held, status.warnings) == (0, 0, [])


def test_a_waiting_turn_is_stored(upgraded):
    memory = upgraded(project="kiosk")
    with memory.session("locked") as session:
        session.after_turn("Any news?", "The queue is stuck.")
    assert texts(memory)[:3] == ["The kiosk prints receipts twice.", "I will look at the printer queue.", "Any news?"]


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
def test_reading_the_transcripts_again_doubles_nothing_and_brings_nothing_back(upgraded, transcripts, home, order):
    memory = upgraded()
    memory.flush()
    before, calls_before = messages(memory), calls(memory)
    for file in transcripts[::order]:
        memory.consolidate(file)
    after = messages(memory)
    assert {id: after.get(id) for id in before} == before
    # Hooks are not told what the agent says before a tool call.
    added = sorted(text for id, (_, _, text) in after.items() if id not in before)
    assert added == ["I will profile the export.", "I will profile the ledger."]
    assert calls_before["both"] == 3
    assert calls(memory) == calls_before | Counter(unread=1)
    assert texts(upgraded(cwd="/srv/payroll")) == ["Run the payslips on Fridays.", "Payslips run on Fridays."]
    assert [what for what, word in GONE.items() if files_holding(home, word)] == []


def test_an_import_and_then_its_transcripts_double_nothing(transcripts, configure):
    configure("memory.backend: local\nmemories.embeddingModel: none")
    whole = [file for file in transcripts if not any(word in file.read_text() for word in GONE.values())]
    # A fork's original has a forgotten message, and these two are not in the export.
    whole = [file for file in whole if file.stem not in ("unread", "payroll-later")]
    with Memory.open(cwd="/srv/billing") as memory:
        memory.import_lines(EXPORT)
        before, calls_before = messages(memory), calls(memory)
        assert before.keys() == {record["id"] for record in EXPORTED if record["kind"] == "turn"}
        memory.consolidate(whole)
        after = messages(memory)
        assert calls(memory) == calls_before
    assert {id: after.get(id) for id in before} == before
    added = sorted(text for id, (_, _, text) in after.items() if id not in before)
    assert added == ["I will profile the export.", "I will profile the ledger."]


@pytest.mark.parametrize("forgets_first", [False, True])
@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize("project", ["misfiled", "doubled"])
def test_history_that_was_stored_under_a_fork_goes_with_its_original(opened, home, project, order, forgets_first):
    forks = FIXTURE.with_name("format-2-forks")
    shutil.copytree(forks / "home", home)
    memory = opened(project=project, settings={"memories.embeddingModel": "none"})
    if forgets_first:
        memory.forget(session="original")
    for file in sorted(forks.glob("*.jsonl"))[::order]:
        memory.consolidate(file)
    if not forgets_first:
        assert sorted(texts(memory)) == [
            "Fine.",
            "Noted.",
            "Plan A.",
            "The door code is quince.",
            "Try plan B.",
            "Trying.",
        ]
        memory.forget(session="original")
    assert texts(memory) == ["Try plan B.", "Trying."]
