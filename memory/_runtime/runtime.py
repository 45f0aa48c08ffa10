"""The state that a `Memory` shares with its sessions: the live handle, the queue and its workers."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from afterword._backend.contract import Record
from afterword._backend.handle import BackendHandle
from afterword._errors import AfterwordError, InputError, UnavailableError
from afterword._maintenance import Maintenance
from afterword._outbox.delivery import Delivery
from afterword._outbox.queue import Outbox
from afterword._outbox.state import SharedState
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
        # Held to replace the handle, and to queue a write for it.
        self.lock = threading.RLock()
        self._swapping = threading.RLock()
        self._arguments, self._model, self._background = dict(arguments or {}), model, background
        self._switched_to: str | None = None

        self.database = Database(self.home / "outbox.db", OUTBOX_MIGRATIONS, lock_timeout=5)
        self.outbox, self.shared = Outbox(self.database), SharedState(self.database)
        self.maintenance = Maintenance(live=self._working_handle, on_fault=self.record_fault)
        self.delivery = Delivery(
            self.home,
            self.outbox,
            live=self._storing_handle,
            on_delivery=self.maintenance.want,
            on_fault=self.record_fault,
        )

        self._stamp = config.stamp()
        self.handle = self.open_handle(self.settings_for(None))
        self._stamp = self._stamp and config.stamp()  # Loading may have migrated the file.
        self._configured = self.handle.settings
        self._resume()

    def open_handle(self, settings: Settings) -> BackendHandle:
        handle = BackendHandle(self.home, settings, self.scope, model=self._model)
        if handle.is_on:
            self.database.refuse_if_newer()
        if handle.is_on and self._background:
            with handle.translate_errors():
                handle.backend._warm_up()
        return handle

    def live_handle(self) -> BackendHandle:
        """The live handle, for a direct call."""
        if self.closed:
            raise InputError("This Memory is closed. Open another with Memory.open().")
        return self.handle

    def wake(self) -> None:
        if self._background:
            self.delivery.wake()

    def enqueue(self, make_records: Callable[[BackendHandle], Sequence[Record]]) -> list[str]:
        """Queue what a caller asked to have kept, even if it was once forgotten."""
        while True:
            handle = self.live_handle()
            records = make_records(handle)
            if not handle.is_on:
                return [""] * len(records)
            with self.lock, self.database.transaction():
                if handle is self.handle:
                    self.shared.unmark_forgotten(self.scope, (record.id for record in records))
                    self.shared.record_replacements(self.scope, records)
                    self.outbox.add(handle.destination, records)
                    break
        self.wake()
        return [record.id for record in records]

    def switch(self, backend: str) -> None:
        """Raise, and change nothing, if the new backend's settings are wrong."""
        with self._swapping:
            self.live_handle()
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
        with self._swapping, self.catch_faults():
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
            handle = self.handle
            deadline = self._wind_down(handle, summarise=True)
            self.closed = True
            self._stop_workers(handle, deadline)

    @contextmanager
    def catch_faults(self) -> Iterator[None]:
        """Memory never breaks the agent: a fault in a lifecycle call goes to `status` instead."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self.record_fault(error)

    def record_fault(self, error: Exception, *, rest: float = 0) -> None:
        handle = self.handle
        message = handle.explain(error)
        if not self.fault or self.fault[1] != message:
            log.warning("%s", message)
        self.fault = time.time(), message
        if handle.is_on and not self.closed and "locked" not in message:
            with suppress(AfterwordError):
                self.outbox.record_error(handle.destination, message, rest=rest)

    def settings_for(self, backend: str | None) -> Settings:
        return self.config.load(self._arguments | ({BACKEND: backend} if backend is not None else {}))

    def _storing_handle(self) -> BackendHandle | None:
        return self.handle if self.handle.is_on and not self.closed else None

    def _working_handle(self) -> BackendHandle | None:
        return self._storing_handle() if self._background else None

    def _resume(self) -> None:
        """Pick up what an earlier process left in the queue."""
        if self._storing_handle() and self.database.path.exists():
            with self.catch_faults():
                if self.handle.settings.origins.get(BACKEND, "").startswith(str(self.config.path)):
                    self.shared.resume()
                if self.outbox.backlogs():
                    self.wake()

    def _adopt(self, settings: Settings, *, patient: bool = True) -> None:
        old = self.handle
        name = settings.memory.backend
        if settings == old.settings and settings.foreign.get(name) == old.settings.foreign.get(name):
            old.settings = settings  # the same behaviour, though perhaps with other warnings
            return
        new = self.open_handle(settings)
        moved = new.destination.key != old.destination.key
        deadline = time.monotonic() + 1
        if moved and (patient or not new.is_on):
            self._release_all(old)
            # A turn may be waiting on this, and the worker goes on with the rest unless memory is now off.
            deadline = self._wind_down(old, summarise=patient, at_most=1 if new.is_on or not patient else None)
        with self.lock:
            new.generation = old.generation + moved
            self.handle = new
            self.delivery.remember(old)
            if moved:
                self._release_all(old)
        if new.is_on:
            old.close_when_idle()
            self._resume()
        else:
            self._stop_workers(old, deadline)
        for listener in list(self.listeners) if moved else []:
            with self.catch_faults():
                listener(new.name)

    def _release_all(self, handle: BackendHandle) -> None:
        if handle.is_on and self.database.path.exists():
            with self.catch_faults():
                self.outbox.release(self.scope)

    def _wind_down(self, handle: BackendHandle, *, summarise: bool, at_most: float | None = None) -> float:
        """Deliver what can be delivered within the close deadline, and return that deadline."""
        allowed = min(handle.lifecycle.close_deadline_ms / 1000, at_most or float("inf"))
        deadline = time.monotonic() + allowed
        if handle.is_on and self._background and self.database.path.exists():
            with self.catch_faults():
                with suppress(UnavailableError):  # It is in `status` already, and stays queued.
                    self.delivery.drain(handle, allowed, patient=False)
                if summarise:
                    # A command that is about to exit would pay for a model's reply and not wait for it.
                    use_model = not self.maintenance.only_on_request
                    self.maintenance.summarise_within(handle, deadline - time.monotonic(), use_model=use_model)
        return deadline

    def _stop_workers(self, handle: BackendHandle, deadline: float) -> None:
        with self.catch_faults():
            handle.close_when_idle()
        for worker in (self.delivery, self.maintenance):
            worker.finish(min(max(deadline - time.monotonic(), 0.1), 1))
        self.database.close()
