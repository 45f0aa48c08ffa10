"""A time limit on waiting for locks, which a caller sets for all the code below it."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from afterword._errors import StorageError

_deadline = ContextVar("deadline", default=math.inf)
_called_at = ContextVar[float | None]("called_at", default=None)
_SHORTEST_WAIT_SECONDS = 0.1  # Even past the deadline, a lock that is about to be released is worth a moment.


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """This can only shorten a limit that is already set. Other threads are not affected."""
    start = _called_at.get() or time.monotonic()
    deadline_token, start_token = _deadline.set(min(_deadline.get(), start + seconds)), _called_at.set(None)
    try:
        yield
    finally:
        _called_at.reset(start_token)
        _deadline.reset(deadline_token)


def count_from_now() -> None:
    """In this context, the outermost limit starts now. It is for a call that must first wait for a thread."""
    _called_at.set(time.monotonic())


def time_left(most: float = math.inf) -> float:
    return max(min(most, _deadline.get() - time.monotonic()), 0)


def acquire(lock: "threading.RLock") -> None:
    if lock.acquire(blocking=False):
        return
    if not lock.acquire(timeout=max(time_left(threading.TIMEOUT_MAX), _SHORTEST_WAIT_SECONDS)):
        raise StorageError("Another thread has been using memory's files for too long. Try again.")


@contextmanager
def holding(lock: "threading.RLock") -> Iterator[None]:
    acquire(lock)
    try:
        yield
    finally:
        lock.release()
