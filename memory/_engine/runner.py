"""Decide when queues are delivered: on the pool's threads, or for a call that waits, such as `flush`."""

import shlex
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

from afterword._engine.delivery import Deliverer, Owner
from afterword._engine.destinations import Destination
from afterword._engine.handle import Handle
from afterword._engine.jobs import LONGEST_SLEEP_SECONDS, Backlog
from afterword._errors import UnavailableError
from afterword._scope import Scope
from afterword._system.threads import BackgroundCall, Task, ThreadPool
from afterword._text.strings import plural

_POLL_SECONDS, _RETRY_SECONDS_WHILE_WAITING = 0.01, 0.5
_LONGEST_LOCK_POLL_SECONDS = 2

_pool = ThreadPool("afterword-jobs", 64)


class Runner:
    """Without `background`, no job runs until a call asks for it."""

    def __init__(self, owner: Owner, deliverer: Deliverer, *, background: bool) -> None:
        self._owner, self._store, self._jobs, self._background = owner, owner.store, owner.store.jobs, background
        self._deliverer = deliverer

    def wake(self, destination: Destination, after: float = 0) -> None:
        if self._background:
            step = partial(self._queue_step, destination, time.monotonic())
            _pool.schedule((self, "queue", destination.key), step, after)

    def start(self, destination: Destination) -> None:
        """Make one attempt on the pool, even without `background`."""
        _pool.schedule((self, "attempt", destination.key), partial(self._deliverer.attempt, destination))

    def run_later(self, name: str, task: Task, after: float = 0) -> None:
        if self._background:
            _pool.schedule((self, name), task, after)

    def run_soon(self, name: str, task: Callable[[], None]) -> None:
        """On the pool, or without `background` on this thread."""
        self.run_later(name, task) if self._background else task()

    def stop(self, timeout: float) -> None:
        """Drop what is planned, and wait for what is running. The jobs stay in the table."""
        _pool.cancel(lambda key: isinstance(key, tuple) and key[0] is self, timeout)

    def drain(
        self,
        handle: Handle,
        timeout: float,
        *,
        users: Callable[[], Iterable[Handle]] = tuple,
        held_too: bool = False,
        keep_trying: bool = False,
        all_forgets: bool = False,
    ) -> None:
        """Wait for what is due in the scope's queue and in those of the `users`, or raise `UnavailableError`.

        Under traffic a queue is never empty. So this waits for what is there now, and then once more for what has
        been added meanwhile, which takes in the writes that reads have led to.
        A former server may be gone for good, so the forgets that wait for one are awaited only with `all_forgets`.
        """
        started, until = time.time(), time.monotonic() + timeout
        attempts: dict[str, tuple[BackgroundCall[None], float]] = {}

        def has_failed(backlog: Backlog) -> bool:
            return bool(backlog.retry_at) and (backlog.last_error_at or 0) >= started

        def is_stuck(backlog: Backlog) -> bool:
            is_not_retried = has_failed(backlog) and (backlog.needs_fix or not keep_trying)
            return is_not_retried or backlog.server_retry_at > started + timeout

        def try_again(backlog: Backlog) -> None:
            call, retry_at = attempts.get(backlog.destination.key, (None, 0))
            is_ready = time.time() >= max(retry_at if has_failed(backlog) else 0, backlog.server_retry_at)
            if is_ready and timeout > 0 and not (is_stuck(backlog) or (call and call.is_running)):
                call = BackgroundCall(partial(self._deliverer.attempt, backlog.destination, until - time.monotonic()))
                attempts[backlog.destination.key] = call, time.time() + _RETRY_SECONDS_WHILE_WAITING

        def wait(live: Handle, last_seq: int) -> None:
            while True:
                if held_too:  # each time, since a read may add turns
                    self._jobs.release(live.scope)
                due = [each for each in self._jobs.backlogs(live.scope) if held_too or each.held_until <= time.time()]
                for backlog in due:
                    try_again(backlog)
                waiting = [
                    each for each in due if each.has_writes or all_forgets or each.destination == live.destination
                ]
                if not any(self._jobs.is_due_up_to(each.destination, last_seq) for each in waiting):
                    return
                if all(map(is_stuck, waiting)) or time.monotonic() >= until or not self._owner.may_deliver(live):
                    worst = max(waiting, key=lambda backlog: (is_stuck(backlog), has_failed(backlog)))
                    raise self._undelivered(handle.scope, live, worst, timeout)
                time.sleep(_POLL_SECONDS)

        for _ in range(2):
            last_seq = self._jobs.last_seq()
            for each in chain([handle], users()):
                wait(each, last_seq)

    def _queue_step(self, destination: Destination, woken_at: float) -> float | None:
        def seconds_to_wait() -> float | None:
            backlogs = self._jobs.backlogs(destination.scope) if self._owner.may_deliver() else []
            times = [
                max(each.held_until, each.retry_at) for each in backlogs if each.destination.key == destination.key
            ]
            return min(times[0] - time.time(), LONGEST_SLEEP_SECONDS) if times else None

        try:
            if (seconds := seconds_to_wait()) is not None and seconds <= 0:
                self._deliverer.attempt(destination)
                seconds = seconds_to_wait()
            # If it is still due, another process has the lock and will most likely deliver this too.
            pause = min(0.05 + (time.monotonic() - woken_at) / 2, _LONGEST_LOCK_POLL_SECONDS)
            return None if seconds is None else seconds if seconds > 0 else pause
        except Exception as error:  # noqa: BLE001 - the queue must outlive any fault, which shows in `status`
            self._owner.record_fault(destination.scope, error)
            return LONGEST_SLEEP_SECONDS if self._owner.may_deliver() else None

    def _undelivered(self, asked_for: Scope, live: Handle, backlog: Backlog, timeout: float) -> UnavailableError:
        cause = backlog.last_error if backlog.retry_at else f"{backlog.destination.backend} took over {timeout:g} s."
        is_former, sync = backlog.destination.key != live.destination.key, sync_command(asked_for)
        if is_former and not backlog.has_writes:
            advice = f"`{sync}` tries again, and `{sync} --redirect` gives it up"
            return UnavailableError(f"{cause} A forget is still queued for that earlier backend or bank; {advice}.")
        count = plural(self._jobs.counts(asked_for)[0], "write")
        advice = f"`{sync}` tries again"
        if is_former:
            advice = f"they are for an earlier backend or bank; `{sync} --redirect` sends them to this one"
        state = f"Still queued, and safe: {count}; {advice}."
        if self._store.db.is_in_memory:
            state = f"Queued only until this process ends, since {self._store.home} cannot be written: {count}."
        return UnavailableError(f"{cause} {state}", needs_fix=backlog.needs_fix)


def sync_command(scope: Scope) -> str:
    return f"afterword --project-name {shlex.quote(scope.name)} sync" if scope.is_named else "afterword sync"
