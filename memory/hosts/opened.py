"""The part of a hook that needs memory to be open: loading the settings, and recalling."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path

from afterword._backend.contract import HostView, MaintenanceRun
from afterword._backend.registry import is_built_in
from afterword._engine import pending
from afterword._engine.capture import Mode, Route
from afterword._engine.destinations import Destination
from afterword._engine.team import Team
from afterword._errors import ConfigError
from afterword._hosts import load_host
from afterword._hosts.host import Event
from afterword._memory import Memory, given_scope
from afterword._projects import Place, identifying_files, remember_worktree
from afterword._settings.exclude import exclusion_of
from afterword._settings.paths import agent_dir
from afterword._settings.privacy import PrivacyConfigError
from afterword._text.sanitize import Sanitizer
from afterword.hosts.route import HookSettings, Start


class OpenMemory:
    """If the settings are wrong there is no memory, and `warning` is what to tell the user."""

    def __init__(self, options: Mapping[str, str], start: Start) -> None:
        self._options, self._start, self.warning = options, start, ""
        self._error: ConfigError | None = None
        try:
            self._memory = open_memory(options, start.cwd)
        except ConfigError as error:
            self._error, cause = error, Sanitizer().error(error)
            self.warning = f"Afterword stores and recalls nothing until this is mended: {cause}"
            print(f"afterword hook: {cause}", file=sys.stderr)

    @property
    def fault(self) -> bool:
        return bool(self._error or self._memory._engine.tenant(self._memory.scope).faults.last)

    def hook_settings(self) -> HookSettings:
        if self._error:
            options, cwd = self._options, self._start.cwd
            scope = Place(agent_dir(), cwd, given_scope(cwd, options.get("project_name"), options.get("user"))).scope
            # Only a privacy setting makes this time one that is never stored. After any other mistake it can be read.
            mode: Mode = "excluded" if isinstance(self._error, PrivacyConfigError) else "unknown"
            return HookSettings(Route(Destination.of("off", {}, scope), mode=mode))
        engine = self._memory._engine
        handle = engine.handle(engine.scope)
        settings, folder = handle.settings, self._start.folder
        if handle.is_on and not exclusion_of(folder, settings.exclusions):
            remember_worktree(engine.home, folder, self._start.checkout)
        return HookSettings(
            engine.route(handle),
            settings.secrets,
            settings.memory.auto_recall,
            settings.memory.secret_patterns,
            excluded=[each.pattern for each in settings.exclusions],
            # A plug-in may read a variable that it has not declared.
            variables=settings.variables if is_built_in(settings.backend_class.__module__) else None,
            files=list(map(str, identifying_files(engine.home, self._start.cwd))),
        )

    def context(self, event: Event, listener: str, prompt: str, *, briefing: bool) -> Mapping[str, object] | None:
        """The hook's output: the briefing if it is due, and what is recalled for the prompt."""
        host, session = load_host(self._options["host"]), self._memory.session(listener)
        contexts = [session._context_for("", host.delivery(prompt), briefing=True)] if briefing else []
        if prompt:
            contexts.append(session._context_for(prompt, host.delivery(prompt), briefing=False))
        return host.output_for(event, contexts, self._memory._engine.move_hint() if briefing else "") or None


def open_memory(options: Mapping[str, str], cwd: Path, *, use_model: bool = True) -> Memory:
    """Memory without background threads, by the CLI's options. A hook adds the name of its `host`."""
    memory = Memory.open(
        config=options.get("config"),
        cwd=cwd,
        project=options.get("project_name"),
        user=options.get("user"),
        backend=options.get("backend"),
        settings=None if use_model else {"memories.maxCallsPerRun": 0},
        background=False,
    )
    if name := options.get("host"):
        memory._engine.host = lambda: HostView(name, load_host(name).instructions(cwd.absolute()))
    return memory


def maintain(memory: Memory) -> None:
    """Held turns stay held. The hooks of their sessions, or the time limit, will release them."""
    if memory.is_on:
        pending.maintain(memory._engine, memory.scope, held_too=False)


def has_work(memory: Memory) -> bool:
    return pending.has_work(memory._engine, memory.scope, held_too=False)


def has_index_backlog(memory: Memory) -> bool:
    """Whether the backend has records that it has yet to index. `has_pending_work` is true for other work too."""
    with memory._engine.handle(memory.scope).use() as backend:
        return not backend.update_index(MaintenanceRun(deadline=-math.inf))  # With no time, it only looks.


def prepare_briefing(memory: Memory, key: str) -> None:
    """Make the briefing that the next session's first hook will give, if the backend's can be made ahead."""
    engine = memory._engine
    handle = engine.handle(memory.scope)
    with engine.catch_faults(memory.scope), handle.use() as backend:
        # A project with no memory yet may need the hint that it has been moved. A user's briefing also changes with
        # the notes for all users.
        if (
            not memory.scope.user
            and (files := backend._briefing_files())
            and engine.store.destinations.last_write(memory.scope)
        ):
            team = Team(engine.store, handle)
            files = [*files, *team.inputs()]
            engine.store.briefings.prepare(key, memory.scope, files, lambda: team.briefing(backend, engine.host()))
