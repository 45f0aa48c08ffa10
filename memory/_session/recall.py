"""Automatic recall, which a turn waits for.

It has a deadline. While a call that missed its deadline is still running no other is started, and after a server has
failed it is left alone for a minute.
"""

import time
from collections.abc import Callable, Sequence

from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, UnavailableError
from afterword._records import Query
from afterword._runtime.notes import mark_replaced
from afterword._runtime.runtime import Runtime
from afterword._system.threads import BackgroundCall
from afterword._text.strings import shorten_middle
from afterword._types import Hit

_PAUSE_SECONDS = 60
_HITS = 8
_CANDIDATES = 24  # More than are shown, because the session's own turns are dropped afterwards.


class AutoRecall:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._overdue: tuple[BackendHandle, BackgroundCall[None]] | None = None

    def fetch(
        self, handle: BackendHandle, query: str, *, briefing: bool, wanted: Callable[[Hit], bool]
    ) -> tuple[str, list[Hit]]:
        """The briefing and the hits. One that did not come in time is empty."""
        if not (query or briefing) or self._must_skip(handle):
            return "", []
        briefings: list[str] = []
        hits: list[Hit] = []

        def get_briefing() -> None:
            with self._runtime.reading(handle) as backend:
                briefings.append(backend.briefing())

        def search() -> None:
            settings = handle.settings.memory
            budget, max_tokens = settings.recall_budget, settings.recall_max_tokens
            request = Query(text=query, limit=_CANDIDATES, budget=budget, max_tokens=max_tokens, automatic=True)
            with self._runtime.reading(handle) as backend:
                hits.extend(mark_replaced(self._runtime, backend.recall(request)))

        calls = [BackgroundCall(get_briefing)] if briefing else []
        if query:
            calls.append(BackgroundCall(search))
        self._wait_for(handle, calls)
        return "".join(briefings), [hit for hit in hits if wanted(hit)][:_HITS]

    def _must_skip(self, handle: BackendHandle) -> bool:
        if self._overdue and self._overdue[0] is handle and self._overdue[1].is_running:
            return True
        return not handle.backend.runs_in_process and self._runtime.outbox.is_recall_paused(handle.destination)

    def _wait_for(self, handle: BackendHandle, calls: Sequence[BackgroundCall[None]]) -> None:
        seconds = handle.settings.memory.recall_deadline_ms / 1000
        deadline = time.monotonic() + seconds
        for call in calls:
            try:
                call.result(deadline - time.monotonic())
            except TimeoutError:
                self._overdue = handle, call
                cause = f"Recall from {handle.name} took over {seconds:g} s, so a turn went without it"
                self._record_failure(handle, UnavailableError(f"{cause} (memory.recallDeadlineMs)."))
            except AfterwordError as error:
                self._record_failure(handle, error)

    def _record_failure(self, handle: BackendHandle, error: AfterwordError) -> None:
        if handle is self._runtime.handle:
            is_server_down = isinstance(error, UnavailableError) and not handle.backend.runs_in_process
            self._runtime.record_fault(error, pause_recall_until=time.time() + _PAUSE_SECONDS if is_server_down else 0)


def compose_query(prompt: str, earlier: Sequence[str], limit: int) -> str:
    """The prompt, preceded by as many of the `earlier` turns as fit in `limit` characters. 0 means no limit."""
    if not prompt:
        return ""
    query = shorten_middle(prompt, limit) if limit else prompt
    for text in reversed(earlier):
        room = limit - len(query) - 1 if limit else len(text)
        if room < min(len(text), 40):
            break
        query = f"{shorten_middle(text, room)}\n{query}"
    return query
