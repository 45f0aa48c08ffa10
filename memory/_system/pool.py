"""A bounded number of threads, which the jobs of any number of users share."""

import heapq
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable

Job = Callable[[], None]


class ThreadPool:
    """Runs jobs, now or later, on at most `size` daemon threads. A thread ends after `idle_seconds` without a job.

    The standard library's executor has no timers, keeps idle threads, delays the exit, and does not survive a fork.
    """

    def __init__(self, name: str, size: int, idle_seconds: float = 0) -> None:
        self._name, self._size, self._idle_seconds = name, size, idle_seconds
        self._start_empty()
        _pools.add(self)

    @classmethod
    def shared(cls, name: str, size: int, key: Hashable, *, idle_seconds: float = 0) -> "ThreadPool":
        """The same pool for all who ask with this name and key."""
        return _shared_pools.get((name, key)) or _shared_pools.setdefault((name, key), cls(name, size, idle_seconds))

    def schedule(self, job: Job, delay: float = 0) -> None:
        """A job that is already waiting runs once, at the earlier of its two times."""
        due = time.monotonic() + delay
        with self._changed:
            if job in self._tickets:
                earlier_due, ticket = self._tickets[job]
                if earlier_due <= due:
                    return
                del self._jobs[ticket]
            ticket = next(self._counter)
            self._jobs[ticket], self._tickets[job] = job, (due, ticket)
            heapq.heappush(self._queue, (due, ticket))
            self._find_a_thread()

    def cancel(self, job: Job) -> None:
        with self._changed:
            if job in self._tickets:
                del self._jobs[self._tickets.pop(job)[1]]
                self._changed.notify_all()

    def join_if_idle(self, timeout: float) -> None:
        """If no job is left, wait for the threads to end."""
        with self._changed:
            threads = [] if self._jobs or self._running_jobs else list(self._threads)
        until = time.monotonic() + timeout
        for thread in threads:
            thread.join(max(until - time.monotonic(), 0))

    def _start_empty(self) -> None:
        self._changed = threading.Condition()
        self._counter = itertools.count()
        self._queue: list[tuple[float, int]] = []  # a heap of times and tickets, some of which were cancelled
        self._jobs: dict[int, Job] = {}
        self._tickets: dict[Job, tuple[float, int]] = {}
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._thread_count = self._running_jobs = 0

    def _find_a_thread(self) -> None:
        if self._thread_count > self._running_jobs:
            self._changed.notify()
        elif self._thread_count < self._size:
            thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            thread.start()
            self._threads.add(thread)
            self._thread_count += 1

    def _run(self) -> None:
        while job := self._next_job():
            try:
                job()
            except Exception as error:  # noqa: BLE001 - the other jobs still need this thread
                logging.getLogger("afterword").warning("A job of %s failed: %s.", self._name, type(error).__name__)
            finally:
                with self._changed:
                    self._running_jobs -= 1

    def _next_job(self) -> Job | None:
        """None ends the thread. One thread is enough to wait for the jobs that are not due yet."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs, self._idle_seconds)
            while self._jobs:
                due, ticket = self._queue[0]
                if ticket not in self._jobs:
                    heapq.heappop(self._queue)
                elif due <= time.monotonic():
                    return self._take(ticket)
                elif self._thread_count - self._running_jobs > 1:
                    self._changed.notify()
                    break
                else:
                    self._changed.wait(due - time.monotonic())
            if not self._jobs:
                self._queue.clear()
            self._thread_count -= 1
            return None

    def _take(self, ticket: int) -> Job:
        job = self._jobs.pop(ticket)
        del self._tickets[job]
        self._running_jobs += 1
        if self._jobs:
            self._find_a_thread()
        else:
            self._queue.clear()
        return job


class Worker:
    """Runs `step` on a pool when woken, and again after the seconds that it returns. Its steps never overlap."""

    def __init__(self, pool: ThreadPool, step: Callable[[], float | None]) -> None:
        self._pool, self._step = pool, step
        self._changed = threading.Condition()
        self._running_on: threading.Thread | None = None
        self._is_woken = False

    def wake(self, after: float = 0) -> None:
        """Have a step start in at most `after` seconds."""
        self._pool.schedule(self._run, after)

    def finish(self, timeout: float) -> None:
        """Drop the steps that are planned, and wait for the one that is running."""
        with self._changed:
            if self._running_on is not threading.current_thread():
                self._changed.wait_for(lambda: not self._running_on, max(timeout, 0))
            self._pool.cancel(self._run)
        self._pool.join_if_idle(min(timeout, 0.1))

    def _run(self) -> None:
        with self._changed:
            if self._running_on:
                self._is_woken = True
                return
            self._running_on, self._is_woken = threading.current_thread(), False
        pause = None
        try:
            pause = self._step()
        finally:
            with self._changed:
                if self._is_woken or pause is not None:
                    self.wake(0 if self._is_woken else pause or 0)
                self._running_on = None
                self._changed.notify_all()


_pools: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()
_shared_pools: "weakref.WeakValueDictionary[Hashable, ThreadPool]" = weakref.WeakValueDictionary()


def _empty_all_after_fork() -> None:
    """The parent still has the jobs, and a child process has none of its threads."""
    for pool in list(_pools):
        pool._start_empty()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_empty_all_after_fork)
