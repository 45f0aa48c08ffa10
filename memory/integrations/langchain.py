"""Memory for a LangChain or LangGraph agent: `create_agent(model, middleware=[MemoryMiddleware(memory)])`."""

import asyncio
import json
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.config import get_config
from langgraph.runtime import Runtime, get_runtime

from afterword import Tool, Turn
from afterword._types import Metadata
from afterword.integrations._adapter import (
    Id,
    MemoryTools,
    RunMemory,
    RunOwner,
    Sessions,
    Source,
    ToolNames,
    abegin_turn,
    begin_turn,
    reply_text,
)

_RUNS_KEPT = 1024  # A run that fails never reaches `after_agent`, so old entries must be dropped.

__all__ = ["MemoryMiddleware"]


@dataclass(frozen=True)
class _RunKey:
    """Message ids may come from a client, so two users can send the same one."""

    owner: RunOwner
    message_id: str | None
    prompt: str


@dataclass
class _Run:
    key: _RunKey
    memory: RunMemory
    turn: Turn | None = None
    #: LangGraph's `RunControl` when the turn was made. Each `invoke` has its own, so a resumed run has another.
    control: object = None
    invocation: object = None  # the same, for when its metadata was worked out
    return_direct_tools: set[str] = field(default_factory=set)
    streamed: list[str] = field(default_factory=list)  # the text of its latest model call so far
    is_in_model_call: bool = False  # It stays true if that call fails.


_calling_model: ContextVar[tuple[_Run, ...]] = ContextVar("afterword_calling_model", default=())
_calling_tool: ContextVar[RunMemory | None] = ContextVar("afterword_calling_tool", default=None)


class _StreamWatcher(BaseCallbackHandler):
    """Stores what was streamed when a graph is stopped.

    No middleware is told of that, and none can add a callback to a graph that is running. So one of these is
    registered for all the runs of the process. It keeps nothing of a run that has no memory.
    """

    run_inline = True

    def __init__(self) -> None:
        self._graph_of_node: dict[UUID, UUID] = {}
        self._runs_of_graph: dict[UUID, dict[int, _Run]] = {}

    @contextmanager
    def model_call(self, run: _Run | None) -> Iterator[None]:
        node: Any = getattr(get_config().get("callbacks"), "parent_run_id", None)
        if not (run and (graph := self._graph_of_node.get(node))):
            yield
            return
        self._runs_of_graph.setdefault(graph, {})[id(run)] = run
        run.is_in_model_call, token = True, _calling_model.set((*_calling_model.get(), run))
        try:
            yield
            run.is_in_model_call = False
        finally:
            _calling_model.reset(token)

    def on_chain_start(self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **details: Any) -> None:
        if parent_run_id and details.get("name") == "model":
            self._graph_of_node[run_id] = parent_run_id

    def on_chat_model_start(self, *_: Any, **details: Any) -> None:
        for run in _calling_model.get():
            run.streamed = []

    def on_llm_new_token(self, token: Any, *, chunk: Any = None, **details: Any) -> None:
        for run in _calling_model.get():
            run.streamed.append(chunk.text if chunk else token if isinstance(token, str) else "")

    def on_stream_event(self, event: Any, **details: Any) -> None:
        if (delta := event.get("delta") or {}).get("type") == "text-delta":
            self.on_llm_new_token(delta.get("text"))

    def on_chain_end(self, *_: Any, run_id: UUID, **details: Any) -> None:
        self._end(run_id)

    async def on_chain_error(self, error: BaseException, *, run_id: UUID, **details: Any) -> None:
        """Another error after the model's call may be a guardrail's, whose reply must not be stored."""
        is_stopped = isinstance(error, GeneratorExit | asyncio.CancelledError | KeyboardInterrupt)
        for run in self._end(run_id):
            shown, run.streamed = "".join(run.streamed), []
            if shown and (is_stopped or run.is_in_model_call):
                await run.memory.astore(shown, is_cut=True)

    def _end(self, run_id: UUID) -> list[_Run]:
        self._graph_of_node.pop(run_id, None)
        return list(self._runs_of_graph.pop(run_id, {}).values())


_watcher = _StreamWatcher()
register_configure_hook(ContextVar("afterword_stream_watcher", default=_watcher), inheritable=True)


class _Runs:
    """The runs that are under way. LangChain gives a run no id, so one is known by its owner and its prompt."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._runs: OrderedDict[_RunKey, _Run] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, owner: RunOwner, runtime: Runtime[Any], messages: Sequence[BaseMessage]) -> _Run | None:
        """Find or start the run that has these messages. None if its session cannot be opened."""
        prompt = next((each for each in reversed(messages) if isinstance(each, HumanMessage)), HumanMessage(""))
        if prompt.additional_kwargs.get("lc_source") == "summarization":  # A summary has replaced the prompt.
            if run := self._latest(owner):
                return run
            key = _RunKey(owner, prompt.id, "")
        else:
            key = _RunKey(owner, prompt.id, str(prompt.text))
        return self._runs.get(key) or self._start(key, runtime)

    def end(self, run: _Run) -> None:
        run.streamed = []
        with self._lock:
            self._runs.pop(run.key, None)

    def _start(self, key: _RunKey, runtime: Runtime[Any]) -> _Run | None:
        if not (memory := self._sessions.start(key.owner, runtime, key.prompt)):
            return None
        with self._lock:
            run = self._runs.setdefault(key, _Run(key, memory, invocation=runtime.control))
            if len(self._runs) > _RUNS_KEPT:
                self._runs.popitem(last=False)
        return run

    def _latest(self, owner: RunOwner) -> _Run | None:
        with self._lock:
            return next((run for run in reversed(self._runs.values()) if run.key.owner == owner), None)


class MemoryMiddleware(AgentMiddleware[Any, Any]):
    """Give it a `Session`, or a `Memory` to have one session for each `thread_id`.

    `user` and `session` are functions from the `Runtime` to an id, and may call `get_config()`. A run whose user is
    not known has no memory.
    `metadata` is a dict, or a function from the same to one, for the run's turn and the notes that it saves.
    `tools` maps a memory tool's name to a new name, or to None to leave it out. False leaves out all of them.
    """

    def __init__(
        self,
        memory: Source,
        *,
        user: Callable[[Runtime[Any]], Id] | None = None,
        session: Callable[[Runtime[Any]], Id] | None = None,
        metadata: Metadata | Callable[[Runtime[Any]], Metadata | None] | None = None,
        tools: ToolNames = True,
    ) -> None:
        self._sessions = Sessions(memory, user=user, session=session, metadata=metadata)
        self._runs = _Runs(self._sessions)
        self._memory_tools = MemoryTools(tools, has_user=self._sessions.has_user)
        self.tools = [self._tool(tool) for tool in self._memory_tools.definitions()]

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        run = self._run(request.state, request.runtime)
        if run and _needs_turn(run, request):
            run.turn, run.control = begin_turn(run.memory.session, _new_prompt(run)), request.runtime.control
        with _watcher.model_call(run):
            return handler(self._with_memory(request, run))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        run = self._run(request.state, request.runtime)
        if run and _needs_turn(run, request):
            run.turn, run.control = await abegin_turn(run.memory.session, _new_prompt(run)), request.runtime.control
        with _watcher.model_call(run):
            return await handler(self._with_memory(request, run))

    def wrap_tool_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        with self._tool_call(request):
            return handler(request)

    async def awrap_tool_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        with self._tool_call(request):
            return await handler(request)

    def after_agent(self, state: Any, runtime: Any) -> None:
        if run := self._run(state, runtime):
            self._runs.end(run)
            run.memory.store(_reply(state, run))

    async def aafter_agent(self, state: Any, runtime: Any) -> None:
        if run := self._run(state, runtime):
            self._runs.end(run)
            await run.memory.astore(_reply(state, run))

    def _with_memory(self, request: ModelRequest[Any], run: _Run | None) -> ModelRequest[Any]:
        turn = run.turn if run and run.turn else Turn()
        others = [tool for tool in request.tools if not any(tool is own for own in self.tools)]
        self._memory_tools.check_clashes(tool.name for tool in others if isinstance(tool, BaseTool))
        if run:
            run.return_direct_tools = {
                tool.name for tool in others if isinstance(tool, BaseTool) and tool.return_direct
            }
        return request.override(
            system_message=_extended(request.system_message, turn.system_prompt),
            messages=[*request.messages, *([HumanMessage(turn.context)] if turn.context else [])],
            tools=request.tools if turn.tools else others,
        )

    def _owner(self, runtime: Runtime[Any]) -> RunOwner | None:
        return self._sessions.owner(runtime, get_config().get("configurable", {}).get("thread_id"))

    def _run(self, state: Any, runtime: Runtime[Any]) -> _Run | None:
        owner = self._owner(runtime)
        run = self._runs.get(owner, runtime, state["messages"]) if owner else None
        if run and run.invocation is not runtime.control:  # It is being retried or resumed.
            run.invocation, run.memory.metadata = runtime.control, self._sessions.metadata(runtime)
        return run

    @contextmanager
    def _tool_call(self, request: Any) -> Iterator[None]:
        """A tool is not given the state, which is what tells one user's runs apart."""
        memory = _calling_tool.get()
        if any(request.tool is own for own in self.tools):
            run = self._run(request.state, get_runtime())
            memory = run.memory if run else None
        token = _calling_tool.set(memory)
        try:
            yield
        finally:
            _calling_tool.reset(token)

    def _tool(self, tool: Tool) -> StructuredTool:
        def call(**arguments: Any) -> str:
            return self._memory_tools.call(_calling_tool.get(), tool.name, arguments)

        async def acall(**arguments: Any) -> str:
            return await self._memory_tools.acall(_calling_tool.get(), tool.name, arguments)

        return StructuredTool(
            name=tool.name, description=tool.description, args_schema=tool.parameters, func=call, coroutine=acall
        )


def _needs_turn(run: _Run, request: ModelRequest[Any]) -> bool:
    """Memory is asked once for all of a run's model calls, and again after a pause, in which it may have changed."""
    return run.turn is None or run.control is not request.runtime.control


def _new_prompt(run: _Run) -> str:
    """A resumed run's prompt is not new. If it was said while memory was off, it must stay so marked."""
    return "" if run.turn else run.key.prompt


def _reply(state: Any, run: _Run) -> str:
    """What the caller gets. Middleware may have replaced a structured response with a plain message."""
    last = state["messages"][-1] if state["messages"] else None
    structured = state.get("structured_response")
    if isinstance(last, AIMessage):
        return reply_text(structured) if structured is not None and _is_json(last.text) else str(last.text)
    if isinstance(last, ToolMessage):
        if structured is not None:
            return reply_text(structured)
        if last.name in run.return_direct_tools:
            return str(last.text)
    return ""


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _extended(system: SystemMessage | None, text: str) -> SystemMessage | None:
    if not text:
        return system
    if system and isinstance(system.content, list):  # Blocks may carry cache marks, which must stay.
        return SystemMessage([*system.content, {"type": "text", "text": text}])
    return SystemMessage(f"{system.content}\n\n{text}" if system else text)
