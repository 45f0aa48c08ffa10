"""Has a backend update its summaries and its search index, at times when the agent is quiet."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from afterword._backend.arguments import MaintenanceRun
from afterword._backend.handle import BackendHandle
from afterword._errors import UnavailableError
from afterword._system.pool import ThreadPool, Worker
from afterword._system.threads import BackgroundCall
from afterword._types import Progress

# The work starts once there has been no write for a moment, so that it does not compete with a burst of turns.
_QUIET_SECONDS = 1.0
_LONGEST_DELAY_SECONDS = 60.0
_THREADS = 8  # for all the users of an agent dir, so also the most who wait for a language model at once


class Maintenance:
    """`live` gives the live handle, or None when memory is off or closed. Only `background` starts a thread."""

    def __init__(
        self,
        home: Path,
        *,
        live: Callable[[], BackendHandle | None],
        on_fault: Callable[[Exception], None],
        background: bool,
    ) -> None:
        self._live, self._on_fault, self._background = live, on_fault, background
        self._worker = Worker(ThreadPool.shared("afterword-maintenance", _THREADS, home), self._step)
        self._requested_at: float | None = None
        self._last_write = 0.0
        self._summaries_are_stale = self._is_running = False
        self._requested_once_for: BackendHandle | None = None
        self._next_work_at: float | None = None

    @property
    def is_requested(self) -> bool:
        return self._requested_at is not None

    @property
    def has_work(self) -> bool:
        return self.is_requested or self._is_running

    def request(self, *, after_write: bool = True) -> None:
        handle = self._live()
        if not (handle and handle.backend.needs_maintenance):
            return
        self._last_write = time.monotonic()
        if after_write:
            self._summaries_are_stale = True
        self._requested_at = self._requested_at or self._last_write
        if self._background:
            self._worker.wake(_QUIET_SECONDS)

    def request_once(self, handle: BackendHandle) -> None:
        """This lets a process that only reads finish the work that an earlier process left."""
        if handle is not self._requested_once_for:
            self._requested_once_for = handle
            self.request(after_write=False)

    def finish(self, timeout: float) -> None:
        self._worker.finish(timeout)
        self._requested_at = self._next_work_at = None

    def new_run(self, handle: BackendHandle, seconds: float = math.inf, *, use_model: bool = True) -> MaintenanceRun:
        """A run that is cancelled when memory is closed or turned off, or its settings are changed, by any process."""
        deadline = time.monotonic() + seconds
        return MaintenanceRun(deadline=deadline, use_model=use_model, is_cancelled=lambda: self._live() is not handle)

    def run(self, handle: BackendHandle) -> None:
        """Do all that is due, on this thread."""
        run = self.new_run(handle)
        self._is_running, self._requested_at = True, None
        try:
            self._update_summaries(handle, run)
            with handle.use() as backend:
                backend.update_index(run)
        finally:
            self._is_running = False

    def flush(self, handle: BackendHandle, timeout: float, progress: Progress) -> None:
        """Make everything searchable, and give the summaries whatever time is left."""
        run = self.new_run(handle, timeout)
        run.progress = progress

        def update_index() -> bool:
            with handle.use() as backend:
                return backend.update_index(run)

        try:
            is_done = BackgroundCall(update_index).result(timeout)
        except TimeoutError:
            is_done = False
        if not is_done:
            raise UnavailableError(
                f"Everything is stored and findable by keyword, but embedding took over {timeout:g} s. "
                "It goes on in the background; flush again, with a longer timeout, to wait for it."
            )
        self._summaries_are_stale = True
        self.update_stale_summaries(handle, run.deadline - time.monotonic())

    def update_stale_summaries(self, handle: BackendHandle, timeout: float, *, use_model: bool = True) -> None:
        """What does not finish in time is left for the next run."""
        if self._summaries_are_stale and handle.backend.needs_maintenance and timeout > 0:
            run = self.new_run(handle, timeout, use_model=use_model)
            try:
                BackgroundCall(lambda: self._update_summaries(handle, run)).result(timeout)
            except TimeoutError:
                self._summaries_are_stale = True

    def _step(self) -> float | None:
        """One step of the worker. Returns the seconds until the next, or None if there is nothing to wait for."""
        handle = self._live()
        if not handle:
            self._requested_at = self._next_work_at = None
            return None
        requested_at = self._requested_at
        if requested_at is None:
            if self._next_work_at is None:
                return None
            if self._next_work_at > time.time():
                return min(self._next_work_at - time.time(), _LONGEST_DELAY_SECONDS)
            self._next_work_at = None
            requested_at = self._requested_at = time.monotonic()
        start = min(self._last_write + _QUIET_SECONDS, requested_at + _LONGEST_DELAY_SECONDS)
        if start > time.monotonic():
            return start - time.monotonic()
        try:
            self.run(handle)
        except Exception as error:  # noqa: BLE001 - the worker must outlive any fault, which shows in `status`
            self._on_fault(error)
        return 0

    def _update_summaries(self, handle: BackendHandle, run: MaintenanceRun) -> None:
        self._summaries_are_stale = False
        with handle.use() as backend:
            backend.update_summaries(run, [])
        self._next_work_at = run.next_work_at
