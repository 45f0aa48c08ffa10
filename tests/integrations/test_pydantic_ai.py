"""What the pydantic-ai adapter stores, however a run ends."""

import asyncio
import enum
from dataclasses import dataclass, replace

import pytest
from pydantic_ai import Agent, DeferredToolRequests, Tool, capture_run_messages
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest, ModelResponse, TextContent, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as Model

from afterword.integrations.pydantic_ai import MemoryCapability

from support.frameworks import said
from support.helpers import eventually


@dataclass
class Booking:
    city: str
    nights: int


class Mood(enum.StrEnum):
    HAPPY = "happy"


def refund() -> str:
    return "Done."


def agent_with(memory, model=None, *, capabilities=(), **options):
    model = model or Model(call_tools=[], custom_output_text="Reply")
    return Agent(model, capabilities=[*capabilities, MemoryCapability(memory)], **options)


def refund_agent(memory):
    model = Model(call_tools=["refund"], custom_output_text="Refunded.")
    tools = [Tool(refund, requires_approval=True)]
    return agent_with(memory, model, tools=tools, output_type=[str, DeferredToolRequests])


def approve(agent, paused):
    results = paused.output.build_results(approve_all=True)
    return agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=results)


async def endless_stream(messages, info):
    yield "Once upon"
    await asyncio.Event().wait()


def failing(messages, info):
    raise ConnectionError("The model is down.")


def test_given_a_memory_each_conversation_gets_a_session(opened):
    memory = opened()
    agent = agent_with(memory)
    first = agent.run_sync("First")
    agent.run_sync("Another conversation")
    agent.run_sync("Second", message_history=first.all_messages())
    memory.flush()
    assert [entry.text for entry in memory.list(session=first.conversation_id)] == ["First", "Reply", "Second", "Reply"]


def test_an_approval_pause_stores_only_the_prompt(opened):
    memory = opened()
    assert isinstance(refund_agent(memory).run_sync("Refund me.").output, DeferredToolRequests)
    assert said(memory) == ["user: Refund me."]


def test_a_resumed_run_adds_the_reply_and_not_the_prompt_again(opened):
    memory = opened()
    approve(refund_agent(memory), refund_agent(memory).run_sync("Refund me."))
    assert said(memory) == ["user: Refund me.", "assistant: Refunded."]


def test_a_run_that_paused_while_memory_was_off_is_not_stored_when_it_resumes(opened):
    memory = opened()
    memory.retain("Memory has been on.")
    memory.switch("off")
    paused = refund_agent(memory).run_sync("Refund me.")
    memory.switch("local")
    approve(refund_agent(memory), paused)
    assert said(memory) == []


def test_a_forget_after_a_pause_takes_out_the_prompt_that_the_pause_stored(opened):
    ana = opened().for_user("ana")
    forget = ToolCallPart("forget", {"id": ana.retain("I live in Berlin.")})
    parts = iter([ToolCallPart("refund", {}), forget, TextPart("Berlin is forgotten.")])
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    tools = [Tool(refund, requires_approval=True)]
    agent = agent_with(ana, model, tools=tools, output_type=[str, DeferredToolRequests])
    paused = agent.run_sync("Refund me, and forget that I live in Berlin.")
    assert len(said(ana)) == 1
    approve(agent, paused)
    assert said(ana) == []


def test_a_failed_run_keeps_the_prompt(opened):
    memory = opened()
    with pytest.raises(ConnectionError):
        agent_with(memory, FunctionModel(failing)).run_sync("Hello")
    assert said(memory) == ["user: Hello"]


def test_continuing_a_failed_runs_history_does_not_double_the_prompt(opened):
    memory = opened()
    with capture_run_messages() as history, pytest.raises(ConnectionError):
        agent_with(memory, FunctionModel(failing)).run_sync("Hello")
    agent_with(memory).run_sync(message_history=history)
    assert said(memory) == ["user: Hello", "assistant: Reply"]


def test_a_finished_stream_is_stored(opened):
    memory = opened()

    async def main():
        async with agent_with(memory).run_stream("Hello") as stream:
            await stream.get_output()

    asyncio.run(main())
    assert said(memory) == ["user: Hello", "assistant: Reply"]


@pytest.mark.parametrize("how", ["leave", "cancel the stream", "cancel the task"])
def test_a_stream_that_is_cut_short_keeps_what_was_streamed(opened, how):
    memory = opened()
    agent = agent_with(memory, FunctionModel(stream_function=endless_stream))

    async def read():
        async with agent.run_stream("Tell me a story.") as stream:
            if how == "cancel the stream":
                await stream.cancel()
            elif how == "cancel the task":
                asyncio.current_task().cancel()
                await stream.get_output()

    async def main():
        await asyncio.wait([asyncio.create_task(read())])

    asyncio.run(main())
    assert eventually(lambda: said(memory)) == ["user: Tell me a story.", "assistant: Once upon"]


@pytest.mark.parametrize(
    ("kind", "arguments", "text"),
    [(Booking, {"city": "Zürich", "nights": 2}, '{"city": "Zürich", "nights": 2}'), (Mood, "happy", "happy")],
)
def test_a_structured_output_is_stored_as_json(opened, kind, arguments, text):
    memory = opened()
    agent_with(memory, Model(call_tools=[], custom_output_args=arguments), output_type=kind).run_sync("Book it.")
    assert said(memory) == ["user: Book it.", f"assistant: {text}"]


@pytest.mark.parametrize("output", ["Withheld.", None, object(), b"\xff"], ids=["text", "none", "object", "bytes"])
def test_an_output_that_another_capability_replaces_is_stored_only_if_it_is_readable(opened, output):
    class Replace(AbstractCapability):
        async def after_run(self, ctx, *, result):
            return replace(result, output=output)

    memory = opened()
    agent_with(memory, capabilities=[Replace()]).run_sync("Hello")
    assert said(memory)[1:] == (["assistant: Withheld."] if output == "Withheld." else [])


def test_a_prompt_at_the_end_of_the_history_is_stored(opened):
    memory = opened()
    agent_with(memory).run_sync(message_history=[ModelRequest([UserPromptPart(["Hello", TextContent("there")])])])
    assert said(memory) == ["user: Hello\nthere", "assistant: Reply"]
