"""One way to drive each real agent framework, with a model that follows a script."""

import asyncio
import json
from dataclasses import dataclass

import agents
import pydantic_ai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool as langchain_tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from afterword.integrations.langchain import MemoryMiddleware
from afterword.integrations.openai_agents import with_memory
from afterword.integrations.pydantic_ai import MemoryCapability

agents.set_tracing_disabled(True)


@dataclass
class Caller:
    """The application's own context for a run."""

    user: object = None
    conversation: str | None = None
    metadata: object = None


@dataclass
class Request:
    """What the model was sent. `tools` has each tool's description, by its name."""

    prompt: str
    instructions: str
    messages: str
    tools: dict[str, str]
    tool_result: str | None


class Driver:
    """The model makes the tool call that `run` was given, if any, and then answers "Reply"."""

    def __init__(self, source, *, own_tools=(), **options):
        for name in ("user", "session", "metadata"):
            if callable(pick := options.get(name)):
                options[name] = lambda context, pick=pick: pick(self.caller_of(context))
        self.calls, self.requests = {}, {}
        self.barrier = None  # If set, each model call waits for those of the other runs.
        self.error = None  # If set, the model raises it in place of its reply to a tool's result.
        self.agent = self.build(source, own_tools, options)

    def run(self, *arguments, **options):
        return asyncio.run(self.arun(*arguments, **options))

    async def arun(self, prompt, call=None, **caller):
        """Returns the run's last request."""
        self.calls[prompt] = call
        await self.start(prompt, Caller(**caller))
        return self.requests[prompt]

    async def next_call(self, request):
        self.requests[request.prompt] = request
        if self.barrier:
            await self.barrier.wait()
        if request.tool_result is not None and self.error:
            raise self.error
        return self.calls[request.prompt] if request.tool_result is None else None

    def caller_of(self, context):
        return context.context


class PydanticAI(Driver):
    def build(self, source, own_tools, options):
        capability = MemoryCapability(source, **options)
        model = FunctionModel(self.answer)
        return pydantic_ai.Agent(model, instructions="Be brief.", tools=own_tools, capabilities=[capability])

    async def answer(self, messages, info):
        parts = [part for message in messages for part in message.parts]
        prompt = next(part.content for part in parts if part.part_kind == "user-prompt")
        result = next((part.content for part in parts if part.part_kind == "tool-return"), None)
        tools = {tool.name: tool.description for tool in info.function_tools}
        call = await self.next_call(Request(prompt, info.instructions, str(messages), tools, result))
        return ModelResponse([ToolCallPart(*call) if call else TextPart("Reply")])

    async def start(self, prompt, caller):
        await self.agent.run(prompt, deps=caller)

    def caller_of(self, context):
        return context.deps


class OpenAIAgents(Driver):
    def build(self, source, own_tools, options):
        model = ScriptedModel([ModelStep.respond(self.answer) for _ in range(100)])
        tools = [agents.function_tool(each) for each in own_tools]
        return with_memory(
            agents.Agent("helper", instructions="Be brief.", model=model, tools=tools), source, **options
        )

    async def answer(self, sent):
        result = next((item["output"] for item in sent.input if "output" in item), None)
        tools = {tool.name: tool.description for tool in sent.tools}
        request = Request(sent.input[0]["content"], sent.system_instructions, json.dumps(sent.input), tools, result)
        call = await self.next_call(request)
        return [function_call(*call, call_id="c") if call else assistant_message("Reply")]

    async def start(self, prompt, caller):
        await agents.Runner.run(self.agent, prompt, context=caller)


class LangChain(Driver):
    """Every prompt has the same message id, as it may when clients choose the ids."""

    def build(self, source, own_tools, options):
        return create_agent(
            _DrivenModel(driver=self),
            tools=[langchain_tool(each) for each in own_tools],
            system_prompt="Be brief.",
            middleware=[MemoryMiddleware(source, **options)],
        )

    async def answer(self, messages, tools):
        result = next((message.text for message in messages if isinstance(message, ToolMessage)), None)
        call = await self.next_call(Request(messages[1].text, messages[0].text, str(messages[1:]), tools, result))
        return ChatResult(generations=[ChatGeneration(message=tool_call(*call) if call else AIMessage("Reply"))])

    async def start(self, prompt, caller):
        await self.agent.ainvoke({"messages": [HumanMessage(prompt, id="1")]}, context=caller)


class SyncLangChain(LangChain):
    async def start(self, prompt, caller):
        self.loop = asyncio.get_running_loop()
        await asyncio.to_thread(self.agent.invoke, {"messages": [HumanMessage(prompt, id="1")]}, context=caller)


class _DrivenModel(BaseChatModel):
    driver: object
    _llm_type = "driven"

    def bind_tools(self, tools, **options):
        return self.bind(offered={tool.name: tool.description for tool in tools})

    def _generate(self, messages, stop=None, run_manager=None, offered=None):
        return asyncio.run_coroutine_threadsafe(self.driver.answer(messages, offered or {}), self.driver.loop).result()

    async def _agenerate(self, messages, stop=None, run_manager=None, offered=None):
        return await self.driver.answer(messages, offered or {})


class ListedReplies(GenericFakeChatModel):
    """A LangChain model that gives its replies in order, and keeps what it was sent."""

    sent: list

    def __init__(self, *replies):
        super().__init__(messages=iter(replies), sent=[])

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *arguments, **options):
        self.sent.append(messages)
        return super()._generate(messages, *arguments, **options)


def tool_call(name, arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call-{name}"}])


def said(memory):
    """The stored messages, each as "speaker: text"."""
    memory.flush()
    return [f"{entry.speaker}: {entry.text}" for entry in memory.list(kind="turn")]


ASYNC_DRIVERS = [PydanticAI, OpenAIAgents, LangChain]
DRIVERS = [*ASYNC_DRIVERS, SyncLangChain]
