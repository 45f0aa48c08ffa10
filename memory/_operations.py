"""The direct calls, written once for `Memory`, the tools, `/memory` and the CLI. They raise typed errors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import get_args

from afterword._backend.contract import SUMMARISER, Backend, Query, Record, Selector
from afterword._backend.handle import Link
from afterword._backend.summaries import SummarisingBackend
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._runtime.runtime import Runtime
from afterword._system import limits
from afterword._system.threads import Errand
from afterword._text.sanitize import moment
from afterword._text.strings import both_ends
from afterword._types import Answer, Budget, Hit, Status

_LOCK_SECONDS = 60
_TOKENS_PER_HIT = 400
_HINT_CHARS, _HINT_HITS = 2000, 20
_EVIDENCE_HITS = {"low": 8, "mid": 16, "high": 40}


class Operations:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def retain(
        self, text: str, *, everywhere: bool = False, replaces: str | None = None, session: str | None = None
    ) -> str:
        """A note from a `session` was saved by its agent."""
        link = self.runtime.live_link()
        if (old := link.intake.label(replaces, "replaces")) and isinstance(link.backend, SummarisingBackend):
            with self.reading(link) as backend:
                if isinstance(backend, SummarisingBackend):
                    _check_replaceable(backend.record(old), old, everywhere=everywhere)
        author = "agent" if session else None
        return self.runtime.enqueue(
            lambda link: [link.intake.note(text, session=session, everywhere=everywhere, author=author, replaces=old)]
        )[0]

    def closest_notes(self, text: str, count: int) -> list[Hit]:
        """The current notes that a new one might replace. Only a hint, so a slow or failing backend gives []."""
        link = self.runtime.live_link()
        query = Query(text=both_ends(link.intake.clean(text), _HINT_CHARS), limit=_HINT_HITS, automatic=True)

        def search() -> list[Hit]:
            with self.reading(link) as backend:
                if isinstance(backend, SummarisingBackend):
                    return backend.closest_notes(query.text, count)
                hits = self.marked(backend.recall(query))
                return [hit for hit in hits if hit.speaker in (None, SUMMARISER) and not hit.superseded][:count]

        with suppress(TimeoutError, AfterwordError):
            if not self.runtime.outbox.is_resting(link.destination):
                return Errand(search).result(link.lifecycle.recall_deadline_ms / 1000)
        return []

    def marked(self, hits: list[Hit]) -> list[Hit]:
        """Mark the hits that `retain` was told to replace, since a backend need not keep track of that."""
        unsure = hits
        if isinstance(self.runtime.link.backend, SummarisingBackend):  # It knows about its notes, but not its messages.
            unsure = [hit for hit in hits if hit.speaker not in (None, SUMMARISER)]
        replaced = self.runtime.ledger.replaced(self.runtime.scope, (hit.id for hit in unsure)) if unsure else set()
        return [replace(hit, superseded=True) if hit.id in replaced else hit for hit in hits]

    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        budget: Budget | None = None,
        max_tokens: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        link = self.runtime.live_link()
        if not isinstance(limit, int) or not 0 <= limit <= limits.RECALL_HITS:
            raise InputError(f"limit must be a whole number from 0 to {limits.RECALL_HITS:,}.")
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise InputError("max_tokens must be a whole number, 1 or more.")
        request = Query(
            text=link.intake.query(query),
            limit=limit,
            budget=_budget(link, budget),
            max_tokens=max_tokens or _default_max_tokens(link, limit),
            since=moment(since, "since"),
            until=moment(until, "until"),
        )
        if not (request.text and limit):
            return []
        with self.reading(link) as backend:
            return self.marked(backend.recall(request)[:limit])

    def reflect(self, query: str, *, budget: Budget | None = None) -> Answer:
        link = self.runtime.live_link()
        if not (text := link.intake.query(query)):
            raise InputError("The question is empty. Say what to reflect on.")
        budget = _budget(link, budget)
        limit = _EVIDENCE_HITS[budget]
        with self.reading(link) as backend:
            return backend.reflect(Query(text=text, budget=budget, limit=limit, max_tokens=limit * _TOKENS_PER_HIT))

    def briefing(self) -> str:
        with self.reading(self.runtime.live_link()) as backend:
            return backend.briefing()

    def listing(self) -> list[tuple[str, Hit]]:
        """All that is stored, each with its kind."""
        with self.reading(self.runtime.live_link()) as backend:
            if isinstance(backend, SummarisingBackend):
                return backend.listing()
            return [("global" if record.everywhere else record.kind, record.as_hit()) for record in backend.export()]

    def forget(self, id: str | None = None, *, session: str | None = None, project: bool = False) -> int:
        runtime, link = self.runtime, self.runtime.live_link()
        given = [value for value in (id, session, project or None) if value is not None]
        if len(given) != 1 or not str(given[0]).strip():
            raise InputError("Say what to forget: exactly one of an id, a session or the project.")
        if not link.is_on:
            return 0
        selector = Selector(
            id=link.intake.label(id, "The id"), session=link.intake.label(session, "The session"), project=project
        )
        with runtime.courier.lock(link.destination, _LOCK_SECONDS) as won:
            if not won:
                raise UnavailableError("A delivery is still under way, so nothing was forgotten. Try again.")
            with link.use() as backend:  # First, so that a failure leaves everything as it was.
                ids = set(backend.forget(selector))
            with runtime.database.transaction():
                ids.update(runtime.outbox.withdraw(link.destination, selector))
                runtime.ledger.mark_forgotten(runtime.scope, ids, by_name=not project)
            runtime.database.scrub()
        return len(ids)

    def flush(self, timeout: float) -> None:
        runtime, link = self.runtime, self.runtime.live_link()
        if not link.is_on:
            return
        deadline = time.monotonic() + timeout
        runtime.outbox.release(runtime.scope)
        runtime.courier.drain(link, timeout, patient=True)
        runtime.upkeep.settle(link, max(deadline - time.monotonic(), 0.1))

    def sync(self, timeout: float, *, redirect: bool = False) -> Status:
        """Flush, giving what was set aside another chance."""
        runtime, link = self.runtime, self.runtime.live_link()
        if link.is_on:
            if redirect:
                runtime.outbox.redirect(link.destination)
            runtime.outbox.retry_refused(runtime.scope)
            runtime.outbox.release(runtime.scope)
            runtime.courier.drain(link, timeout, patient=False)
            self.flush(timeout)
        return self.status()

    def status(self) -> Status:
        """Never raises: a fault in finding out is part of the answer."""
        runtime, link = self.runtime, self.runtime.link
        faults = [runtime.fault] if runtime.fault else []
        details: dict[str, str] = {}
        refusals: list[str] = []
        healthy, queued, held, success = True, 0, 0, None
        try:
            if link.is_on and not runtime.closed:
                (queued, held), refusals = runtime.outbox.counts(runtime.scope), runtime.outbox.refusals(runtime.scope)
                success, error, error_at = runtime.outbox.history(link.destination)
                faults += [(error_at, error)] if error and error_at else []
                faults += [
                    (backlog.last_error_at, backlog.last_error)
                    for backlog in runtime.outbox.backlogs_of(runtime.scope)
                    if backlog.last_error and backlog.last_error_at
                ]
                with link.use() as backend:
                    details = backend.status()
        except AfterwordError as fault:
            healthy = False
            faults.append((time.time(), link.explain(fault)))
        at, message = max(faults, default=(0, None))
        return Status(
            backend=link.name,
            scope=str(runtime.scope),
            healthy=healthy,
            queued=queued,
            held=held,
            set_aside=refusals,
            last_success=_local_time(success) if success else None,
            last_error=f"{message} ({_local_time(at):%Y-%m-%d %H:%M})" if message else None,
            warnings=list(link.settings.warnings),
            details=details,
        )

    @contextmanager
    def reading(self, link: Link) -> Iterator[Backend]:
        """The backend, with every write that it can take at once."""
        if link.backend._nearby:
            self.runtime.outbox.release(link.scope, sparing=self.runtime.open_sessions.copy())
            self.runtime.courier.deliver_nearby(link, _LOCK_SECONDS)
        with link.use() as backend:
            yield backend
        self.runtime.upkeep.want_once(link)


def _check_replaceable(old: Record | None, id: str, *, everywhere: bool) -> None:
    if not old:
        raise InputError(f"No memory has the id {id}, so nothing was saved. Recall shows ids.")
    if old.everywhere and not everywhere:
        raise InputError(
            f"The note {id} holds in all projects, so nothing was saved. Set `everywhere` to replace it in all, "
            "or leave out `replaces` for an exception in this one."
        )


def _budget(link: Link, budget: Budget | None) -> Budget:
    if budget is not None and budget not in get_args(Budget):
        raise InputError("budget must be low, mid or high.")
    return budget or link.lifecycle.recall_budget


def _default_max_tokens(link: Link, limit: int) -> int:
    """The default is sized for a prompt, and must not cut a caller's `limit` short. A chosen value does."""
    chosen = {"memory.recallMaxTokens", f"{link.name}.recallMaxTokens"} & link.settings.origins.keys()
    return (
        link.lifecycle.recall_max_tokens if chosen else max(link.lifecycle.recall_max_tokens, limit * _TOKENS_PER_HIT)
    )


def _local_time(epoch: float) -> datetime:
    return datetime.fromtimestamp(epoch, UTC).astimezone()
