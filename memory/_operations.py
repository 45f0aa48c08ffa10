"""The direct calls, written once for `Memory`, the tools, `/memory` and the CLI. They raise typed errors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import get_args

from afterword._backend.contract import SUMMARISER, Backend, Query, Record, Selector
from afterword._backend.handle import BackendHandle
from afterword._backend.summaries import SummarisingBackend
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._runtime.runtime import Runtime
from afterword._system import limits
from afterword._system.threads import BackgroundCall
from afterword._text.sanitize import aware_datetime
from afterword._text.strings import shorten_middle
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
        handle = self.runtime.live_handle()
        if (old := handle.sanitizer.label(replaces, "replaces")) and isinstance(handle.backend, SummarisingBackend):
            with self.reading(handle) as backend:
                if isinstance(backend, SummarisingBackend):
                    _check_replaceable(backend.record(old), old, everywhere=everywhere)
        author = "agent" if session else None
        return self.runtime.enqueue(
            lambda handle: [
                handle.sanitizer.note(text, session=session, everywhere=everywhere, author=author, replaces=old)
            ]
        )[0]

    def closest_notes(self, text: str, count: int) -> list[Hit]:
        """The current notes that a new one might replace. Only a hint, so a slow or failing backend gives []."""
        handle = self.runtime.live_handle()
        query = Query(text=shorten_middle(handle.sanitizer.clean(text), _HINT_CHARS), limit=_HINT_HITS, automatic=True)

        def search() -> list[Hit]:
            with self.reading(handle) as backend:
                if isinstance(backend, SummarisingBackend):
                    return backend.closest_notes(query.text, count)
                hits = self.marked(backend.recall(query))
                return [hit for hit in hits if hit.speaker in (None, SUMMARISER) and not hit.superseded][:count]

        with suppress(TimeoutError, AfterwordError):
            if not self.runtime.outbox.is_recall_paused(handle.destination):
                return BackgroundCall(search).result(handle.lifecycle.recall_deadline_ms / 1000)
        return []

    def marked(self, hits: list[Hit]) -> list[Hit]:
        """Mark the hits that `retain` was told to replace, since a backend need not keep track of that."""
        unsure = hits
        if isinstance(
            self.runtime.handle.backend, SummarisingBackend
        ):  # It knows about its notes, but not its messages.
            unsure = [hit for hit in hits if hit.speaker not in (None, SUMMARISER)]
        replaced = self.runtime.shared.replaced(self.runtime.scope, (hit.id for hit in unsure)) if unsure else set()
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
        handle = self.runtime.live_handle()
        if not isinstance(limit, int) or not 0 <= limit <= limits.RECALL_HITS:
            raise InputError(f"limit must be a whole number from 0 to {limits.RECALL_HITS:,}.")
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise InputError("max_tokens must be a whole number, 1 or more.")
        request = Query(
            text=handle.sanitizer.query(query),
            limit=limit,
            budget=_budget(handle, budget),
            max_tokens=max_tokens or _default_max_tokens(handle, limit),
            since=aware_datetime(since, "since"),
            until=aware_datetime(until, "until"),
        )
        if not (request.text and limit):
            return []
        with self.reading(handle) as backend:
            return self.marked(backend.recall(request)[:limit])

    def reflect(self, query: str, *, budget: Budget | None = None) -> Answer:
        handle = self.runtime.live_handle()
        if not (text := handle.sanitizer.query(query)):
            raise InputError("The question is empty. Say what to reflect on.")
        budget = _budget(handle, budget)
        limit = _EVIDENCE_HITS[budget]
        with self.reading(handle) as backend:
            return backend.reflect(Query(text=text, budget=budget, limit=limit, max_tokens=limit * _TOKENS_PER_HIT))

    def briefing(self) -> str:
        with self.reading(self.runtime.live_handle()) as backend:
            return backend.briefing()

    def listing(self) -> list[tuple[str, Hit]]:
        """All that is stored, each with its kind."""
        with self.reading(self.runtime.live_handle()) as backend:
            if isinstance(backend, SummarisingBackend):
                return backend.listing()
            return [("global" if record.everywhere else record.kind, record.as_hit()) for record in backend.export()]

    def forget(self, id: str | None = None, *, session: str | None = None, project: bool = False) -> int:
        runtime, handle = self.runtime, self.runtime.live_handle()
        given = [value for value in (id, session, project or None) if value is not None]
        if len(given) != 1 or not str(given[0]).strip():
            raise InputError("Say what to forget: exactly one of an id, a session or the project.")
        if not handle.is_on:
            return 0
        selector = Selector(
            id=handle.sanitizer.label(id, "The id"),
            session=handle.sanitizer.label(session, "The session"),
            project=project,
        )
        with runtime.delivery.lock(handle.destination, _LOCK_SECONDS) as won:
            if not won:
                raise UnavailableError("A delivery is still under way, so nothing was forgotten. Try again.")
            with handle.use() as backend:  # First, so that a failure leaves everything as it was.
                ids = set(backend.forget(selector))
            with runtime.database.transaction():
                ids.update(runtime.outbox.withdraw(handle.destination, selector))
                runtime.shared.mark_forgotten(runtime.scope, ids, by_name=not project)
            runtime.database.scrub()
        return len(ids)

    def flush(self, timeout: float) -> None:
        runtime, handle = self.runtime, self.runtime.live_handle()
        if not handle.is_on:
            return
        deadline = time.monotonic() + timeout
        runtime.outbox.release(runtime.scope)
        runtime.delivery.drain(handle, timeout, patient=True)
        runtime.maintenance.settle(handle, max(deadline - time.monotonic(), 0.1))

    def sync(self, timeout: float, *, redirect: bool = False) -> Status:
        """Flush, giving what was set aside another chance."""
        runtime, handle = self.runtime, self.runtime.live_handle()
        if handle.is_on:
            if redirect:
                runtime.outbox.redirect(handle.destination)
            runtime.outbox.retry_refused(runtime.scope)
            runtime.outbox.release(runtime.scope)
            runtime.delivery.drain(handle, timeout, patient=False)
            self.flush(timeout)
        return self.status()

    def status(self) -> Status:
        """Never raises: a fault in finding out is part of the answer."""
        runtime, handle = self.runtime, self.runtime.handle
        faults = [runtime.fault] if runtime.fault else []
        details: dict[str, str] = {}
        refusals: list[str] = []
        healthy, queued, held, success = True, 0, 0, None
        try:
            if handle.is_on and not runtime.closed:
                (queued, held), refusals = runtime.outbox.counts(runtime.scope), runtime.outbox.refusals(runtime.scope)
                success, error, error_at = runtime.outbox.history(handle.destination)
                faults += [(error_at, error)] if error and error_at else []
                faults += [
                    (backlog.last_error_at, backlog.last_error)
                    for backlog in runtime.outbox.backlogs_of(runtime.scope)
                    if backlog.last_error and backlog.last_error_at
                ]
                with handle.use() as backend:
                    details = backend.status()
        except AfterwordError as fault:
            healthy = False
            faults.append((time.time(), handle.explain(fault)))
        at, message = max(faults, default=(0, None))
        return Status(
            backend=handle.name,
            scope=str(runtime.scope),
            healthy=healthy,
            queued=queued,
            held=held,
            set_aside=refusals,
            last_success=_local_time(success) if success else None,
            last_error=f"{message} ({_local_time(at):%Y-%m-%d %H:%M})" if message else None,
            warnings=list(handle.settings.warnings),
            details=details,
        )

    @contextmanager
    def reading(self, handle: BackendHandle) -> Iterator[Backend]:
        """The backend, with every write that it can take at once."""
        if handle.backend._runs_in_process:
            self.runtime.outbox.release(handle.scope, except_sessions=self.runtime.open_sessions.copy())
            self.runtime.delivery.deliver_in_process(handle, _LOCK_SECONDS)
        with handle.use() as backend:
            yield backend
        self.runtime.maintenance.want_once(handle)


def _check_replaceable(old: Record | None, id: str, *, everywhere: bool) -> None:
    if not old:
        raise InputError(f"No memory has the id {id}, so nothing was saved. Recall shows ids.")
    if old.everywhere and not everywhere:
        raise InputError(
            f"The note {id} holds in all projects, so nothing was saved. Set `everywhere` to replace it in all, "
            "or leave out `replaces` for an exception in this one."
        )


def _budget(handle: BackendHandle, budget: Budget | None) -> Budget:
    if budget is not None and budget not in get_args(Budget):
        raise InputError("budget must be low, mid or high.")
    return budget or handle.lifecycle.recall_budget


def _default_max_tokens(handle: BackendHandle, limit: int) -> int:
    """The default is sized for a prompt, and must not cut a caller's `limit` short. A chosen value does."""
    chosen = {"memory.recallMaxTokens", f"{handle.name}.recallMaxTokens"} & handle.settings.origins.keys()
    return (
        handle.lifecycle.recall_max_tokens
        if chosen
        else max(handle.lifecycle.recall_max_tokens, limit * _TOKENS_PER_HIT)
    )


def _local_time(epoch: float) -> datetime:
    return datetime.fromtimestamp(epoch, UTC).astimezone()
