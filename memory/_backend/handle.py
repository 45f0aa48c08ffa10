"""An open backend, together with its settings and the destination of its writes."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afterword._backend.arguments import BackendContext
from afterword._backend.contract import Backend
from afterword._backend.events import Events
from afterword._backend.open_backends import OpenBackends
from afterword._errors import AfterwordError, BackendError
from afterword._scope import Scope
from afterword._text.sanitize import Sanitizer
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint, one_line, shorten
from afterword._types import Event

if TYPE_CHECKING:
    from afterword._settings.exclude import Exclusion
    from afterword._settings.schema import Settings

log = logging.getLogger("afterword")


@dataclass(frozen=True)
class Destination:
    """Where a queued write must go, described well enough for another process to take it there."""

    key: str
    backend: str
    address: Mapping[str, Any]
    scope: Scope

    @classmethod
    def of(cls, backend: str, address: Mapping[str, Any], scope: Scope) -> Destination:
        return cls(fingerprint(backend, json.dumps(address, sort_keys=True), scope.id), backend, address, scope)

    @classmethod
    def from_json(cls, description: str) -> Destination:
        fields = json.loads(description)
        return cls(**fields | {"scope": Scope(**fields["scope"])})

    def to_json(self) -> str:
        return json.dumps(asdict(self))


class BackendHandle:
    """This holds everything that a swap replaces, so that a swap is a single assignment.

    If it is `among` the open backends of many users, its backend may be closed while idle, and opened again later.
    With an `exclusion`, the backend is `off`, whichever the settings choose.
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
        among: OpenBackends | None = None,
        exclusion: Exclusion | None = None,
    ) -> None:
        self.settings, self.scope, self.exclusion = settings, scope, exclusion
        self.name = "off" if exclusion else settings.memory.backend
        self._backend_class = settings.off_class if exclusion else settings.backend_class
        self.sanitizer = Sanitizer(settings.secrets)
        self.events = Events(self.name, scope, on_event)
        self._context = BackendContext(
            home=home,
            scope=scope,
            options=settings.other_sections.get(settings.backend_section, {}),
            address=address,
            settings=settings.sections.get(settings.backend_section),
            origins=settings.origins,
            secrets=settings.secrets,
            model=model,
            is_on=is_on,
            model_call=partial(self.events.timed, "model_call"),
        )
        self.is_closing = False
        self.generation = 0  # Counts the changes of destination. A session starts afresh when it sees a new number.
        self._has_warned_of_metadata = False
        self._backend: Backend | None = None
        self._among, self._lock, self._users = among, threading.Lock(), 0
        with self.use() as backend:
            self.destination = Destination.of(self.name, backend.address, scope)
            self.is_on = backend.stores_memories

    @property
    def backend(self) -> Backend:
        """For reading its attributes. Call its methods inside `use`."""
        if (backend := self._backend) is not None:
            return backend
        with self.use() as reopened:
            return reopened

    @contextmanager
    def use(self) -> Iterator[Backend]:
        """The backend, which will not be closed until this block ends."""
        with self._lock, self.translate_errors():
            if self._backend is None:
                self._backend = self._backend_class(self._context)
            backend = self._backend
            self._users += 1
        try:
            with self.translate_errors():
                yield backend
        finally:
            with self._lock:
                self._users -= 1
                must_close = self.is_closing and not self._users
            if must_close:
                with self.translate_errors():
                    backend.close()
            elif self._among and not self.is_closing:
                self._among.mark_used(self)

    def close_when_idle(self) -> None:
        if self._backend is None:
            self.is_closing = True
            return
        with self.use() as backend:
            self.is_closing = True
            backend.stop_waiting()

    def suspend(self) -> None:
        """Close the backend until it is next used. This does nothing while it is in use."""
        with self._lock:
            if self._users or self._backend is None:
                return
            backend, self._backend = self._backend, None
        if not self.is_closing:
            try:
                backend.close()
            except Exception as error:  # noqa: BLE001 - this runs during another user's call, which must not fail
                log.warning("The %s backend failed to close: %s", self.name, self.explain(error))

    def restart_after_fork(self, among: OpenBackends) -> None:
        """The parent is still using the backend, so it is dropped without being closed."""
        self._backend = None
        self._among, self._lock, self._users = among, threading.Lock(), 0

    def warn_if_metadata_is_ignored(self) -> None:
        if not (self.backend.filters_by_metadata or self._has_warned_of_metadata):
            self._has_warned_of_metadata = True
            log.warning(
                "The %s backend does not support metadata. It keeps the text, and may drop the rest.", self.name
            )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """A plug-in may raise anything, and callers are promised an `AfterwordError`."""
        try:
            yield
        except AfterwordError:
            raise
        except Exception as error:
            raise BackendError(f"The {self.name} backend failed: {self.explain(error)}") from error

    def explain(self, error: BaseException) -> str:
        """The error as one redacted line, for a log or for `status`."""
        text = str(error) if isinstance(error, AfterwordError) else f"{type(error).__name__}: {error}"
        return shorten(one_line(redact(text, self.settings.secrets)), 600)
