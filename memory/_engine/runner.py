"""Carry out jobs: on the pool's threads, for the hooks' worker, or for a call that waits, such as `flush`."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from afterword._backend.contract import Backend, MaintenanceRun
from afterword._backend.shared import Removal, SharedBackend
from afterword._engine.capture import Capture, LiveTurn
from afterword._engine.cues import ANY_SESSION
from afterword._engine.handle import Handle, log
from afterword._engine.history import HistoryReader, may_have_history
from afterword._engine.ingest import Ingest, open_ingest, survey
from afterword._engine.jobs import QUIET_SECONDS, Backlog, Destination, Job
from afterword._engine.messages import repeating_replies
from afterword._engine.policy import Source
from afterword._engine.store import Store
from afterword._errors import AfterwordError, RejectedError, StorageError, UnavailableError
from afterword._records import Filter, Listing, Selector, record_from_json, selector_from_json
from afterword._scope import Scope, of_user
from afterword._system.files import file_lock
from afterword._system.threads import BackgroundCall, ForkAware, Task, ThreadLocks, ThreadPool
from afterword._text.ids import is_team_id
from afterword._text.sanitize import session_record
from afterword._text.strings import fingerprint, plural
from afterword._types import ConsolidationReport, Progress

_IN_PROCESS_BATCH, _REMOTE_BATCH = 1000, 50
_MOST_MAINTAINED = 8  # so also the most users who wait for a language model at once
_POLL_SECONDS, _RETRY_SECONDS_WHILE_WAITING = 0.01, 0.5
_LONGEST_SLEEP_SECONDS = 60  # Timers stop while a laptop sleeps, so a long one would end much too late.
_LONGEST_EXIT_SECONDS = 600
_LOCK_SECONDS, _LONGEST_LOCK_POLL_SECONDS = 60, 2
_AMPLE_SECONDS = 10  # If git is given less and is late, that is no fault of git's.
_LONGEST_TURN = 1000  # messages

_pool = ThreadPool("afterword-jobs", 64)


class Owner(Protocol):
    """What a runner needs of its engine."""

    store: Store
    capture: Capture

    def live_handle(self, scope: Scope) -> Handle | None:
        """None if memory is off or closed, or the scope is not one that this engine serves."""

    def opened(self, destination: Destination) -> AbstractContextManager[Handle]: ...
    def may_deliver(self, handle: Handle | None = None) -> bool: ...
    def source(self, handle: Handle) -> Source: ...
    def record_fault(self, scope: Scope, error: Exception) -> None: ...


class Runner(ForkAware):
    """Without `background`, no job runs until a call asks for it."""

    def __init__(self, owner: Owner, *, background: bool) -> None:
        self._owner, self._store, self._jobs, self._background = owner, owner.store, owner.store.jobs, background
        self._awaited: list[tuple[str | None, float]] = []
        self.erased: set[str] = set()  # the keys of the destinations whose erasure found anything, until `erase` asks
        self._maintenance, self._locks = ThreadPool("afterword-jobs", _MOST_MAINTAINED), ThreadLocks()
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._locks = ThreadLocks()

    def wake(self, destination: Destination, after: float = 0) -> None:
        if self._background:
            _pool.schedule(
                (self, "queue", destination.key), partial(self._queue_step, destination, time.monotonic()), after
            )

    def start(self, destination: Destination) -> None:
        """Make one attempt on the pool, even without `background`."""
        _pool.schedule((self, "attempt", destination.key), partial(self.attempt, destination))

    def run_later(self, name: str, task: Task, after: float = 0) -> None:
        if self._background:
            _pool.schedule((self, name), task, after)

    def run_soon(self, name: str, task: Callable[[], None]) -> None:
        """On the pool, or without `background` on this thread."""
        self.run_later(name, task) if self._background else task()

    def stop(self, timeout: float) -> None:
        """Drop what is planned, and wait for what is running. The jobs stay in the table."""
        until = time.monotonic() + timeout
        _pool.cancel(lambda key: isinstance(key, tuple) and key[0] is self, timeout)
        self._maintenance.cancel(lambda key: True, until - time.monotonic())

    def lock(self, destination: Destination, wait: float) -> AbstractContextManager[bool]:
        """Only its holder may change a destination. That keeps writes in order, and stops one from undoing a forget."""
        if self._store.db.is_in_memory:
            return self._locks.hold(destination.key, wait)
        return file_lock(self._store.home / "run" / f"{destination.key}.lock", wait=wait)

    # The queue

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
            self._jobs.back_off(destination, str(error), retry_after=None, needs_fix=True)

    def drain(
        self,
        handle: Handle,
        timeout: float,
        *,
        held_too: bool = False,
        keep_trying: bool = False,
        all_forgets: bool = False,
    ) -> None:
        """Wait for what is due in the scope's queue, or raise `UnavailableError`.

        Under traffic the queue is never empty. So this waits for what is there now, and then once more for what has
        been added meanwhile, which takes in the writes that its reads have led to.
        A former server may be gone for good, so the forgets that wait for one are awaited only with `all_forgets`.
        """
        started, until = time.time(), time.monotonic() + timeout
        attempts: dict[str, tuple[BackgroundCall[None], float]] = {}
        last_seq, is_second_round = self._jobs.last_seq(), False

        def has_failed(backlog: Backlog) -> bool:
            return bool(backlog.retry_at) and (backlog.last_error_at or 0) >= started

        def is_stuck(backlog: Backlog) -> bool:
            is_not_retried = has_failed(backlog) and (backlog.needs_fix or not keep_trying)
            return is_not_retried or backlog.server_retry_at > started + timeout

        while True:
            if held_too:  # each time, since a read may add turns
                self._jobs.release(handle.scope)
            due = [each for each in self._jobs.backlogs(handle.scope) if held_too or each.held_until <= time.time()]
            for backlog in due:
                call, retry_at = attempts.get(backlog.destination.key, (None, 0))
                is_ready = time.time() >= max(retry_at if has_failed(backlog) else 0, backlog.server_retry_at)
                if is_ready and timeout > 0 and not (is_stuck(backlog) or (call and call.is_running)):
                    call = BackgroundCall(partial(self.attempt, backlog.destination, until - time.monotonic()))
                    attempts[backlog.destination.key] = call, time.time() + _RETRY_SECONDS_WHILE_WAITING
            waiting = [each for each in due if each.has_writes or all_forgets or each.destination == handle.destination]
            if not waiting:
                return
            if not any(self._jobs.is_due_up_to(each.destination, last_seq) for each in waiting):
                if is_second_round:
                    return
                last_seq, is_second_round = self._jobs.last_seq(), True
                continue
            if all(map(is_stuck, waiting)) or time.monotonic() >= until or not self._owner.may_deliver(handle):
                worst = max(waiting, key=lambda backlog: (is_stuck(backlog), has_failed(backlog)))
                raise self._undelivered(handle, worst, timeout)
            time.sleep(_POLL_SECONDS)

    def back_off(self, handle: Handle, error: AfterwordError) -> str:
        """Have the destination tried again later. Returns the cause."""
        cause, needs_fix = handle.sanitizer.error(error), getattr(error, "needs_fix", isinstance(error, StorageError))
        self._jobs.back_off(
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
        self._after_change(handle, ())

    def _queue_step(self, destination: Destination, woken_at: float) -> float | None:
        def seconds_to_wait() -> float | None:
            backlogs = self._jobs.backlogs(destination.scope) if self._owner.may_deliver() else []
            times = [
                max(each.held_until, each.retry_at) for each in backlogs if each.destination.key == destination.key
            ]
            return min(times[0] - time.time(), _LONGEST_SLEEP_SECONDS) if times else None

        try:
            if (seconds := seconds_to_wait()) is not None and seconds <= 0:
                self.attempt(destination)
                seconds = seconds_to_wait()
            # If it is still due, another process has the lock and will most likely deliver this too.
            pause = min(0.05 + (time.monotonic() - woken_at) / 2, _LONGEST_LOCK_POLL_SECONDS)
            return None if seconds is None else seconds if seconds > 0 else pause
        except Exception as error:  # noqa: BLE001 - the queue must outlive any fault, which shows in `status`
            self._owner.record_fault(destination.scope, error)
            return _LONGEST_SLEEP_SECONDS if self._owner.may_deliver() else None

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
                self._jobs.drop_destinations(f"key = ? AND {of_user(destination.scope)}", destination.key)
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
        self._jobs.mark_applied(destination, removal)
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
        if not handle.is_in_process and self._jobs.server_retry_at(destination) > time.time():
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
                self._after_change(handle, batch)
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

    def _after_change(self, handle: Handle, done: Sequence[Job]) -> None:
        with self._store.db.transaction():
            self._jobs.remove(done)
            self._jobs.record_success(handle.destination)
            if handle.backend_class.needs_maintenance:
                self._jobs.add_summarise(handle.destination)
                has_note = any(job.payload["kind"] == "note" for job in done)  # It may hold in every project.
                self._store.briefings.drop(handle.scope, in_all_projects=has_note)
        self._wake_maintenance(handle, QUIET_SECONDS)

    def _undelivered(self, handle: Handle, backlog: Backlog, timeout: float) -> UnavailableError:
        cause = backlog.last_error if backlog.retry_at else f"{backlog.destination.backend} took over {timeout:g} s."
        is_former = backlog.destination.key != handle.destination.key
        if is_former and not backlog.has_writes:
            advice = "`afterword sync` tries again, and `afterword sync --redirect` gives it up"
            return UnavailableError(f"{cause} A forget is still queued for that earlier backend or bank; {advice}.")
        count = plural(self._jobs.counts(handle.scope)[0], "write")
        advice = "`afterword sync` tries again"
        if is_former:
            advice = "they are for an earlier backend or bank; `afterword sync --redirect` sends them to this one"
        state = f"Still queued, and safe: {count}; {advice}."
        if self._store.db.is_in_memory:
            state = f"Queued only until this process ends, since {self._store.home} cannot be written: {count}."
        return UnavailableError(f"{cause} {state}", needs_fix=backlog.needs_fix)

    # Maintenance

    def request_index(self, handle: Handle) -> None:
        if handle.backend_class.needs_maintenance:
            self._jobs.add_index(handle.destination, time.time() + QUIET_SECONDS)
            self._wake_maintenance(handle, QUIET_SECONDS)

    def new_run(self, handle: Handle, seconds: float = math.inf, *, use_model: bool = True) -> MaintenanceRun:
        """A run that is cancelled when memory is closed or turned off, or its settings are changed, by any process."""

        def is_cancelled() -> bool:
            live = self._owner.live_handle(handle.scope)
            return not live or live.settings is not handle.settings

        return MaintenanceRun(deadline=time.monotonic() + seconds, use_model=use_model, is_cancelled=is_cancelled)

    def read_history(self, handle: Handle, seconds: float = math.inf, *, run: MaintenanceRun | None = None) -> None:
        """Bring the stored commits up to date. `run` is that of a consolidation. A fault goes to `status`."""
        if not may_have_history(handle):
            return
        source, wait = self._owner.source(handle)._replace(is_automatic=not run), min(seconds, _LOCK_SECONDS)
        lock = partial(self.lock, handle.destination, wait)
        reader = HistoryReader(self._store, handle, source, lock, run or self.new_run(handle, seconds))
        try:
            self.run_removals(handle, wait)
            if not reader.read() and seconds > _AMPLE_SECONDS:
                raise UnavailableError(
                    "git was too slow, so some commits are yet to be read. `afterword sync` goes on."
                )
            self.run_removals(handle, wait)
        except Exception as error:  # noqa: BLE001 - memory must go on without the history
            self._owner.record_fault(handle.scope, error)
        if reader.has_changed:
            self._after_change(handle, ())

    def follow_history(self, handle: Handle, seconds: float = 0) -> None:
        """If git's history has moved, read for that long now, and leave the rest to the pool."""
        if may_have_history(handle) and self._store.exists and self._jobs.has_new_history(handle.destination):
            if seconds:
                self.read_history(handle, seconds)
            self._wake_maintenance(handle, 0)

    def maintain(self, handle: Handle) -> None:
        """Read new commits, and update the summaries and the index, on this thread."""
        if handle.backend_class.needs_maintenance:
            self.read_history(handle)
            run = self.new_run(handle)
            self._jobs.take_maintenance(handle.destination, "index")
            self._summarise(handle, run)
            with handle.use() as backend:
                backend.update_index(run)

    def index(self, handle: Handle, timeout: float, progress: Progress) -> None:
        """Make everything searchable, or raise `UnavailableError`."""
        run = self.new_run(handle, timeout)
        run.progress, run.is_explicit = progress, True

        def update_index() -> bool:
            with handle.use() as backend:
                return backend.update_index(run)

        with suppress(TimeoutError):
            if BackgroundCall(update_index).result(timeout):
                return
        raise UnavailableError(
            f"Everything is stored and findable by keyword, but embedding took over {timeout:g} s. "
            "It goes on in the background; flush again, with a longer timeout, to wait for it."
        )

    def summarise(
        self, handle: Handle, timeout: float, *, use_model: bool = True, even_if_current: bool = False
    ) -> None:
        """Update the summaries after writes. No model call begins after the timeout, and one that has begun goes on."""
        due = time.time() + _LONGEST_SLEEP_SECONDS
        if not (handle.backend_class.needs_maintenance and timeout > 0):
            return
        if even_if_current or self._jobs.is_due(handle.destination, "summarise", by=due):
            self.request_index(handle)  # It does whatever this run leaves undone.
            with suppress(TimeoutError):
                BackgroundCall(
                    partial(self._summarise, handle, self.new_run(handle, timeout, use_model=use_model))
                ).result(timeout)

    def update_summaries(self, handle: Handle, run: MaintenanceRun, sessions: Sequence[str]) -> ConsolidationReport:
        with handle.use() as backend:
            # First, since a model may take minutes, and an agent may meet the error meanwhile.
            self._store.save_cues(handle.destination, ANY_SESSION, backend._remedies)
            return backend.update_summaries(run, sessions)

    def _wake_maintenance(self, handle: Handle, after: float) -> None:
        if self._background and handle.backend_class.needs_maintenance:
            self._maintenance.schedule(handle.scope, partial(self._maintenance_step, handle.scope), after)

    def _maintenance_step(self, scope: Scope) -> float | None:
        try:
            if not (handle := self._owner.live_handle(scope)):
                return None
            # If the job is gone, another process took it, whose settings may name no model.
            if (self._jobs.maintenance_due(handle.destination) or 0) <= time.time():
                self.maintain(handle)
            due = self._jobs.maintenance_due(handle.destination) if self._owner.live_handle(scope) else None
            return None if due is None else min(max(due - time.time(), 0), _LONGEST_SLEEP_SECONDS)
        except Exception as error:  # noqa: BLE001 - it shows in `status`, and the next write brings another try
            self._owner.record_fault(scope, error)
            return None

    def _summarise(self, handle: Handle, run: MaintenanceRun) -> None:
        self._jobs.take_maintenance(handle.destination, "summarise")
        ended = threading.Event()
        _unfinished.runs[ended] = run
        try:
            self.update_summaries(handle, run, [])
        finally:
            _unfinished.runs.pop(ended, None)
            ended.set()
        if run.next_work_at and not run.is_cancelled():
            self._jobs.add_index(handle.destination, run.next_work_at)
            self._wake_maintenance(handle, min(run.next_work_at - time.time(), _LONGEST_SLEEP_SECONDS))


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


class _Unfinished(ForkAware):
    """The runs that may be waiting for a model. Its call has been paid for, so the process does not exit before it."""

    def __init__(self) -> None:
        self.runs: dict[threading.Event, MaintenanceRun] = {}
        super().__init__()

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self.runs = {}

    def finish(self) -> None:
        runs, until = dict(self.runs), time.monotonic() + _LONGEST_EXIT_SECONDS
        for run in runs.values():
            run.deadline = -math.inf
        with suppress(KeyboardInterrupt):
            for ended in runs:
                if not ended.wait(QUIET_SECONDS):
                    log.info("Waiting for the model's reply, so that it need not be asked again.")
                    ended.wait(until - time.monotonic())


_unfinished = _Unfinished()
atexit.register(_unfinished.finish)
