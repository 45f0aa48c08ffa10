"""Recall that nobody asked for: under a deadline, never stacked, and not repeated against a dead backend."""

import time
from collections.abc import Callable, Sequence

from afterword._backend.contract import Query
from afterword._backend.handle import Link
from afterword._errors import AfterwordError, UnavailableError
from afterword._operations import Operations
from afterword._system.threads import Errand
from afterword._text.strings import both_ends
from afterword._types import Hit

_REST_SECONDS = 60
_HITS = 8
_CANDIDATES = 24  # The session's own turns are dropped afterwards.


class AutoRecall:
    def __init__(self, operations: Operations) -> None:
        self._operations, self._runtime = operations, operations.runtime
        self._overdue: tuple[Link, Errand[None]] | None = None

    def fetch(self, link: Link, query: str, *, briefing: bool, wanted: Callable[[Hit], bool]) -> tuple[str, list[Hit]]:
        """The briefing and the hits, or as much of them as came in time."""
        stuck = self._overdue and self._overdue[0] is link and self._overdue[1].is_running
        if stuck or not (query or briefing) or self._is_resting(link):
            return "", []
        briefings: list[str] = []
        hits: list[Hit] = []

        def brief() -> None:
            with self._operations.reading(link) as backend:
                briefings.append(backend.briefing())

        def search() -> None:
            lifecycle = link.lifecycle
            request = Query(
                text=query,
                limit=_CANDIDATES,
                budget=lifecycle.recall_budget,
                max_tokens=lifecycle.recall_max_tokens,
                automatic=True,
            )
            with self._operations.reading(link) as backend:
                hits.extend(self._operations.marked(backend.recall(request)))

        self._wait_for(link, [Errand(call) for call, needed in ((brief, briefing), (search, query)) if needed])
        return "".join(briefings), [hit for hit in hits if wanted(hit)][:_HITS]

    def _wait_for(self, link: Link, errands: Sequence[Errand[None]]) -> None:
        allowed = link.lifecycle.recall_deadline_ms / 1000
        deadline = time.monotonic() + allowed
        for errand in errands:
            try:
                errand.result(deadline - time.monotonic())
            except TimeoutError:
                self._overdue = link, errand
                late = (
                    f"Recall from {link.name} took over {allowed:g} s, so a turn went without it"
                    " (memory.recallDeadlineMs)."
                )
                self._failed(link, UnavailableError(late))
            except AfterwordError as error:
                self._failed(link, error)

    def _failed(self, link: Link, error: AfterwordError) -> None:
        if link is self._runtime.link:
            rests = isinstance(error, UnavailableError) and not link.backend._nearby
            self._runtime.swallow(error, rest=_REST_SECONDS if rests else 0)

    def _is_resting(self, link: Link) -> bool:
        return not link.backend._nearby and self._runtime.outbox.is_resting(link.destination)


def compose_query(prompt: str, earlier: Sequence[str], limit: int) -> str:
    """The prompt, after as much of the latest context as fits. A limit of 0 means none."""
    query = both_ends(prompt, limit) if limit else prompt
    for text in reversed(earlier) if query else ():
        room = limit - len(query) - 1 if limit else len(text)
        if room < min(len(text), 40):
            break
        query = f"{both_ends(text, room)}\n{query}"
    return query
