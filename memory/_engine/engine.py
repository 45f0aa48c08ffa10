"""The engine of an open memory. It follows the settings, holds the live backend of each scope, and swaps them."""

import atexit
import math
import os
import shlex
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachetools import LRUCache

from afterword._backend.contract import Backend, HostView
from afterword._engine.capture import Capture, LiveTurn, Mode, Route
from afterword._engine.delivery import Deliverer
from afterword._engine.destinations import Destination
from afterword._engine.faults import Faults
from afterword._engine.follower import Follower
from afterword._engine.handle import Handle, log
from afterword._engine.jobs import HOLD_SECONDS, QUIET_SECONDS, Backlog
from afterword._engine.maintenance import Maintenance
from afterword._engine.policy import Source
from afterword._engine.runner import Runner
from afterword._engine.store import Store
from afterword._errors import AfterwordError, ConfigError, InputError, StorageError, UnavailableError
from afterword._projects import Place, ProjectsFile, exclusion_of_project
from afterword._records import Record, is_note
from afterword._scope import Scope
from afterword._settings.exclude import Exclusion
from afterword._settings.load import ConfigFile
from afterword._settings.privacy import Privacy, PrivacyConfigError
from afterword._settings.schema import BACKEND, BACKEND_VARIABLE, Settings
from afterword._system import deadline
from afterword._system.files import is_writable
from afterword._system.threads import ForkAware, ModelFunction
from afterword._text.strings import fingerprint, plural, printable
from afterword._types import Entry, Event, Hit, Progress

Found = TypeVar("Found", Hit, Entry)

WAIT_SECONDS = 60  # how long a direct call waits for queued writes, or for another process's delivery
MOST_OPEN = 128  # users whose backends are open, which bounds what their caches hold
_GATHER_SECONDS = 0.05  # Turns that come close together are delivered together, and do not wait on each delivery.
_MOST_OPEN_SESSIONS = 1000  # A service may never close its sessions.
_SECONDS_TO_RECORD_A_RULE, _OPTIONAL_WRITE_SECONDS = 1, 0.2


class Options(NamedTuple):
    """The checked arguments of `Memory.open`."""

    config: ConfigFile
    cwd: Path
    model_spec: str | None = None
    model_function: ModelFunction | None = None
    background: bool = False
    progress: Progress = lambda what, done, total: None
    on_event: Callable[[Event], None] | None = None


@dataclass
class Tenant:
    """What the engine keeps in memory for one scope. All of it may be dropped while the scope is idle."""

    handle: Handle
    faults: Faults
    # A read leaves these sessions' turns held, and releases all others.
    open_sessions: dict[str, None] = field(default_factory=dict)


class _Tenants(LRUCache[Scope, Tenant]):
    def popitem(self) -> tuple[Scope, Tenant]:
        scope, tenant = super().popitem()
        tenant.handle.close(interrupt=False)
        return scope, tenant


class Engine(ForkAware):
    """`scope` is that of the memory that was opened. Each of its users has another, which calls take as an argument."""

    def __init__(self, options: Options, scope: Scope, backend: str | None) -> None:
        self.options, self.config, self.home = options, options.config, options.config.home
        self.store = Store(self.home)
        self.capture = Capture(self.store)
        self.deliverer = Deliverer(self, on_change=lambda handle: self.maintenance.wake(handle))
        self.runner = Runner(self, self.deliverer, background=options.background)
        self.maintenance: Maintenance = Maintenance(self, self.deliverer, background=options.background)
        self.follower = Follower(self, self.runner)
        self._place = Place(self.home, options.cwd, scope)
        self.scope, self.closed = self._place.scope, False
        self.exclusion: Exclusion | None = None
        self.host: Callable[[], HostView | None] = lambda: None  # A hook sets this.
        self.listeners: list[Callable[[str], None]] = []
        # Only then do `flush` and `maintain` take on the work that the project's users left in other processes.
        self.serves_users = scope.is_named and not scope.user
        self._backend_argument, self._switched_to = backend, ""
        self._switched_off_at = 0.0
        self._former_settings: dict[str, Settings] = {}
        self._users = _Tenants(MOST_OPEN)
        self._swap_lock, self._users_lock, self._is_following = threading.RLock(), threading.RLock(), False

        had_file = self.config.version() is not None
        try:
            self._configured = self.load_settings()  # what the settings would be without any `switch`
        except ConfigError:
            with suppress(StorageError):
                self._record_config(self._privacy_if_understood())
            raise
        # This is read afterwards, since loading may migrate the file.
        self._config_version = self.config.version() if had_file else None
        self.exclusion = self._place.exclusion(self._configured.exclusions)
        handle = self.open_handle(self._configured, self.scope, is_kept_off=bool(self.exclusion))
        self._root = Tenant(handle, Faults(self.store.destinations))
        super().__init__()
        self._resume()
        with self.catch_faults(self.scope, _OPTIONAL_WRITE_SECONDS):
            if hint := self.move_hint():
                log.warning("%s", hint)

    def move_hint(self) -> str:
        """How to get back the memory of a folder that may have been renamed to this one, while this one has none."""
        if not (self._root.handle.is_on and self.store.exists):
            return ""
        destinations = self.store.destinations
        for other in self._place.possible_origins(self.settings.exclusions):
            used = {each.scope.key for each in destinations.used(self.scope)}
            if other.key in used and not destinations.last_write(self.scope):
                return printable(
                    f"This folder has no memory yet. If it used to be {other.folder}, which is gone, "
                    f"run `afterword projects --attach {shlex.quote(other.key)}` here to get that memory back."
                )
        return ""

    # Handles

    @property
    def settings(self) -> Settings:
        """Those that were last applied."""
        return self._root.handle.settings

    def load_settings(self, backend: str | None = None) -> Settings:
        return self.config.load(backend=backend or self._backend_argument, model=self.options.model_spec)

    def handle(self, scope: Scope) -> Handle:
        """The scope's live handle, after applying any change of the settings. All work starts by asking for it."""
        self._follow_config()
        return self.tenant(scope).handle

    def open_or_raise(self, scope: Scope) -> Handle:
        """The scope's live handle, for a direct call. Raises `InputError` if the memory is closed."""
        if self.closed:
            raise InputError("This Memory is closed. Open another with Memory.open().")
        return self.handle(scope)

    def live_handle(self, scope: Scope) -> Handle | None:
        """The scope's live handle, or None if memory is off or closed, or the scope is not one that this serves."""
        if self.closed or not self.serves(scope):
            return None
        handle = self.handle(scope)
        return handle if handle.is_on else None

    def tenant(self, scope: Scope) -> Tenant:
        """A swap reaches each user when their memory is next used, so its cost does not grow with their number."""
        if scope.user == self.scope.user:
            return self._root
        with self._users_lock:
            root, tenant = self._root.handle, self._users.get(scope)
            if not tenant or tenant.handle.settings is not root.settings or tenant.handle.name != root.name:
                handle = self.open_handle(root.settings, scope, is_kept_off=not root.is_on)
                handle.generation = root.generation
                if tenant:
                    tenant.handle.close(interrupt=False)
                still_open = tenant.open_sessions if tenant else {}
                tenant = self._users[scope] = Tenant(handle, Faults(self.store.destinations), still_open)
            return tenant

    def open_handle(self, settings: Settings, scope: Scope, *, is_kept_off: bool = False) -> Handle:
        options = self.options

        def on_event(event: Event) -> None:
            if event.name == "recall" and not event.error and self.live_handle(scope) is handle and self.store.exists:
                self.tenant(scope).faults.recall_worked(handle, event.started_at.timestamp())
            if options.on_event:
                options.on_event(event)

        def on_edit(ids: Collection[str]) -> None:
            with self.catch_faults(scope):  # The next process to read the file tries again.
                if self.store.withdraw(scope, ids):
                    self.store.db.scrub()

        handle = Handle(
            self.home,
            settings,
            scope,
            model=options.model_function,
            is_on=lambda: self.handle(self.scope).is_on,
            on_event=on_event,
            is_kept_off=is_kept_off,
            folder=self._folder_of(scope),
            host=lambda: self.host(),
            on_edit=on_edit,
        )
        if handle.is_on:
            self.store.db.refuse_if_newer()
        if options.background:
            with handle.use() as backend:
                backend.import_dependencies()
        return handle

    @contextmanager
    def opened(self, destination: Destination) -> Iterator[Handle]:
        """The handle of any destination. One that is not live is opened for this block alone."""
        live = self.live_handle(destination.scope)
        if live and live.destination.key == destination.key:
            yield live
            return
        settings = self._former_settings.get(destination.key, self.settings)
        if settings.memory.backend != destination.backend:
            settings = self.config.load(backend=destination.backend)
        handle = Handle(
            self.home,
            settings,
            destination.scope,
            address=destination.address,
            on_event=self.options.on_event,
            folder=self._folder_of(destination.scope),
        )
        handle.destination = destination
        with closing(handle):
            yield handle

    @contextmanager
    def managing(self, scope: Scope) -> Iterator[Handle]:
        """A handle for the calls that manage memory, such as `forget`, which work in any project and while it is off.

        Its backend is the chosen one, or else the one that was last used. If there is neither, it is off.
        """
        settings = self.open_or_raise(self.scope).settings
        if (live := self.live_handle(scope)) and live.scope == scope:
            yield live
            return
        if not settings.backend_class.stores_memories and self.store.exists:
            used = self.store.destinations.used(scope)
            if own := next((each for each in used if each.scope == scope), None):
                with self.opened(own) as handle:
                    yield handle
                return
            if used:  # A global note may have been saved from another project.
                settings = self.config.load(backend=used[0].backend)
        with closing(
            Handle(self.home, settings, scope, on_event=self.options.on_event, folder=self._folder_of(scope))
        ) as handle:
            yield handle

    def keep_credentials(self, destination: Destination, settings: Settings) -> None:
        """Jobs may still be queued for a server that is not live. Its token is kept in this process only."""
        self._former_settings[destination.key] = settings

    def may_deliver(self, handle: Handle | None = None) -> bool:
        """While memory is off the queue stands still. So does that of an excluded project, if it is for a server."""
        root = self.handle(self.scope)
        if self.closed or not handle:
            return root.is_on and not self.closed
        if handle.is_in_process:
            return root.settings.backend_class.stores_memories
        exclusions, jobs = root.settings.exclusions, self.store.jobs
        if root.is_on and exclusions and not jobs.is_due(handle.destination, "forget", "erase"):
            project = ProjectsFile(self.home).read().get(handle.scope.key)
            if (
                project
                and handle.scope.key != self.scope.key
                and (exclusion := exclusion_of_project(project, exclusions))
            ):
                raise UnavailableError(f"Writes were kept back while the project was excluded: {exclusion}.")
        return root.is_on

    # Writing and reading

    def route(self, handle: Handle) -> Route:
        settings = handle.settings
        mode: Mode = "on" if settings.memory.auto_retain else "manual"
        is_roaming = handle.is_shared and bool(handle.scope.user)
        return Route(
            destination=handle.destination,
            turns_to_hold=1 if self.store.db.is_in_memory and not is_roaming else settings.memory.retain_every_n_turns,
            is_roaming=is_roaming,
            mode=mode if handle.is_on else "excluded" if self.exclusion else "off",
            settings=self.settings_hash,
            config=str(self.config.path),
            follows_config=settings.follows_file,
            tracks_sessions="session" in handle.backend_class.record_kinds,
        )

    def source(self, handle: Handle) -> Source:
        return Source(handle.scope, self.config.path, exclusions=handle.settings.exclusions)

    def add_turn(self, turn: LiveTurn) -> None:
        if turn.route.mode in ("on", "manual"):
            self.note_write(self._root.handle)
            self.take_waiting()
            self.runner.wake(turn.route.destination, _GATHER_SECONDS if self.capture.add(turn) else HOLD_SECONDS)
        elif not self.closed:
            self._record_switched_off()
            self.capture.add(turn)
            self.store.db.close()  # Memory that is off keeps no file open.

    def enqueue(self, scope: Scope, make_records: Callable[[Handle], Sequence[Record]]) -> list[str]:
        """Queue what a caller asked to have kept, and return the ids. While memory is off each is ""."""
        handle = self.open_or_raise(scope)
        if not handle.is_on:
            return [""] * len(make_records(handle))
        with handle.timed("write") as outcome:
            records = make_records(handle)
            self.store.add_given(handle.destination, records, self.settings_hash)
            outcome.count = len(records)
        if any(record.metadata for record in records):
            handle.warn_if_metadata_is_ignored()
        self.note_write(handle)
        self.runner.wake(handle.destination)
        if self.store.db.is_in_memory:
            self.runner.drain(handle, WAIT_SECONDS)
        return [record.id for record in records]

    def mark_open(self, scope: Scope, session: str) -> None:
        with self._users_lock:
            sessions = self.tenant(scope).open_sessions
            sessions.pop(session, None)
            sessions[session] = None
            if len(sessions) > _MOST_OPEN_SESSIONS:
                del sessions[next(iter(sessions))]

    @contextmanager
    def reading(self, handle: Handle, *, automatic: bool = False) -> Iterator[Backend]:
        """The backend, for a read that must be quick. Only an in-process backend is given the queued writes first.

        If a turn is waiting, it is `automatic`. Then other sessions' turns that are under way are left to them, and
        the caller has followed other machines' removals.
        """
        if handle.is_on:
            self.deliverer.run_removals(handle, WAIT_SECONDS)
        if not automatic:
            self.follower.follow(handle)
        if handle.is_in_process and self.may_deliver(handle):
            still_open = list(self.tenant(handle.scope).open_sessions) if self.serves(handle.scope) else []
            self.store.jobs.release(handle.scope, except_sessions=still_open, reads=not automatic)
            self.deliverer.run_due(
                handle, handle.settings.memory.recall_deadline_ms / 2000 if automatic else WAIT_SECONDS
            )
        with handle.use() as backend:
            yield backend
        if self.options.background:
            self.check_index(handle)

    @contextmanager
    def reading_everything(self, handle: Handle) -> Iterator[Backend]:
        """The backend, once it has every write that was queued for it."""
        if handle.is_on and self.may_deliver(handle):
            self.take_waiting()
            self.store.jobs.release(handle.scope)
            if handle.is_in_process:
                self.deliverer.run_due(handle, WAIT_SECONDS)
            try:
                self.runner.drain(handle, WAIT_SECONDS, held_too=True)
            except UnavailableError:
                if self.store.jobs.is_due(handle.destination, "write", "read"):  # Other backends do not matter here.
                    raise
        if handle.is_on:
            self.deliverer.run_removals(handle, WAIT_SECONDS)
        self.follower.follow(handle)
        with handle.use() as backend:
            yield backend

    def finish(self, handle: Handle, found: list[Found]) -> list[Found]:
        """Clean what a backend found, and mark what `retain` was told to replace, which it may not know."""
        unknown = [each for each in found if not (handle.backend_class.tracks_replacements and is_note(each))]
        replaced = self.store.replaced(handle.scope, unknown) if unknown else set()
        return handle.cleaned([replace(each, superseded=True) if each.id in replaced else each for each in found])

    def check_index(self, handle: Handle) -> None:
        """Once for each handle. This lets a process that only reads finish the work that an earlier process left."""
        if handle.is_on and not handle.has_checked_index:
            handle.has_checked_index = True
            with suppress(StorageError), deadline.within(_OPTIONAL_WRITE_SECONDS):
                self.maintenance.request_index(handle)

    # Pending work

    def backlogs(self, scope: Scope) -> list[Backlog]:
        """Those that a call for this scope takes on. Another project's must have been made under the same settings."""
        if scope.user != self.scope.user:
            return self.store.jobs.backlogs(scope)
        ours, key = self.settings_hash, self.scope.key
        return [
            each for each in self.store.jobs.backlogs() if each.destination.scope.key == key or each.settings == ours
        ]

    def awaiting_maintenance(self, scope: Scope) -> list[Scope]:
        """The scope, or those of its users, if their summaries or indexes are due."""
        handle, before = self.tenant(scope).handle, time.time() + QUIET_SECONDS
        if scope.user == self.scope.user and self.serves_users:
            waiting = self.store.jobs.awaiting_maintenance(handle.name, before=before)
            return [each.scope for each in waiting if self.serves(each.scope)]
        return [scope] if (self.store.jobs.maintenance_due(handle.destination) or math.inf) <= before else []

    def scopes_with_work(self, scope: Scope) -> list[Scope]:
        """The scope itself, and then those of the users that it serves."""
        others = [each.destination.scope for each in self.backlogs(scope)] + self.awaiting_maintenance(scope)
        return list({each.id: each for each in [scope, *filter(self.serves, others), scope]}.values())

    def start_deliveries(self, scope: Scope) -> list[Scope]:
        """Send its users' queues side by side, with the turns that are held. Returns the users who have one."""
        users = []
        for backlog in self.backlogs(scope):
            if (theirs := backlog.destination.scope) != scope and self.serves(theirs):
                users.append(theirs)
                self.store.jobs.release(theirs)
                if self.options.background or not self._root.handle.is_in_process:
                    self.runner.start(backlog.destination)
        return users

    def take_waiting(self) -> None:
        """Queue the turns that came while the database was locked."""
        for destination in self.capture.add_waiting():
            self.runner.wake(destination)

    # Faults

    @contextmanager
    def catch_faults(self, scope: Scope, within: float = math.inf) -> Iterator[None]:
        """Send a fault in this block to `status`, and wait for no lock past `within` seconds.

        Memory must never break or stall the agent.
        """
        try:
            with deadline.within(within):
                yield
        except Exception as error:  # noqa: BLE001
            self.record_fault(scope, error)

    def record_fault(self, scope: Scope, error: Exception, *, recall_retry_at: float | None = None) -> None:
        tenant = self._root
        with suppress(AfterwordError):
            tenant = self.tenant(scope) if self.serves(scope) else tenant
        is_shared = tenant.handle.is_on and not self.closed
        tenant.faults.record(tenant.handle, error, recall_retry_at=recall_retry_at, is_shared=is_shared)

    # Swapping and closing

    def switch(self, backend: str, *, save: bool) -> None:
        """Raise, and change nothing, if the new backend's settings are wrong."""
        with self._swap_lock:
            was_on = self.open_or_raise(self.scope).is_on
            settings = self.load_settings(backend)
            name, stores_memories = settings.memory.backend, settings.backend_class.stores_memories
            if self.exclusion and stores_memories:
                if not save:
                    raise InputError(f"This project is excluded, so its memory stays off: {self.exclusion}.")
                self.open_handle(settings, self.scope).close()  # The choice is for other projects, and must work there.
            # `afterword use off` must take effect at once, so it leaves the queue as it is.
            self._apply(settings, wait=stores_memories or not save)
            self._backend_argument, self._switched_to = None, backend
            with suppress(AfterwordError):
                self._configured = self.load_settings()
            if save:
                self._record_config(settings.in_file, even_if_never_on=True)
                self.config.save_backend(name)
                self._configured, self._config_version = self.load_settings(), self.config.version()
                self._record_config(self._configured.in_file, even_if_never_on=True)
                if self._configured.memory.backend == name:
                    self._switched_to = ""
                    self._apply(self._configured, wait=False)
            elif was_on and not stores_memories:
                self._switched_off_at = time.time()
            if not self._root.handle.is_on:
                self.store.db.close()

    def close(self, end_sessions: Callable[[Scope], None]) -> None:
        """Deliver for up to `memory.closeDeadlineMs`. `end_sessions` is called for each scope first."""
        seconds = self.settings.memory.close_deadline_ms / 1000
        until = time.monotonic() + seconds
        with self._swap_lock, deadline.within(seconds):
            if self.closed:
                return
            self._follow_config()
            with self.catch_faults(self.scope):  # Even if memory is off by now, these turns were made while it was on.
                self.capture.add_waiting()
                self._record_switched_off()
            if self.options.background:
                for tenant in [self._root, *self._users.values()]:
                    if tenant is self._root or deadline.time_left():  # Turns that stay held are safe on disk.
                        end_sessions(tenant.handle.scope)
                self._finish_work(until)
            self._warn_of_undelivered()
            self.closed = True
            self._stop(self._root.handle, until)

    def after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._swap_lock, self._users_lock, self._is_following = threading.RLock(), threading.RLock(), False
            self._users = _Tenants(MOST_OPEN)
            _writers.discard(self)
            self._root.handle.restart()

    @property
    def settings_hash(self) -> str:
        """Two processes with the same hash would do a job alike. It is too short to confirm a guess at a secret."""
        settings = self.settings
        names = set(settings.variables) - {BACKEND_VARIABLE}
        variables = sorted((name, os.environ[name]) for name in names if name in os.environ)
        overrides = sorted((name, str(entry.value)) for name, entry in self.config.overrides.items())
        return fingerprint(self.config.path, variables, overrides, settings.secrets, length=8)

    def _folder_of(self, scope: Scope) -> Path | None:
        """A named project has none: the folder that a service runs in says nothing about its users."""
        if scope.key == self.scope.key:
            return None if scope.is_named else self.options.cwd.absolute()
        project = ProjectsFile(self.home).read().get(scope.key)
        return project.present_folder() if project else None

    def serves(self, scope: Scope) -> bool:
        return scope.key == self.scope.key and (
            scope.user == self.scope.user or (self.serves_users and bool(scope.user))
        )

    def _follow_config(self) -> None:
        """This costs one `stat` if the file is unchanged."""
        if self.closed or self.config.version() == self._config_version:
            return
        with self.catch_faults(self.scope), deadline.holding(self._swap_lock):
            version = self.config.version()
            if version == self._config_version or self._is_following or self.closed:
                return
            self._is_following = True
            try:
                self._apply_edit()
            except ConfigError as error:
                self._handle_bad_edit(error)
                raise
            finally:
                # This is set last, so that other threads wait for the swap and do no more work on the old backend.
                self._config_version, self._is_following = version, False

    def _apply_edit(self) -> None:
        before, now = self._configured, self.load_settings()
        # Choosing a backend in the file undoes a `switch`, and editing another setting does not. If the file was
        # saved with no change, that was `afterword use` choosing the backend that the file already named.
        is_unchanged = now == before and now.other_sections == before.other_sections
        chose_backend = now.memory.backend != before.memory.backend or (is_unchanged and BACKEND in now.origins)
        switched_to = "" if chose_backend else self._switched_to
        was_on = self._root.handle.is_on
        self._apply(self.load_settings(switched_to) if switched_to else now, wait=False)
        self._configured, self._switched_to = now, switched_to
        if was_on and not self._root.handle.is_on and not self.config.path.exists():
            gone = f"{self.config.path} is gone, so memory is off. Turn it on with `afterword use local`."
            self.record_fault(self.scope, ConfigError(gone))

    def _handle_bad_edit(self, error: ConfigError) -> None:
        """The old settings stay, unless the edit may have been meant to keep something out. Then capture stops."""
        settings, privacy = self.settings, self._privacy_if_understood()
        self._record_config(privacy)
        may_be_stricter = not privacy or _kept_out(privacy) != _kept_out(settings.in_file)
        is_turned_off = privacy and settings.follows_file and privacy.backend in (None, "off")
        if isinstance(error, PrivacyConfigError) or may_be_stricter or is_turned_off:
            self._swap(self.open_handle(settings, self.scope, is_kept_off=True), wait=False)

    def _privacy_if_understood(self) -> Privacy | None:
        with suppress(ConfigError):
            return self.config.privacy()
        return None

    def _record_config(self, privacy: Privacy | None, *, even_if_never_on: bool = False) -> None:
        """The file may have been edited while no process was running, so its own time is what counts."""
        is_on = None if not (privacy and privacy.backend) else privacy.backend != "off"
        has_run_use = privacy and privacy.exclusions and (self.home / "run").exists()  # as it has to exclude a project
        if not (is_on or even_if_never_on or self.store.exists or has_run_use):
            return
        patterns = {each.pattern for each in privacy.exclusions} if privacy else None
        self.store.policy.follow_config(
            self.config.path, is_on=is_on, patterns=patterns, changed_at=self.config.changed_at()
        )

    def _record_switched_off(self) -> None:
        """This process alone has turned memory off. The span is never left open, because the process may be killed."""
        if self._switched_off_at:
            self.store.policy.pause("off", self.scope, "", self._switched_off_at, time.time())

    def _resume(self) -> None:
        """Record whether memory is on, and where. If it is, deliver what an earlier process left in the queue."""
        handle = self._root.handle
        with self.catch_faults(self.scope, _SECONDS_TO_RECORD_A_RULE):
            if handle.is_shared and not is_writable(self.home):
                self.store.db.keep_in_memory()
            self._record_config(handle.settings.in_file)
            if handle.is_on:
                self._record_switched_off()
                self._switched_off_at = 0
        with self.catch_faults(self.scope, _SECONDS_TO_RECORD_A_RULE):
            if handle.settings.backend_class.stores_memories and not self.store.db.is_in_memory:
                self._place.save(is_excluded=bool(self.exclusion))
        if handle.is_on and self.store.exists:
            with self.catch_faults(self.scope, within=0):
                self.capture.add_waiting()
            with self.catch_faults(self.scope):
                for backlog in self.backlogs(self.scope) if self.options.background else ():
                    self.runner.wake(backlog.destination)
        if handle.is_shared:
            self.follower.keep_up(self.scope)

    def _apply(self, settings: Settings, *, wait: bool) -> None:
        """Swap to a backend with these settings. With `wait`, the old one first gets time to finish its work."""
        old, section = self._root.handle, settings.backend_section
        exclusion = self._place.exclusion(settings.exclusions)
        is_same = settings == old.settings and settings.other_sections.get(section) == old.settings.other_sections.get(
            section
        )
        if is_same and old.is_on == (settings.backend_class.stores_memories and not exclusion):
            old.settings, self.exclusion = settings, exclusion  # They behave the same, so work under way goes on.
            self._record_config(settings.in_file)
            return
        new = self.open_handle(settings, self.scope, is_kept_off=bool(exclusion))
        self.exclusion = exclusion
        self._swap(new, wait=wait)
        self._resume()
        if not new.is_on:
            self.store.db.close()

    def _swap(self, new: Handle, *, wait: bool) -> None:
        old, until = self._root.handle, time.monotonic()
        has_moved = new.destination.key != old.destination.key
        self.keep_credentials(old.destination, old.settings)
        if has_moved and old.is_on and self.store.exists:
            with self.catch_faults(self.scope):
                for destination in (each.destination for each in self.backlogs(self.scope)):
                    self._former_settings.setdefault(destination.key, old.settings)
                    if self.serves(destination.scope):  # No more turns will join those that are held.
                        self.store.jobs.release(destination.scope)
        if has_moved and wait:  # The pool will go on delivering to the old backend, unless memory is going off.
            seconds = old.settings.memory.close_deadline_ms / 1000
            until += min(seconds, 1) if new.is_on else seconds
            self._finish_work(until)
        new.generation = old.generation + has_moved
        self._root.handle = new
        if new.is_on:
            self._retire(old)
        else:
            self._stop(old, until)
        for listener in list(self.listeners) if has_moved else ():
            with self.catch_faults(self.scope):
                listener(new.name)

    def _finish_work(self, until: float) -> None:
        """Deliver what is due and update the summaries, for as long as there is time."""
        if not (self._root.handle.is_on and self.store.exists):
            return
        model = self.options.model_function
        # A call on the program's event loop would be paid for, and then lost when that loop stops.
        use_model = self.options.background and not (model and model.needs_loop)
        with self.catch_faults(self.scope):
            scopes = self.scopes_with_work(self.scope)
            self.start_deliveries(self.scope)
            for scope in scopes:
                if scope == self.scope or time.monotonic() < until:
                    handle = self.tenant(scope).handle
                    with suppress(UnavailableError):  # The writes stay queued, and the cause is in `status` already.
                        self.runner.drain(handle, until - time.monotonic())
                    self.maintenance.summarise(handle, until - time.monotonic(), use_model=use_model)

    def note_write(self, handle: Handle) -> None:
        if handle.is_shared:
            _writers.add(self)

    def _warn_of_undelivered(self) -> None:
        """The disk may end with the process, as a container's does."""
        if self not in _writers:
            return
        _writers.discard(self)
        with suppress(StorageError):
            queued, held = self.store.jobs.counts(self.scope)
            # With background threads, those that are still held are another process's.
            if self._root.handle.is_shared and (count := queued - held * self.options.background):
                place = (
                    "They are lost" if self.store.db.is_in_memory else f"They wait in {self.home} for the next process"
                )
                advice = "Call flush() before closing, which waits for them and raises if they cannot be sent."
                log.warning(
                    "%s has not confirmed %s. %s. %s", self._root.handle.name, plural(count, "write"), place, advice
                )

    def _retire(self, old: Handle) -> None:
        with self._users_lock:
            users = [tenant.handle for tenant in self._users.values()]
        for handle in (old, *users):
            handle.close()

    def _stop(self, old: Handle, until: float) -> None:
        self._retire(old)
        until = min(max(until, time.monotonic() + 0.1), time.monotonic() + 1)
        self.runner.stop(until - time.monotonic())
        self.maintenance.stop(until - time.monotonic())
        self.store.db.close()


# Those that have queued writes for a server.
_writers: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _close_writers() -> None:
    for engine in list(_writers):
        with engine.catch_faults(engine.scope):
            if engine.options.background:
                engine.store.jobs.release(engine.scope)
            engine.close(lambda scope: None)


def _kept_out(privacy: Privacy) -> tuple[set[str], bool]:
    return {each.pattern for each in privacy.exclusions}, privacy.auto_retain
