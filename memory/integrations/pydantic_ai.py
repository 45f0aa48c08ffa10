"""Memory for a pydantic-ai agent: `Agent(model, capabilities=[MemoryCapability(memory)])`."""

from asyncio import to_thread
from dataclasses import replace
from typing import Any

from pydantic_ai import AgentRunResult, FunctionToolset, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import ModelRequest, UserPromptPart
from pydantic_ai.models import ModelRequestContext

import afterword
from afterword import Session, Turn
from afterword.integrations._sessions import Sessions, Source, begin_turn

__all__ = ["MemoryCapability"]


class MemoryCapability(AbstractCapability[Any]):
    """Give it a `Session`, or a `Memory` to have one session for each of the agent's conversations."""

    def __init__(self, memory: Source) -> None:
        self._sessions = Sessions(memory)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        session = self._sessions.get(ctx.conversation_id)
        parts = [ctx.prompt] if isinstance(ctx.prompt, str) else ctx.prompt or []
        prompt = "\n".join(part for part in parts if isinstance(part, str))
        return _Run(session, prompt, await to_thread(begin_turn, session, prompt))


class _Run(AbstractCapability[Any]):
    def __init__(self, session: Session, prompt: str, turn: Turn) -> None:
        self._session, self._prompt, self._turn = session, prompt, turn

    def get_instructions(self) -> str | None:
        return self._turn.system_prompt or None

    def get_toolset(self) -> FunctionToolset[Any]:
        return FunctionToolset([self._tool(tool) for tool in self._turn.tools])

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """This turn's recall goes into the request only, and stays out of the history."""
        *earlier, last = request_context.messages
        if not self._turn.context or not isinstance(last, ModelRequest):
            return request_context
        with_context = replace(last, parts=[*last.parts, UserPromptPart(self._turn.context)])
        return replace(request_context, messages=[*earlier, with_context])

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        await to_thread(self._session.after_turn, self._prompt, str(result.output))
        return result

    def _tool(self, tool: afterword.Tool) -> Tool[Any]:
        async def call(**arguments: Any) -> str:
            return await to_thread(self._session.call_tool, tool.name, arguments)

        return Tool.from_schema(call, tool.name, tool.description, tool.parameters)
