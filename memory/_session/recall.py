"""Recall that nobody asked for: under a deadline, never stacked, and not repeated against a dead backend."""

import time
from collections.abc import Callable, Sequence

from afterword._backend.contract import Query
from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, UnavailableError
from afterword._operations import Operations
from afterword._system.threads import BackgroundCall
from afterword._text.strings import shorten_middle
from afterword._types import Hit

_REST_SECONDS = 60
_HITS = 8
_CANDIDATES = 24  # The session's own turns are dropped afterwards.


class AutoRecall:
    def __init__(self, operations: Operations) -> None:
        self._operations, self._runtime = operations, operations.runtime
        self._overdue: tuple[BackendHandle, BackgroundCall[None]] | None = None

    def fetch(
        self, handle: BackendHandle, query: str, *, briefing: bool, wanted: Callable[[Hit], bool]
    ) -> tuple[str, list[Hit]]:
        """The briefing and the hits, or as much of them as came in time."""
        stuck = self._overdue and self._overdue[0] is handle and self._overdue[1].is_running
        if stuck or not (query or briefing) or self._is_paused(handle):
            return "", []
        briefings: list[str] = []
        hits: list[Hit] = []

        def brief() -> None:
            with self._operations.reading(handle) as backend:
                briefings.append(backend.briefing())

        def search() -> None:
            lifecycle = handle.lifecycle
            request = Query(
                text=query,
                limit=_CANDIDATES,
                budget=lifecycle.recall_budget,
                max_tokens=lifecycle.recall_max_tokens,
                automatic=True,
            )
            with self._operations.reading(handle) as backend:
                hits.extend(self._operations.marked(backend.recall(request)))

        self._wait_for(
            handle, [BackgroundCall(call) for call, needed in ((brief, briefing), (search, query)) if needed]
        )
        return "".join(briefings), [hit for hit in hits if wanted(hit)][:_HITS]

    def _wait_for(self, handle: BackendHandle, calls: Sequence[BackgroundCall[None]]) -> None:
        allowed = handle.lifecycle.recall_deadline_ms / 1000
        deadline = time.monotonic() + allowed
        for call in calls:
            try:
                call.result(deadline - time.monotonic())
            except TimeoutError:
                self._overdue = handle, call
                late = (
                    f"Recall from {handle.name} took over {allowed:g} s, so a turn went without it"
                    " (memory.recallDeadlineMs)."
                )
                self._failed(handle, UnavailableError(late))
            except AfterwordError as error:
                self._failed(handle, error)

    def _failed(self, handle: BackendHandle, error: AfterwordError) -> None:
        if handle is self._runtime.handle:
            rests = isinstance(error, UnavailableError) and not handle.backend._runs_in_process
            self._runtime.record_fault(error, rest=_REST_SECONDS if rests else 0)

    def _is_paused(self, handle: BackendHandle) -> bool:
        return not handle.backend._runs_in_process and self._runtime.outbox.is_recall_paused(handle.destination)


def compose_query(prompt: str, earlier: Sequence[str], limit: int) -> str:
    """The prompt, after as much of the latest context as fits. A limit of 0 means none."""
    query = shorten_middle(prompt, limit) if limit else prompt
    for text in reversed(earlier) if query else ():
        room = limit - len(query) - 1 if limit else len(text)
        if room < min(len(text), 40):
            break
        query = f"{shorten_middle(text, room)}\n{query}"
    return query
