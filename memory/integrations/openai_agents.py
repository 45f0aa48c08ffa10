"""Memory for an agent of the OpenAI Agents SDK: `agent = with_memory(agent, memory)`."""

import weakref
from asyncio import to_thread
from typing import Any, TypeVar

from agents import Agent, AgentHooks, FunctionTool, RunContextWrapper

from afterword import Tool, Turn
from afterword._text.tool_schemas import memory_tools
from afterword.integrations._sessions import Sessions, Source, begin_turn
from afterword.transcripts.model import text_of

__all__ = ["with_memory"]

T = TypeVar("T")
Context = RunContextWrapper[Any]


def with_memory(agent: Agent[T], memory: Source) -> Agent[T]:
    """A copy of the agent that remembers. Its own instructions, tools and hooks are kept.

    Give it a `Session` for each conversation; a `Memory` counts as one conversation.
    """
    hooks = _Hooks(agent, memory)
    return agent.clone(
        instructions=hooks.instructions, tools=[*agent.tools, *map(hooks.tool, memory_tools())], hooks=hooks
    )


class _Hooks(AgentHooks[Any]):
    def __init__(self, agent: Agent[Any], memory: Source) -> None:
        self._agent, self._inner, self._session = agent, agent.hooks or AgentHooks(), Sessions(memory).get()
        self._runs: dict[int, tuple[str, Turn]] = {}
        for name in dir(AgentHooks):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(self._inner, name))

    async def on_start(self, context: Any, agent: Agent[Any]) -> None:
        prompts = [item for item in context.turn_input if item.get("role") == "user"]
        prompt = text_of(prompts[-1].get("content")) if prompts else ""
        # The SDK hands each hook its own context object. The usage counter is what they share within a run.
        self._runs[id(context.usage)] = prompt, await to_thread(begin_turn, self._session, prompt)
        weakref.finalize(context.usage, self._runs.pop, id(context.usage), None)
        await self._inner.on_start(context, agent)

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        if recalled := self._run(context)[1].context:
            input_items.append({"role": "user", "content": recalled})
        await self._inner.on_llm_start(context, agent, system_prompt, input_items)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await to_thread(self._session.after_turn, self._run(context)[0], str(output))
        await self._inner.on_end(context, agent, output)

    async def instructions(self, context: Context, agent: Agent[Any]) -> str:
        parts = [await self._agent.get_system_prompt(context), self._run(context)[1].system_prompt]
        return "\n\n".join(filter(None, parts))

    def tool(self, tool: Tool) -> FunctionTool:
        async def call(context: Context, arguments: str) -> str:
            return await to_thread(self._session.call_tool, tool.name, arguments)

        def is_enabled(context: Context, agent: object) -> bool:
            return bool(self._run(context)[1].tools)

        return FunctionTool(
            tool.name, tool.description, tool.parameters, call, strict_json_schema=False, is_enabled=is_enabled
        )

    def _run(self, context: Context) -> tuple[str, Turn]:
        """The prompt and the turn. `on_start` is not called for a run that resumes after an approval."""
        return self._runs.get(id(context.usage)) or ("", Turn(tools=self._session.tools()))
