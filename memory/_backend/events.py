"""Times each operation, and reports it to the program's `on_event` function and to the log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from afterword._scope import Scope
from afterword._types import Event, EventName

log = logging.getLogger("afterword.events")


class Outcome:
    """The code that is being timed fills this in."""

    count: int = 0
    error: str | None = None


class Events:
    def __init__(self, backend: str, scope: Scope, on_event: Callable[[Event], None] | None) -> None:
        self.backend, self.scope, self.on_event = backend, scope, on_event

    @contextmanager
    def timed(self, name: EventName, *, automatic: bool = False) -> Iterator[Outcome]:
        outcome, started_at, started = Outcome(), datetime.now(UTC), time.perf_counter()
        try:
            yield outcome
        except BaseException as error:
            outcome.error = type(error).__name__  # Its message could quote what was being stored.
            raise
        finally:
            event = Event(
                name=name,
                backend=self.backend,
                project=self.scope.key,
                user=self.scope.user,
                started_at=started_at,
                seconds=time.perf_counter() - started,
                count=outcome.count,
                automatic=automatic,
                error=outcome.error,
            )
            self._report(event)

    def _report(self, event: Event) -> None:
        # The user is left out, because `erase` cannot reach a log.
        line = "%s backend=%s project=%s ms=%.1f count=%d automatic=%s error=%s"
        facts = event.name, event.backend, event.project, 1000 * event.seconds, event.count, event.automatic
        log.debug(line, *facts, event.error)
        if self.on_event:
            try:
                self.on_event(event)
            except Exception as error:  # noqa: BLE001 - watching memory must not break it
                log.warning("on_event raised %s, so an event was not reported.", type(error).__name__)
