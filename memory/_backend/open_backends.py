"""Bounds how many users' backends are open, and so how much their caches hold."""

import threading
from collections import OrderedDict
from typing import Protocol

MOST_OPEN = 128


class Suspendable(Protocol):
    def suspend(self) -> None: ...


class OpenBackends:
    """Suspends the handle that has gone unused for longest. It opens its backend again when it is next used."""

    def __init__(self) -> None:
        self._handles: OrderedDict[Suspendable, None] = OrderedDict()
        self._lock = threading.Lock()

    def mark_used(self, handle: Suspendable) -> None:
        with self._lock:
            self._handles[handle] = None
            self._handles.move_to_end(handle)
            oldest = self._handles.popitem(last=False)[0] if len(self._handles) > MOST_OPEN else None
        if oldest:
            oldest.suspend()

    def suspend_all(self) -> None:
        with self._lock:
            handles, self._handles = self._handles, OrderedDict()
        for handle in handles:
            handle.suspend()
