"""`AsyncMemory`: the same calls, each run on a thread of ours, so that none blocks the event loop or its executor."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, get_args

from afterword._memory import Memory
from afterword._scope import Scope
from afterword._session.session import Session
from afterword._system import deadline
from afterword._system.threads import ThreadPool

P = ParamSpec("P")
T = TypeVar("T")

# Each kind of call has its own threads, so that a turn never waits behind a slow `reflect`, nor a write behind a
# recall from a server that hangs.
_Pool = Literal["turn-recall", "turn-write", "direct"]
# Starting a thread holds up the event loop, so a busy service keeps them for a while.
_POOLS = {name: ThreadPool(f"afterword-{name}", 64, idle_seconds=5) for name in get_args(_Pool)}


def _threaded(
    method: Callable[Concatenate[Any, P], T], pool: _Pool = "direct"
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await _on_thread(self.__wrapped__, pool, lambda: method(self.__wrapped__, *args, **kwargs))

    return call


async def _on_thread(target: Memory | Session, pool: _Pool, call: Callable[[], T]) -> T:
    """The call is made even if the task that awaits it is cancelled, so that a turn is not lost with its request."""
    _run_model_on_this_loop(target)
    context = contextvars.copy_context()
    if pool != "direct":
        context.run(deadline.count_from_now)
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(context.run(call))
        except BaseException as error:  # noqa: BLE001 - raised again in the task
            outcome.set_exception(error)

    _POOLS[pool].schedule(run, run)
    return await asyncio.wrap_future(outcome)


def _run_model_on_this_loop(target: Memory | Session) -> None:
    if model := target._engine.options.model_function:
        with suppress(RuntimeError):  # A memory may be opened before there is a loop.
            model.loop = asyncio.get_running_loop()


def _opener(open: Callable[P, Memory]) -> Callable[P, AsyncMemory]:
    @wraps(open)
    def call(*args: P.args, **kwargs: P.kwargs) -> AsyncMemory:
        return AsyncMemory(open(*args, **kwargs))

    return call


class _Closing:
    #: The synchronous object, under the name that `inspect.unwrap` follows.
    __wrapped__: Memory | Session

    async def aclose(self) -> None:
        await _on_thread(self.__wrapped__, "turn-write", self.__wrapped__.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncSession(_Closing):
    """Get one from `AsyncMemory.session`."""

    def __init__(self, session: Session) -> None:
        self.__wrapped__, self.id = session, session.id

    @property
    def scope(self) -> Scope:
        return self.__wrapped__.scope

    before_turn = _threaded(Session.before_turn, "turn-recall")
    after_turn = _threaded(Session.after_turn, "turn-write")
    retract_turn = _threaded(Session.retract_turn, "turn-write")
    after_tool = _threaded(Session.after_tool, "turn-write")
    call_tool = _threaded(Session.call_tool)
    before_compaction = _threaded(Session.before_compaction, "turn-recall")
    reset = _threaded(Session.reset, "turn-write")
    command = _threaded(Session.command)
    tools = _threaded(Session.tools, "turn-write")
    context_for = _threaded(Session.context_for, "turn-recall")
    read_tool_calls = _threaded(Session.read_tool_calls)


class AsyncMemory(_Closing):
    """Use `async with AsyncMemory.open(...)`, or wrap a `Memory` that is already open."""

    __wrapped__: Memory

    def __init__(self, memory: Memory) -> None:
        self.__wrapped__ = memory
        _run_model_on_this_loop(memory)

    open = staticmethod(_opener(Memory.open))
    retain = _threaded(Memory.retain)
    retain_many = _threaded(Memory.retain_many)
    recall = _threaded(Memory.recall)
    reflect = _threaded(Memory.reflect)
    forget = _threaded(Memory.forget)
    erase = _threaded(Memory.erase)
    users = _threaded(Memory.users)
    projects = _threaded(Memory.projects)
    forget_project = _threaded(Memory.forget_project)
    attach_project = _threaded(Memory.attach_project)
    consolidate = _threaded(Memory.consolidate)
    briefing = _threaded(Memory.briefing)
    briefing_sources = _threaded(Memory.briefing_sources)
    briefing_lines = _threaded(Memory.briefing_lines)
    injections = _threaded(Memory.injections)
    changes = _threaded(Memory.changes)
    share = _threaded(Memory.share)
    team_notes = _threaded(Memory.team_notes)
    review = _threaded(Memory.review)
    set_excluded = _threaded(Memory.set_excluded)
    list = _threaded(Memory.list)
    get = _threaded(Memory.get)
    sessions = _threaded(Memory.sessions)
    full_id = _threaded(Memory.full_id)
    export = _threaded(Memory.export)
    import_lines = _threaded(Memory.import_lines)
    switch = _threaded(Memory.switch)
    flush = _threaded(Memory.flush)
    deliver = _threaded(Memory.deliver)
    maintain = _threaded(Memory.maintain)
    status = _threaded(Memory.status)
    check = _threaded(Memory.check)

    @property
    def backend(self) -> str:
        return self.__wrapped__.backend

    @property
    def is_on(self) -> bool:
        return self.__wrapped__.is_on

    @property
    def scope(self) -> Scope:
        return self.__wrapped__.scope

    @property
    def has_pending_work(self) -> bool:
        return self.__wrapped__.has_pending_work

    def subscribe(self, listener: Callable[[str], None]) -> Callable[[], None]:
        """As `Memory.subscribe`. The listener runs on the thread that made the swap, not on the event loop."""
        return self.__wrapped__.subscribe(listener)

    def for_user(self, user: str) -> AsyncMemory:
        return AsyncMemory(self.__wrapped__.for_user(user))

    def session(self, id: str | None = None, *, subagent: bool = False) -> AsyncSession:
        return AsyncSession(self.__wrapped__.session(id, subagent=subagent))
