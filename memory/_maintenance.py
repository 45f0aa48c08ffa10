"""Keeps a summarising backend's embeddings and summaries current, while the agent is quiet."""

import time
from collections.abc import Callable
from dataclasses import replace

from afterword._backend.handle import BackendHandle
from afterword._backend.summaries import MaintenanceRun, Progress, SummarisingBackend
from afterword._errors import UnavailableError
from afterword._system.threads import BackgroundCall, Worker

# Waiting for a lull keeps this work from competing with a burst of turns.
_LULL_SECONDS, _LONGEST_DELAY_SECONDS = 1.0, 60.0


def new_run(handle: BackendHandle, seconds: float | None = None, *, use_model: bool = True) -> MaintenanceRun:
    limits = handle.settings.memories
    deadline = time.monotonic() + min(limits.max_seconds_per_run, float("inf") if seconds is None else seconds)
    calls = limits.max_calls_per_run if use_model else 0
    return MaintenanceRun(calls=calls, deadline=deadline, cancelled=lambda: handle.is_closing)


class Maintenance:
    def __init__(self, *, live: Callable[[], BackendHandle | None], on_fault: Callable[[Exception], None]) -> None:
        self._live, self._on_fault = live, on_fault
        self._worker = Worker("afterword-maintenance", self._step)
        self.only_on_request = False  # for a command that ends before a background thread would be of use
        self._wanted_since: float | None = None
        self._last_write = 0.0
        self._summaries_behind = False
        self._visited: BackendHandle | None = None
        self._model_due_at: float | None = None  # when a session will have been idle long enough, or a retry is due

    def want(self, *, after_write: bool = True) -> None:
        handle = self._live()
        if handle and isinstance(handle.backend, SummarisingBackend):
            self._last_write = time.monotonic()
            was_idle, self._wanted_since = not self._wanted_since, self._wanted_since or self._last_write
            self._summaries_behind |= after_write
            if self.only_on_request:
                return
            if was_idle:  # The worker may be asleep until the model is next due.
                self._worker.wake()
            else:
                self._worker.ensure_running()

    def want_once(self, handle: BackendHandle) -> None:
        """A process that only reads still finishes what an earlier one left."""
        if handle is not self._visited:
            self._visited = handle
            self.want(after_write=False)

    def finish(self, timeout: float) -> None:
        self._worker.finish(timeout)

    def run_now(
        self, handle: BackendHandle, *, use_model: bool = True, cancelled: Callable[[], bool] | None = None
    ) -> None:
        run = new_run(handle, use_model=use_model)
        self._summarise(handle, replace(run, cancelled=cancelled) if cancelled else run)
        self.index_now(handle)

    def index_now(self, handle: BackendHandle, progress: Progress | None = None) -> None:
        self._index(handle, replace(new_run(handle), progress=progress))

    def settle(self, handle: BackendHandle, timeout: float) -> None:
        """Make everything searchable, and give the summaries whatever time is left."""
        deadline = time.monotonic() + timeout
        try:
            done = BackgroundCall(lambda: self._index(handle, MaintenanceRun(calls=0, deadline=deadline))).result(
                timeout
            )
        except TimeoutError:
            done = False
        if not done:
            raise UnavailableError(
                f"Everything is stored and findable by keyword, but embedding took over {timeout:g} s. "
                "It goes on in the background; flush again, with a longer timeout, to wait for it."
            )
        self._summaries_behind = True
        self.summarise_within(handle, deadline - time.monotonic())

    def summarise_within(self, handle: BackendHandle, seconds: float, *, use_model: bool = True) -> None:
        """What does not finish in time is picked up by the next run."""
        if self._summaries_behind and isinstance(handle.backend, SummarisingBackend) and seconds > 0:
            try:
                BackgroundCall(lambda: self._summarise(handle, new_run(handle, seconds, use_model=use_model))).result(
                    seconds
                )
            except TimeoutError:
                self._summaries_behind = True

    def _step(self) -> float | None:
        handle = self._live()
        if not handle:
            self._wanted_since = self._model_due_at = None
            return None
        if self._wanted_since is None:
            if self._model_due_at is None:
                return None
            if self._model_due_at > time.time():
                return min(self._model_due_at - time.time(), _LONGEST_DELAY_SECONDS)
            self._wanted_since, self._model_due_at = time.monotonic(), None
        start = min(self._last_write + _LULL_SECONDS, self._wanted_since + _LONGEST_DELAY_SECONDS)
        if (pause := start - time.monotonic()) > 0:
            return pause
        self._wanted_since = None
        try:
            self.run_now(handle)
        except Exception as error:  # noqa: BLE001 - the worker must outlive any fault, which shows in `status`
            self._on_fault(error)
        return 0

    def _summarise(self, handle: BackendHandle, run: MaintenanceRun) -> None:
        self._summaries_behind = False
        with handle.use() as backend:
            if isinstance(backend, SummarisingBackend):
                self._model_due_at = backend.consolidate(run).next_at

    def _index(self, handle: BackendHandle, run: MaintenanceRun) -> bool:
        with handle.use() as backend:
            return backend.index(run) if isinstance(backend, SummarisingBackend) else True
