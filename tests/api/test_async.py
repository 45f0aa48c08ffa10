"""`AsyncMemory` under load, and with an async model."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from afterword import AsyncMemory, _async
from afterword._system.threads import ThreadPool

from support.helpers import eventually, stored
from support.scripted_model import ScriptedModel

FACT = "We chose Nomad because it is one binary."


class NoExecutor(ThreadPoolExecutor):
    def submit(self, *arguments, **options):
        raise AssertionError("The program's own executor was used.")


def limit_threads(monkeypatch, count):
    monkeypatch.setattr(_async, "_POOLS", {name: ThreadPool(name, count) for name in _async._POOLS})


@pytest.mark.slow
def test_with_a_hung_server_waiting_for_a_thread_counts_against_the_deadline(hung, opened, monkeypatch):
    """Two turns get a thread and wait out the deadline. For the others it has then passed, so they ask nothing."""
    limit_threads(monkeypatch, 2)
    events, settings = [], {"memory": {"recallDeadlineMs": 500, "closeDeadlineMs": 0}}
    memory = AsyncMemory(opened("hindsight", settings=settings, on_event=events.append))
    sessions = [memory.for_user(str(number)).session() for number in range(30)]

    async def main():
        asyncio.get_running_loop().set_default_executor(NoExecutor())
        return await asyncio.gather(*(session.before_turn("Hello there") for session in sessions))

    assert all(turn.degraded for turn in asyncio.run(main()))
    assert [event.error for event in events].count("Skipped") >= 20


def test_turns_do_not_wait_behind_direct_calls_that_hang(hung, opened, monkeypatch):
    limit_threads(monkeypatch, 2)
    memory = AsyncMemory(opened("hindsight", settings={"memory": {"recallDeadlineMs": 50, "closeDeadlineMs": 0}}))

    async def main():
        reflections = [asyncio.create_task(memory.reflect("Why Nomad?")) for _ in range(4)]
        await asyncio.sleep(0)
        session = memory.session()
        await session.before_turn("Hello there")
        await session.after_turn("Hello there", "Hi")
        assert not any(task.done() for task in reflections)

    asyncio.run(main())


def test_a_turn_is_stored_though_its_request_is_cancelled_while_it_waits_for_a_thread(opened, monkeypatch):
    limit_threads(monkeypatch, 1)
    cancelled = threading.Event()
    memory = opened(settings={"memory": {"retainEveryNTurns": 1}}, on_event=lambda event: cancelled.wait(60))
    session = AsyncMemory(memory).session()

    async def main():
        first, second = (asyncio.create_task(session.after_turn(text, "Yes.")) for text in ("First", "Second"))
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
        cancelled.set()
        await first

    asyncio.run(main())
    eventually(lambda: "Second" in stored(memory))


def test_an_async_model_runs_on_the_program_s_loop_for_reflect_and_for_summaries():
    loops = []

    async def model(prompt):
        loops.append(asyncio.get_running_loop())
        return '{"notes": []}' if "<session>" in prompt else "It is one binary [1]."

    async def main():
        async with AsyncMemory.open(backend="local", model=model) as memory:
            ana = memory.for_user("ana")
            async with ana.session() as session:
                await session.after_turn(FACT, "I see.")
            await memory.flush()
            assert len(loops) == 1
            assert "It is one binary" in (await ana.reflect("Why Nomad?")).text
        assert set(loops) == {asyncio.get_running_loop()}

    asyncio.run(main())


def test_an_async_model_works_for_a_synchronous_memory_even_inside_a_loop(opened):
    async def model(prompt):
        return "It is one binary [1]."

    async def main():
        return memory.reflect("Why Nomad?").text

    memory = opened(model=model)
    memory.retain(FACT)
    assert "It is one binary" in asyncio.run(main())


def test_an_async_model_s_error_is_reported_by_name(opened):
    async def model(prompt):
        raise ConnectionError("no route")

    memory = opened(model=model)
    memory.retain(FACT)
    assert "ConnectionError: no route" in asyncio.run(AsyncMemory(memory).reflect("Why Nomad?")).text


@pytest.mark.slow
def test_a_model_call_that_is_running_at_close_is_finished_and_kept(opened):
    asked, closed = asyncio.Event(), asyncio.Event()
    scripted = ScriptedModel(("decision", FACT, FACT))

    async def model(prompt):
        asked.set()
        await closed.wait()
        return scripted(prompt)

    async def main():
        async with asyncio.timeout(60):
            async with AsyncMemory.open(backend="local", model=model, settings={"memory.closeDeadlineMs": 0}) as memory:
                async with memory.session() as session:
                    await session.after_turn(FACT, "I see.")
                await asked.wait()
            closed.set()
            return await asyncio.to_thread(eventually, lambda: opened().list(kind="decision"))

    assert [note.text for note in asyncio.run(main())] == [FACT]
