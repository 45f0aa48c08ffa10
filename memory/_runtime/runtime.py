"""Holds the live backend, swaps it, and owns the queue and the workers."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from afterword._backend.contract import Backend
from afterword._backend.handle import BackendHandle, Destination
from afterword._errors import AfterwordError, ConfigError, InputError, UnavailableError
from afterword._maintenance import Maintenance
from afterword._outbox.delivery import Delivery
from afterword._outbox.forgets import Forgets
from afterword._outbox.queue import Outbox
from afterword._outbox.state import SharedState
from afterword._records import Record
from afterword._runtime.off import OffTracker
from afterword._scope import Scope
from afterword._settings.load import ConfigFile
from afterword._settings.schema import BACKEND, Settings
from afterword._system import deadline
from afterword._system.sqlite import Database
from afterword._types import Progress
from afterword.migrations.outbox import OUTBOX_MIGRATIONS

log = logging.getLogger("afterword")

WAIT_SECONDS = 60  # how long a direct call waits for queued writes, or for another process's delivery
_SECONDS_TO_RECORD_A_FAULT = 0.1
_SECONDS_TO_RECORD_A_PAUSE = 1


class Runtime:
    """The arguments are those of `Memory.open`."""

    def __init__(
        self,
        config: ConfigFile,
        *,
        cwd: Path,
        scope: Scope,
        backend: str | None,
        model: str | Callable[[str], str] | None,
        background: bool,
        progress: Progress,
    ) -> None:
        self.config, self.home, self.cwd, self.scope = config, config.home, cwd, scope
        self.background, self.progress = background, progress
        self.listeners: list[Callable[[str], None]] = []
        self.last_fault: tuple[float, str] | None = None
        self.open_sessions: set[str] = set()  # A read leaves these sessions' turns held, and releases all others.
        self.closed = False
        self._backend_argument, self._model = backend, model
        self._switched_to: str | None = None
        self._former_settings: dict[str, Settings] = {}
        self._is_following = False

        self.database = Database(self.home / "outbox.db", OUTBOX_MIGRATIONS, lock_timeout=5)
        self.outbox, self.forgets, self.shared = (
            Outbox(self.database),
            Forgets(self.database),
            SharedState(self.database),
        )
        self.off = OffTracker(config, self.database, self.scope)
        self._make_locks_and_workers()

        had_file = config.version() is not None
        self._configured = self.load_settings()  # what the settings would be without any `switch`
        self._config_version = config.version() if had_file else None  # Read afterwards, since loading may migrate it.
        self.handle = self.open_handle(self._configured)
        self._resume()
        _runtimes.add(self)

    def load_settings(self, backend: str | None = None) -> Settings:
        model = self._model if isinstance(self._model, str) else None
        return self.config.load(backend=backend or self._backend_argument, model=model)

    def open_handle(self, settings: Settings, scope: Scope | None = None) -> BackendHandle:
        model = self._model if callable(self._model) else None
        handle = BackendHandle(
            self.home, settings, scope or self.scope, model=model, is_on=lambda: self.current_handle().is_on
        )
        if handle.is_on:
            self.database.refuse_if_newer()
        if self.background:
            with handle.use() as backend:
                backend.import_dependencies()
        return handle

    def current_handle(self) -> BackendHandle:
        """The live handle, after applying any edit of config.yml. All work starts by asking for it."""
        self._follow_config()
        return self.handle

    def live_handle(self) -> BackendHandle:
        """The same, for a call that should raise if the memory is closed."""
        if self.closed:
            raise InputError("This Memory is closed. Open another with Memory.open().")
        return self.current_handle()

    def handle_if_on(self) -> BackendHandle | None:
        handle = self.current_handle()
        return handle if handle.is_on and not self.closed else None

    def wake_delivery(self) -> None:
        if self.background:
            self.delivery.wake()

    def enqueue(self, make_records: Callable[[BackendHandle], Sequence[Record]]) -> list[str]:
        """Queue what a caller asked to have kept, even if it was once forgotten, and return the ids.

        If a swap comes in between, the records are made again, because the new settings may have other secrets.
        """
        while True:
            handle = self.live_handle()
            records = make_records(handle)
            if not handle.is_on:
                return [""] * len(records)
            with self._write_lock, self.database.transaction():
                if handle is self.handle:
                    self.forgets.allow_again(self.scope, (record.id for record in records))
                    self.shared.record_replacements(self.scope, records)
                    self.outbox.add(handle.destination, records)
                    break
        if any(record.metadata for record in records):
            handle.warn_if_metadata_is_ignored()
        self.wake_delivery()
        return [record.id for record in records]

    @contextmanager
    def reading(self, handle: BackendHandle) -> Iterator[Backend]:
        """The backend, for a read that must be quick. Only an in-process backend is given the queued writes first."""
        if handle.is_on:
            self.delivery.finish_forgets(handle, WAIT_SECONDS)
        if handle.backend.runs_in_process:
            self.outbox.release(handle.scope, except_sessions=self.open_sessions.copy())
            self.delivery.deliver_in_process(handle, WAIT_SECONDS)
        with handle.use() as backend:
            yield backend
        if self.background:
            self.maintenance.request_once(handle)

    @contextmanager
    def reading_everything(self, handle: BackendHandle) -> Iterator[Backend]:
        """The backend, once it has every write that was queued for it."""
        if handle.is_on:
            self.outbox.release(handle.scope)
            self.delivery.deliver_in_process(handle, WAIT_SECONDS)
            try:
                self.delivery.drain(handle, WAIT_SECONDS)
            except UnavailableError:
                if self.outbox.next_batch(handle.destination, 1):  # Writes for other backends do not matter here.
                    raise
            self.delivery.finish_forgets(handle, WAIT_SECONDS)
        with handle.use() as backend:
            yield backend

    def switch(self, backend: str, *, save: bool) -> None:
        """Raise, and change nothing, if the new backend's settings are wrong."""
        with self._swap_lock:
            was_on = self.live_handle().is_on
            settings = self.load_settings(backend)
            # `afterword use off` must take effect at once, so it leaves the queue as it is.
            self._apply(settings, wait=settings.backend_class.stores_memories or not save)
            self._backend_argument, self._switched_to = None, backend
            with suppress(AfterwordError):
                self._configured = self.load_settings()
            if save:
                self.off.saving_choice(self._configured, is_on=self.handle.is_on)
                self.config.save_backend(self.handle.name)
                self._configured, self._config_version = self.load_settings(), self.config.version()
                self._switched_to = None if self._configured.memory.backend == self.handle.name else backend
            elif was_on and not self.handle.is_on:
                with self.catch_faults():
                    self.off.switched_off()
            if not self.handle.is_on:
                self.database.close()

    def close(self) -> None:
        with self._swap_lock:
            if self.closed:
                return
            handle = self.current_handle()
            until = time.monotonic() + deadline.time_left(handle.settings.memory.close_deadline_ms / 1000)
            with self.catch_faults():
                self.off.no_longer_off()
            if self.background:
                self._finish_work(handle, until)
            self.closed = True
            self._stop_workers(self.handle, until)

    def reopen(self, destination: Destination) -> BackendHandle:
        """Open a destination that is not the live one."""
        settings = self._former_settings.get(destination.key, self.handle.settings)
        if settings.memory.backend != destination.backend:
            settings = self.config.load(backend=destination.backend)
        handle = BackendHandle(self.home, settings, destination.scope, address=destination.address)
        handle.destination = destination
        return handle

    def keep_credentials(self, handle: BackendHandle) -> None:
        """Writes may still be queued for a former destination. Its token is kept in this process only."""
        self._former_settings[handle.destination.key] = handle.settings

    @contextmanager
    def catch_faults(self, within: float = math.inf) -> Iterator[None]:
        """Memory must never break or stall the agent.

        A fault in this block goes to `status` and is not raised. No lock is waited for past `within` seconds.
        """
        try:
            with deadline.within(within):
                yield
        except Exception as error:  # noqa: BLE001
            self.record_fault(error)

    def record_fault(self, error: Exception, *, pause_recall_until: float = 0) -> None:
        handle = self.handle
        message = handle.explain(error)
        if not self.last_fault or self.last_fault[1] != message:
            log.warning("%s", message)
        self.last_fault = time.time(), message
        if handle.is_on and not self.closed:
            with suppress(AfterwordError), deadline.within(_SECONDS_TO_RECORD_A_FAULT):
                self.outbox.record_error(handle.destination, message, pause_recall_until=pause_recall_until)

    def restart_after_fork(self) -> None:
        """A child process has none of its parent's threads, and must not share its locks or its connections."""
        self._make_locks_and_workers()
        self._is_following = False
        if not self.closed:
            with self.catch_faults():
                inherited, self.handle = self.handle, self.open_handle(self.handle.settings)
                self.handle.generation = inherited.generation

    def _make_locks_and_workers(self) -> None:
        self._write_lock = threading.RLock()  # held while the handle is replaced, and while `enqueue` writes for it
        self._swap_lock = threading.RLock()
        self.maintenance = Maintenance(live=self.handle_if_on, on_fault=self.record_fault, background=self.background)
        self.delivery = Delivery(
            self.home,
            self.outbox,
            self.forgets,
            live=self.handle_if_on,
            reopen=self.reopen,
            on_delivery=self.maintenance.request,
            on_fault=self.record_fault,
        )

    def _follow_config(self) -> None:
        """This costs one `stat` if the file is unchanged. A bad edit changes nothing, and shows in `status`."""
        if self.closed or self.config.version() == self._config_version:
            return
        with self.catch_faults(), deadline.holding(self._swap_lock):
            version = self.config.version()
            if version == self._config_version or self._is_following or self.closed:
                return
            self._is_following = True
            try:
                self._apply_edit()
            finally:
                # This is set last, so that other threads wait for the swap and do no more work on the old backend.
                self._config_version, self._is_following = version, False

    def _apply_edit(self) -> None:
        before, now = self._configured, self.load_settings()
        # Choosing a backend in the file undoes a `switch`, and editing another setting does not. If the file was
        # saved with no change, that was `afterword use` choosing the backend that the file already named.
        is_unchanged = now == before and now.other_sections == before.other_sections
        chose_backend = now.memory.backend != before.memory.backend or (is_unchanged and BACKEND in now.origins)
        switched_to = None if chose_backend else self._switched_to
        was_on = self.handle.is_on
        self._apply(self.load_settings(switched_to) if switched_to else now, wait=False)
        self._configured, self._switched_to = now, switched_to
        if was_on and not self.handle.is_on and not self.config.path.exists():
            raise ConfigError(f"{self.config.path} is gone, so memory is off. Turn it on with `afterword use local`.")

    def _resume(self) -> None:
        """Record whether memory is on. If it is, deliver what an earlier process left in the queue."""
        with self.catch_faults(within=_SECONDS_TO_RECORD_A_PAUSE):
            self.off.saw_settings(self.handle.settings)
            if self.handle.is_on:
                self.off.no_longer_off()
        with self.catch_faults():
            if self.handle.is_on and self.background and self.database.path.exists() and self.outbox.backlogs():
                self.delivery.wake()

    def _apply(self, settings: Settings, *, wait: bool) -> None:
        """Swap to a backend with these settings. With `wait`, the old one first gets time to finish its work."""
        old, section = self.handle, settings.backend_section
        if settings == old.settings and settings.other_sections.get(section) == old.settings.other_sections.get(
            section
        ):
            old.settings = settings  # They behave the same, but their warnings may differ.
            return
        new = self.open_handle(settings)
        has_moved = new.destination.key != old.destination.key
        until = time.monotonic()
        if has_moved and wait:
            # The worker will go on delivering to the old backend, unless memory is going off.
            seconds = old.settings.memory.close_deadline_ms / 1000
            until += min(seconds, 1) if new.is_on else seconds
            self._release_held_turns(old)
            self._finish_work(old, until)
        with self._write_lock:
            new.generation = old.generation + 1 if has_moved else old.generation
            self.handle = new
            self.keep_credentials(old)
        if has_moved:
            self._release_held_turns(old)
        self._resume()
        if new.is_on:
            old.close_when_idle()
        else:
            self._stop_workers(old, until)
        if has_moved:
            for listener in list(self.listeners):
                with self.catch_faults():
                    listener(new.name)

    def _release_held_turns(self, handle: BackendHandle) -> None:
        if handle.is_on and self.database.path.exists():
            with self.catch_faults():
                self.outbox.release(self.scope)

    def _finish_work(self, handle: BackendHandle, until: float) -> None:
        if handle.is_on and self.database.path.exists():
            with self.catch_faults():
                with suppress(UnavailableError):  # The writes stay queued, and the cause is in `status` already.
                    self.delivery.drain(handle, until - time.monotonic())
                self.maintenance.update_stale_summaries(handle, until - time.monotonic(), use_model=self.background)

    def _stop_workers(self, handle: BackendHandle, until: float) -> None:
        with self.catch_faults():
            handle.close_when_idle()
        for worker in (self.delivery, self.maintenance):
            worker.finish(min(max(until - time.monotonic(), 0.1), 1))
        self.database.close()


_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()


def _restart_all_after_fork() -> None:
    for runtime in list(_runtimes):
        runtime.restart_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_all_after_fork)
