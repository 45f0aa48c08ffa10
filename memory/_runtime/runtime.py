"""The state that a `Memory` shares with its sessions: the live link, the queue and its workers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from afterword._backend.contract import Record
from afterword._backend.handle import Link
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._maintenance import Upkeep
from afterword._outbox.delivery import Courier
from afterword._outbox.queue import Outbox
from afterword._outbox.state import Ledger
from afterword._scope import scope_of
from afterword._settings.load import ConfigFile
from afterword._settings.schema import Settings
from afterword._settings.yaml_edit import BACKEND
from afterword._system.sqlite import Database
from afterword.migrations.database import OUTBOX_MIGRATIONS

log = logging.getLogger("afterword")


class Runtime:
    """With `background` off nothing is delivered here: a hook queues, and leaves the rest to another process."""

    def __init__(
        self,
        config: ConfigFile,
        *,
        cwd: Path,
        user: str | None = None,
        arguments: Mapping[str, str] | None = None,
        model: Callable[[str], str] | None = None,
        background: bool = True,
    ) -> None:
        self.config, self.home, self.cwd, self.scope = config, config.home, cwd, scope_of(cwd, user)
        self.listeners: list[Callable[[str], None]] = []
        self.fault: tuple[float, str] | None = None
        self.open_sessions: set[str] = set()  # Other sessions' held turns may be released at any time.
        self.closed = False
        # Held to replace the link, and to queue a write for it.
        self.lock = threading.RLock()
        self._swapping = threading.RLock()
        self._arguments, self._model, self._background = dict(arguments or {}), model, background
        self._switched_to: str | None = None

        self.database = Database(self.home / "outbox.db", OUTBOX_MIGRATIONS, patience=5)
        self.outbox, self.ledger = Outbox(self.database), Ledger(self.database)
        self.upkeep = Upkeep(live=self._working_link, on_fault=self.swallow)
        self.courier = Courier(
            self.home, self.outbox, live=self._storing_link, on_delivery=self.upkeep.want, on_fault=self.swallow
        )

        self._stamp = config.stamp()
        self.link = self.open_link(self.settings_for(None))
        self._stamp = self._stamp and config.stamp()  # Loading may have migrated the file.
        self._configured = self.link.settings
        self._resume()

    def open_link(self, settings: Settings) -> Link:
        link = Link(self.home, settings, self.scope, model=self._model)
        if link.is_on:
            self.database.refuse_if_newer()
        if link.is_on and self._background:
            with link.typed_errors():
                link.backend._warm_up()
        return link

    def live_link(self) -> Link:
        """The live link, for a direct call."""
        if self.closed:
            raise InputError("This Memory is closed. Open another with Memory.open().")
        return self.link

    def wake(self) -> None:
        if self._background:
            self.courier.wake()

    def enqueue(self, make_records: Callable[[Link], Sequence[Record]]) -> list[str]:
        """Queue what a caller asked to have kept, even if it was once forgotten."""
        while True:
            link = self.live_link()
            records = make_records(link)
            if not link.is_on:
                return [""] * len(records)
            with self.lock, self.database.transaction():
                if link is self.link:
                    self.ledger.unmark_forgotten(self.scope, (record.id for record in records))
                    self.ledger.record_replacements(self.scope, records)
                    self.outbox.add(link.destination, records)
                    break
        self.wake()
        return [record.id for record in records]

    def switch(self, backend: str) -> None:
        """Raise, and change nothing, if the new backend's settings are wrong."""
        with self._swapping:
            self.live_link()
            stamp = self.config.stamp()
            self._adopt(self.settings_for(backend))
            self._arguments.pop(BACKEND, None)
            self._stamp, self._switched_to = stamp, backend  # This is later than any edit so far, and so it wins.
            with suppress(AfterwordError):
                self._configured = self.settings_for(None)

    def follow_config(self) -> None:
        """Honour an edit of config.yml. A bad edit leaves things as they are, and shows in `status`."""
        if self.closed or self.config.stamp() == self._stamp:
            return
        with self._swapping, self.shield():
            if (stamp := self.config.stamp()) == self._stamp:
                return
            self._stamp = stamp
            before, now = self._configured, self.settings_for(None)
            # Editing some other setting does not undo a switch. Choosing a backend does, even the same one again.
            chose_again = (now, now.foreign) == (before, before.foreign) and BACKEND in now.origins
            switched_to = None if chose_again or now.memory.backend != before.memory.backend else self._switched_to
            self._adopt(self.settings_for(switched_to) if switched_to else now, patient=False)
            self._configured, self._switched_to = now, switched_to

    def close(self) -> None:
        with self._swapping:
            if self.closed:
                return
            link = self.link
            deadline = self._wind_down(link, summarise=True)
            self.closed = True
            self._stop_workers(link, deadline)

    @contextmanager
    def shield(self) -> Iterator[None]:
        """Memory never breaks the agent: a fault in a lifecycle call goes to `status` instead."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.swallow(error)

    def swallow(self, error: Exception, *, rest: float = 0) -> None:
        link = self.link
        message = link.explain(error)
        if not self.fault or self.fault[1] != message:
            log.warning("%s", message)
        self.fault = time.time(), message
        if link.is_on and not self.closed and "locked" not in message:
            with suppress(AfterwordError):
                self.outbox.note_fault(link.destination, message, rest=rest)

    def settings_for(self, backend: str | None) -> Settings:
        return self.config.load(self._arguments | ({BACKEND: backend} if backend is not None else {}))

    def _storing_link(self) -> Link | None:
        return self.link if self.link.is_on and not self.closed else None

    def _working_link(self) -> Link | None:
        return self._storing_link() if self._background else None

    def _resume(self) -> None:
        """Pick up what an earlier process left in the queue."""
        if self._storing_link() and self.database.path.exists():
            with self.shield():
                if self.link.settings.origins.get(BACKEND, "").startswith(str(self.config.path)):
                    self.ledger.resume()
                if self.outbox.backlogs():
                    self.wake()

    def _adopt(self, settings: Settings, *, patient: bool = True) -> None:
        old = self.link
        name = settings.memory.backend
        if settings == old.settings and settings.foreign.get(name) == old.settings.foreign.get(name):
            old.settings = settings  # the same behaviour, though perhaps with other warnings
            return
        new = self.open_link(settings)
        moved = new.destination.key != old.destination.key
        deadline = time.monotonic() + 1
        if moved and (patient or not new.is_on):
            self._release_all(old)
            # A turn may be waiting on this, and the worker goes on with the rest unless memory is now off.
            deadline = self._wind_down(old, summarise=patient, at_most=1 if new.is_on or not patient else None)
        with self.lock:
            new.generation = old.generation + moved
            self.link = new
            self.courier.remember(old)
            if moved:
                self._release_all(old)
        if new.is_on:
            old.retire()
            self._resume()
        else:
            self._stop_workers(old, deadline)
        for listener in list(self.listeners) if moved else []:
            with self.shield():
                listener(new.name)

    def _release_all(self, link: Link) -> None:
        if link.is_on and self.database.path.exists():
            with self.shield():
                self.outbox.release(self.scope)

    def _wind_down(self, link: Link, *, summarise: bool, at_most: float | None = None) -> float:
        """Deliver what can be delivered within the close deadline, and return that deadline."""
        allowed = min(link.lifecycle.close_deadline_ms / 1000, at_most or float("inf"))
        deadline = time.monotonic() + allowed
        if link.is_on and self._background and self.database.path.exists():
            with self.shield():
                with suppress(UnavailableError):  # It is in `status` already, and stays queued.
                    self.courier.drain(link, allowed, patient=False)
                if summarise:
                    # A command that is about to exit would pay for a model's reply and not wait for it.
                    use_model = not self.upkeep.only_on_request
                    self.upkeep.summarise_within(link, deadline - time.monotonic(), use_model=use_model)
        return deadline

    def _stop_workers(self, link: Link, deadline: float) -> None:
        with self.shield():
            link.retire()
        for worker in (self.courier, self.upkeep):
            worker.finish(min(max(deadline - time.monotonic(), 0.1), 1))
        self.database.close()
