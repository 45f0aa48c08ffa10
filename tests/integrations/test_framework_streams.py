"""Streams that are cut, and runs that are retried, in each framework."""

import asyncio
from contextlib import aclosing, closing, suppress

import agents
import pydantic_ai
import pytest
from agents.testing import ModelStep, ScriptedModel, assistant_message
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from openai.types.responses import ResponseTextDeltaEvent
from pydantic_ai.models.function import FunctionModel

from afterword.integrations.langchain import MemoryMiddleware
from afterword.integrations.openai_agents import with_memory
from afterword.integrations.pydantic_ai import MemoryCapability

from support.frameworks import said
from support.helpers import eventually

PROMPT = "Tell me a story."
ASKED, SHOWN, WHOLE = f"user: {PROMPT}", "assistant: Once upon", "assistant: Once upon a time."


async def words(ending):
    if ending != "fails at once":
        yield "Once"
        yield " upon"
    if ending == "hangs":
        await asyncio.Event().wait()
    if ending != "ends":
        await asyncio.sleep(0.01)
        raise ConnectionError("The model is down.")
    yield " a time."


async def pydantic(source, ending, **options):
    model = FunctionModel(stream_function=lambda messages, info: words(ending))
    agent = pydantic_ai.Agent(model, capabilities=[MemoryCapability(source, **options)])
    async with agent.run_stream(PROMPT) as stream:
        async for text in stream.stream_text(delta=True, debounce_by=None):
            yield text


async def openai(source, ending, guardrails=None, **options):
    async def events(call):
        async for text in words(ending):
            yield ResponseTextDeltaEvent.model_construct(type="response.output_text.delta", delta=text)

    step = [assistant_message("Once upon a time.")] if ending == "ends" else ModelStep.stream(events)
    agent = with_memory(agents.Agent("helper", model=ScriptedModel([step]), **guardrails or {}), source, **options)
    result = agents.Runner.run_streamed(agent, PROMPT)
    try:
        async for event in result.stream_events():
            if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                yield event.data.delta
    finally:
        result.cancel()


class Streaming(BaseChatModel):
    ending: str
    _llm_type = "streaming"

    def _generate(self, *arguments, **options):
        raise NotImplementedError

    def _stream(self, *arguments, **options):
        yield ChatGenerationChunk(message=AIMessageChunk("Once upon"))
        if self.ending == "fails":
            raise ConnectionError("The model is down.")

    async def _astream(self, *arguments, **options):
        async for text in words(self.ending):
            yield ChatGenerationChunk(message=AIMessageChunk(text))


def langchain_agent(source, ending, **options):
    return create_agent(Streaming(ending=ending), middleware=[MemoryMiddleware(source, tools=False, **options)])


async def langchain(source, ending, **options):
    stream = langchain_agent(source, ending, **options).astream({"messages": [PROMPT]}, stream_mode="messages")
    async with aclosing(stream):
        async for chunk, _ in stream:
            yield chunk.text


each_framework = pytest.mark.parametrize("stream", [pydantic, openai, langchain])


def read(stream, how="to the end"):
    async def consume():
        async with aclosing(stream):
            async for text in stream:
                if "upon" in text and how == "leave":
                    break
                if "upon" in text and how == "cancel":
                    asyncio.current_task().cancel()

    with suppress(ConnectionError, asyncio.CancelledError):
        asyncio.run(consume())


@each_framework
@pytest.mark.parametrize(("ending", "how"), [("hangs", "leave"), ("hangs", "cancel"), ("fails", "to the end")])
def test_what_was_shown_of_a_cut_stream_is_stored(opened, stream, ending, how):
    memory = opened()
    read(stream(memory, ending, metadata={"app": "tales"}), how)
    assert eventually(lambda: said(memory), 10) == [ASKED, SHOWN]
    assert len(memory.list(where={"app": "tales"})) == 2


@each_framework
def test_a_reader_that_leaves_after_the_model_has_finished_loses_nothing(opened, stream):
    memory = opened()
    read(stream(memory, "ends"), "leave")
    assert eventually(lambda: said(memory), 10) in ([ASKED, SHOWN], [ASKED, WHOLE])


@pytest.mark.parametrize("ending", ["ends", "fails"])
def test_a_cut_stream_of_synchronous_langchain_is_stored(opened, ending):
    memory = opened()
    stream = langchain_agent(memory, ending).stream({"messages": [PROMPT]}, stream_mode="messages")
    with closing(stream), suppress(ConnectionError):
        next(stream) if ending == "ends" else list(stream)
    assert said(memory) == [ASKED, SHOWN]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_failed_stream_of_langchains_protocol_events_is_stored(opened):
    memory = opened()
    with pytest.raises(ConnectionError):
        list(langchain_agent(memory, "fails").stream_events({"messages": [PROMPT]}, version="v3"))
    assert said(memory) == [ASKED, SHOWN]


def test_a_retry_takes_the_place_of_an_attempt_that_has_reached_a_server(fake, opened):
    ana = opened("hindsight").for_user("ana")
    read(pydantic(ana, "fails"))
    assert said(ana) == [ASKED, SHOWN]
    read(pydantic(ana, "ends"))
    assert said(ana) == [ASKED, WHOLE]


def test_text_that_an_output_guardrail_has_not_seen_is_not_stored(opened):
    memory, guardrail = opened(), agents.OutputGuardrail(lambda *arguments: None)
    read(openai(memory, "fails", {"output_guardrails": [guardrail]}))
    assert said(memory) == [ASKED]


@each_framework
@pytest.mark.parametrize(("ending", "between"), [("fails at once", []), ("fails", [SHOWN])])
def test_a_prompt_that_other_processes_retry_is_stored_once_and_a_real_repeat_twice(opened, stream, ending, between):
    for each in ending, ending, ending, "ends", "ends":
        read(stream(opened().session("s"), each))
    assert said(opened()) == [ASKED, *between, WHOLE, ASKED, WHOLE]


@each_framework
@pytest.mark.parametrize("ending", ["fails at once", "fails"])
def test_a_retry_that_opens_a_new_conversation_takes_the_place_of_the_attempt(opened, stream, ending):
    memory = opened()
    read(stream(memory, "fails", user=lambda context: "bo"))
    for each in ending, ending, ending, "ends", "ends":
        read(stream(memory, each, user=lambda context: "ana"))
        memory.flush()
    assert said(memory.for_user("ana")) == [ASKED, WHOLE] * 2
    assert said(memory.for_user("bo")) == [ASKED, SHOWN]


@pytest.mark.parametrize("between", ["forget", "reset", "an hour"])
def test_an_unanswered_prompt_is_no_retry_after(opened, monkeypatch, between):
    memory = opened()
    session = memory.session("s")
    session.after_turn(PROMPT, "")
    if between == "forget":
        memory.forget(session="s")
    elif between == "reset":
        session.reset()
    else:
        monkeypatch.setattr("afterword._engine.capture.RETRY_SECONDS", 0)
    session.after_turn(PROMPT, "Once upon a time.")
    assert said(memory)[-2:] == [ASKED, WHOLE]
    assert len(said(memory)) == (2 if between == "forget" else 3)
