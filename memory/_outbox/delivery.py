"""Takes queued writes and forgets to the backend that each one was addressed to."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from afterword._backend.contract import Backend
from afterword._backend.handle import BackendHandle, Destination
from afterword._errors import AfterwordError, RejectedError, StorageError, UnavailableError
from afterword._outbox.forgets import Forget, Forgets
from afterword._outbox.queue import Backlog, Outbox, Queued
from afterword._scope import Scope
from afterword._system.locks import file_lock
from afterword._system.pool import ThreadPool, Worker
from afterword._text.strings import plural

_IN_PROCESS_BATCH, _REMOTE_BATCH = 1000, 50
_IN_PROCESS_THREADS, _REMOTE_THREADS = 4, 32  # for all the users of an agent dir
_POLL_SECONDS = 0.01
_RETRY_SECONDS_WHILE_WAITING = 0.5
_LONGEST_SLEEP_SECONDS = 60  # Timers stop while a laptop sleeps, so a long one would end much too late.


class Delivery:
    """`live` gives the live handle. While it gives None, memory is off or closed, and nothing is sent.

    `reopen` opens the backend of a destination that is not the live one, such as the one before a swap.
    Two workers deliver for this project and user: one to the live backend if it is in-process, and one to all others.
    They use separate threads, so that a server that hangs cannot hold up the first. A third worker delivers the
    leftovers: what others had queued by the time that it was woken.
    """

    def __init__(
        self,
        home: Path,
        outbox: Outbox,
        forgets: Forgets,
        *,
        live: Callable[[], BackendHandle | None],
        reopen: Callable[[Destination], BackendHandle],
        on_delivery: Callable[[Scope], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._home, self._outbox, self._forgets = home, outbox, forgets
        self._live, self._reopen, self._on_delivery, self._on_fault = live, reopen, on_delivery, on_fault
        in_process_pool = ThreadPool.shared("afterword-store", _IN_PROCESS_THREADS, home)
        pool = ThreadPool.shared("afterword-outbox", _REMOTE_THREADS, home)
        self._in_process_worker = Worker(in_process_pool, lambda: self._step(self._in_process_backlogs))
        self._remote_worker = Worker(pool, lambda: self._step(self._remote_backlogs))
        self._leftovers_worker = Worker(pool, lambda: self._step(self._leftover_backlogs))
        self._leftovers: set[str] | None = None  # the keys of their destinations, once they have been looked up
        self._retry_requested_at = 0.0  # A destination that failed before this is tried again without its backoff.
        self._backing_off: tuple[BackendHandle | None, float] = (None, 0)

    def wake(self, after: float = 0) -> None:
        if live := self._live():
            handle, until = self._backing_off
            backoff = until - time.time() if handle is live else 0  # Waking sooner would only take the agent's time.
            self._worker_for(live).wake(max(after, min(backoff, _LONGEST_SLEEP_SECONDS)))

    def wake_for_leftovers(self) -> None:
        self._leftovers = None
        self._leftovers_worker.wake()

    def finish(self, timeout: float) -> None:
        for worker in (self._in_process_worker, self._leftovers_worker, self._remote_worker):
            worker.finish(timeout)

    def lock(self, destination: Destination, wait: float) -> AbstractContextManager[bool]:
        """Only its holder may change a destination. That keeps writes in order, and stops one from undoing a forget."""
        return file_lock(self._home / "run" / f"{destination.key}.lock", wait=wait)

    def deliver_in_process(self, handle: BackendHandle, wait: float) -> None:
        """Deliver on this thread, so that the read that follows sees every write."""
        if handle.backend.runs_in_process and self._outbox.next_batch(handle.destination, 1):
            self._deliver(handle, wait)

    def finish_forgets(self, handle: BackendHandle, wait: float) -> None:
        """Carry out the destination's pending forgets on this thread, or raise. Until then it must not be read."""
        if self._forgets.pending(handle.destination):
            with self.lock(handle.destination, wait) as is_locked:
                if not is_locked:
                    raise UnavailableError(f"A delivery to {handle.name} is still under way.")
                self._send_forgets(handle)

    def drain(
        self, handle: BackendHandle, timeout: float, *, keep_trying: bool = False, all_forgets: bool = False
    ) -> None:
        """Wait until none of this project's writes is due, or raise `UnavailableError`.

        A former server may be gone for good, so the forgets that wait for one are awaited only with `all_forgets`.
        """
        started, deadline = time.time(), time.monotonic() + timeout

        def has_failed(backlog: Backlog) -> bool:
            return bool(backlog.retry_at) and (backlog.last_error_at or 0) >= started

        def is_stuck(backlog: Backlog) -> bool:
            is_not_retried = has_failed(backlog) and (backlog.needs_fix or not keep_trying)
            return is_not_retried or backlog.not_before > started + timeout

        def is_awaited(backlog: Backlog) -> bool:
            is_live = backlog.destination.key == handle.destination.key
            return not backlog.held_until and (backlog.has_writes or is_live or all_forgets)

        if keep_trying:  # What is not waited for also gets a try, without its backoff.
            self._retry_requested_at = started
            self._worker_for(handle).wake()
        next_retry = 0.0
        while waiting := list(filter(is_awaited, self._outbox.backlogs(handle.scope))):
            if all(map(is_stuck, waiting)) or time.monotonic() >= deadline or not self._live():
                worst = max(waiting, key=lambda backlog: (is_stuck(backlog), has_failed(backlog)))
                raise self._undelivered(handle, worst, timeout)
            if time.time() >= next_retry:
                self._retry_requested_at = time.time()
                next_retry = time.time() + _RETRY_SECONDS_WHILE_WAITING
                self._worker_for(handle).wake()
            time.sleep(_POLL_SECONDS)

    def _undelivered(self, handle: BackendHandle, backlog: Backlog, timeout: float) -> UnavailableError:
        cause = backlog.last_error if backlog.retry_at else f"{backlog.destination.backend} took over {timeout:g} s."
        if not backlog.has_writes and backlog.destination.key != handle.destination.key:
            advice = "`afterword sync` tries again, and `afterword sync --redirect` gives it up"
            return UnavailableError(f"{cause} A forget is still queued for that earlier backend or bank; {advice}.")
        count = plural(self._outbox.counts(handle.scope)[0], "write")
        advice = "`afterword sync` tries again"
        if backlog.destination.key != handle.destination.key:
            advice = "they are for an earlier backend or bank; `afterword sync --redirect` sends them to this one"
        return UnavailableError(f"{cause} Still queued, and safe: {count}; {advice}.", needs_fix=backlog.needs_fix)

    def _step(self, backlogs_of: Callable[[BackendHandle], list[Backlog]]) -> float | None:
        """One step of a worker. Returns the seconds until the next, or None if nothing of its own is queued."""
        try:
            if not (live := self._live()):
                return None
            self._deliver_what_is_due(backlogs_of(live), live)
            if not (self._live() and (backlogs := backlogs_of(live))):
                return None
            pause = min(map(self._ready_at, backlogs)) - time.time()
            return min(max(pause, 0.05), _LONGEST_SLEEP_SECONDS)
        except Exception as error:  # noqa: BLE001 - the worker must outlive any fault, which shows in `status`
            self._on_fault(error)
            return _LONGEST_SLEEP_SECONDS if self._live() else None

    def _worker_for(self, live: BackendHandle) -> Worker:
        return self._in_process_worker if _is_in_process(live) else self._remote_worker

    def _in_process_backlogs(self, live: BackendHandle) -> list[Backlog]:
        backlogs = self._own_backlogs(live)
        chosen = [each for each in backlogs if _is_in_process(live) and each.destination.key == live.destination.key]
        if len(chosen) < len(backlogs):
            self._remote_worker.wake()
        return chosen

    def _remote_backlogs(self, live: BackendHandle) -> list[Backlog]:
        backlogs = self._own_backlogs(live)
        return [
            each for each in backlogs if not (_is_in_process(live) and each.destination.key == live.destination.key)
        ]

    def _own_backlogs(self, live: BackendHandle) -> list[Backlog]:
        backlogs, live_key = self._outbox.backlogs(live.scope), live.destination.key
        self._backing_off = live, next((each.retry_at for each in backlogs if each.destination.key == live_key), 0)
        return sorted(backlogs, key=lambda backlog: backlog.destination.key != live_key)

    def _leftover_backlogs(self, live: BackendHandle) -> list[Backlog]:
        """Whoever queues more from now on has a worker of their own, so this list only gets shorter."""
        known = self._leftovers
        others = [each for each in self._outbox.backlogs() if each.destination.scope.id != live.scope.id]
        backlogs = [each for each in others if known is None or each.destination.key in known]
        if self._leftovers is known:  # Otherwise it was woken meanwhile, and must look them all up again.
            self._leftovers = {each.destination.key for each in backlogs}
        return backlogs

    def _deliver_what_is_due(self, backlogs: Sequence[Backlog], live: BackendHandle) -> None:
        for backlog in backlogs:
            if self._ready_at(backlog) > time.time() or not self._live():
                continue
            if backlog.destination.key == live.destination.key:
                self._deliver(live, wait=0)
            else:
                self._deliver_elsewhere(backlog.destination, live)

    def _ready_at(self, backlog: Backlog) -> float:
        skips_backoff = self._retry_requested_at > (backlog.last_error_at or 0)
        return max(backlog.held_until, backlog.not_before if skips_backoff else backlog.retry_at)

    def _deliver_elsewhere(self, destination: Destination, live: BackendHandle) -> None:
        try:
            handle = self._reopen(destination)
        except AfterwordError as error:
            self._outbox.back_off(destination, live.explain(error), retry_after=None, needs_fix=True)
            return
        try:
            self._deliver(handle, wait=0)
        finally:
            handle.close_when_idle()

    def _deliver(self, handle: BackendHandle, wait: float) -> None:
        destination = handle.destination
        size = _IN_PROCESS_BATCH if handle.backend.runs_in_process else _REMOTE_BATCH
        while self._live():
            with self.lock(destination, wait) as is_locked:
                if not is_locked:
                    return
                try:
                    batch = self._outbox.next_batch(destination, size)
                    if self._send_forgets(handle):  # They go first, or they would remove what was written after them.
                        continue
                    if not batch:
                        return
                    self._send(handle, batch)
                except AfterwordError as error:
                    retry_after = getattr(error, "retry_after", None)
                    needs_fix = getattr(error, "needs_fix", isinstance(error, StorageError))
                    reason = handle.explain(error)
                    self._outbox.back_off(destination, reason, retry_after=retry_after, needs_fix=needs_fix)
                    return

    def _send_forgets(self, handle: BackendHandle) -> bool:
        """Returns whether there were any."""
        pending = self._forgets.pending(handle.destination)
        for forget in pending:
            try:
                with handle.use() as backend:
                    ids = _carry_out(forget, backend)
            except RejectedError as error:
                # It will never work, and must not block the writes behind it. But an erase is never given up unasked.
                if not forget.is_erase:
                    self._forgets.refuse(forget, handle.destination, handle.explain(error))
                raise
            self._forgets.finish(forget, handle.destination, ids)
        return bool(pending)

    def _send(self, handle: BackendHandle, batch: Sequence[Queued]) -> None:
        """A rejected batch is split in halves until the rejected record is found, so that the others get through."""
        try:
            if records := [queued.record for queued in batch if queued.record.kind in handle.backend.record_kinds]:
                with handle.events.timed("delivery") as outcome, handle.use() as backend:
                    outcome.count = len(records)
                    backend.retain(records)
        except RejectedError as error:
            if len(batch) == 1:
                self._outbox.set_aside(handle.destination, batch[0], handle.explain(error))
            else:
                self._send(handle, batch[: len(batch) // 2])
                self._send(handle, batch[len(batch) // 2 :])
        else:
            # This comes first, so that whoever waits for an empty queue knows of the new work.
            self._on_delivery(handle.scope)
            self._outbox.delivered(handle.destination, batch)


def _is_in_process(handle: BackendHandle) -> bool:
    """This asks the class, since asking an idle user's backend would open it."""
    return handle.settings.backend_class.runs_in_process


def _carry_out(forget: Forget, backend: Backend) -> list[str]:
    if forget.is_erase:
        backend.erase_user()
        return []
    return backend.forget(forget.selector)
