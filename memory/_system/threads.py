"""Threads: a pool with timers, a call that can be abandoned, and what must happen to both at a fork.

Every thread is a daemon, so a backend that hangs cannot keep a process alive.
"""

import heapq
import inspect
import itertools
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
# A task returns the seconds after which it is to run again, or None.
Task = Callable[[], float | None]

_LONGEST_GATHER_SECONDS = 0.5


class ForkAware:
    """An object that owns threads, locks or connections, none of which a child process may inherit."""

    def __init__(self) -> None:
        _fork_aware.add(self)

    def before_fork(self) -> None:
        """Called in the thread that is about to fork."""

    def after_fork(self, *, in_child: bool) -> None:
        """Called in both processes."""


class BackgroundCall(Generic[T]):
    """One call on a thread of its own, so that the caller can stop waiting for it."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._outcome: list[T] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name="afterword-call", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def result(self, timeout: float | None) -> T:
        """Return what the call returned. Raise what it raised, or `TimeoutError`."""
        self._thread.join(None if timeout is None else max(timeout, 0))
        if self._error:
            raise self._error
        if not self._outcome:
            raise TimeoutError
        return self._outcome[0]

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._outcome.append(call())
        except Exception as error:  # noqa: BLE001 - raised again by `result`
            self._error = error


class Coalescer:
    """Lets callers who want the same thing share one call, and gives none a result that is older than its question."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[str, tuple[float, BackgroundCall[Any]]] = {}

    def call(self, name: str, call: Callable[[], T], *, since: float) -> T:
        """The outcome of a call of that name which began after `since`, a `time.perf_counter`.

        Callers gather while an older call runs, but not for long, since it may hang.
        """
        if (older := self._latest.get(name)) and older[0] < since:
            with suppress(Exception):
                older[1].result(older[0] + _LONGEST_GATHER_SECONDS - time.perf_counter())
        with self._lock:
            if not (latest := self._latest.get(name)) or latest[0] < since:
                latest = self._latest[name] = time.perf_counter(), BackgroundCall(call)
        return cast(T, latest[1].result(None))


def in_parallel(calls: Iterable[Callable[[], T]], at_once: int = 8) -> Iterator[T]:
    """The result of each call in order, while the next few run. A call that raises ends it."""
    running: deque[BackgroundCall[T]] = deque()
    for call in calls:
        running.append(BackgroundCall(call))
        if len(running) == at_once:
            yield running.popleft().result(None)
    while running:
        yield running.popleft().result(None)


class ThreadLocks:
    """A lock for each name, which lasts as long as a thread holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._guard = threading.Lock()

    @contextmanager
    def hold(self, name: str, wait: float) -> Iterator[bool]:
        """Yield whether it was acquired within `wait` seconds."""
        with self._guard:
            lock = self._locks.setdefault(name, threading.Lock())
        is_acquired = lock.acquire(timeout=min(max(wait, 0), threading.TIMEOUT_MAX))
        try:
            yield is_acquired
        finally:
            if is_acquired:
                lock.release()


class ModelFunction:
    """The function that was passed to `Memory.open` as `model`, as one that blocks until it has the reply.

    An async one runs on the program's event `loop` if that is known, since its HTTP client may be tied to that loop.
    """

    def __init__(self, function: Callable[[str], str | Awaitable[str]]) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._function = function

    @property
    def needs_loop(self) -> bool:
        return bool(self.loop) and any(
            map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__))
        )

    def __call__(self, prompt: str) -> str:
        reply = self._function(prompt)
        return self._wait_for(reply) if isinstance(reply, Awaitable) else reply

    def _wait_for(self, reply: Awaitable[str]) -> str:
        import asyncio  # It takes 30 ms to import, and every hook imports this module.
        from concurrent.futures import wait

        async def get() -> str:
            return await reply

        loop = self.loop
        if not (loop and loop.is_running()):
            return BackgroundCall(lambda: asyncio.run(get())).result(None)  # This thread may be running a loop.
        future = asyncio.run_coroutine_threadsafe(get(), loop)
        while loop.is_running() and not future.done():
            wait([future], 0.1)
        if future.cancel():  # This fails only if the call has finished.
            raise RuntimeError("its event loop stopped")
        return future.result()


class _Entry(NamedTuple):
    due: float
    number: int  # unique, so that entries never have to compare their keys
    key: Hashable
    task: Task


class ThreadPool(ForkAware):
    """Runs tasks, now or later, on at most `size` threads. A thread ends after `idle_seconds` without a task.

    The standard library's executor has no timers, keeps idle threads, delays the exit, and does not survive a fork.
    """

    def __init__(self, name: str, size: int, idle_seconds: float = 0) -> None:
        self._name, self._size, self._idle_seconds = name, size, idle_seconds
        self._start_empty()
        super().__init__()

    def _start_empty(self) -> None:
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._heap: list[_Entry] = []  # An entry that is not in `_waiting` has been replaced or cancelled.
        self._waiting: dict[Hashable, _Entry] = {}
        self._running: dict[Hashable, threading.Thread] = {}
        self._threads = 0

    def schedule(self, key: Hashable, task: Task, delay: float = 0) -> None:
        """Run the task in at most `delay` seconds. Tasks with one key never overlap, and wait as one."""
        with self._changed:
            entry = _Entry(time.monotonic() + delay, next(self._numbers), key, task)
            if key not in self._waiting or entry.due < self._waiting[key].due:
                self._waiting[key] = entry
                if key not in self._running:
                    self._enqueue(entry)

    def cancel(self, is_chosen: Callable[[Hashable], bool], timeout: float) -> None:
        """Wait up to `timeout` seconds for the running tasks with these keys, and drop those that are waiting."""

        def have_ended() -> bool:
            others = (key for key, thread in self._running.items() if thread is not threading.current_thread())
            return not any(map(is_chosen, others))

        with self._changed:
            self._changed.wait_for(have_ended, max(timeout, 0))
            self._waiting = {key: entry for key, entry in self._waiting.items() if not is_chosen(key)}
            self._changed.notify_all()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._start_empty()

    def _enqueue(self, entry: _Entry) -> None:
        heapq.heappush(self._heap, entry)
        self._wake_a_thread()

    def _wake_a_thread(self) -> None:
        if self._threads > len(self._running):
            self._changed.notify_all()
        elif self._threads < self._size:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        while entry := self._take_next():
            delay = None
            try:
                delay = entry.task()
            except Exception as error:  # noqa: BLE001 - the other tasks still need this thread
                logging.getLogger("afterword").warning("A task of %s failed: %s.", self._name, type(error).__name__)
            with self._changed:
                if delay is not None:
                    self.schedule(entry.key, entry.task, delay)
                del self._running[entry.key]
                if entry.key in self._waiting:
                    self._enqueue(self._waiting[entry.key])
                self._changed.notify_all()
            del entry  # An idle thread must not keep the task's objects alive.

    def _take_next(self) -> _Entry | None:
        """None ends the thread. One thread is enough to wait for the tasks that are not due yet."""
        with self._changed:
            self._changed.wait_for(lambda: self._heap, self._idle_seconds)
            while self._heap:
                due, _, key, _ = entry = self._heap[0]
                if self._waiting.get(key) is not entry:
                    heapq.heappop(self._heap)
                elif due <= time.monotonic():
                    heapq.heappop(self._heap)
                    self._running[key] = threading.current_thread()
                    if self._heap:
                        self._wake_a_thread()
                    return self._waiting.pop(key)
                elif self._threads - len(self._running) > 1:
                    self._changed.notify_all()
                    break
                else:
                    self._changed.wait(due - time.monotonic())
            self._threads -= 1
            return None


_fork_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_prepared: list[ForkAware] = []
_fork_lock = threading.Lock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for each in list(_fork_aware):
        each.before_fork()
        _prepared.append(each)


def _after_fork(*, in_child: bool) -> None:
    while _prepared:
        _prepared.pop().after_fork(in_child=in_child)
    _fork_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(in_child=False),
        after_in_child=lambda: _after_fork(in_child=True),
    )
