"""No acknowledged write is lost or misrouted, and deadlines hold, whatever happens to the process or its files."""

import json
import shutil
import socket
import sqlite3
import threading
import time
from contextlib import closing, contextmanager, suppress

import httpx
import pytest

from afterword import Memory, StorageError, UnavailableError
from afterword._engine import capture
from afterword.integrations._adapter import begin_turn

from support.endpoint import endpoint
from support.helpers import cli, cli_json, consolidate, eventually, files_holding, found, python, stored
from support.scripted_model import ScriptedModel

NOMAD = "We deploy with Nomad."


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield


@pytest.mark.slow
@pytest.mark.parametrize("embedding", ["none", ""])
def test_a_forked_child_keeps_its_turns_after_its_parent_closes(opened, monkeypatch, embedding):
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", embedding)
    program = """
import os, sys, afterword
memory = afterword.Memory.open(backend="local")
memory.retain("We deploy with Nomad.")
memory.recall("deploy")
parent_has_closed, signal = os.pipe()
if child := os.fork():
    memory.close()
    os.write(signal, b"x")
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
os.read(parent_has_closed, 1)
session = memory.session("child")
for number in range(20):
    session.after_turn(f"Question {number}", "")
memory.flush()
print(memory.recall("deploy")[0].text, memory.status().last_error)
"""
    run = python(program)
    assert run.stdout == f"{NOMAD} None\n", run.stderr
    assert run.returncode == 0
    assert len(stored(opened())) == 21


@pytest.mark.slow
def test_forking_while_workers_are_busy_loses_nothing(opened, monkeypatch):
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")
    program = """
import os, afterword
memory = afterword.Memory.open(backend="local")
children = []
for number in range(15):
    memory.retain(f"Parent {number}")
    if not (child := os.fork()):
        memory.retain(f"Child {number}")
        memory.flush()
        os._exit(0)
    children.append(child)
print([os.waitpid(child, 0)[1] for child in children])
memory.flush()
"""
    assert python(program).stdout == f"{[0] * 15}\n"
    assert len(stored(opened())) == 30


@pytest.mark.slow
def test_a_deleted_agent_dir_gives_a_fresh_start(opened, home):
    memory = opened()
    memory.retain(NOMAD)
    session = memory.session("s")
    assert NOMAD in session.before_turn("How do we deploy?").system_prompt
    memory.flush()
    shutil.rmtree(home)
    assert NOMAD not in session.before_turn("And now?").system_prompt
    session.after_turn("We ship with Dokku.", "Noted.")
    memory.flush()
    assert found(memory, "deploy Nomad Dokku")[0] == "We ship with Dokku."
    assert [entry["text"] for entry in cli_json("--backend", "local", "list")] == ["We ship with Dokku.", "Noted."]
    assert files_holding(home, "Nomad") == []


def test_a_deleted_config_file_is_reported(opened, configure, home):
    configure("memory.backend: local")
    memory = opened(None)
    shutil.rmtree(home)
    memory.session().after_turn("Hello", "Hi")
    assert "is gone, so memory is off" in memory.status().last_error


@pytest.mark.parametrize("refuses_files", [False, True])
@pytest.mark.parametrize("then", ["hindsight", "off"])
@pytest.mark.slow
def test_a_turn_that_the_disk_refused_keeps_its_address(
    fake, opened, home, configure, monkeypatch, refuses_files, then
):
    def refuse(*arguments):
        raise StorageError("The disk is full.")

    configure("memory.recallDeadlineMs: 1")
    memory = opened()
    memory.status()
    if refuses_files:
        monkeypatch.setattr(capture, "write_atomically", refuse)
    with locked(home / "outbox.db"):
        memory.session("s").after_turn("For this machine only", "")
    memory.switch(then)
    memory.session("s").after_turn("For the server", "")
    memory.close()
    assert [entry.text for entry in opened().list()] == ["For this machine only"]
    assert fake.texts() == (["For the server"] if then == "hindsight" else [])


@pytest.mark.slow
def test_a_turn_that_waits_in_a_file_can_be_forgotten(opened, home, configure):
    configure("memory.recallDeadlineMs: 1")
    memory = opened()
    memory.status()
    with locked(home / "outbox.db"):
        memory.session("s").after_turn(NOMAD, "")
    assert files_holding(home, "Nomad")
    assert opened(background=False).forget(session="s") == 1
    assert files_holding(home, "Nomad") == []


@pytest.mark.slow
def test_a_locked_queue_holds_up_no_call_and_costs_no_turn(opened, home, configure):
    """Without the deadlines each call would wait five seconds, so the bound is far from what is measured."""
    configure("memory: {recallDeadlineMs: 500, closeDeadlineMs: 200}\nmemories.embeddingModel: none")
    memory = opened()
    memory.retain(NOMAD)
    memory.flush()
    session = memory.session("s")
    with locked(home / "outbox.db"):
        for call in (lambda: session.before_turn("Hello"), lambda: session.after_turn("Hello", "Hi"), memory.close):
            started = time.monotonic()
            call()
            assert time.monotonic() - started < 4
    assert [entry.text for entry in opened().list()] == [NOMAD, "Hello", "Hi"]


def test_a_fault_is_recorded_for_other_processes_whatever_its_words(fake, opened):
    fake.fault = lambda request: httpx.Response(500, json={"detail": "blocked by the firewall"})
    opened("hindsight").session().before_turn("Hello")
    fake.come_up()
    assert "blocked by the firewall" in opened("hindsight").status().last_error


@pytest.mark.parametrize("backend", ["local", "hindsight"])
def test_two_imports_that_use_the_same_ids_are_both_kept_and_can_be_repeated(fake, opened, backend):
    memory = opened(backend)
    for _ in range(2):
        assert memory.import_lines(['{"id": 1, "text": "First"}']) == ["1"]
        memory.import_lines(['{"id": 1, "text": "Second"}', '{"id": 1, "text": "Third"}'])
    assert sorted(entry.text for entry in memory.list()) == ["First", "Second", "Third"]


@pytest.mark.slow
def test_an_import_warns_of_keys_that_it_ignores():
    run = cli("--backend", "local", "import", stdin=json.dumps({"text": "Hello", "timestamp": "2026-03-01"}))
    assert "warning: <stdin> has keys that were ignored: timestamp." in run.stderr


@pytest.mark.slow
def test_an_export_of_notes_has_no_message_quotation_or_global_note(opened, session_file, tmp_path):
    memory = opened(model=ScriptedModel(("decision", "The job queue is in Postgres.", "job queue in Postgres, grr")))
    consolidate(
        memory, session_file(["Keep the job queue in Postgres, grr.", "Yes", "Never push to main again.", "Yes"])
    )
    memory.retain(NOMAD, replaces=memory.retain("We deploy by hand."))
    memory.retain("I like grr noises.", everywhere=True)
    exported = cli("--backend", "local", "export", "--notes").stdout
    assert "grr" not in exported
    teammate = opened(home=tmp_path / "teammate")
    teammate.import_lines(exported.splitlines())
    assert [entry.text for entry in teammate.list()] == [
        "The job queue is in Postgres.",
        "Never push to main again.",
        NOMAD,
    ]
    assert "### Decisions\n- The job queue is in Postgres." in teammate.briefing()


@pytest.fixture
def slow_first_recall(fake, opened, configure):
    """A memory whose server answers only once the returned function has been called."""
    configure("memory.recallDeadlineMs: 200")
    memory, release = opened("hindsight"), threading.Event()
    memory.retain(NOMAD)
    memory.flush()
    fake.fault = lambda request: release.wait(60) and None

    def answer():
        release.set()
        eventually(lambda: not any(thread.name == "afterword-call" for thread in threading.enumerate()))

    yield memory, answer
    release.set()


def test_a_late_first_recall_arrives_once_with_the_next_turn_that_it_is_ready_for(slow_first_recall):
    memory, answer = slow_first_recall
    session = memory.session("s")
    early = [session.before_turn("How do we deploy?"), session.before_turn("Well?")]
    assert [turn.degraded for turn in early] == [True, True]
    answer()
    turn = session.before_turn("Thanks")
    assert NOMAD in turn.context
    assert turn.system_prompt == early[0].system_prompt
    assert not turn.degraded
    assert session.before_turn("Bye").context == ""


def test_an_adapter_gets_a_late_first_recall_in_its_system_prompt(slow_first_recall):
    memory, answer = slow_first_recall
    assert begin_turn(memory.session("s"), "How do we deploy?").degraded
    answer()
    assert NOMAD in begin_turn(memory.session("s"), "Thanks").system_prompt


def test_a_briefing_that_one_process_went_without_is_given_by_the_next(opened, configure, home):
    with opened() as memory:
        memory.retain(NOMAD)
    configure("memory.recallDeadlineMs: 100")
    with opened(background=False) as memory, locked(home / "local.db"):
        memory.retain("This write is in the way of the read.")
        assert memory.session("s").before_turn("").degraded
    configure("memory.recallDeadlineMs: 30000")
    assert NOMAD in opened(background=False).session("s").context_for("Hello")
    assert NOMAD not in opened(background=False).session("s").context_for("Hello")


def test_a_numeric_session_and_a_huge_fact_from_a_server_are_bounded_text(fake, opened):
    fact = {"id": "f", "text": "deploy " * 30_000, "metadata": {"session_id": 7, "speaker": ["x"]}}
    reply = {"results": [fact] * 3, "items": [], "text": "so " * 70_000, "based_on": {"memories": [fact] * 3}}
    fake.fault = lambda request: httpx.Response(200, json=reply)
    session = opened("hindsight").session()
    texts = [session.call_tool(name, {"query": "deploy"}) for name in ("recall", "reflect")]
    for text in [*texts, session.before_turn("deploy").system_prompt]:
        assert "session 7" in text
        assert len(text) < 100_000


def test_secrets_that_another_client_left_on_a_server_are_not_passed_on(fake, opened):
    said = "To deploy, use DB_PASSWORD=hunter2-x9Qz"
    fact = {"id": "f", "text": said, "metadata": {"speaker": said}}
    model = {"name": "Deploying", "content": said, "tag": "t"}
    reply = {"results": [fact], "items": [model], "text": said, "based_on": {"memories": [fact]}}
    fake.fault = lambda request: httpx.Response(200, json=reply)
    memory = opened("hindsight")
    for result in (memory.recall("deploy"), memory.reflect("deploy"), memory.briefing()):
        assert "DB_PASSWORD=[REDACTED]" in repr(result)
        assert "hunter2" not in repr(result)


def test_a_server_that_drips_its_headers_does_not_outlast_the_timeout(configure):
    """The headers never end, so without a bound on the whole request this would not return."""
    done = threading.Event()

    def drip(listener):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not done.wait(0.05):
                connection.sendall(b"a")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drip, args=(listener,), daemon=True).start()
        configure(f"hindsight: {{apiUrl: 'http://127.0.0.1:{listener.getsockname()[1]}', recallTimeoutMs: 300}}")
        with Memory.open(backend="hindsight") as memory, pytest.raises(UnavailableError, match=r"within 0\.3 s"):
            memory.recall("deploy")
        done.set()


@pytest.mark.slow
def test_a_model_call_that_outlasts_a_short_program_is_not_thrown_away(opened):
    scripted = ScriptedModel(("decision", "Billing uses Quuxpay.", "We bill through Quuxpay"))
    settings = {"memory.closeDeadlineMs": 1000, "memories.embeddingModel": "none"}
    with endpoint(lambda prompt: time.sleep(2) or scripted(prompt)) as model:
        done = python(
            "from afterword import Memory\n"
            f"with Memory.open(backend='local', model={model.url!r}, settings={settings}) as memory:\n"
            "    memory.session('s').after_turn('We bill through Quuxpay.', 'Noted.')"
        )
    assert done.stderr == ""
    notes = [entry.text for entry in opened().list(kind="note")]
    # On a very slow machine the deadline may pass first, and then no call may begin.
    assert notes == ["Billing uses Quuxpay."] * len(model.prompts)
