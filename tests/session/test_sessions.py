import asyncio
import json
import threading
import time
from datetime import datetime
from pathlib import Path

import httpx
import jsonschema
import pytest

from afterword import AsyncMemory, InputError, Item, Session

from support.helpers import backend_of, eventually, files_holding, found, python, stored, written

NOMAD = "We deploy with Nomad."


def test_off_means_no_thread_store_or_request(fake, opened, home):
    before = set(threading.enumerate())
    memory = opened("off")
    with memory.session("s") as session:
        turn = session.before_turn("Hello")
        session.after_turn("Hello", "Hi")
        session.reset()
        assert turn.system_prompt == ""
        assert turn.context == ""
        assert turn.tools == []
        assert session.before_compaction() == ""
        assert "memory is off" in session.call_tool("recall", {"query": "x"}).lower()
    memory.flush()
    assert memory.retain(NOMAD) == ""
    assert memory.recall("deploy") == []
    assert memory.forget("x") == 0
    assert memory.status().backend == "off"
    assert not home.exists()
    assert fake.requests == []
    assert set(threading.enumerate()) - before == set()


def test_an_empty_memory_says_nothing(opened):
    assert opened().session().before_turn("Hello").system_prompt == ""


def test_turns_go_out_every_third_turn(fake, opened):
    memory = opened("hindsight")
    session = memory.session("s")
    for number in range(2):
        session.after_turn(f"Question {number}", f"Answer {number}")
    assert memory.status().held == 4
    assert fake.texts() == []
    session.after_turn("Question 2", "Answer 2")
    eventually(lambda: len(fake.texts()) == 6)


@pytest.mark.parametrize("boundary", [Session.close, Session.reset, Session.before_compaction])
def test_a_boundary_retains_what_was_waiting(fake, opened, boundary):
    session = opened("hindsight").session("s")
    session.after_turn("Question", "Answer")
    boundary(session)
    eventually(lambda: fake.texts() == ["Question", "Answer"])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["memory.close()", "pass", "os.kill(os.getpid(), 9)"])
def test_two_turns_survive_any_ending(opened, ending):
    talk = "session.after_turn('yes', 'One'); session.after_turn('yes', 'Two')"
    python(
        "import os, afterword; memory = afterword.Memory.open(backend='local'); session ="
        f" memory.session('s'); {talk}; {ending}"
    )
    memory = opened()
    memory.flush()
    assert stored(memory) == ["yes", "One", "yes", "Two"]


@pytest.mark.slow
def test_the_count_of_held_turns_and_the_system_prompt_persist_across_processes(opened):
    memory = opened()
    memory.retain(NOMAD)
    turn = (
        "s = afterword.Memory.open(backend='local').session('s'); print(s.before_turn('deploy').system_prompt);"
        " s.after_turn('q', 'a')"
    )
    held, prompts = [], set()
    for number in range(4):
        prompts.add(python(f"import afterword; {turn}").stdout)
        held.append(memory.status().held)
        memory.retain(f"Deploy rule {number} applies.")
    assert held == [2, 4, 0, 2]
    assert len(prompts) == 1
    assert NOMAD in prompts.pop()


def test_content_blocks_count_as_their_text(opened):
    memory = opened()
    memory.session().after_turn([{"type": "text", "text": "Question"}, {"type": "image"}], None)
    memory.flush()
    assert stored(memory) == ["Question"]


def test_earlier_turns_survive_a_compaction(fake, opened):
    memory = opened("hindsight")
    session = memory.session("s")
    session.after_turn("Early", "One")
    session.before_compaction()
    session.after_turn("Late", "Two")
    memory.flush()
    assert fake.texts() == ["Early", "One", "Late", "Two"]


def test_the_system_prompt_is_fixed_within_a_session_and_the_next_session_sees_a_new_note(opened):
    memory = opened()
    memory.retain(NOMAD)
    session = memory.session("one")
    first = session.before_turn("How do we deploy?")
    session.call_tool("retain", {"text": "Staging is rebuilt on Sundays."})
    assert session.before_turn("And staging?") == first
    assert "Sundays" in memory.session("two").before_turn("Hello").system_prompt
    session.command("/memory reload")
    assert "Sundays" in session.before_turn("Hello").system_prompt


@pytest.mark.slow
def test_a_new_note_is_briefed_even_when_the_summary_is_too_big_to_rewrite_at_once(opened):
    memory = opened()
    memory.retain_many(Item(f"Shelf {number} holds crate {number}.") for number in range(400))
    memory.flush()
    memory.retain(NOMAD)
    assert NOMAD in memory.session().before_turn("").system_prompt


def test_recalled_text_is_never_stored_again(opened):
    memory = opened()
    memory.retain(NOMAD)
    session = memory.session()
    block = session.before_turn("deploy").system_prompt
    assert NOMAD in block
    session.after_turn(f"{block}\nShip it", f"Shipped.\n{block[:-30]}")
    memory.flush()
    assert stored(memory) == [NOMAD, "Ship it", "Shipped."]


@pytest.mark.slow
def test_a_live_session_reaches_the_summary_without_a_flush(opened, home, configure):
    configure("memory.retainEveryNTurns: 1")
    opened().session("s").after_turn("From now on, round invoices half to even.", "Understood.")
    eventually(lambda: "- “From now on, round invoices half to even.” (" in written(home, "memory_summary.md"))


def test_recall_on_every_turn_goes_to_context(opened, configure):
    configure("memory.recallEveryTurn: true")
    memory = opened()
    memory.retain_many([Item(NOMAD, speaker="Ana")])
    session = memory.session()
    first, second = session.before_turn("Hello there"), session.before_turn("How do we deploy?")
    assert first.context == ""
    assert second.system_prompt == first.system_prompt
    assert NOMAD in second.context


def test_automatic_recall_and_retain_can_be_turned_off(fake, opened, configure):
    configure("memory: {autoRecall: false, autoRetain: false}")
    memory = opened("hindsight")
    session = memory.session()
    assert len(session.before_turn("deploy").tools) == 3
    session.after_turn("Question", "Answer")
    memory.flush()
    assert fake.bodies("recall") == []
    assert fake.texts() == []


def test_a_subagent_has_the_tools_and_nothing_automatic(opened):
    memory = opened()
    memory.retain(NOMAD)
    with memory.session("sub", subagent=True) as session:
        turn = session.before_turn("deploy")
        session.after_turn("Question", "Answer")
        assert turn.system_prompt == ""
        assert len(turn.tools) == 3
        assert NOMAD in session.call_tool("recall", '{"query": "deploy"}')
    memory.flush()
    assert stored(memory) == [NOMAD]


def test_reset_is_a_boundary(opened, home, configure):
    configure("memory.recallContextTurns: 5")
    memory = opened()
    session = memory.session("s")
    session.after_turn("The pelican migration must finish by March.", "Understood.")
    memory.flush()
    session.reset()
    prompt = session.before_turn("What about the pelican migration?").system_prompt
    session.after_turn("Invoices must be rounded half to even.", "Understood.")
    context = session.before_compaction(focus="pelican migration")
    memory.flush()
    assert "March" not in prompt + context + written(home, "**/*.md")
    assert "half to even" in written(home, "memory_summary.md")
    assert "March" in found(memory, "pelican migration")[0]


def test_the_query_keeps_both_ends_and_takes_context_since_the_reset(fake, opened, configure):
    configure("memory: {recallContextTurns: 2, recallEveryTurn: true, recallMaxQueryChars: 400}")
    session = opened("hindsight").session()
    session.before_turn("Look: " + "log line\n" * 600 + "Why did it crash?")
    for earlier in ("Ancient", "Recent"):
        session.after_turn(earlier, "Reply")
    session.before_turn("Second")
    session.reset()
    session.before_turn("Third")
    long, second, third = (body["query"] for body in fake.bodies("recall"))
    assert long[:5] == "Look:"
    assert long[-17:] == "Why did it crash?"
    assert len(long) <= 400
    assert second == "Recent\nReply\nSecond"
    assert third == "Third"


def test_guidance_goes_nowhere_and_focus_steers_recall(fake, opened, home):
    memory = opened("hindsight")
    memory.retain(NOMAD)
    memory.flush()
    session = memory.session()
    session.after_turn("Question", "Answer")
    assert session.before_compaction(guidance="xyzzy deploy") == ""
    assert NOMAD in session.before_compaction(focus="deploy", guidance="xyzzy")
    memory.flush()
    assert [request for request in fake.requests if b"xyzzy" in request.content] == []
    assert files_holding(home, "xyzzy") == []


@pytest.mark.parametrize("overtaker", ["prompt", "reset", "swap"])
def test_an_overtaken_recall_is_discarded(fake, opened, overtaker):
    memory = opened("hindsight")
    memory.retain(NOMAD)
    memory.flush()
    session, asked, release, turns = memory.session(), threading.Event(), threading.Event(), []

    def slowly(request):
        if b"deploy" in request.content:
            asked.set()
            release.wait(60)

    fake.fault = slowly
    slow = threading.Thread(target=lambda: turns.append(session.before_turn("deploy")))
    slow.start()
    assert asked.wait(60)
    if overtaker == "prompt":
        session.before_turn("Other")
    elif overtaker == "reset":
        session.reset()
    else:
        memory.switch("local")
    release.set()
    slow.join()
    assert turns[0].system_prompt == ""
    assert session.before_turn("Other").system_prompt == ""


def test_only_the_first_prompt_waits_for_a_hung_server(fake, opened, configure):
    configure("memory: {recallDeadlineMs: 50, recallEveryTurn: true}")
    release = threading.Event()
    fake.fault = lambda request: release.wait(60) and None
    memories = [opened("hindsight"), opened("hindsight")]
    turns = [memories[number % 2].session(f"s{number % 3}").before_turn("deploy") for number in range(10)]
    assert {turn.system_prompt + turn.context for turn in turns} == {""}
    release.set()
    eventually(lambda: not any(thread.name == "afterword-call" for thread in threading.enumerate()))
    assert len(fake.bodies("recall")) == 1
    assert "took over 0.05 s" in memories[1].status().last_error


@pytest.fixture
def slow_recall(opened, configure, monkeypatch):
    """Has a turn go without its recall, which then finishes."""
    configure("memory.recallDeadlineMs: 20")
    monkeypatch.setenv("AFTERWORD_EMBEDDING_MODEL", "none")

    def turn():
        memory, released, finished = opened(background=False), threading.Event(), threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(backend_of(memory), "recall", lambda query: (released.wait(60), finished.set(), [])[-1])
            memory.session().before_turn("How do we deploy?")
            released.set()
            finished.wait(60)
        assert "took over" in memory.status().last_error
        return memory

    return turn


def write(memory):
    memory.retain(f"Noted at {time.time()}.")
    memory.flush()


@pytest.mark.parametrize("call", [lambda memory: memory.recall("deploy"), write], ids=["recall", "write"])
def test_one_slow_recall_is_shown_until_a_later_call_works(opened, slow_recall, call):
    memory = slow_recall()
    call(memory)
    assert memory.status().last_error is None
    assert opened().status().last_error is None


def test_writes_do_not_hide_a_recall_that_is_slow_again(slow_recall):
    write(slow_recall())
    memory = slow_recall()
    write(memory)
    assert "It keeps happening" in memory.status().last_error
    memory.recall("deploy")
    assert memory.status().last_error is None


def test_a_call_that_works_does_not_hide_another_kind_of_fault(opened):
    memory = opened(settings={"memories.embeddingModel": "none"})
    memory.session().after_turn("Hello", "Hi", origin="oracle")
    write(memory)
    memory.recall("deploy")
    assert "origin must be" in opened().status().last_error


def test_lifecycle_calls_survive_a_broken_backend_and_status_shows_it(fake, opened):
    fake.fault = lambda request: httpx.Response(200, json={"results": 7, "items": 7})
    memory = opened("hindsight")
    session = memory.session()
    assert session.before_turn("deploy").system_prompt == ""
    assert session.before_compaction("deploy") == ""
    assert session.call_tool("recall", {"query": "deploy"}).startswith("Error: memory is unavailable")
    assert "hindsight backend failed" in memory.status().last_error


@pytest.mark.parametrize("backend", ["hindsight", "local"])
def test_close_does_not_wait_for_a_hung_server_or_model_and_the_next_process_finishes(
    fake, opened, configure, home, backend
):
    configure("memory.closeDeadlineMs: 300")
    release = threading.Event()
    fake.fault = lambda request: release.wait(60) and httpx.Response(500)
    memory = opened(backend, model=lambda prompt: str(release.wait(60)))
    memory.session("s").after_turn("Invoices must be rounded half to even.", "Understood.")
    started = time.monotonic()
    memory.close()
    waited = time.monotonic() - started
    release.set()
    assert waited < 15
    fake.come_up()
    successor = opened(backend)
    eventually(lambda: successor.flush() or "half to even" in str(fake.texts()) + written(home, "memory_summary.md"))


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("remember", {}, "Use one of: retain, recall, reflect"),
        ("recall", {}, "`query` is missing"),
        ("recall", {"q": "x"}, "`q` is not an argument"),
        ("recall", {"query": 7}, "query (string, required)"),
        ("recall", {"query": "x", "limit": -1}, "limit must be"),
        ("recall", {"query": "x", "since": "soon"}, "such as 2026-03-01"),
        ("retain", "{not json", "not valid JSON"),
        ("retain", None, "not an object"),
    ],
)
def test_bad_arguments_come_back_as_advice(opened, name, arguments, advice):
    assert advice in opened().session().call_tool(name, arguments)


def test_tools_have_valid_schemas_in_both_vendors_shapes(opened):
    tools = opened().session().before_turn("").tools
    assert len(tools) == 3
    for tool in tools:
        jsonschema.Draft202012Validator.check_schema(tool.parameters)
        assert (
            json.loads(json.dumps(tool.for_openai()))["function"]["parameters"] == tool.for_anthropic()["input_schema"]
        )


def test_commands(opened):
    memory = opened("off")
    run = memory.session().command
    assert "/memory use local" in run("/memory")
    assert run("/memory use local") == "Memory is now local."
    assert memory.backend == "local"
    note = memory.retain(NOMAD)
    memory.retain("Staging is rebuilt on Sundays.")
    assert run("/memory sync") == "Everything is delivered."
    assert NOMAD in run("/memory view")
    assert "2 notes" in run("/memory status")
    assert run(f"/memory forget {note}") == "Forgotten."
    assert run(f"/memory forget {note}") == "No memory has that id."
    assert "--yes" in run("/memory clear")
    assert len(stored(memory)) == 1
    assert run("/memory clear --yes") == "Cleared 1 item."
    assert stored(memory) == []
    assert "hindsight, local, off" in run("/memory use redis")
    assert "/memory view" in run("/memory dance")


@pytest.mark.parametrize(
    "call",
    [
        lambda memory: memory.retain(" "),
        lambda memory: memory.retain("x" * 1_000_001),
        lambda memory: memory.recall("x" * 100_001),
        lambda memory: memory.recall("x", budget="medium"),
        lambda memory: memory.retain_many([Item("Fine"), Item("x", at=datetime.fromisoformat("2026-03-02"))]),
        lambda memory: memory.retain_many([Item("Fine"), "bare text"]),
        lambda memory: memory.session("s" * 513),
    ],
)
def test_bad_input_is_refused_and_nothing_is_half_done(opened, call):
    memory = opened()
    with pytest.raises(InputError):
        call(memory)
    memory.flush()
    assert stored(memory) == []


def test_worktrees_and_subfolders_share_a_repository_s_memory(opened, tmp_path):
    for folder in ("api/.git/worktrees/fix", "api/src/deep", "fix"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "fix/.git").write_text(f"gitdir: {tmp_path}/api/.git/worktrees/fix\n")
    (tmp_path / "api/.git/worktrees/fix/commondir").write_text("../..\n")
    opened(cwd=tmp_path / "fix").retain(NOMAD)
    assert found(opened(cwd=Path("src/deep")), "deploy") == [NOMAD]


def test_an_async_session_recalls_and_its_memory_switches():
    async def converse():
        async with AsyncMemory.open(backend="local") as memory, memory.session("s") as session:
            await memory.retain(NOMAD)
            turn = await session.before_turn("deploy")
            await memory.switch("off")
            assert NOMAD in turn.system_prompt
            assert memory.backend == "off"

    asyncio.run(converse())
