"""`AsyncMemory`: the same calls, each run on a thread so that none blocks the event loop."""

from __future__ import annotations

from asyncio import to_thread
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from afterword._memory import Memory
from afterword._scope import Scope
from afterword._session.session import Session

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await to_thread(method, self.__wrapped__, *args, **kwargs)

    return call


def _opener(open: Callable[P, Memory]) -> Callable[P, AsyncMemory]:
    @wraps(open)
    def call(*args: P.args, **kwargs: P.kwargs) -> AsyncMemory:
        return AsyncMemory(open(*args, **kwargs))

    return call


class _Closing:
    #: The synchronous object, under the name that `inspect.unwrap` follows.
    __wrapped__: Memory | Session

    async def aclose(self) -> None:
        await to_thread(self.__wrapped__.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncSession(_Closing):
    """Get one from `AsyncMemory.session`."""

    def __init__(self, session: Session) -> None:
        self.__wrapped__, self.id = session, session.id

    before_turn = _threaded(Session.before_turn)
    after_turn = _threaded(Session.after_turn)
    call_tool = _threaded(Session.call_tool)
    before_compaction = _threaded(Session.before_compaction)
    reset = _threaded(Session.reset)
    command = _threaded(Session.command)
    tools = _threaded(Session.tools)
    context_for = _threaded(Session.context_for)
    read_tool_calls = _threaded(Session.read_tool_calls)


class AsyncMemory(_Closing):
    """Use `async with AsyncMemory.open(...)`, or wrap a `Memory` that is already open."""

    __wrapped__: Memory

    def __init__(self, memory: Memory) -> None:
        self.__wrapped__ = memory

    open = staticmethod(_opener(Memory.open))
    retain = _threaded(Memory.retain)
    retain_many = _threaded(Memory.retain_many)
    recall = _threaded(Memory.recall)
    reflect = _threaded(Memory.reflect)
    forget = _threaded(Memory.forget)
    consolidate = _threaded(Memory.consolidate)
    briefing = _threaded(Memory.briefing)
    list = _threaded(Memory.list)
    get = _threaded(Memory.get)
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

    def session(self, id: str | None = None, *, subagent: bool = False) -> AsyncSession:
        return AsyncSession(self.__wrapped__.session(id, subagent=subagent))
