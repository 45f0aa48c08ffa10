"""Read from a backend: searches, entries by their ids, sessions, and the automatic recall that a turn waits for."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from afterword._backend.contract import MaintenanceRun
from afterword._engine.all_users import ALL_USERS, AllUsers
from afterword._engine.briefings import Briefed
from afterword._engine.engine import MOST_OPEN, Engine
from afterword._engine.handle import Handle
from afterword._engine.sessions import SessionState
from afterword._engine.team import Team
from afterword._errors import AfterwordError, BackendError, InputError, StorageError, UnavailableError
from afterword._records import Listing, Query, is_note, record_to_entry
from afterword._scope import Scope
from afterword._system import deadline
from afterword._system.threads import BackgroundCall
from afterword._text.conversation import resume_command
from afterword._text.ids import is_long_enough, is_team_id, may_be_short, only_match
from afterword._text.render import within_size
from afterword._text.strings import shorten_middle
from afterword._types import Entry, Hit, IdKind, Metadata, SessionInfo, local_time

T = TypeVar("T")

TOKENS_PER_HIT = 400
_COMPARED_CHARS = 2000
_PAUSE_SECONDS, _MOST_STUCK = 60, 8
_OPTIONAL_WRITE_SECONDS, _SECONDS_DURING_A_PAUSE = 0.5, 0.3
_AUTOMATIC_HITS = 4
_AUTOMATIC_CANDIDATES = 24  # More than are shown, for a backend that does not leave out the session's own turns.


def search(engine: Engine, handle: Handle, query: Query) -> list[Hit]:
    if not (query.text and query.limit):
        return []
    with handle.timed("recall") as outcome:
        with engine.reading(handle) as backend:
            hits = engine.finish(handle, backend.recall(query)[: query.limit])
        outcome.count = len(hits)
    note_index_backlog(engine, handle, query)
    return hits


def briefing(engine: Engine, handle: Handle) -> Briefed:
    return AllUsers(engine, handle).with_briefing(_own_briefing(engine, handle, automatic=False))


def _own_briefing(engine: Engine, handle: Handle, *, automatic: bool) -> Briefed:
    with engine.reading(handle, automatic=automatic) as backend:
        return Team(engine.store, handle).briefing(backend, engine.host())


def note_index_backlog(engine: Engine, handle: Handle, query: Query) -> None:
    """A search does not wait for the index. Without background threads, `has_pending_work` says that it is behind."""
    if engine.options.background or query.budget == "low" or not handle.backend_class.needs_maintenance:
        return
    with handle.use() as backend:
        is_up_to_date = backend.update_index(MaintenanceRun(deadline=-math.inf))  # With no time, it only looks.
    if not is_up_to_date:
        with engine.catch_faults(handle.scope):
            engine.maintenance.request_index(handle)


def default_max_tokens(handle: Handle, limit: int) -> int:
    """The setting's default is sized for a prompt, so it is raised to fit `limit` hits. A value the user set is not."""
    tokens = handle.settings.memory.recall_max_tokens
    return tokens if handle.is_set("recallMaxTokens") else max(tokens, limit * TOKENS_PER_HIT)


def full_id(engine: Engine, handle: Handle, start: str, kind: IdKind) -> str:
    """A whole id of an entry costs no request, so it can be forgotten or replaced while its server is down."""

    def described(times: dict[str, datetime], words: str) -> dict[str, str]:
        """An error may reach a model outside the fence, so it holds no remembered text."""
        return {id: f"{words} {local_time(at):%Y-%m-%d %H:%M}" for id, at in times.items()}

    of_entries = kind != "session" and may_be_short(start)
    if kind == "entry" and not of_entries:
        return start
    try:
        with engine.reading_everything(handle) as backend:
            entries = backend.find_ids(start) if of_entries else {}
            sessions = backend.find_session_ids(start) if kind != "entry" else {}
    except UnavailableError as error:
        cause = handle.sanitizer.error(error)
        raise UnavailableError(f"{cause} A short id such as {start} cannot be looked up meanwhile.") from error
    return only_match(start, described(entries, "from"), described(sessions, "session of"))


def find_entry(engine: Engine, handle: Handle, id: str, context: int) -> Entry | None:
    if is_team_id(id):
        return Team(engine.store, handle).entry(id)
    if is_long_enough(id):
        id = full_id(engine, handle, id, "entry")
    with engine.reading_everything(handle) as backend:
        entry = backend.get_entry(id, context)
    return engine.finish(handle, [entry])[0] if entry else AllUsers(engine, handle).entry(id)


def list_sessions(engine: Engine, handle: Handle, listing: Listing) -> list[SessionInfo]:
    """What the backend knows of each session, with what this machine knows of its transcript."""
    with engine.reading_everything(handle) as backend:
        sessions = handle.cleaned(backend.list_sessions(listing))
    states = (engine.store.sessions.get(handle.scope, session.id) for session in sessions)
    return [
        _with_transcript(session, state if state.transcript else SessionState())
        for session, state in zip(sessions, states, strict=True)
    ]


def save_note(
    engine: Engine,
    scope: Scope,
    text: str,
    *,
    everywhere: bool = False,
    all_users: bool = False,
    replaces: str | None = None,
    metadata: Metadata | None = None,
    session: str | None = None,
) -> str:
    """`session` is given when an agent saves the note with its `retain` tool."""
    handle = engine.open_or_raise(scope)
    if all_users:
        _check_for_all_users(handle, everywhere=everywhere)
        metadata = {**handle.sanitizer.metadata(metadata), ALL_USERS: True}
    old = handle.sanitizer.label(replaces, "replaces")
    if old and is_team_id(old):
        raise InputError(f"{old} is the team's, so nothing was saved. It is changed by editing its file.")
    if old and handle.is_on:
        old = full_id(engine, handle, old, "entry")
        if entry := _to_replace(engine, handle, old):
            _check_replaceable(entry, scope, everywhere=everywhere, all_users=all_users)
    details = {"author": "agent" if session else None, "replaces": old, "metadata": metadata}
    (id,) = engine.enqueue(
        scope, lambda live: [live.sanitizer.note(text, session=session, everywhere=everywhere, **details)]
    )
    return id


def similar_notes(engine: Engine, handle: Handle, text: str, count: int) -> list[Hit]:
    """The current notes that a new one might replace. This is only a hint, so a slow or failing backend gives none."""

    def search() -> list[Hit]:
        with engine.reading(handle, automatic=True) as backend:
            hits = backend.similar_notes(shorten_middle(handle.sanitizer.clean(text), _COMPARED_CHARS), count)
        return [hit for hit in engine.finish(handle, hits) if not hit.superseded]

    return _if_in_time(engine, handle, search) or []


@dataclass
class Recalled:
    """What came in time. It is not complete if the backend failed, was late, or was not asked after a failure."""

    briefing: Briefed = field(default_factory=Briefed)
    hits: list[Hit] = field(default_factory=list)
    is_complete: bool = False
    notes_for_all: str = ""  # the `AllUsers.version` that the briefing has


class Followed(NamedTuple):
    """`notes_for_all` is their present `AllUsers.version`, if that was asked for and came in time."""

    error: str | None = None
    notes_for_all: str | None = None


class _Fetch:
    """The briefing and the search, each on a thread of its own. They go on after their caller has stopped waiting."""

    def __init__(self, engine: Engine, handle: Handle, key: object = None) -> None:
        self._engine, self.handle, self.key = engine, handle, key
        self.recalled, self.is_following = Recalled(), False
        self.notes_for_all: str | None = None
        self.calls: list[BackgroundCall[None]] = []
        self._all_users = AllUsers(engine, handle, automatic=True)

    def start(self, query: Query, *, briefing: bool) -> Self:
        self.calls = [BackgroundCall(self._get_briefing)] if briefing else []
        if query.text:
            self.calls.append(BackgroundCall(lambda: self._search(query)))
        return self

    def start_following(self, *, notes_too: bool) -> Self:
        handle, self.is_following = self.handle, True
        self.calls = [BackgroundCall(lambda: self._engine.follower.follow(handle))] if handle.is_shared else []
        if self._all_users.root:
            self.calls.append(BackgroundCall(lambda: self._follow_project(notes_too=notes_too)))
        return self

    @property
    def is_running(self) -> bool:
        return any(call.is_running for call in self.calls)

    def _follow_project(self, *, notes_too: bool) -> None:
        self._all_users.follow()
        if notes_too:
            self.notes_for_all = self._all_users.version()

    def _get_briefing(self) -> None:
        self.recalled.briefing = self._all_users.with_briefing(_own_briefing(self._engine, self.handle, automatic=True))
        self.recalled.notes_for_all = self._all_users.version()

    def _search(self, query: Query) -> None:
        settings = self.handle.settings.memory
        budget, max_tokens = settings.recall_budget, settings.recall_max_tokens
        query = replace(query, limit=_AUTOMATIC_CANDIDATES, budget=budget, max_tokens=max_tokens, automatic=True)
        with self._engine.reading(self.handle, automatic=True) as backend:
            hits = self._engine.finish(self.handle, backend.recall(query))
        # A replaced message has nothing to say beside the note that replaced it, and the agent might obey it.
        hits = [hit for hit in hits if is_note(hit) or not hit.superseded]
        hits = Team(self._engine.store, self.handle).with_hits(query, hits)
        self.recalled.hits = self._all_users.with_hits(query, hits)
        if query.session:
            with suppress(StorageError), deadline.within(_OPTIONAL_WRITE_SECONDS), self.handle.use() as backend:
                self._engine.store.save_cues(self.handle.destination, query.session, lambda: backend._file_notes(query))


class AutoRecall:
    """The recall that a turn waits for, which has a deadline.

    While a call that missed its deadline is still running no other is started, and after a server has failed it is left
    alone for a minute. Both hold for one user. If several users' calls are stuck, no user starts another.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._late: dict[tuple[Scope, bool], _Fetch] = {}  # by the scope, and whether it is for `follow`

    def follow(self, handle: Handle, *, prompt: str | None) -> Followed:
        """Learn what other machines have removed. If that fails, do not `fetch`.

        A session that has a system `prompt` needs to know whether that still holds, and a late result may be waiting.
        For those it asks even during a pause, but does not wait long.
        """
        late, waiting = (self._late.get((handle.scope, is_following)) for is_following in (True, False))
        with handle.timed("recall", automatic=True, only_if_failed=True) as outcome:
            outcome.error = "Skipped"
            if deadline.time_left() and not (late and late.handle is handle and late.is_running):
                is_paused = self._is_server_failing(handle)
                if prompt or (waiting and not waiting.is_running) or not is_paused:
                    fetch = _Fetch(self._engine, handle).start_following(notes_too=prompt is not None)
                    outcome.error = self._wait_for(fetch, is_paused=is_paused)
                    return Followed(outcome.error, fetch.notes_for_all)
        return Followed(outcome.error)

    def fetch_for_later(self, handle: Handle, query: Query, key: object) -> None:
        """`follow` has taken all of this turn's time. A later `fetch` with the same `key` gets the result."""
        late = self._late.get((handle.scope, False))
        if not (late and late.is_running):
            self._keep_late(_Fetch(self._engine, handle, key).start(query, briefing=True))

    def fetch(
        self, handle: Handle, query: Query, *, briefing: bool, wanted: Callable[[Hit], bool], key: object = None
    ) -> Recalled:
        """If an earlier fetch with the same `key` was late, and has finished since, its result is used."""
        if not (query.text or briefing):
            return Recalled(is_complete=True)
        with handle.timed("recall", automatic=True) as outcome:
            if not (fetch := self._start(handle, query, briefing, key)):
                outcome.error = "Skipped"
                return Recalled()
            outcome.error = self._wait_for(fetch)
            hits = [hit for hit in fetch.recalled.hits if wanted(hit)][:_AUTOMATIC_HITS]
            hits = within_size(hits, handle.settings.memory.recall_max_tokens)
            outcome.count = len(hits)
        return replace(fetch.recalled, hits=hits, is_complete=not outcome.error)

    def _start(self, handle: Handle, query: Query, briefing: bool, key: object) -> _Fetch | None:
        late = self._late.get((handle.scope, False))
        if late and late.handle is handle and late.is_running:
            return None
        if late and (late.handle is not handle or (key and late.key == key)):
            self._late.pop((handle.scope, False), None)
            if late.handle is handle:
                return late
        if not deadline.time_left():  # The turn spent it all waiting for a thread, which is not the backend's fault.
            return None
        if not handle.is_in_process and self._is_server_failing(handle):
            return None
        return _Fetch(self._engine, handle, key).start(query, briefing=briefing)

    def _is_server_failing(self, handle: Handle) -> bool:
        late = self._late.copy().values()
        stuck = {each.handle.scope for each in late if each.handle.settings is handle.settings and each.is_running}
        return len(stuck) >= _MOST_STUCK or self._engine.store.destinations.is_recall_paused(handle.destination)

    def _wait_for(self, fetch: _Fetch, *, is_paused: bool = False) -> str | None:
        """Returns the name of the error, if there was one. During a pause, that does not make the pause longer."""
        handle, failure = fetch.handle, None
        seconds = handle.settings.memory.recall_deadline_ms / 1000
        until = time.monotonic() + deadline.time_left(min(seconds, _SECONDS_DURING_A_PAUSE) if is_paused else seconds)
        for call in fetch.calls:
            try:
                call.result(until - time.monotonic())
            except TimeoutError:
                failure = TimeoutError.__name__
                self._keep_late(fetch)
                cause = f"Recall from {handle.name} took over {seconds:g} s, so a turn went without it"
                if not is_paused:
                    self._record_failure(handle, UnavailableError(f"{cause} (memory.recallDeadlineMs)."))
            except AfterwordError as error:
                failure = type(error).__name__
                if not is_paused:
                    self._record_failure(handle, error)
        return failure

    def _keep_late(self, fetch: _Fetch) -> None:
        newest = list(self._late.copy().items())[1 - MOST_OPEN :]
        self._late = dict([*newest, ((fetch.handle.scope, fetch.is_following), fetch)])

    def _record_failure(self, handle: Handle, error: AfterwordError) -> None:
        if handle.settings is self._engine.tenant(handle.scope).handle.settings:
            is_server_down = isinstance(error, UnavailableError) and not handle.is_in_process
            retry_at = time.time() + _PAUSE_SECONDS if is_server_down else 0
            self._engine.record_fault(handle.scope, error, recall_retry_at=retry_at)


def _with_transcript(session: SessionInfo, state: SessionState) -> SessionInfo:
    host = session.host or state.host
    transcript, folder = (Path(each) if each else None for each in (state.transcript, state.folder))
    resume = resume_command(host, session.id, transcript, folder)
    return replace(session, host=host, branch=session.branch or state.branch, transcript=transcript, resume=resume)


def _check_for_all_users(handle: Handle, *, everywhere: bool) -> None:
    if handle.scope.user:
        raise InputError("One user's memory cannot speak for all. Save the note on the memory that has no user.")
    if everywhere:
        raise InputError("A note for all users is for one project's users. Leave out `everywhere` (`--global`).")
    if handle.is_on and not handle.backend_class.filters_by_metadata:
        raise BackendError(f"The {handle.name} backend keeps no metadata, so it cannot tell a note for all users.")


def _to_replace(engine: Engine, handle: Handle, id: str) -> Entry | None:
    """Saving a note must not depend on a server, and a whole id that it lacks may be in another machine's queue."""

    def stored() -> Entry | None:
        with engine.reading(handle) as backend:
            return backend.get_entry(id, 0) or AllUsers(engine, handle).entry(id)

    if handle.is_in_process or may_be_short(id):
        if entry := stored():
            return entry
        raise InputError(f"No memory has the id {id}, so nothing was saved. Recall shows ids.")
    if queued := engine.store.jobs.queued_record(handle.destination, id):
        return record_to_entry(queued)
    return _if_in_time(engine, handle, stored)


def _if_in_time(engine: Engine, handle: Handle, read: Callable[[], T]) -> T | None:
    with suppress(TimeoutError, AfterwordError):
        if not engine.store.destinations.is_recall_paused(handle.destination):
            return BackgroundCall(read).result(handle.settings.memory.recall_deadline_ms / 1000)
    return None


def _check_replaceable(old: Entry, scope: Scope, *, everywhere: bool, all_users: bool) -> None:
    if old.metadata.get(ALL_USERS) and not all_users:
        advice = "A user cannot change it. Leave out `replaces`" if scope.user else "Set `all_users` (`--all-users`)"
        raise InputError(f"The note {old.id} is for all users, so nothing was saved. {advice}.")
    if old.kind == "global" and not everywhere:
        raise InputError(
            f"The note {old.id} holds in all projects, so nothing was saved. Set `everywhere` (`--global`) to replace "
            "it in all, or leave out `replaces` for an exception in this one."
        )
