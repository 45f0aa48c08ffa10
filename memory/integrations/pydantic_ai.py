"""Memory for a pydantic-ai agent: `Agent(model, capabilities=[MemoryCapability(memory)])`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic_ai import AgentRunResult, DeferredToolRequests, FunctionToolset, RunContext, Tool, UsageLimitExceeded
from pydantic_ai.capabilities import AbstractCapability, WrapRunHandler
from pydantic_ai.messages import BinaryContent, ModelRequest, ModelResponse, TextContent, UserPromptPart
from pydantic_ai.models import ModelRequestContext

import afterword
from afterword import Turn
from afterword._types import Metadata
from afterword.integrations._adapter import (
    Id,
    MemoryTools,
    RunMemory,
    Sessions,
    Source,
    ToolNames,
    abegin_turn,
    reply_text,
)

__all__ = ["MemoryCapability"]


class MemoryCapability(AbstractCapability[Any]):
    """Give it a `Session`, or a `Memory` to have one session for each of the agent's conversations.

    `user` and `session` are functions from the `RunContext` to an id. A run whose user is not known has no memory.
    `metadata` is a dict, or a function from the same to one, for the run's turn and the notes that it saves.
    `tools` maps a memory tool's name to a new name, or to None to leave it out. False leaves out all of them.
    """

    def __init__(
        self,
        memory: Source,
        *,
        user: Callable[[RunContext[Any]], Id] | None = None,
        session: Callable[[RunContext[Any]], Id] | None = None,
        metadata: Metadata | Callable[[RunContext[Any]], Metadata | None] | None = None,
        tools: ToolNames = True,
    ) -> None:
        self._sessions = Sessions(memory, user=user, session=session, metadata=metadata)
        self._tools = MemoryTools(tools, has_user=self._sessions.has_user)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        memory = self._sessions.start(self._sessions.owner(ctx, ctx.conversation_id), ctx, _prompt(ctx))
        if not memory:
            return self  # It has no hooks, instructions or tools of its own.
        # A run without a history is given a new conversation id, and so is each retry of it.
        has_history = any(isinstance(message, ModelResponse) for message in ctx.messages)
        memory.is_first |= self._sessions.is_named_by_framework and not has_history
        offered = self._tools.definitions()
        toolsets = ctx.agent.toolsets if ctx.agent else ()
        # Any other clash is pydantic-ai's error. This one would break the agents that had to bring their own tool.
        if any(isinstance(each, FunctionToolset) and "forget" in each.tools for each in toolsets):
            self._tools.check_clashes(["forget"])
            offered = [tool for tool in offered if tool.name != "forget"]
        return _Run(memory, self._tools, offered, await abegin_turn(memory.session, memory.prompt))


class _Run(AbstractCapability[Any]):
    def __init__(self, memory: RunMemory, tools: MemoryTools, offered: list[afterword.Tool], turn: Turn) -> None:
        self._memory, self._tools, self._offered, self._turn = memory, tools, offered, turn
        self._requesting: RunContext[Any] | None = None  # The context of `wrap_run` does not follow the history.

    def get_instructions(self) -> str | None:
        return self._turn.system_prompt or None

    def get_toolset(self) -> FunctionToolset[Any]:
        return _MemoryToolset([self._tool(tool) for tool in self._offered if self._turn.tools])

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """This turn's recall goes into the request only, and stays out of the history."""
        self._requesting = ctx
        *earlier, last = request_context.messages
        if not self._turn.context or not isinstance(last, ModelRequest):
            return request_context
        with_context = replace(last, parts=[*last.parts, UserPromptPart(self._turn.context)])
        return replace(request_context, messages=[*earlier, with_context])

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """Unlike `after_run`, this also sees a run that fails or is cancelled, and every `after_run`'s changes."""
        reply, may_be_shown = "", True
        try:
            result = await handler()
            if not isinstance(result.output, DeferredToolRequests | BinaryContent):
                reply = reply_text(result.output)
            return result
        except UsageLimitExceeded:  # It marks a response as interrupted even if that was not streamed.
            may_be_shown = False
            raise
        finally:
            shown = _cut_reply(self._requesting or ctx) if may_be_shown and not reply else ""
            if self._memory.prompt or reply or shown:
                await self._memory.astore(reply or shown, is_cut=bool(shown))

    def _tool(self, tool: afterword.Tool) -> Tool[Any]:
        async def call(**arguments: Any) -> str:
            return await self._tools.acall(self._memory, tool.name, arguments)

        return Tool.from_schema(call, tool.name, tool.description, tool.parameters)


class _MemoryToolset(FunctionToolset[Any]):
    @property
    def label(self) -> str:
        """This is the only part that we can write of pydantic-ai's error for two tools with one name."""
        return 'MemoryCapability (which can rename its tools, as in tools={"recall": "search_memory"})'


def _cut_reply(ctx: RunContext[Any]) -> str:
    """What this run had streamed of a response, if it was stopped in the middle."""
    last = ctx.messages[-1] if ctx.messages else None
    if isinstance(last, ModelResponse) and last.state in ("interrupted", "incomplete") and last.run_id == ctx.run_id:
        return last.text or ""
    return ""


def _prompt(ctx: RunContext[Any]) -> str:
    """It is "" for a run that resumes another, since that one stored the prompt."""
    contents = [ctx.prompt] if ctx.prompt else []
    last = ctx.messages[-1] if ctx.messages else None
    # Chat front ends pass the new prompt at the end of the history. It has no run id until a run has sent it.
    if not contents and isinstance(last, ModelRequest) and not last.run_id:
        contents = [part.content for part in last.parts if isinstance(part, UserPromptPart)]
    items = [item for content in contents for item in ([content] if isinstance(content, str) else content)]
    texts = (item.content if isinstance(item, TextContent) else item for item in items)
    return "\n".join(text for text in texts if isinstance(text, str))
