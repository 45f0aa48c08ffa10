"""An open backend, with its settings and the destination of its jobs."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from afterword._backend.contract import Backend, BackendContext, HostView
from afterword._backend.shared import SharedBackend
from afterword._engine.destinations import Destination
from afterword._errors import AfterwordError, BackendError
from afterword._scope import Scope
from afterword._settings.schema import Settings
from afterword._system.threads import Coalescer
from afterword._text.sanitize import Sanitizer
from afterword._types import Event, EventName

T = TypeVar("T")

log = logging.getLogger("afterword")
_event_log = logging.getLogger("afterword.events")


class Outcome:
    """The code that is being timed fills this in."""

    count: int = 0
    error: str | None = None


class Handle:
    """This holds everything that a swap replaces, so that a swap is a single assignment.

    If it `is_kept_off`, the backend is `off`, whichever the settings choose.
    """

    def __init__(
        self,
        home: Path,
        settings: Settings,
        scope: Scope,
        *,
        address: Mapping[str, Any] | None = None,
        model: Callable[[str], str] | None = None,
        is_on: Callable[[], bool] = lambda: True,
        on_event: Callable[[Event], None] | None = None,
        is_kept_off: bool = False,
        folder: Path | None = None,
        host: Callable[[], HostView | None] = lambda: None,
        on_edit: Callable[[Collection[str]], None] = lambda ids: None,
    ) -> None:
        self.settings, self.scope, self.folder = settings, scope, folder
        self.name = "off" if is_kept_off else settings.memory.backend
        self.backend_class = settings.off_class if is_kept_off else settings.backend_class
        self.is_on, self.is_in_process = self.backend_class.stores_memories, self.backend_class.runs_in_process
        self.is_shared = issubclass(self.backend_class, SharedBackend)
        self.takes_transcripts = self.backend_class.save_transcript is not Backend.save_transcript
        self.sanitizer = Sanitizer((*settings.secrets, *settings.patterns))
        self.generation = 0  # Counts the changes of destination. A session starts afresh when it sees a new number.
        self.has_checked_index = False
        self._context = BackendContext(
            home=home,
            scope=scope,
            options=settings.other_sections.get(settings.backend_section, {}),
            address=address,
            settings=settings.sections.get(settings.backend_section),
            origins=settings.origins,
            secrets=settings.secrets,
            _sanitizer=self.sanitizer,
            _folder=folder,
            _host=host,
            _on_edit=on_edit,
            model=model,
            is_on=is_on,
            model_call=partial(self.timed, "model_call"),
        )
        self._on_event, self._has_warned_of_metadata, self._is_closing = on_event, False, False
        self._backend: Backend | None = None
        self._lock, self._users = threading.Lock(), 0
        self.coalescer = Coalescer()
        with self.use() as backend:
            self.destination = Destination.of(self.name, backend.address, scope)

    @contextmanager
    def use(self) -> Iterator[Backend]:
        """The backend, which will not be closed until this block ends. What it raises becomes an `AfterwordError`."""
        with self._lock, self._translate_errors():
            if self._backend is None:
                self._backend = self.backend_class(self._context)
            backend = self._backend
            self._users += 1
        try:
            with self._translate_errors():
                yield backend
        finally:
            with self._lock:
                self._users -= 1
                must_close = self._is_closing and not self._users
                if must_close:
                    self._backend = None
            if must_close:
                with self._translate_errors():
                    backend.close()

    def close(self, *, interrupt: bool = True) -> None:
        """Close the backend once no call is using it. A later call opens it again, for that call alone."""
        try:
            if self._backend is not None:
                with self.use() as backend:
                    self._is_closing = True
                    if interrupt:
                        backend.stop_waiting()
        except AfterwordError as error:  # This may be another user's call, which must not fail for it.
            log.warning("%s", self.sanitizer.error(error))
        self._is_closing = True

    def restart(self) -> None:
        """Drop the backend without closing it, as a child process must while its parent goes on using it."""
        self._backend, self._lock, self._users, self.coalescer = None, threading.Lock(), 0, Coalescer()

    def is_set(self, name: str) -> bool:
        """Whether the user gave this setting of the core, in its own section or in the backend's."""
        return any(
            f"{section}.{name}" in self.settings.origins for section in ("memory", self.settings.backend_section)
        )

    def cleaned(self, result: T) -> T:
        """What a backend returned, without secrets. Only one in this process holds nothing but what we cleaned."""
        return result if self.is_in_process else self.sanitizer.redacted(result)

    def warn_if_metadata_is_ignored(self) -> None:
        if not (self.backend_class.filters_by_metadata or self._has_warned_of_metadata):
            self._has_warned_of_metadata = True
            log.warning(
                "The %s backend does not support metadata. It keeps the text, and may drop the rest.", self.name
            )

    @contextmanager
    def timed(self, name: EventName, *, automatic: bool = False, only_if_failed: bool = False) -> Iterator[Outcome]:
        """Report the block as an `Event`, to the program's `on_event` function and to the log."""
        outcome, started_at, started = Outcome(), datetime.now(UTC), time.perf_counter()
        try:
            yield outcome
        except BaseException as error:
            outcome.error = type(error).__name__  # Its message could quote what was being stored.
            raise
        finally:
            event = Event(
                name=name,
                backend=self.name,
                project=self.scope.key,
                user=self.scope.user,
                started_at=started_at,
                seconds=time.perf_counter() - started,
                count=outcome.count,
                automatic=automatic,
                error=outcome.error,
            )
            if event.error or not only_if_failed:
                self._report(event)

    def _report(self, event: Event) -> None:
        # The user is left out, because `erase` cannot reach a log.
        line = "%s backend=%s project=%s ms=%.1f count=%d automatic=%s error=%s"
        facts = event.name, event.backend, event.project, 1000 * event.seconds, event.count, event.automatic
        _event_log.debug(line, *facts, event.error)
        if self._on_event:
            try:
                self._on_event(event)
            except Exception as error:  # noqa: BLE001 - watching memory must not break it
                _event_log.warning("on_event raised %s, so an event was not reported.", type(error).__name__)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except AfterwordError:
            raise
        except Exception as error:
            raise BackendError(f"The {self.name} backend failed: {self.sanitizer.error(error)}") from error
