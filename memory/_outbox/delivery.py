"""Takes queued writes to the backend that each was addressed to."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from afterword._backend.handle import BackendHandle, Destination
from afterword._errors import AfterwordError, RejectedError, StorageError, UnavailableError
from afterword._outbox.queue import Backlog, Outbox, Queued
from afterword._settings.schema import Settings
from afterword._system.files import file_lock
from afterword._system.threads import Worker
from afterword._text.strings import plural

_IN_PROCESS_BATCH, _REMOTE_BATCH = 1000, 50
_POLL_SECONDS = 0.01
_HURRIED_RETRY_SECONDS = 0.5
_LONGEST_SLEEP_SECONDS = 60  # A laptop's clock runs on while its timers sleep.


class Delivery:
    """`live` gives the live handle, or None when memory is off or closed, and then nothing is sent."""

    def __init__(
        self,
        home: Path,
        outbox: Outbox,
        *,
        live: Callable[[], BackendHandle | None],
        on_delivery: Callable[[], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._home, self._outbox = home, outbox
        self._live, self._on_delivery, self._on_fault = live, on_delivery, on_fault
        self._worker = Worker("afterword-outbox", self._step)
        self._former_settings: dict[str, Settings] = {}
        self.has_delivered = False
        self._hurried_at = 0.0
        self._backing_off_until = 0.0

    def wake(self) -> None:
        if time.time() < self._backing_off_until:  # Waking it now would only make it compete with the agent.
            self._worker.ensure_running()
        else:
            self._worker.wake()

    def finish(self, timeout: float) -> None:
        self._worker.finish(timeout)

    def remember(self, handle: BackendHandle) -> None:
        """Keep, in this process only, the credentials that a former destination needs."""
        self._former_settings[handle.destination.key] = handle.settings
        self._backing_off_until = 0

    def lock(self, destination: Destination, wait: float) -> AbstractContextManager[bool]:
        """One process at a time writes to a destination, which keeps order, and keeps a forget from being overtaken."""
        return file_lock(self._home / "run" / f"{destination.key}.lock", wait=wait)

    def deliver_in_process(self, handle: BackendHandle, wait: float) -> None:
        """Deliver on this thread, so that the read that follows sees every write."""
        if handle.backend._runs_in_process and self._outbox.next_batch(handle.destination, 1):
            self._deliver(handle, wait)

    def drain(self, handle: BackendHandle, timeout: float, *, patient: bool) -> None:
        """Wait until nothing of this scope is due. Unless `patient`, a destination gets one try only."""
        started, deadline = time.time(), time.monotonic() + timeout
        hurried = 0.0
        while waiting := [b for b in self._outbox.backlogs_of(handle.scope) if not b.due]:
            failed = [b for b in waiting if (b.last_error_at or 0) >= started and b.retry_at]
            stuck = [
                b for b in waiting if (b in failed and (b.needs_fix or not patient)) or b.not_before > started + timeout
            ]
            if len(stuck) == len(waiting) or time.monotonic() >= deadline or not self._live():
                raise self._undelivered(handle, (stuck or failed or waiting)[0], timeout)
            if time.time() - hurried >= _HURRIED_RETRY_SECONDS:
                hurried = self._hurried_at = time.time()
                self._worker.wake()
            time.sleep(_POLL_SECONDS)

    def _undelivered(self, handle: BackendHandle, backlog: Backlog, timeout: float) -> UnavailableError:
        cause = backlog.last_error if backlog.retry_at else f"{backlog.destination.backend} took over {timeout:g} s."
        count = plural(self._outbox.counts(handle.scope)[0], "write")
        advice = "`afterword sync` tries again"
        if backlog.destination.key != handle.destination.key:
            advice = "they are for an earlier backend or bank; `afterword sync --redirect` sends them to this one"
        return UnavailableError(
            f"{cause} Still queued, and safe: {count}; {advice}.", needs_fix=bool(backlog.needs_fix)
        )

    def _step(self) -> float | None:
        try:
            return self._visit_destinations()
        except Exception as error:  # noqa: BLE001 - the worker must outlive any fault, which shows in `status`
            self._on_fault(error)
            return _LONGEST_SLEEP_SECONDS if self._live() else None

    def _visit_destinations(self) -> float | None:
        if not (live := self._live()):
            return None
        for backlog in sorted(self._outbox.backlogs(), key=lambda b: b.destination.key != live.destination.key):
            if self._ready_at(backlog) <= time.time() and self._live():
                with self._handle_for(backlog.destination, live) as handle:
                    if handle:
                        self._deliver(handle, wait=0)
        backlogs = self._outbox.backlogs() if self._live() else []
        own = (b.retry_at for b in backlogs if b.destination.key == live.destination.key)
        self._backing_off_until = next(own, 0) if self._live() is live else 0
        if not backlogs:
            return None
        return min(max(min(map(self._ready_at, backlogs)) - time.time(), 0.05), _LONGEST_SLEEP_SECONDS)

    def _ready_at(self, backlog: Backlog) -> float:
        hurried = self._hurried_at > (backlog.last_error_at or 0)
        return max(backlog.due, backlog.not_before if hurried else backlog.retry_at)

    @contextmanager
    def _handle_for(self, destination: Destination, live: BackendHandle) -> Iterator[BackendHandle | None]:
        if destination.key == live.destination.key:
            yield live
            return
        try:
            handle = BackendHandle.reopen(
                self._home, self._former_settings.get(destination.key, live.settings), destination
            )
        except AfterwordError as error:
            self._outbox.back_off(destination, live.explain(error), retry_after=None, needs_fix=True)
            yield None
            return
        handle.destination = destination
        try:
            yield handle
        finally:
            handle.close_when_idle()

    def _deliver(self, handle: BackendHandle, wait: float) -> None:
        size = _IN_PROCESS_BATCH if handle.backend._runs_in_process else _REMOTE_BATCH
        while self._live():
            with self.lock(handle.destination, wait) as won:
                if not won or not (batch := self._outbox.next_batch(handle.destination, size)):
                    return
                try:
                    self._send(handle, batch)
                except AfterwordError as error:
                    retry_after = getattr(error, "retry_after", None)
                    needs_fix = getattr(error, "needs_fix", isinstance(error, StorageError))
                    self._outbox.back_off(
                        handle.destination, handle.explain(error), retry_after=retry_after, needs_fix=needs_fix
                    )
                    return
            self.has_delivered = True
            self._on_delivery()

    def _send(self, handle: BackendHandle, batch: Sequence[Queued]) -> None:
        """Halve a refused batch until the culprit stands alone."""
        try:
            with handle.use() as backend:
                if records := [queued.record for queued in batch if queued.record.kind in backend._kinds]:
                    backend.retain(records)
        except RejectedError as error:
            if len(batch) == 1:
                self._outbox.set_aside(handle.destination, batch[0], handle.explain(error))
            else:
                self._send(handle, batch[: len(batch) // 2])
                self._send(handle, batch[len(batch) // 2 :])
        else:
            self._outbox.delivered(handle.destination, batch)
