"""Each real framework, driven by its own test model. An adapter runs one prompt and returns what the model saw."""

import asyncio
import json
import threading

import agents
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from afterword import AsyncMemory, Item, Session
from afterword.integrations.langchain import MemoryMiddleware
from afterword.integrations.openai_agents import with_memory
from afterword.integrations.pydantic_ai import MemoryCapability

from support.helpers import stored

FACT = "The pelican service ships from the release branch."
TOOLS = ["retain", "recall", "reflect"]
agents.set_tracing_disabled(True)


def pydantic_ai(source):
    seen, calls = [], []

    def model(messages, info):
        seen.append((info.instructions, str(messages), [tool.name for tool in info.function_tools]))
        return ModelResponse([ToolCallPart(*calls.pop()) if calls else TextPart("Reply")])

    agent = Agent(FunctionModel(model), instructions="Be brief.", capabilities=[MemoryCapability(source)])

    async def run(prompt, *call):
        calls.extend(call)
        await agent.run(prompt)
        return seen[-1]

    return run


def openai_agents(source):
    model = ScriptedModel()
    agent = with_memory(agents.Agent("helper", instructions="Be brief.", model=model), source)

    async def run(prompt, *call):
        model.extend([*([function_call(*each, call_id="c")] for each in call), [assistant_message("Reply")]])
        await agents.Runner.run(agent, prompt)
        last = model.calls[-1]
        return last.system_instructions, json.dumps(last.input), [tool.name for tool in last.tools]

    return run


def langchain(source, *, sync=False):
    seen, calls, bound = [], [], []

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            bound[:] = [tool.name for tool in tools]
            return self

        def _generate(self, messages, *arguments, **options):
            seen.append((messages[0].text, str(messages[1:]), bound[:]))
            bound.clear()
            return super()._generate(messages, *arguments, **options)

    def reply():
        return (
            AIMessage("", tool_calls=[dict(zip(("name", "args", "id"), (*calls.pop(), "c"), strict=True))])
            if calls
            else "Reply"
        )

    agent = create_agent(
        Model(messages=iter(reply, None)), system_prompt="Be brief.", middleware=[MemoryMiddleware(source)]
    )

    async def run(prompt, *call, config=None):
        calls.extend(call)
        request = {"messages": [("user", prompt)]}, config
        await (asyncio.to_thread(agent.invoke, *request) if sync else agent.ainvoke(*request))
        return seen[-1]

    return run


frameworks = pytest.mark.parametrize(
    "attach", [pydantic_ai, openai_agents, langchain, lambda source: langchain(source, sync=True)]
)


@frameworks
def test_a_fact_stored_in_one_session_reaches_the_model_in_the_next_and_swaps_are_followed(fake, opened, attach):
    memory = opened()
    instructions, messages, tools = asyncio.run(attach(memory.session("one"))("Note this", ("retain", {"text": FACT})))
    assert instructions == "Be brief."
    assert "Saved, with id" in messages
    assert tools == TOOLS

    run = attach(memory.session("two"))
    instructions, _, _ = asyncio.run(run("Where does pelican ship from?"))
    assert instructions.startswith("Be brief.")
    assert FACT in instructions
    assert asyncio.run(run("Again"))[0] == instructions
    memory.switch("off")
    instructions, _, tools = asyncio.run(run("Said while memory is off"))
    assert instructions == "Be brief."
    assert tools == []
    memory.switch("hindsight")
    instructions, _, tools = asyncio.run(run("Remote"))
    assert instructions == "Be brief."
    assert tools == TOOLS
    memory.flush()
    assert fake.texts() == ["Remote", "Reply"]
    assert stored(opened()) == [FACT, "Note this", "Reply", "Where does pelican ship from?", "Reply", "Again", "Reply"]


@frameworks
def test_recall_for_a_later_turn_goes_beside_the_prompt_and_off_the_event_loop(opened, configure, monkeypatch, attach):
    configure("memory.recallEveryTurn: true")
    memory, threads = opened(), set()
    memory.retain_many([Item(FACT, speaker="Ana")])
    for name in ("before_turn", "after_turn", "call_tool"):
        method = getattr(Session, name)
        monkeypatch.setattr(
            Session, name, lambda *given, method=method: threads.add(threading.current_thread()) or method(*given)
        )
    run = attach(AsyncMemory(memory).session("s"))
    asyncio.run(run("Hello there", ("recall", {"query": "weather"})))
    instructions, messages, _ = asyncio.run(run("Where does pelican ship from?"))
    assert instructions == "Be brief."
    assert messages.count(FACT) == 1
    assert threads
    assert threading.main_thread() not in threads


def test_given_a_memory_each_conversation_gets_a_session(opened):
    memory = opened()
    asyncio.run(langchain(memory)("From a thread", config={"configurable": {"thread_id": "t-7"}}))
    run = pydantic_ai(memory)
    asyncio.run(run("First conversation"))
    asyncio.run(run("Second conversation"))
    memory.flush()
    sessions = [record.session for record in memory._runtime.handle.backend.export()]
    assert sessions[0] == "t-7"
    assert len(set(sessions)) == 3


def test_an_openai_agent_keeps_its_own_hooks(opened):
    events = []

    class Hooks(agents.AgentHooks):
        async def on_end(self, *arguments):
            events.append("end")

        async def on_llm_end(self, *arguments):
            events.append("llm end")

    agent = agents.Agent("helper", model=ScriptedModel([[assistant_message("Reply")]]), hooks=Hooks())
    asyncio.run(agents.Runner.run(with_memory(agent, opened()), "Hello"))
    assert events == ["llm end", "end"]
