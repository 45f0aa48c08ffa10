"""The `forget` tool of a user's session."""

import re

import pytest

from support.helpers import files_holding

FACT = "I live in Berlin."
REQUEST, REPLY = "Forget that I live in Berlin.", "I no longer know that you live in Berlin."


@pytest.fixture
def memory(home, opened):
    return opened(settings={"memories.embeddingModel": "none"})


@pytest.fixture
def ana(memory):
    return memory.for_user("ana")


def kept(memory):
    memory.flush()
    return [entry.text for entry in memory.list()]


def shown_id(session):
    return re.search(r"id ([\w-]+)", session.call_tool("recall", {"query": "live in Berlin"}))[1]


def test_only_a_users_memory_has_the_tool(memory, ana):
    for owner, more in (memory, []), (ana, ["forget"]):
        for session in owner.session(), owner.session(subagent=True):
            for tools in session.tools(), session.before_turn("Hello").tools:
                assert [tool.name for tool in tools] == ["retain", "recall", "reflect", *more]
    assert "no such memory tool" in memory.session().call_tool("forget", {"id": memory.retain(FACT)})
    assert kept(memory) == [FACT]


@pytest.mark.parametrize("reports_prompts", [True, False])
def test_the_turn_that_forgets_is_not_stored_and_the_next_is(ana, home, reports_prompts):
    ana.retain(FACT)
    session = ana.session("s")
    session.after_turn("Before", "One")
    if reports_prompts:
        session.before_turn(REQUEST)
    assert session.call_tool("forget", {"id": shown_id(session)}) == "Forgotten."
    session.after_turn(REQUEST, REPLY)
    if reports_prompts:
        session.before_turn("After")
    session.after_turn("After", "Two")
    assert kept(ana) == ["Before", "One", "After", "Two"]
    assert files_holding(home, "Berlin") == []


def test_another_process_does_not_store_that_turn_either(ana, opened):
    ana.session("s").call_tool("forget", {"id": ana.retain(FACT)})
    opened().for_user("ana").session("s").after_turn(REQUEST, REPLY)
    assert kept(ana) == []


def test_a_turn_that_begins_meanwhile_is_stored_and_does_not_let_the_other_in(ana):
    session = ana.session("s")
    session.before_turn(REQUEST)
    session.call_tool("forget", {"id": ana.retain(FACT)})
    session.before_turn("Meanwhile")
    session.after_turn(REQUEST, REPLY)
    session.after_turn("Meanwhile", "Reply")
    assert kept(ana) == ["Meanwhile", "Reply"]


def test_nothing_but_one_of_the_users_own_memories_can_go(memory, ana):
    bo, session = memory.for_user("bo"), ana.session("0123456789abcdef")
    own = ana.retain(FACT)
    session.after_turn("Hello", "Reply")
    session.before_turn("Forget it")
    for id in bo.retain("I like tea."), memory.retain("No refunds."), session.id, own[:3], "team-0123456789ab", "*":
        assert session.call_tool("forget", {"id": id}).startswith("Error: nothing was forgotten.")
    for arguments in {}, {"id": " "}, {"session": session.id}, {"id": own, "project": True}:
        assert session.call_tool("forget", arguments).startswith("Error:")
    session.after_turn("Forget it", "I could not.")
    assert kept(ana) == [FACT, "Hello", "Reply", "Forget it", "I could not."]
    assert (kept(bo), kept(memory)) == (["I like tea."], ["No refunds."])


def test_in_an_outage_an_id_that_was_shown_is_queued_and_the_result_says_so(fake, opened):
    ana = opened("hindsight").for_user("ana")
    ana.retain(FACT)
    ana.flush()
    session = ana.session("s")
    id = shown_id(session)
    fake.go_down()
    assert session.call_tool("forget", {"id": "abcdef12"}).startswith("Error: nothing was forgotten.")
    assert session.call_tool("forget", {"id": id}).startswith("The forget is queued")
    fake.come_up()
    assert kept(ana) == []
