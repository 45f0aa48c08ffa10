"""Memory for a LangChain or LangGraph agent: `create_agent(model, middleware=[MemoryMiddleware(memory)])`."""

from asyncio import to_thread
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.tools import StructuredTool
from langgraph.config import get_config

from afterword import Session, Tool, Turn
from afterword._text.tool_schemas import memory_tools
from afterword.integrations._sessions import Sessions, Source, begin_turn

__all__ = ["MemoryMiddleware"]

_RUNS_KEPT = 1024  # A run that fails never reaches `after_agent`, so old entries must be dropped.


class MemoryMiddleware(AgentMiddleware[Any, Any]):
    """Give it a `Session`, or a `Memory` to have one session for each `thread_id`."""

    def __init__(self, memory: Source) -> None:
        self._sessions = Sessions(memory)
        self._runs: OrderedDict[str | None, tuple[Session, Turn]] = OrderedDict()
        self.tools = [self._tool(tool) for tool in memory_tools()]

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._with_memory(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(await to_thread(self._with_memory, request))

    def after_agent(self, state: Any, runtime: Any) -> None:
        prompt, last = _last_prompt(state["messages"]), state["messages"][-1]
        session, _ = self._runs.pop(prompt.id, None) or (self._session(), None)
        session.after_turn(str(prompt.text), str(last.text) if isinstance(last, AIMessage) else "")

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        await to_thread(self.after_agent, state, runtime)

    def _with_memory(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        """A turn may call the model many times, but memory is asked only once."""
        prompt = _last_prompt(request.state["messages"])
        if not (run := self._runs.get(prompt.id)):
            session = self._session()
            run = self._runs[prompt.id] = session, begin_turn(session, str(prompt.text))
            if len(self._runs) > _RUNS_KEPT:
                self._runs.popitem(last=False)
        turn = run[1]
        return request.override(
            system_message=_extended(request.system_message, turn.system_prompt),
            messages=[*request.messages, *([HumanMessage(turn.context)] if turn.context else [])],
            tools=[tool for tool in request.tools if turn.tools or not any(tool is own for own in self.tools)],
        )

    def _session(self) -> Session:
        return self._sessions.get(get_config().get("configurable", {}).get("thread_id"))

    def _tool(self, tool: Tool) -> StructuredTool:
        def call(**arguments: Any) -> str:
            return self._session().call_tool(tool.name, arguments)

        return StructuredTool(name=tool.name, description=tool.description, args_schema=tool.parameters, func=call)


def _last_prompt(messages: Sequence[BaseMessage]) -> BaseMessage:
    return next((message for message in reversed(messages) if isinstance(message, HumanMessage)), HumanMessage(""))


def _extended(system: SystemMessage | None, text: str) -> SystemMessage | None:
    if not text:
        return system
    if system and isinstance(system.content, list):  # Blocks may carry cache marks, which must stay.
        return SystemMessage([*system.content, {"type": "text", "text": text}])
    return SystemMessage(f"{system.content}\n\n{text}" if system else text)
