"""A program can do all that the command line does. The conformance suite has the cases that every backend shares."""

import asyncio
import threading

import pytest

from afterword import AsyncMemory, InputError, Item, Memory

from support import transcripts as t
from support.helpers import cli, cli_json, stored
from support.scripted_model import ScriptedModel

NOMAD = "We deploy with Nomad."
GOAL = "Keep the job queue in Postgres, because it shares the invoice's transaction."
DECISION = ("decision", "The job queue is in Postgres.", "job queue in Postgres")


@pytest.mark.slow
def test_the_briefing_the_list_and_the_export_are_what_the_commands_print(opened, session_file, configure):
    configure("memory.backend: local")
    memory = opened()
    memory.retain(NOMAD)
    memory.consolidate(session_file(["Never push to main again.", "Understood."]), one_project=True)
    assert NOMAD in memory.briefing()
    assert cli("show").stdout == memory.briefing() + "\n"
    assert [entry["id"] for entry in cli_json("list")] == [entry.id for entry in memory.list()]
    assert cli("export").stdout.splitlines() == memory.export()


def test_while_off_every_call_gives_nothing_and_creates_nothing(opened, session_file, home):
    memory = opened("off")
    assert memory.briefing() == ""
    assert memory.list() == []
    assert memory.get("x") is None
    assert memory.consolidate(session_file(["Hello", "Hi"])).sessions == []
    assert len(memory.export()) == 1
    assert memory.import_lines(['{"text": "Hello"}']) == [""]
    assert memory.deliver() == []
    assert not memory.has_pending_work
    memory.maintain()
    assert [check.verdict for check in memory.check() if check.name == "backend"] == ["warning"]
    assert not home.exists()


def test_a_note_that_a_model_made_comes_with_the_message_that_it_was_made_from(opened, session_file):
    memory = opened(model=ScriptedModel(DECISION))
    memory.consolidate(session_file(["Hello", "Hi", GOAL, "Done.", "Thanks", "Bye"]), one_project=True)
    (note,) = memory.list(kind="note")
    assert note.kind == "decision"
    assert memory.list(kind="decision") == [note]
    entry = memory.get(note.id, context=1)
    assert [each.text for each in (*entry.before, *entry.after)] == [GOAL, "Done."]


def test_consolidate_files_each_transcript_under_its_own_project_with_the_same_model(opened, session_file, tmp_path):
    web = tmp_path / "web"
    web.mkdir()
    memory = opened(model=ScriptedModel(DECISION))
    report = memory.consolidate(str(session_file([GOAL, "Done."], cwd=web).parent))
    assert report.model_calls > 0
    assert memory.list() == []
    assert DECISION[1] in opened(cwd=web).briefing()


def test_a_declined_consolidation_calls_no_model(opened, session_file):
    model, estimates = ScriptedModel(DECISION), []
    memory = opened(model=model, background=False)
    report = memory.consolidate(session_file([GOAL, "Done."]), one_project=True, approve=estimates.append)
    assert [estimate.sessions for estimate in estimates] == [1]
    assert [result.status for result in report.sessions] == ["pending"]
    memory.flush()
    assert model.prompts == []
    assert memory.consolidate([]).model_calls > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda memory: memory.get("x", context=-1), "context must be a whole number"),
        (lambda memory: memory.list(since="yesterday"), "since must be an aware datetime"),
        (lambda memory: memory.consolidate("nowhere"), "no file or folder at nowhere"),
        (lambda memory: memory.consolidate(""), "paths must be a file or a folder"),
        (lambda memory: memory.consolidate([], approve=asyncio.sleep), "not an async one"),
        (lambda memory: memory.forget(project="shop"), "project must be True or False"),
        (lambda memory: memory.list(kind="notes"), "no kind 'notes'"),
        (lambda memory: memory.flush(None), "timeout must be a number"),
        (lambda memory: memory.import_lines("export.jsonl"), "lines of text"),
        (lambda memory: memory.import_lines([b"{}"]), "lines of text"),
        (lambda memory: memory.import_lines(['{"text": "Fine"}', "{"]), "line 2: not valid JSON"),
    ],
)
def test_a_bad_argument_is_named(opened, call, message):
    with pytest.raises(InputError, match=message):
        call(opened())
    assert opened().list() == []


def test_without_background_work_one_process_queues_and_another_maintains(opened):
    threads = set(threading.enumerate())
    with Memory.open(backend="local", background=False) as memory:
        memory.session("s").after_turn("Hello", "Hi")
    with Memory.open(backend="local", background=False) as memory:
        assert memory.has_pending_work
        assert set(threading.enumerate()) <= threads
    worker = opened(background=False)
    assert stored(worker) == []
    worker.maintain()
    assert stored(worker) == ["Hello", "Hi"]
    assert not worker.has_pending_work


def test_a_saved_switch_is_followed_by_other_memories(opened):
    session = opened(None).session()
    assert session.tools() == []
    opened(None).switch("local", save=True)
    assert [tool.name for tool in session.tools()] == ["retain", "recall", "reflect"]


def test_progress_is_reported(opened, session_file):
    steps = set()
    memory = opened(background=False, progress=lambda what, done, total: steps.add(what))
    memory.consolidate(session_file(t.filler(2)), one_project=True)
    memory.flush()
    assert steps == {"Reading", "Embedding"}


def test_the_async_calls_give_the_same_results(session_file):
    async def use():
        async with AsyncMemory.open(backend="local") as memory:
            (id,) = await memory.retain_many([Item(NOMAD)])
            await memory.consolidate(session_file(["Hello", "Hi"]), one_project=True)
            assert NOMAD in await memory.briefing()
            assert [entry.text for entry in await memory.list()] == ["Hello", "Hi", NOMAD]
            assert (await memory.get(id)).text == NOMAD
            assert len(await memory.export()) == 4

    asyncio.run(use())
