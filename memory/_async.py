"""`AsyncMemory`: the same calls, each run on a thread so that none blocks the event loop."""

from asyncio import to_thread
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from afterword._memory import Memory
from afterword._session.session import Session

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await to_thread(method, self._sync, *args, **kwargs)

    return call


def _opener(open: Callable[P, Memory]) -> "Callable[P, AsyncMemory]":
    @wraps(open)
    def call(*args: P.args, **kwargs: P.kwargs) -> "AsyncMemory":
        return AsyncMemory(open(*args, **kwargs))

    return call


class _Closing:
    _sync: Memory | Session

    async def aclose(self) -> None:
        await to_thread(self._sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


class AsyncSession(_Closing):
    """Get one from `AsyncMemory.session`."""

    def __init__(self, session: Session) -> None:
        self._sync, self.id = session, session.id

    before_turn = _threaded(Session.before_turn)
    after_turn = _threaded(Session.after_turn)
    call_tool = _threaded(Session.call_tool)
    before_compaction = _threaded(Session.before_compaction)
    reset = _threaded(Session.reset)
    command = _threaded(Session.command)


class AsyncMemory(_Closing):
    """Use `async with AsyncMemory.open(...)`, or wrap a `Memory` that is already open."""

    _sync: Memory

    def __init__(self, memory: Memory) -> None:
        self._sync = memory

    open = staticmethod(_opener(Memory.open))
    retain = _threaded(Memory.retain)
    retain_many = _threaded(Memory.retain_many)
    recall = _threaded(Memory.recall)
    reflect = _threaded(Memory.reflect)
    forget = _threaded(Memory.forget)
    flush = _threaded(Memory.flush)
    switch = _threaded(Memory.switch)
    status = _threaded(Memory.status)

    @property
    def backend(self) -> str:
        return self._sync.backend

    def subscribe(self, listener: Callable[[str], None]) -> Callable[[], None]:
        """As `Memory.subscribe`. The listener runs on the thread that made the swap, not on the event loop."""
        return self._sync.subscribe(listener)

    def session(self, id: str | None = None, *, subagent: bool = False) -> AsyncSession:
        return AsyncSession(self._sync.session(id, subagent=subagent))
