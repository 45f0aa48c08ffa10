"""Automatic recall, which a turn waits for.

It has a deadline. While a call that missed its deadline is still running no other is started, and after a server has
failed it is left alone for a minute. Both hold for one user. If several users' calls are stuck, no user starts another.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, UnavailableError
from afterword._records import Query, is_note
from afterword._runtime.notes import mark_replaced
from afterword._runtime.runtime import Runtime
from afterword._system import deadline
from afterword._system.threads import BackgroundCall
from afterword._text.render import within_size
from afterword._text.strings import shorten_middle
from afterword._types import Hit

_PAUSE_SECONDS = 60
_MOST_STUCK = 8
_HITS = 4
_CANDIDATES = 24  # More than are shown, for a backend that does not leave out the session's own turns.


@dataclass
class Recalled:
    """What came in time. It is not complete if the backend failed, was late, or was not asked after a failure."""

    briefing: str = ""
    hits: list[Hit] = field(default_factory=list)
    is_complete: bool = False


class _Fetch:
    """The briefing and the search, each on a thread of its own. They go on after their caller has stopped waiting."""

    def __init__(self, runtime: Runtime, handle: BackendHandle, query: Query, briefing: bool, key: object) -> None:
        self.handle, self.key = handle, key
        self.briefing = ""
        self.hits: list[Hit] = []
        self._runtime = runtime
        self.calls = [BackgroundCall(self._get_briefing)] if briefing else []
        if query.text:
            self.calls.append(BackgroundCall(lambda: self._search(query)))

    @property
    def is_running(self) -> bool:
        return any(call.is_running for call in self.calls)

    def _get_briefing(self) -> None:
        with self._runtime.reading(self.handle) as backend:
            self.briefing = backend.briefing()

    def _search(self, query: Query) -> None:
        settings = self.handle.settings.memory
        budget, max_tokens = settings.recall_budget, settings.recall_max_tokens
        query = replace(query, limit=_CANDIDATES, budget=budget, max_tokens=max_tokens, automatic=True)
        with self._runtime.reading(self.handle) as backend:
            hits = mark_replaced(self._runtime, backend.recall(query))
        # A replaced message has nothing to say beside the note that replaced it, and the agent might obey it.
        self.hits = [hit for hit in hits if is_note(hit) or not hit.superseded]


class AutoRecall:
    def __init__(self, runtime: Runtime, root: "AutoRecall | None" = None) -> None:
        self._runtime = runtime
        self._overdue: _Fetch | None = None
        self._late_of_all_users: set[_Fetch] = root._late_of_all_users if root else set()

    def fetch(
        self, handle: BackendHandle, query: Query, *, briefing: bool, wanted: Callable[[Hit], bool], key: object = None
    ) -> Recalled:
        """If an earlier fetch with the same `key` was late, and has finished since, its result is used."""
        if not (query.text or briefing):
            return Recalled(is_complete=True)
        with handle.events.timed("recall", automatic=True) as outcome:
            if not (fetch := self._start(handle, query, briefing, key)):
                outcome.error = "Skipped"
                return Recalled()
            outcome.error = self._wait_for(fetch)
            hits = [hit for hit in fetch.hits if wanted(hit)][:_HITS]
            hits = within_size(hits, handle.settings.memory.recall_max_tokens)
            outcome.count = len(hits)
        return Recalled(fetch.briefing, hits, is_complete=not outcome.error)

    def _start(self, handle: BackendHandle, query: Query, briefing: bool, key: object) -> _Fetch | None:
        overdue = self._overdue if self._overdue and self._overdue.handle is handle else None
        if overdue and overdue.is_running:
            return None
        if overdue and key and overdue.key == key:
            self._overdue = None
            return overdue
        if not deadline.time_left():  # The turn spent it all waiting for a thread, which is not the backend's fault.
            return None
        if not handle.backend.runs_in_process and self._is_server_failing(handle):
            return None
        return _Fetch(self._runtime, handle, query, briefing, key)

    def _is_server_failing(self, handle: BackendHandle) -> bool:
        late = self._late_of_all_users
        late -= {fetch for fetch in late.copy() if not fetch.is_running}
        stuck = [fetch for fetch in late.copy() if fetch.handle.settings is handle.settings]
        return len(stuck) >= _MOST_STUCK or self._runtime.outbox.is_recall_paused(handle.destination)

    def _wait_for(self, fetch: _Fetch) -> str | None:
        """Returns the name of the error, if there was one."""
        handle, failure = fetch.handle, None
        seconds = handle.settings.memory.recall_deadline_ms / 1000
        until = time.monotonic() + deadline.time_left(seconds)
        for call in fetch.calls:
            try:
                call.result(until - time.monotonic())
            except TimeoutError:
                self._overdue, failure = fetch, TimeoutError.__name__
                if not handle.backend.runs_in_process:
                    self._late_of_all_users.add(fetch)
                cause = f"Recall from {handle.name} took over {seconds:g} s, so a turn went without it"
                self._record_failure(handle, UnavailableError(f"{cause} (memory.recallDeadlineMs)."))
            except AfterwordError as error:
                failure = type(error).__name__
                self._record_failure(handle, error)
        return failure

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
