"""A backend in use: opened for one scope, addressed, and closed when its last user lets go."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from afterword._backend.contract import Backend, BackendContext
from afterword._backend.registry import load_backend, locate_backend
from afterword._errors import AfterwordError, BackendError
from afterword._scope import Scope
from afterword._settings.schema import Settings
from afterword._text.sanitize import Sanitizer
from afterword._text.secrets import redact
from afterword._text.strings import fingerprint, one_line, shorten


@dataclass(frozen=True)
class Destination:
    """Where a queued write must go, described well enough for another process to take it there."""

    key: str
    backend: str
    address: Mapping[str, Any]
    scope: Scope

    @classmethod
    def of(cls, backend: str, address: Mapping[str, Any], scope: Scope) -> "Destination":
        return cls(fingerprint(backend, json.dumps(address, sort_keys=True), scope.id), backend, address, scope)

    @classmethod
    def from_json(cls, description: str) -> "Destination":
        fields = json.loads(description)
        return cls(**fields | {"scope": Scope(**fields["scope"])})

    def to_json(self) -> str:
        return json.dumps(asdict(self))


class BackendHandle:
    """Everything that a swap replaces, so that replacing it is one step."""

    def __init__(
        self,
        home: Path,
        settings: Settings,
        scope: Scope,
        *,
        address: Mapping[str, Any] | None = None,
        model: Callable[[str], str] | None = None,
    ) -> None:
        self.name, self.settings, self.scope = settings.memory.backend, settings, scope
        self.lifecycle, self.sanitizer = settings.lifecycle, Sanitizer(settings.secrets)
        options = settings.foreign.get(self.name, {})
        context = BackendContext(
            home=home, scope=scope, options=options, address=address, _settings=settings, _model=model
        )
        with self.translate_errors():
            self.backend = load_backend(settings.backend_location)(context)
            self.destination = Destination.of(self.name, self.backend.address, scope)
        self.is_on = self.backend._stores
        self.generation = 0  # goes up when the destination changes, which makes the next turn a first turn
        self._lock, self._users, self._closing = threading.Lock(), 0, False

    @classmethod
    def reopen(cls, home: Path, settings: Settings, destination: Destination) -> "BackendHandle":
        """Open a backend that is no longer the live one."""
        if settings.memory.backend != destination.backend:
            location = locate_backend(destination.backend, "queued writes")
            memory = replace(settings.memory, backend=destination.backend)
            settings = replace(settings, memory=memory, backend_location=location)
        return cls(home, settings, destination.scope, address=destination.address)

    @property
    def is_closing(self) -> bool:
        return self._closing

    @contextmanager
    def use(self) -> Iterator[Backend]:
        """A swap does not close a backend under a thread that is using it."""
        with self._lock:
            self._users += 1
        try:
            with self.translate_errors():
                yield self.backend
        finally:
            with self._lock:
                self._users -= 1
                last = self._closing and not self._users
            if last:
                with self.translate_errors():
                    self.backend.close()

    def close_when_idle(self) -> None:
        with self.use() as backend:
            self._closing = True
            backend._interrupt()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """The edge of a plug-in: whatever it raises leaves as one of ours."""
        try:
            yield
        except AfterwordError:
            raise
        except Exception as error:
            raise BackendError(f"The {self.name} backend failed: {self.explain(error)}") from error

    def explain(self, error: BaseException) -> str:
        """One redacted line, fit for a log or for `status`."""
        text = str(error) if isinstance(error, AfterwordError) else f"{type(error).__name__}: {error}"
        return shorten(one_line(redact(text, self.settings.secrets)), 600)
