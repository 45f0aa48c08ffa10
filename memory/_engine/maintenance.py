"""Keep up what a backend derives from its records: the summaries, the index, and the commits of the repository."""

import atexit
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from afterword._backend.contract import MaintenanceRun
from afterword._engine.cues import ANY_SESSION
from afterword._engine.delivery import Deliverer, Owner
from afterword._engine.handle import Handle, log
from afterword._engine.history import HistoryReader, may_have_history
from afterword._engine.jobs import LONGEST_SLEEP_SECONDS, QUIET_SECONDS
from afterword._errors import UnavailableError
from afterword._scope import Scope
from afterword._system.threads import BackgroundCall, ForkAware, ThreadPool
from afterword._types import ConsolidationReport, Progress

_MOST_MAINTAINED = 8  # so also the most users who wait for a language model at once
_LONGEST_EXIT_SECONDS = 600
_LOCK_SECONDS = 60
_AMPLE_SECONDS = 10  # If git is given less and is late, that is no fault of git's.


class Maintenance:
    """Without `background`, nothing runs until a call asks for it."""

    def __init__(self, owner: Owner, deliverer: Deliverer, *, background: bool) -> None:
        self._owner, self._store, self._jobs, self._background = owner, owner.store, owner.store.jobs, background
        self._deliverer, self._pool = deliverer, ThreadPool("afterword-jobs", _MOST_MAINTAINED)

    def stop(self, timeout: float) -> None:
        """Drop what is planned, and wait for what is running."""
        self._pool.cancel(lambda key: True, timeout)

    def request_index(self, handle: Handle) -> None:
        if handle.backend_class.needs_maintenance:
            self._jobs.add_index(handle.destination, time.time() + QUIET_SECONDS)
            self.wake(handle)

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
        lock = partial(self._deliverer.lock, handle.destination, wait)
        reader = HistoryReader(self._store, handle, source, lock, run or self.new_run(handle, seconds))
        try:
            self._deliverer.run_removals(handle, wait)
            if not reader.read() and seconds > _AMPLE_SECONDS:
                raise UnavailableError(
                    "git was too slow, so some commits are yet to be read. `afterword sync` goes on."
                )
            self._deliverer.run_removals(handle, wait)
        except Exception as error:  # noqa: BLE001 - memory must go on without the history
            self._owner.record_fault(handle.scope, error)
        if reader.has_changed:
            self._deliverer.after_change(handle, ())

    def follow_history(self, handle: Handle, seconds: float = 0) -> None:
        """If git's history has moved, read for that long now, and leave the rest to the pool."""
        if may_have_history(handle) and self._store.exists and self._jobs.has_new_history(handle.destination):
            if seconds:
                self.read_history(handle, seconds)
            self.wake(handle, 0)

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
        due = time.time() + LONGEST_SLEEP_SECONDS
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

    def wake(self, handle: Handle, after: float = QUIET_SECONDS) -> None:
        if self._background and handle.backend_class.needs_maintenance:
            self._pool.schedule(handle.scope, partial(self._step, handle.scope), after)

    def _step(self, scope: Scope) -> float | None:
        try:
            if not (handle := self._owner.live_handle(scope)):
                return None
            # If the job is gone, another process took it, whose settings may name no model.
            if (self._jobs.maintenance_due(handle.destination) or 0) <= time.time():
                self.maintain(handle)
            due = self._jobs.maintenance_due(handle.destination) if self._owner.live_handle(scope) else None
            return None if due is None else min(max(due - time.time(), 0), LONGEST_SLEEP_SECONDS)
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
            self.wake(handle, min(run.next_work_at - time.time(), LONGEST_SLEEP_SECONDS))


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
