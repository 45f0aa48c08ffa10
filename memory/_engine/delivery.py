"""Carry out a destination's queue under its lock: the removals, the readings of transcripts, and the writes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from afterword._backend.contract import Backend
from afterword._backend.shared import Removal, SharedBackend
from afterword._engine.capture import Capture, LiveTurn
from afterword._engine.cues import ANY_SESSION
from afterword._engine.destinations import Destination
from afterword._engine.handle import Handle
from afterword._engine.ingest import Ingest, open_ingest, survey
from afterword._engine.jobs import Job
from afterword._engine.messages import repeating_replies
from afterword._engine.policy import Source
from afterword._engine.store import Store
from afterword._errors import AfterwordError, RejectedError, StorageError, UnavailableError
from afterword._records import Filter, Listing, Selector, record_from_json, selector_from_json
from afterword._scope import Scope, of_user
from afterword._system.files import file_lock
from afterword._system.threads import ForkAware, ThreadLocks
from afterword._text.ids import is_team_id
from afterword._text.sanitize import session_record
from afterword._text.strings import fingerprint

_IN_PROCESS_BATCH, _REMOTE_BATCH = 1000, 50
_LONGEST_TURN = 1000  # messages


class Owner(Protocol):
    """What jobs need of their engine."""

    store: Store
    capture: Capture

    def live_handle(self, scope: Scope) -> Handle | None:
        """None if memory is off or closed, or the scope is not one that this engine serves."""

    def opened(self, destination: Destination) -> AbstractContextManager[Handle]: ...
    def may_deliver(self, handle: Handle | None = None) -> bool: ...
    def source(self, handle: Handle) -> Source: ...
    def record_fault(self, scope: Scope, error: Exception) -> None: ...


class Deliverer(ForkAware):
    """It works on its caller's thread. `on_change` is called once a backend has taken writes."""

    def __init__(self, owner: Owner, on_change: Callable[[Handle], None]) -> None:
        self._owner, self._store, self._jobs, self._on_change = owner, owner.store, owner.store.jobs, on_change
        self._awaited: list[tuple[str | None, float]] = []
        self.erased: set[str] = set()  # the keys of the destinations whose erasure found anything, until `erase` asks
        self._locks = ThreadLocks()
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._locks = ThreadLocks()

    def lock(self, destination: Destination, wait: float) -> AbstractContextManager[bool]:
        """Only its holder may change a destination. That keeps writes in order, and stops one from undoing a forget."""
        if self._store.db.is_in_memory:
            return self._locks.hold(destination.key, wait)
        return file_lock(self._store.home / "run" / f"{destination.key}.lock", wait=wait)

    def run_due(self, handle: Handle, wait: float) -> None:
        """Carry out the destination's queue on this thread. After a fault it stays queued, and `status` says why."""
        destination = handle.destination
        # A forget goes before the writes, or it would remove what came after it. A read waits for no server.
        steps = (
            [self._remove, self._read, self._write] if handle.is_in_process else [self._read, self._remove, self._write]
        )
        while self._jobs.is_due(destination, "write", "read", "forget", "erase"):
            with self.lock(destination, wait) as is_locked:
                try:
                    if not (is_locked and self._owner.may_deliver(handle) and any(step(handle) for step in steps)):
                        return
                except AfterwordError as error:
                    self.back_off(handle, error)
                    return

    @contextmanager
    def awaiting(self, scope: Scope) -> Iterator[None]:
        """The caller waits for the removals that are queued in this block, whichever thread carries them out."""
        self._awaited.append(call := (scope.user, time.time()))
        try:
            yield
        finally:
            self._awaited.remove(call)

    def run_removals(self, handle: Handle, wait: float) -> None:
        """Carry out the destination's forgets on this thread, or raise. Until then it must not be read."""
        if self._jobs.is_due(handle.destination, "forget", "erase"):
            with self.lock(handle.destination, wait) as is_locked:
                if not is_locked:
                    raise UnavailableError(f"A delivery to {handle.name} is still under way.")
                self._remove(handle)

    def attempt(self, destination: Destination, wait: float = 0) -> None:
        """`run_due`, for a destination that need not be the live one."""
        try:
            with self._owner.opened(destination) as handle:
                self.run_due(handle, wait)
        except AfterwordError as error:
            self._store.destinations.back_off(destination, str(error), retry_after=None, needs_fix=True)

    def back_off(self, handle: Handle, error: AfterwordError) -> str:
        """Have the destination tried again later. Returns the cause."""
        cause, needs_fix = handle.sanitizer.error(error), getattr(error, "needs_fix", isinstance(error, StorageError))
        self._store.destinations.back_off(
            handle.destination, cause, retry_after=getattr(error, "retry_after", None), needs_fix=needs_fix
        )
        return cause

    def store_transcript(self, handle: Handle, ingest: Ingest, *, hold: bool = False, only_live: bool = False) -> None:
        """Give the backend the whole transcript if it takes that, or else queue what is new. Call it under the lock."""
        kinds = handle.backend_class.record_kinds
        with self._store.db.transaction():
            admitted = ingest.admit(only_live=only_live, keeps_branch="session" in kinds)
            if not (handle.takes_transcripts and ingest.is_whole):
                facts = [session_record(ingest.session, admitted.parsed.facts)] if admitted.parsed.facts else []
                records = [each for each in admitted.new + facts if each.kind in kinds]
                self._jobs.add_writes(handle.destination, records, hold=hold and not handle.is_in_process)
                return
        with handle.use() as backend:
            if not backend.save_transcript(admitted.parsed):
                self._jobs.add_writes(handle.destination, [*admitted.parsed.inherited, *admitted.parsed.records])
        self.after_change(handle, ())

    def after_change(self, handle: Handle, done: Sequence[Job]) -> None:
        with self._store.db.transaction():
            self._jobs.remove(done)
            self._store.destinations.record_success(handle.destination)
            if handle.backend_class.needs_maintenance:
                self._jobs.add_summarise(handle.destination)
                has_note = any(job.payload["kind"] == "note" for job in done)  # It may hold in every project.
                self._store.briefings.drop(handle.scope, in_all_projects=has_note)
        self._on_change(handle)

    def _remove(self, handle: Handle) -> bool:
        destination, store = handle.destination, self._store
        jobs = self._jobs.removals(destination)
        if jobs and jobs[0].kind == "erase":  # It is never set aside, since it must not be given up unasked.
            with handle.use() as backend:
                if not isinstance(backend, SharedBackend):
                    backend.erase_user()
                elif backend.remove(self._removal(destination, jobs[0])) and "removal" not in jobs[0].payload:
                    self.erased.add(destination.key)
            with store.db.transaction():
                self._jobs.remove(jobs[:1])
                self._store.destinations.drop(f"key = ? AND {of_user(destination.scope)}", destination.key)
            store.db.scrub()
            self._remove(handle)
        elif jobs:
            request = jobs[0].payload["request"]
            batch = [job for job in jobs if job.payload.get("request") == request]
            selectors = [selector_from_json(job.payload) for job in batch]
            try:
                with handle.use() as backend:
                    if jobs[0].payload.get("replies") and (
                        entry := backend.get_entry(selectors[0].id or "", _LONGEST_TURN)
                    ):
                        selectors += [Selector(id=id) for id in repeating_replies(entry, entry.after)]
                    if isinstance(backend, SharedBackend):
                        ids = backend.remove(self._removal(destination, batch[0], selectors))
                    else:
                        ids = backend._forget_many(_without_filters(backend, selectors))
            except RejectedError as error:
                for job in batch:
                    self._jobs.set_aside(destination, job, handle.sanitizer.error(error))
            else:
                store.record_removed(destination.scope, ids, request, selectors[0])
                self._drop_unsupported_lines(handle)
                store.db.scrub()  # The job is not done while the bytes of its cancelled writes are in the queue's file.
                self._jobs.remove(batch)
                with handle.use() as backend:  # Those that are left must be made ready again.
                    store.save_cues(destination, ANY_SESSION, backend._remedies)
            self._remove(handle)
        return bool(jobs)

    def _removal(self, destination: Destination, job: Job, selectors: Sequence[Selector] = ()) -> Removal:
        """It has the same id at each try, and is not taken for another machine's when it is read back."""
        removal = Removal(
            id=job.payload.get("removal") or fingerprint(destination.key, job.seq, job.asked_at),
            at=job.asked_at,
            selectors=selectors,
            is_awaited=any(user == destination.scope.user and at <= job.asked_at for user, at in list(self._awaited)),
            everywhere=job.payload.get("everywhere", False),
        )
        self._store.destinations.mark_applied(destination, removal)
        return removal

    def _drop_unsupported_lines(self, handle: Handle) -> None:
        """A forget also takes what was made from its records, and only the backend knows what that is."""
        given = self._store.injected_lines.all(handle.scope).items()
        if lines := {number: (line.text, line.ids) for number, line in given if not any(map(is_team_id, line.ids))}:
            with handle.use() as backend:
                self._store.injected_lines.drop(backend._unsupported(lines))

    def _read(self, handle: Handle) -> bool:
        jobs = self._jobs.next_reads(handle.destination)
        if not jobs:
            return False
        turns = [LiveTurn.from_json(job.payload) for job in jobs]
        last, store, source = turns[-1], self._store, self._owner.source(handle)
        source = source._replace(config=Path(last.route.config))
        ingest = None
        try:
            survey(store, handle.sanitizer, source)
            # When a session ends or is compacted the whole file is read, for its title and any rewind.
            since = turns[0].at.timestamp() if all(turn.may_go_on for turn in turns) else None
            ingest = open_ingest(store, handle.sanitizer, source, Path(last.transcript), last.session, since=since)
        except StorageError:
            raise
        except Exception as error:  # noqa: BLE001 - a file that trips a reader must not block the queue
            self._owner.record_fault(handle.scope, error)
        if not self._jobs.exists(jobs[-1]):  # The session was forgotten or erased meanwhile.
            return True
        if ingest:
            if self._owner.live_handle(handle.scope) is not handle:  # Later turns are for the backend that is live now.
                ingest.stop_at(last.at.timestamp())
            self.store_transcript(handle, ingest, hold=last.is_held)
        with store.db.transaction():
            for turn in turns:
                if (turn := ingest.without_known(turn) if ingest else turn).prompt or turn.reply:
                    self._owner.capture.write(
                        turn._replace(route=turn.route._replace(destination=handle.destination)), hold=last.is_held
                    )
            if not last.is_held:
                self._jobs.release(handle.scope, session=last.session, reads=False)
            self._jobs.remove(jobs)
        return True

    def _write(self, handle: Handle, batch: Sequence[Job] = ()) -> bool:
        """A rejected batch is split in halves until the rejected record is found, so that the others get through."""
        destination = handle.destination
        # Another thread may have been told to wait, after this one had decided to try.
        if not handle.is_in_process and self._store.destinations.server_retry_at(destination) > time.time():
            return False
        batch = batch or self._jobs.next_writes(
            destination, _IN_PROCESS_BATCH if handle.is_in_process else _REMOTE_BATCH
        )
        try:
            is_overtaken = self._retain(handle, batch)
        except RejectedError as error:
            if len(batch) == 1:
                self._jobs.set_aside(destination, batch[0], handle.sanitizer.error(error))
            else:
                self._write(handle, batch[: len(batch) // 2])
                self._write(handle, batch[len(batch) // 2 :])
        else:
            if batch:
                self.after_change(handle, batch)
            if is_overtaken:
                self._store.db.scrub()
        return bool(batch)

    def _retain(self, handle: Handle, batch: Sequence[Job]) -> bool:
        """Returns whether another machine had already removed any of it."""
        kinds = handle.backend_class.record_kinds
        records = [record_from_json(job.payload) for job in batch if job.payload["kind"] in kinds]
        signals = [job for job in batch if handle.is_shared and job.payload["kind"] == "session"]
        if not (records or signals):
            return False
        with handle.timed("delivery", only_if_failed=not records) as outcome, handle.use() as backend:
            outcome.count = len(records)
            if not isinstance(backend, SharedBackend):
                backend.retain(records)
                return False
            turns_to_hold = self._jobs.open_sessions(handle.destination)
            for _, _, signal, at in signals:
                if "masked" in signal["details"]:
                    backend.share_masked(signal["session"], signal["details"]["masked"], at)
                else:
                    turns_to_hold[signal["session"]] = 0
            # The user has gone on to another session. Ending the idle ones is a job, so that it survives a kill.
            active = {job.payload["session"] for job in batch}
            for session in backend.idle_sessions() - active if records else ():
                with self._store.db.transaction():
                    if self._jobs.exists(batch[0]):  # The user may have been erased meanwhile.
                        self._jobs.add_signal(handle.destination, session, "release", 0)
            return backend.retain_as_of(records, {job.payload["id"]: job.asked_at for job in batch}, turns_to_hold)


def _without_filters(backend: Backend, selectors: Sequence[Selector]) -> list[Selector]:
    """A session that is selected whole goes as a session, with its title and all else that is kept of it."""
    filters = [each for each in selectors if isinstance(each, Filter)]
    chosen, spared = [], set[str | None]([None])
    for entry in backend.list_entries(Listing()) if filters else ():
        if any(each.matches(entry) for each in filters):
            chosen.append(entry)
        else:
            spared.add(entry.session)
    resolved = (Selector(id=each.id) if each.session in spared else Selector(session=each.session) for each in chosen)
    return [*(each for each in selectors if not isinstance(each, Filter)), *dict.fromkeys(resolved)]
