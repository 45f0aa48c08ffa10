"""`Memory`: the one interface in front of every backend."""

import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Self

from afterword._errors import InputError
from afterword._operations import Operations
from afterword._runtime.runtime import Runtime, log
from afterword._session.recall import AutoRecall
from afterword._session.session import Session
from afterword._settings.load import ConfigFile, StrPath
from afterword._settings.yaml_edit import BACKEND
from afterword._text.sanitize import Sanitizer
from afterword._types import Answer, Budget, Hit, Item, Status


class Memory:
    """Long-term memory for one project and one user. Get one from `Memory.open`. It is thread-safe."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._operations = Operations(runtime)
        self._auto_recall = AutoRecall(self._operations)
        self._sessions: weakref.WeakValueDictionary[tuple[str, bool], Session] = weakref.WeakValueDictionary()

    @classmethod
    def open(
        cls,
        *,
        home: StrPath | None = None,
        config: StrPath | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        backend: str | None = None,
        model: str | Callable[[str], str] | None = None,
    ) -> Self:
        """Arguments beat the environment, which beats config.yml. Raises `ConfigError` for a bad setting.

        `model` is for the local briefing and `reflect`: a spec as in `memories.model`, or a function of the
        host's that takes a prompt and returns its own model's reply.
        """
        if user is not None and not str(user).strip():
            raise InputError("user is empty. Pass a name, or None for the memory that belongs to no named user.")
        arguments = {BACKEND: backend or "", "memories.model": model if isinstance(model, str) else ""}
        runtime = Runtime(
            ConfigFile.locate(home, config),
            cwd=Path(cwd or Path.cwd()).expanduser(),
            user=Sanitizer().label(user, "user"),
            arguments=arguments,
            model=model if callable(model) else None,
        )
        for warning in runtime.handle.settings.warnings:
            log.warning("%s", warning)
        return cls(runtime)

    @property
    def backend(self) -> str:
        """The name of the live backend."""
        return self._runtime.handle.name

    def retain(self, text: str, *, everywhere: bool = False, replaces: str | None = None) -> str:
        """Keep a note, for this project or `everywhere`, and return its id. It is on disk when this returns.

        `replaces` is the id of a memory that this note makes outdated. That one is kept, and marked superseded.
        While memory is off nothing is kept, and the id is "".
        """
        return self._operations.retain(text, everywhere=everywhere, replaces=replaces)

    def retain_many(self, items: Iterable[Item]) -> list[str]:
        """Keep all the items, or none if one is malformed, and return their ids."""
        listed = list(items)
        return self._runtime.enqueue(lambda handle: handle.sanitizer.items(listed))

    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        budget: Budget | None = None,
        max_tokens: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        """The best hits first, from `since` up to but not including `until`. An unrelated query finds nothing."""
        return self._operations.recall(
            query, limit=limit, budget=budget, max_tokens=max_tokens, since=since, until=until
        )

    def reflect(self, query: str, *, budget: Budget | None = None) -> Answer:
        """Answer a question from what is remembered."""
        return self._operations.reflect(query, budget=budget)

    def forget(self, id: str | None = None, *, session: str | None = None, project: bool = False) -> int:
        """Remove one memory, one session or this whole project from the live backend. Returns how many items went."""
        return self._operations.forget(id, session=session, project=project)

    def flush(self, timeout: float = 60) -> None:
        """Return once every write is searchable, or was refused and shows in `status().set_aside`.

        Raises `UnavailableError` if that takes over `timeout` seconds. The writes stay queued.
        """
        self._operations.flush(timeout)

    def switch(self, backend: str, *, carry: bool = False) -> None:
        """Change the backend for every session of this `Memory`. With `carry`, copy the project's memories over.

        On any error the old backend stays. config.yml is not changed.
        """
        from afterword._transfer.records import switch

        switch(self._runtime, backend, carry=carry)

    def subscribe(self, listener: Callable[[str], None]) -> Callable[[], None]:
        """Call `listener` with the backend's name after each swap or change of bank. Returns a way to stop."""
        self._runtime.listeners.append(listener)

        def unsubscribe() -> None:
            with suppress(ValueError):
                self._runtime.listeners.remove(listener)

        return unsubscribe

    def status(self) -> Status:
        """Ask the backend how it is, and report that with the queue and the last fault."""
        return self._operations.status()

    def session(self, id: str | None = None, *, subagent: bool = False) -> Session:
        """Open or resume a conversation. A subagent has the tools, but no automatic recall or retain."""
        name = self._runtime.live_handle().sanitizer.label(id, "The session id") or os.urandom(16).hex()
        with self._runtime.lock:
            session = self._sessions.get((name, subagent))
            if not session or session._closed:
                session = self._sessions[name, subagent] = Session(
                    self._operations, self._auto_recall, name, subagent=subagent
                )
        return session

    def close(self) -> None:
        """Close every session, and deliver for up to `memory.closeDeadlineMs`. The next process does the rest."""
        if not self._runtime.closed:
            for name in list(self._runtime.open_sessions):
                self.session(name).close()
            self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
