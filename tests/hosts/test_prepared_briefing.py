"""A session's first hook gives the briefing that the worker left, for as long as that is the true one."""

import json
import os
from pathlib import Path

import pytest

from support import hooks
from support.helpers import cli, eventually, files_holding, workers

NOTE = "The staging database is called quokka."
OTHER = "Releases are cut on Tuesdays."


def start(session, **variables):
    """A real process. Returns its context, and whether it opened memory for that."""
    event = {"hook_event_name": "SessionStart", "session_id": session, "source": "startup", "cwd": str(Path.cwd())}
    variables = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"} | variables
    run = cli("hook", "claude-code", stdin=json.dumps(event), env=variables)
    return run.stdout, "afterword._memory" in run.stderr


def briefing():
    return hooks.fire("SessionStart", "next").get("hookSpecificOutput", {}).get("additionalContext", "")


@pytest.fixture(autouse=True)
def note_id(configure, home, opened):
    configure("memory.backend: local\nmemories.embeddingModel: none\n")
    with opened() as memory:
        id = memory.retain(NOTE)
    start("first")
    eventually(lambda: not workers(home))
    yield id
    eventually(lambda: not workers(home))


@pytest.mark.slow
def test_a_new_session_opens_nothing_though_its_host_set_new_variables():
    context, was_opened = start("second", HOST_SESSION="2")
    assert NOTE in context
    assert not was_opened
    assert start("second", HOST_SESSION="2") == ("", False)
    assert start("third", AFTERWORD_BACKEND="off") == ("", True)


@pytest.mark.slow
def test_a_forget_takes_it_from_the_disk(opened, home, note_id):
    opened().forget(note_id)
    assert files_holding(home, "quokka") == []
    assert briefing() == ""


@pytest.mark.slow
def test_a_write_that_is_still_queued_is_briefed(opened):
    opened(background=False).retain(OTHER)
    assert OTHER in briefing()


@pytest.mark.slow
def test_a_global_note_from_another_project_is_briefed(opened):
    with opened(project="elsewhere") as memory:
        memory.retain(OTHER, everywhere=True)
    assert OTHER in briefing()


@pytest.mark.slow
def test_an_edit_of_the_memory_file_is_briefed(home):
    (file,) = home.glob("memories/*/MEMORY.md")
    file.write_text(file.read_text().replace("quokka", "wombat"))
    context = briefing()
    assert "wombat" in context
    assert "quokka" not in context


@pytest.mark.slow
def test_a_variable_that_the_file_names_counts(configure, home):
    configure("memory.backend: ${CHOICE}\nmemories.embeddingModel: none\n")
    assert NOTE in start("second", CHOICE="local")[0]
    assert start("third", CHOICE="off")[0] == ""
