"""An open backend, together with its settings and the destination of its writes."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afterword._backend.arguments import BackendContext
from afterword._backend.contract import Backend
from afterword._errors import AfterwordError, BackendError
from afterword._scope import Scope
from afterword._text.sanitize import Sanitizer
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint, one_line, shorten

if TYPE_CHECKING:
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
    """This holds everything that a swap replaces, so that a swap is a single assignment."""

    def __init__(
        self,
        home: Path,
        settings: Settings,
        scope: Scope,
        *,
        address: Mapping[str, Any] | None = None,
        model: Callable[[str], str] | None = None,
        is_on: Callable[[], bool] = lambda: True,
    ) -> None:
        self.name, self.settings, self.scope = settings.memory.backend, settings, scope
        self.sanitizer = Sanitizer(settings.secrets)
        context = BackendContext(
            home=home,
            scope=scope,
            options=settings.other_sections.get(settings.backend_section, {}),
            address=address,
            settings=settings.sections.get(settings.backend_section),
            origins=settings.origins,
            secrets=settings.secrets,
            model=model,
            is_on=is_on,
        )
        with self.translate_errors():
            self.backend = settings.backend_class(context)
            self.destination = Destination.of(self.name, self.backend.address, scope)
        self.is_on = self.backend.stores_memories
        self.is_closing = False
        self.generation = 0  # Counts the changes of destination. A session starts afresh when it sees a new number.
        self._lock = threading.Lock()
        self._users = 0
        self._has_warned_of_metadata = False

    @contextmanager
    def use(self) -> Iterator[Backend]:
        """The backend, which a swap will not close until this block ends."""
        with self._lock:
            self._users += 1
        try:
            with self.translate_errors():
                yield self.backend
        finally:
            with self._lock:
                self._users -= 1
                must_close = self.is_closing and not self._users
            if must_close:
                with self.translate_errors():
                    self.backend.close()

    def close_when_idle(self) -> None:
        with self.use() as backend:
            self.is_closing = True
            backend.stop_waiting()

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
