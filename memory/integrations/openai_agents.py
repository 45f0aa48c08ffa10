"""Memory for an agent of the OpenAI Agents SDK: `agent = with_memory(agent, memory)`."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    InputGuardrail,
    InputGuardrailResult,
    Model,
    OutputGuardrail,
    OutputGuardrailResult,
    RunContextWrapper,
)
from agents.tool_context import ToolContext

from afterword import AsyncSession, Tool, Turn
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
    reply_text,
)
from afterword.transcripts.model import text_of

__all__ = ["with_memory"]

T = TypeVar("T")
Context = RunContextWrapper[Any]

_Verdicts = dict[int, asyncio.Future[bool]]  # Whether each input guardrail passed, by its `id()`.


def with_memory(
    agent: Agent[T],
    memory: Source,
    *,
    user: Callable[[RunContextWrapper[T]], Id] | None = None,
    session: Callable[[RunContextWrapper[T]], Id] | None = None,
    metadata: Metadata | Callable[[RunContextWrapper[T]], Metadata | None] | None = None,
    tools: ToolNames = True,
) -> Agent[T]:
    """A copy of the agent that remembers. Its own instructions, tools, guardrails and hooks are kept.

    `user` and `session` are functions from the run's context to an id. A run whose user is not known has no memory.
    With neither, all runs are one conversation.
    `metadata` is a dict, or a function from the same to one, for the run's turn and the notes that it saves.
    `tools` maps a memory tool's name to a new name, or to None to leave it out. False leaves out all of them.
    """
    sessions = Sessions(memory, user=user, session=session, metadata=metadata)
    memory_tools = MemoryTools(tools, has_user=sessions.has_user)
    taken = {tool.name for tool in agent.tools}
    memory_tools.check_clashes(taken)
    hooks = _Hooks(agent, sessions, memory_tools)
    copy = agent.clone(
        instructions=hooks.instructions,
        tools=[*agent.tools, *(hooks.tool(tool) for tool in memory_tools.definitions() if tool.name not in taken)],
        input_guardrails=[_WatchedInputGuardrail(each, hooks.input_verdicts) for each in agent.input_guardrails],
        hooks=hooks,
    )
    if isinstance(agent.model, Model):  # Given to `clone`, a model would reset the agent's default settings.
        copy.model = cast(Model, _WatchedModel(agent.model, hooks.watch_stream))
    return copy


@dataclass
class _Run:
    prompt: str
    owner: RunOwner | None
    memory: RunMemory | None
    turn: Turn | None = None  # None until `on_start`, which comes after the approved tool calls of a resumed run.
    reply: str = ""
    output_verdicts_due: int = 0
    write: asyncio.Task[None] | None = None
    model_input: list[Any] | None = None  # that of the latest model call, which is all that a model knows a run by
    streamed: list[str] = field(default_factory=list)  # the text of that call so far
    input_verdicts: _Verdicts = field(default_factory=dict)
    has_output_guardrails: bool = False

    def take_shown(self) -> str | None:
        """The reply to store if the run ends here, or None for no turn. What guardrails have not passed stays out."""
        shown, self.streamed = "".join(self.streamed), []
        has_passed = all(verdict.done() and verdict.result() for verdict in self.input_verdicts.values())
        if self.write or not (shown and has_passed):
            return None
        return "" if self.has_output_guardrails else shown

    def store_if_cancelled(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled() and self.memory and (shown := self.take_shown()) is not None:
            self.memory.store_later(shown, is_cut=True)


@dataclass
class _Runs:
    """The runs that share a usage counter: one, or several if the agent is another agent's tool."""

    by_key: dict[tuple[int, str], _Run] = field(default_factory=dict)
    input_verdicts: dict[str, _Verdicts] = field(default_factory=dict)  # by prompt
    handed_over: _Run | None = None


class _Hooks(AgentHooks[Any]):
    def __init__(self, agent: Agent[Any], sessions: Sessions, tools: MemoryTools) -> None:
        self._agent, self._inner = agent, agent.hooks or AgentHooks()
        self._sessions, self._tools = sessions, tools
        self._runs_by_usage: dict[int, _Runs] = {}
        self._runs_by_input: weakref.WeakValueDictionary[int, _Run] = weakref.WeakValueDictionary()
        for name in dir(AgentHooks):
            if name.startswith("on_") and name not in vars(_Hooks):
                setattr(self, name, getattr(self._inner, name))

    async def on_start(self, context: Any, agent: Agent[Any]) -> None:
        runs = self._runs(context)
        earlier = runs.by_key.pop(_key(context), None)
        run = self._run(context)
        handed_over, runs.handed_over = runs.handed_over, None
        if handed_over and handed_over.owner == run.owner:  # A handoff's input filter may have rewritten the prompt.
            run.prompt = handed_over.prompt
            if run.memory:
                run.memory.prompt = run.prompt
        run.turn = await self._begin(run, is_resumed=earlier is not None and earlier.turn is None)
        await self._inner.on_start(context, agent)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Any) -> None:
        self._run(context)  # If this comes before `on_start`, that is how it knows a resumed run.
        await self._inner.on_tool_start(context, agent, tool)

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: list[Any]
    ) -> None:
        run = self._run(context)
        if run.memory and isinstance(context, ToolContext):  # It is another agent's tool, so a model wrote its prompt.
            run.memory.origin = "agent"
        run.model_input, run.streamed, run.has_output_guardrails = input_items, [], bool(agent.output_guardrails)
        run.input_verdicts = self.input_verdicts(context, context.turn_input)
        self._runs_by_input[id(input_items)] = run
        if run.turn and run.turn.context:
            input_items.append({"role": "user", "content": run.turn.context})
        await self._inner.on_llm_start(context, agent, system_prompt, input_items)

    async def on_handoff(self, context: Context, agent: Agent[Any], source: Agent[Any]) -> None:
        self._run(context).streamed = []
        if isinstance(agent.hooks, _Hooks):
            agent.hooks.take_over(context, self._run(context))
        await self._inner.on_handoff(context, agent, source)

    async def on_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        """The SDK calls this before the output guardrails, and perhaps before the input guardrails have finished."""
        run = self._run(context)
        if not await _all_passed(self._runs(context).input_verdicts.pop(_prompt(context.turn_input), {})):
            run.memory = None
        run.reply, run.output_verdicts_due = reply_text(output), len(agent.output_guardrails)
        # This is not done in `with_memory`, so that it covers guardrails that were added to the copy.
        _watch_output_guardrails(agent, self._add_output_verdict)
        if not run.output_verdicts_due:
            await self._store(context, run.reply)
        await self._inner.on_end(context, agent, output)

    async def instructions(self, context: Context, agent: Agent[Any]) -> str:
        turn = self._run(context).turn or Turn()
        return "\n\n".join(filter(None, [await self._agent.get_system_prompt(context), turn.system_prompt]))

    def tool(self, tool: Tool) -> FunctionTool:
        async def call(context: Context, arguments: str) -> str:
            return await self._tools.acall(self._run(context).memory, tool.name, arguments)

        async def is_enabled(context: Context, agent: object) -> bool:
            run = self._run(context)
            if run.turn:
                return bool(run.turn.tools)
            return bool(run.memory and await AsyncSession(run.memory.session).tools())

        return FunctionTool(
            tool.name, tool.description, tool.parameters, call, strict_json_schema=False, is_enabled=is_enabled
        )

    def take_over(self, context: Context, run: _Run) -> None:
        """Another agent with memory hands its run to ours."""
        self._runs(context).handed_over = run

    def input_verdicts(self, context: Context, input: Any) -> _Verdicts:
        return self._runs(context).input_verdicts.setdefault(_prompt(input), {})

    async def watch_stream(self, input: object, events: Any) -> AsyncIterator[Any]:
        """Pass on a model's events, and store its text if the stream or the run is stopped. The SDK tells no hook."""
        run, is_complete = self._runs_by_input.get(id(input)), False
        if not (run and run.model_input is input):
            run = _Run("", None, None)
        try:
            async for event in events:
                if event.type == "response.output_text.delta":
                    run.streamed.append(event.delta)
                is_complete |= event.type == "response.completed"
                yield event
        finally:
            if not is_complete and run.memory and (shown := run.take_shown()) is not None:
                await run.memory.astore(shown, is_cut=True)
            elif run.streamed and (task := asyncio.current_task()):  # The reader may be behind, and still cancel.
                task.add_done_callback(run.store_if_cancelled)
            if hasattr(events, "aclose"):
                await events.aclose()

    async def _begin(self, run: _Run, *, is_resumed: bool) -> Turn:
        if not (run.owner and run.memory):
            return Turn()
        # A resumed run's session has seen the prompt. If memory was off then, asking again would let it be stored.
        is_seen = is_resumed and not self._sessions.is_new_each_run(run.owner)
        return await abegin_turn(run.memory.session, "" if is_seen else run.prompt)

    async def _add_output_verdict(self, context: Context, passed: bool) -> None:
        run = self._runs(context).by_key.get(_key(context))
        if not run:  # Another guardrail has blocked the reply already.
            return
        run.output_verdicts_due -= 1
        if not passed:
            await self._store(context, "")
        elif not run.output_verdicts_due:
            await self._store(context, run.reply)

    async def _store(self, context: Context, reply: str) -> None:
        """Several guardrails may block at once. They all wait for one write, so that it is done when the run ends."""
        runs, run = self._runs(context), self._run(context)
        if run.memory:
            run.write = run.write or asyncio.create_task(run.memory.astore(reply))
            await asyncio.shield(run.write)
        runs.by_key.pop(_key(context), None)

    def _run(self, context: Context) -> _Run:
        runs, key = self._runs(context).by_key, _key(context)
        if key not in runs:
            owner, prompt = self._sessions.owner(context), _prompt(context.turn_input)
            runs[key] = _Run(prompt, owner, self._sessions.start(owner, context, prompt))
        return runs[key]

    def _runs(self, context: Context) -> _Runs:
        """The SDK hands each hook its own context object. The usage counter is what they share within a run."""
        usage = id(context.usage)
        if usage not in self._runs_by_usage:
            self._runs_by_usage[usage] = _Runs()
            weakref.finalize(context.usage, self._runs_by_usage.pop, usage, None)
        return self._runs_by_usage[usage]


def _key(context: Context) -> tuple[int, str]:
    """Runs of two users may share a usage counter, but then the application's context objects differ."""
    return id(context.context), _prompt(context.turn_input)


def _prompt(input: str | list[Any]) -> str:
    if isinstance(input, str):
        return text_of(input)
    prompts = [item for item in input if item.get("role") == "user"]
    return text_of(prompts[-1].get("content")) if prompts else ""


class _WatchedModel:
    """Stands in for a model, even to `isinstance`, and passes each of its streams through `watch`."""

    def __init__(self, model: Model, watch: Callable[[object, Any], AsyncIterator[Any]]) -> None:
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_watch", watch)

    def __getattribute__(self, name: str) -> Any:
        is_own = name in ("_model", "_watch", "stream_response")
        return object.__getattribute__(self, name) if is_own else getattr(self._model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)

    def stream_response(self, system_instructions: str | None, input: Any, *more: Any, **options: Any) -> Any:
        return self._watch(input, self._model.stream_response(system_instructions, input, *more, **options))


class _WatchedInputGuardrail(InputGuardrail[Any]):
    """A guardrail that also reports its verdict, which the SDK tells no hook.

    `verdicts_of` is given a run's context and input, and returns the place for that run's verdicts.
    """

    def __init__(self, guardrail: InputGuardrail[Any], verdicts_of: Callable[[Context, Any], _Verdicts]) -> None:
        super().__init__(guardrail.guardrail_function, guardrail.name, guardrail.run_in_parallel)
        self._guardrail, self._verdicts_of = guardrail, verdicts_of

    async def run(self, agent: Agent[Any], input: Any, context: Context) -> InputGuardrailResult:
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._verdicts_of(context, input)[id(self)] = verdict
        passed = False
        try:
            result = await self._guardrail.run(agent, input, context)
            passed = not result.output.tripwire_triggered
            return result
        finally:
            verdict.set_result(passed)


class _WatchedOutputGuardrail(OutputGuardrail[Any]):
    """A guardrail that gives `on_verdict` the run's context, and whether it passed. One that raises has not."""

    def __init__(self, guardrail: OutputGuardrail[Any], on_verdict: Callable[[Context, bool], Awaitable[None]]) -> None:
        super().__init__(guardrail.guardrail_function, guardrail.name)
        self._guardrail, self._on_verdict = guardrail, on_verdict

    def reports_to(self, on_verdict: object) -> bool:
        """An agent that has two memories has two watchers around each guardrail."""
        inner = self._guardrail
        if self._on_verdict == on_verdict:
            return True
        return isinstance(inner, _WatchedOutputGuardrail) and inner.reports_to(on_verdict)

    async def run(self, context: Context, agent: Agent[Any], agent_output: Any) -> OutputGuardrailResult:
        passed = False
        try:
            result = await self._guardrail.run(context, agent, agent_output)
            passed = not result.output.tripwire_triggered
            return result
        finally:
            await self._on_verdict(context, passed)


def _watch_output_guardrails(agent: Agent[Any], on_verdict: Callable[[Context, bool], Awaitable[None]]) -> None:
    """Make each of the agent's output guardrails report to `on_verdict`, if it does not yet."""
    watched: list[OutputGuardrail[Any]] = []
    for guardrail in agent.output_guardrails:
        is_watched = isinstance(guardrail, _WatchedOutputGuardrail) and guardrail.reports_to(on_verdict)
        watched.append(guardrail if is_watched else _WatchedOutputGuardrail(guardrail, on_verdict))
    agent.output_guardrails = watched


async def _all_passed(verdicts: _Verdicts) -> bool:
    """Wait for the verdicts. Unlike `gather`, `wait` does not cancel them if this task is cancelled."""
    if verdicts:
        await asyncio.wait(verdicts.values())
    return all(verdict.result() for verdict in verdicts.values())
