"""The `forget` tool and metadata, through each framework adapter."""

import asyncio
import itertools

import pytest

from afterword import InputError

from support.frameworks import ASYNC_DRIVERS, DRIVERS, said

FACT, REQUEST = "I live in Berlin.", "Forget that I live in Berlin."
each_framework = pytest.mark.parametrize("driver", DRIVERS)


def kept(memory):
    memory.flush()
    return [entry.text for entry in memory.list()]


def user_of(caller):
    return caller.user


@each_framework
def test_one_agent_forgets_only_for_the_user_who_asks(opened, driver):
    memory = opened()
    ana, bo, agent = memory.for_user("ana"), memory.for_user("bo"), driver(memory, user=user_of)
    call = ("forget", {"id": ana.retain(FACT)[:8]})
    assert "nothing was forgotten" in agent.run(REQUEST, call, user="bo").tool_result
    assert kept(ana) == [FACT]
    assert agent.run(REQUEST, call, user="ana").tool_result == "Forgotten."
    agent.run("Next", user="ana")
    assert (kept(ana), kept(bo)) == (["Next", "Reply"], [REQUEST, "Reply"])


@each_framework
def test_the_retry_of_a_run_that_forgot_and_failed_is_not_stored(opened, driver):
    ana = opened().for_user("ana")
    agent = driver(ana)
    agent.error = ConnectionError("The model is down.")
    with pytest.raises(ConnectionError):
        agent.run(REQUEST, ("forget", {"id": ana.retain(FACT)}))
    agent.run(REQUEST)
    assert kept(ana) == []


@each_framework
def test_a_retry_that_forgets_leaves_nothing_of_the_attempt_before(opened, driver):
    ana = opened().for_user("ana")
    agent, id = driver(ana.session("s")), ana.retain(FACT)
    agent.error = ConnectionError("The model is down.")
    with pytest.raises(ConnectionError):
        agent.run(REQUEST, ("recall", {"query": "Berlin"}))
    agent.error = None
    agent.run(REQUEST, ("forget", {"id": id}))
    assert kept(ana) == []


@each_framework
def test_the_tool_needs_a_user_and_gives_way_to_the_agents_own(opened, driver):
    def forget(id: str) -> str:
        """Clear the basket."""
        return "Cleared."

    memory = opened()
    ana = memory.for_user("ana")
    assert "forget" not in driver(memory).run("Hello").tools
    assert "forget" not in driver(ana, tools={"forget": None}).run("Hello").tools
    assert driver(ana, own_tools=[forget]).run("Hello", ("forget", {"id": "x"})).tool_result == "Cleared."
    with pytest.raises(InputError, match="Only a user's memory"):
        driver(memory, tools={"forget": "drop"})


@each_framework
def test_a_runs_turn_and_notes_have_the_same_metadata(opened, driver):
    memory, numbers = opened(), itertools.count()
    driver(memory, metadata=lambda caller: {"run": next(numbers)}).run("Note", ("retain", {"text": FACT}))
    driver(memory.session("s"), metadata={"run": "fixed"}).run("Hello")
    memory.flush()
    assert [entry.text for entry in memory.list(where={"run": 0})] == [FACT, "Note", "Reply"]
    assert [entry.text for entry in memory.list(where={"run": "fixed"})] == ["Hello", "Reply"]


@pytest.mark.parametrize("driver", ASYNC_DRIVERS)
def test_one_users_runs_at_once_each_have_their_own_metadata(opened, driver):
    ana = opened().for_user("ana")
    agent = driver(ana, metadata=lambda caller: caller.metadata)

    async def main():
        agent.barrier = asyncio.Barrier(2)
        await asyncio.gather(*(agent.arun(n, ("retain", {"text": f"Note {n}"}), metadata={"n": n}) for n in "AB"))

    asyncio.run(main())
    ana.flush()
    for n in "AB":
        assert [entry.text for entry in ana.list(where={"n": n})] == [f"Note {n}", n, "Reply"]


@each_framework
@pytest.mark.parametrize("metadata", [{"tags": ["a"]}, lambda caller: "text", lambda caller: caller.missing])
def test_bad_metadata_is_reported_and_loses_nothing(opened, caplog, driver, metadata):
    memory = opened()
    driver(memory, metadata=metadata).run("Note", ("retain", {"text": FACT}))
    assert "metadata" in f"{caplog.text} {memory.status().last_error}"
    assert said(memory) == ["user: Note", "assistant: Reply"]
    assert FACT in kept(memory)
