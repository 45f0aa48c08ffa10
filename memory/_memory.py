"""`Memory`: the one interface in front of every backend."""

from __future__ import annotations

import builtins
import inspect
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Self, get_args
from uuid import UUID

from afterword._backend.contract import HostView
from afterword._engine import audit, filters, health, pending, projects, recall, share
from afterword._engine.all_users import AllUsers
from afterword._engine.carry import carry_and_switch, list_users
from afterword._engine.consolidate import consolidate
from afterword._engine.engine import Engine, Options
from afterword._engine.forget import erase, forget
from afterword._engine.handle import Handle, log
from afterword._engine.recall import AutoRecall
from afterword._engine.team import Team
from afterword._engine.transfer import apply_forgets, export, read_export, with_free_ids
from afterword._errors import AfterwordError, BackendError, InputError
from afterword._hosts import load_host
from afterword._projects import set_excluded
from afterword._records import Filter, Listing, Query, Selector
from afterword._scope import Scope, named_scope, scope_of
from afterword._session.session import Session
from afterword._settings.load import ConfigFile, StrPath, flattened
from afterword._settings.schema import BACKEND
from afterword._system import limits
from afterword._system.threads import ModelFunction
from afterword._text.sanitize import Sanitizer, aware_datetime
from afterword._text.secrets import MASK
from afterword._types import (
    Answer,
    BriefingLine,
    Budget,
    Change,
    ChangeKind,
    Check,
    ConsolidationReport,
    CostEstimate,
    Entry,
    Event,
    Hit,
    IdKind,
    Injection,
    Item,
    Metadata,
    Progress,
    Project,
    SessionInfo,
    Status,
    TeamNote,
)

_HITS_TO_REFLECT_ON = {"low": 8, "mid": 16, "high": 40}

Model = str | Callable[[str], str] | Callable[[str], Awaitable[str]]


class Memory:
    """Long-term memory for one project and one user. Get one from `Memory.open`. It is thread-safe.

    Its calls raise an `AfterwordError` when they fail.
    """

    def __init__(self, engine: Engine, scope: Scope, root: Memory | None = None) -> None:
        self._engine, self._scope, self._root = engine, scope, root
        self._auto_recall: AutoRecall = root._auto_recall if root else AutoRecall(engine)
        self._sessions: weakref.WeakValueDictionary[tuple[str, bool], Session] = weakref.WeakValueDictionary()
        self._users: weakref.WeakValueDictionary[Scope, Memory] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @classmethod
    def open(
        cls,
        *,
        home: StrPath | None = None,
        config: StrPath | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
        backend: str | None = None,
        model: Model | None = None,
        project: str | None = None,
        settings: Mapping[str, Any] | None = None,
        background: bool = True,
        progress: Progress | None = None,
        on_event: Callable[[Event], None] | None = None,
    ) -> Self:
        """Arguments override the environment, which overrides config.yml. A bad setting raises `ConfigError`.

        `project` names the project, which is otherwise the repository at `cwd`. `settings` has the shape of config.yml.
        `model` writes the local briefing and answers `reflect`. It is a spec as in `memories.model`, or a function
        from a prompt to a reply, which may be async. `background=False` is for a short-lived process: writes are
        queued, and nothing more happens until a call asks for it. `progress(what, done, total)` is called during long
        operations, and `on_event` after each recall, write, delivery and model call.
        """
        _check_functions(model, progress, on_event)
        folder = Path(cwd or Path.cwd()).expanduser()
        scope = given_scope(folder, project, user)
        overrides = flattened(settings)
        if backend_setting := overrides.pop(BACKEND, None):  # It becomes the argument, so that `switch` replaces it.
            backend = backend or backend_setting.value
        options = Options(
            config=replace(ConfigFile.locate(home, config), overrides=overrides),
            cwd=folder,
            model_spec=model if isinstance(model, str) else None,
            model_function=ModelFunction(model) if callable(model) else None,
            background=background,
            progress=progress or (lambda what, done, total: None),
            on_event=on_event,
        )
        engine = Engine(options, scope, backend)
        for warning in engine.settings.warnings:
            log.warning("%s", warning)
        memory = cls(engine, engine.scope)
        if observe := getattr(
            on_event, "_observe", None
        ):  # `OpenTelemetryEvents` reports the queue between events too.
            observe(weakref.WeakMethod(memory._queue_sizes))
        return memory

    def for_user(self, user: str) -> Memory:
        """That user's memory in this project. It is cheap, so ask for it on each request. It need not be closed.

        It shares the settings, connections, threads and models of the memory that was opened, and follows its swaps.
        """
        root, scope = self._root or self, replace(self._scope, user=_checked_user(user))
        root._handle()
        self._engine.serves_users = True
        return root._memory_of(scope)

    def users(self) -> builtins.list[str]:
        """The ids of the users who have memory in this project, on any machine, in sorted order."""
        if self._scope.user:
            raise InputError("One user's memory does not know the others. Ask the memory that has no user.")
        with self._engine.managing(self._scope) as handle:
            return list_users(self._engine, handle)

    @property
    def backend(self) -> str:
        """The name of the live backend."""
        return self._engine.handle(self._scope).name

    @property
    def is_on(self) -> bool:
        return self._engine.handle(self._scope).is_on

    @property
    def scope(self) -> Scope:
        """The project and the user. `str()` of it names both."""
        return self._scope

    def session(self, id: str | None = None, *, subagent: bool = False) -> Session:
        """Open or resume a conversation. A subagent has the tools, but no automatic recall or retain."""
        handle = self._handle()
        name = handle.sanitizer.label(id, "The session id") or os.urandom(16).hex()
        if self._engine.options.background and (name, subagent) not in self._sessions:
            with self._engine.catch_faults(self._scope, within=0):
                self._engine.maintenance.follow_history(handle)
        with self._lock:
            session = self._sessions.get((name, subagent))
            if not session or session._closed:
                session = self._sessions[name, subagent] = Session(
                    self, self._engine, self._auto_recall, name, subagent=subagent
                )
        return session

    # Writing

    def retain(
        self,
        text: str,
        *,
        everywhere: bool = False,
        replaces: str | None = None,
        metadata: Metadata | None = None,
        all_users: bool = False,
    ) -> str:
        """Keep a note, for this project or `everywhere`, and return its id. It is on disk when this returns.

        `replaces` is the id, whole or short, of a memory that this note makes outdated. That one is kept, and marked
        superseded. `metadata` is for `where` to filter by. While memory is off nothing is kept, and the id is "".
        With `all_users`, every user of the project is given it. Only the memory that has no user can do that.
        """
        if not isinstance(all_users, bool):
            raise InputError("all_users must be True or False.")
        return recall.save_note(
            self._engine,
            self._scope,
            text,
            everywhere=everywhere,
            all_users=all_users,
            replaces=replaces,
            metadata=metadata,
        )

    def retain_many(self, items: Iterable[Item]) -> builtins.list[str]:
        """Keep all the items, or none if one is malformed, and return their ids."""
        if not isinstance(items, Iterable):
            raise InputError(f"Expected a list of Items, not {type(items).__name__}.")
        listed = list(items)
        return self._engine.enqueue(self._scope, lambda handle: handle.sanitizer.items(listed))

    def consolidate(
        self,
        paths: StrPath | Iterable[StrPath] | None = None,
        *,
        one_project: bool = False,
        approve: Callable[[CostEstimate], bool] | None = None,
    ) -> ConsolidationReport:
        """Read transcript files or folders and git's commits, and update the briefing. None finds this project's.

        Each is filed under the project that it was recorded in, or under this one if it is named or with
        `one_project`. `approve` is shown what a language model would be sent. If it returns False, none of it is.
        """
        return consolidate(
            self._engine, self._scope, paths, one_project=one_project or self.scope.is_named, approve=approve
        )

    def forget(
        self,
        id: str | None = None,
        *,
        session: str | None = None,
        project: bool = False,
        before: datetime | None = None,
        where: Metadata | None = None,
    ) -> int:
        """Remove one memory, one session or this whole project, for good. Returns how many items went.

        Or remove the messages and notes from `before` a time, those `where` the metadata matches, or with both, those
        that meet both. Like every forget, that is for this memory alone, and not for its users'.

        A prompt takes the replies to it along. Ids must be whole here, so that a program never destroys another by
        mistake. `full_id` expands a short one. If a server is down, its part is queued. It works while memory is off.
        """
        label = self._handle().sanitizer.label
        if project not in (True, False, None):
            raise InputError("project must be True or False. To forget another project, open a Memory in its folder.")
        given = [
            value for value in (id, session, project or None, where if before is None else before) if value is not None
        ]
        if len(given) != 1 or not str(given[0]).strip():
            raise InputError("Say what to forget: exactly one of an id, a session, the project, or before and where.")
        selector = Selector(id=label(id, "The id"), session=label(session, "The session"), project=bool(project))
        with self._engine.managing(self._scope) as handle, handle.timed("forget") as outcome:
            if not (before is None and where is None):
                selector = _checked_selection(handle, before, where)
            outcome.count = forget(self._engine, handle, selector)
        return outcome.count

    def erase(self, *, everywhere: bool | None = None) -> bool:
        """Remove all of this user, for good: every project, global notes, queued writes, and their id.

        It covers every backend that they have used, and works while memory is off. If one cannot be reached, the rest
        is erased, that part is queued, and `UnavailableError` is raised. Returns whether they were known.

        On a server, the same id in another project may be another app's user. That is kept, and
        `RejectedError` names it. `everywhere=True` erases it too, and `everywhere=False` keeps it without an error.
        """
        if not (everywhere is None or isinstance(everywhere, bool)):
            raise InputError("everywhere must be True, False or None.")
        if not self.scope.user:
            raise InputError(
                "erase needs a user, as in for_user(id).erase(). To clear a project, forget(project=True)."
            )
        return erase(self._engine, self._scope, everywhere)

    # Reading

    def recall(
        self,
        query: str,
        *,
        limit: int = 10,
        budget: Budget | None = None,
        max_tokens: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        where: Metadata | None = None,
        file: StrPath | None = None,
        branch: str | None = None,
        speaker: str | None = None,
    ) -> builtins.list[Hit]:
        """The best hits first, from `since` up to but not including `until`. An unrelated query finds nothing.

        With `where`, only memories that have all of that metadata are searched. `file` keeps what changed or names a
        file or a folder, `branch` the commits and sessions of a branch, and `speaker` what "user", "assistant" or a
        commit's author wrote. With one of those three, an empty query gives the newest.
        """
        handle = self._handle()
        _check_count(limit, "limit")
        if max_tokens is not None and (not isinstance(max_tokens, int) or max_tokens < 1):
            raise InputError("max_tokens must be a whole number, 1 or more.")
        request = Query(
            text=handle.sanitizer.query(query),
            limit=limit,
            budget=_checked_budget(handle, budget),
            max_tokens=max_tokens or recall.default_max_tokens(handle, limit),
            since=aware_datetime(since, "since"),
            until=aware_datetime(until, "until"),
            where=_checked_filter(handle, where),
        )
        path = os.fspath(file) if isinstance(file, os.PathLike) else file
        return filters.search(self._engine, handle, request, file=path, branch=branch, speaker=speaker)

    def reflect(self, query: str, *, budget: Budget | None = None) -> Answer:
        """Answer a question from what is remembered."""
        handle = self._handle()
        text, budget = handle.sanitizer.query(query), _checked_budget(handle, budget)
        if not text:
            raise InputError("The question is empty. Say what to reflect on.")
        limit = _HITS_TO_REFLECT_ON[budget]
        request = Query(text=text, budget=budget, limit=limit, max_tokens=limit * recall.TOKENS_PER_HIT)
        with handle.timed("reflect") as outcome:
            with self._engine.reading(handle) as backend:
                answer = handle.cleaned(backend.reflect(request))
            answer = Team(self._engine.store, handle).with_answer(request, answer)
            answer = AllUsers(self._engine, handle).with_answer(request, answer)
            outcome.count = len(answer.sources)
        recall.note_index_backlog(self._engine, handle, request)
        return answer

    def briefing(self) -> str:
        """What every new session is told, as Markdown. It may be empty."""
        return recall.briefing(self._engine, self._handle()).text

    def briefing_sources(self) -> dict[str, builtins.list[str]]:
        """For each line of the briefing, the ids of the memories or the session that it was made from, where known."""
        handle = self._handle()
        with self._engine.reading(handle) as backend:
            own = handle.cleaned(dict(backend.briefing_sources()))
            own |= Team(self._engine.store, handle).sources(backend, None, "\n".join(own), own)
        return own | AllUsers(self._engine, handle).sources()

    def briefing_lines(self, host: str | None = None) -> builtins.list[BriefingLine]:
        """Each line that a new session is told, in order, and then those that were left out, each with the reason.

        With a `host`, such as "claude-code", it is what that host's hook gives. What the user removed is not listed.
        """
        handle = self._handle()
        if host is None:
            return audit.briefing_lines(self._engine, handle, None, lambda block: True)
        found = load_host(host)
        view = HostView(host, found.instructions(handle.folder) if handle.folder else {})
        return audit.briefing_lines(self._engine, handle, view, found.fits)

    def injections(self, session: str, *, offset: int = 0, limit: int | None = None) -> builtins.list[Injection]:
        """What memory gave the session with that whole id, and its subagents, in the last 90 days. Oldest first."""
        handle = self._handle()
        _check_page(offset, limit)
        if not (name := handle.sanitizer.label(session, "The session")):
            raise InputError("Name a session by its id. `sessions()` lists them.")
        return audit.injections(self._engine, handle, name, offset, limit)

    def changes(
        self,
        *,
        kind: ChangeKind | None = None,
        since: datetime | None = None,
        offset: int = 0,
        limit: int | None = None,
    ) -> builtins.list[Change]:
        """What was learned, replaced and dropped, and each repeat of a failure. Newest first."""
        handle = self._handle()
        _check_page(offset, limit)
        if kind not in (None, *get_args(ChangeKind)):
            raise InputError(f"kind must be one of: {', '.join(get_args(ChangeKind))}.")
        listing = Listing(
            kind=kind, since=aware_datetime(since, "since"), newest_first=True, offset=offset, limit=limit
        )
        return audit.changes(self._engine, handle, listing)

    def list(
        self,
        *,
        kind: str | None = None,
        session: str | None = None,
        since: datetime | None = None,
        where: Metadata | None = None,
        newest_first: bool = False,
        offset: int = 0,
        limit: int | None = None,
    ) -> builtins.list[Entry]:
        """Messages and notes, oldest first. `kind="note"` gives notes of every kind, and "commit" commits.

        For a page, `offset` skips that many of the entries that match, and `limit` is the most to return.
        """
        handle = self._handle()
        if kind in ("notes", "turns", "message", "messages"):
            raise InputError(f"There is no kind {kind!r}. Use 'turn' for messages, or 'note' for notes.")
        _check_page(offset, limit)
        listing = Listing(
            kind=handle.sanitizer.label(kind, "kind"),
            session=handle.sanitizer.label(session, "The session"),
            since=aware_datetime(since, "since"),
            where=_checked_filter(handle, where),
            newest_first=bool(newest_first),
            offset=offset,
            limit=limit,
        )
        if kind == "commit" and kind not in handle.backend_class.record_kinds:  # A server need not be asked.
            return []
        with self._engine.reading_everything(handle) as backend:
            return self._engine.finish(handle, backend.list_entries(listing))

    def get(self, id: str, context: int = 2) -> Entry | None:
        """One message, note, tool call or commit, with up to `context` messages before it and after it.

        The id may be short, as for `full_id`, or be a commit's hash. None means that no memory has it.
        """
        handle = self._handle()
        _check_count(context, "context")
        label = handle.sanitizer.label(id, "The id")
        return recall.find_entry(self._engine, handle, label, context) if label else None

    def sessions(
        self, *, id: str | None = None, since: datetime | None = None, offset: int = 0, limit: int | None = None
    ) -> builtins.list[SessionInfo]:
        """The stored sessions, newest first: all, those active `since` a time, or the one with that whole `id`."""
        handle = self._handle()
        _check_page(offset, limit)
        session, since = handle.sanitizer.label(id, "The session"), aware_datetime(since, "since")
        listing = Listing(session=session, since=since, newest_first=True, offset=offset, limit=limit)
        return recall.list_sessions(self._engine, handle, listing)

    def full_id(self, start: str, *, of: IdKind = "entry") -> str:
        """The id of the one "entry", "session" or "any" of the two that begins with `start`. If none does, `start`.

        Raises `InputError`, which names the candidates, if several do, or if `start` has under 6 characters (4 for a
        session). An entry's id that a caller chose, as in an import, is matched only whole.
        """
        if of not in get_args(IdKind):
            raise InputError('of must be "entry", "session" or "any".')
        label = self._handle().sanitizer.label(start, "The id")
        with self._engine.managing(self._scope) as handle:
            whole = recall.full_id(self._engine, handle, label, of) if label else label
        # If `start` had a secret, its label differs from it, and would get yet another hash when it is passed back.
        return start if not whole or whole == label else whole

    # Team notes

    def share(
        self,
        id: str,
        *,
        reason: str | None = None,
        to: StrPath | None = None,
        approve: Callable[[str], bool] | None = None,
    ) -> Path | None:
        """Write a note to a file of its own under `.afterword/notes/`, and return that. It commits nothing.

        With `to`, such as "AGENTS.md", the note is added to that file of the repository instead. `approve` is shown the
        diff, and unless it returns True nothing is written and the result is None. A file never gets a note twice.
        """
        handle = self._handle()
        if not (label := handle.sanitizer.label(id, "The id")):
            raise InputError("Name the note to share, by its id.")
        if not (reason is None or (isinstance(reason, str) and len(reason) <= limits.LABEL_CHARS)):
            raise InputError(f"reason must be a string of at most {limits.LABEL_CHARS} characters.")
        if to is None:
            return share.as_file(self._engine, handle, label, reason)
        if reason:
            raise InputError(
                "An instruction file gets only the note. Leave out the reason, or make it part of the note."
            )
        if not (isinstance(to, str | os.PathLike) and callable(approve)) or inspect.iscoroutinefunction(approve):
            raise InputError("to must be a path, and needs approve: an ordinary function that is shown the diff.")
        return share.as_instruction(self._engine, handle, label, os.fspath(to), approve)

    def team_notes(self) -> builtins.list[TeamNote]:
        """The notes that the checkout has now, the newest first. Only those that are accepted reach an agent."""
        return [each.note for each in Team(self._engine.store, self._handle()).files]

    def review(self, *, accept: Iterable[str] = (), reject: Iterable[str] = (), trust: bool | None = None) -> None:
        """Accept or reject team notes, by their ids. That holds for this user, until the note is edited.

        `trust=True` accepts all that this repository has or will have, but for those that are rejected.
        `trust=False` takes that back.
        """
        if trust not in (True, False, None):
            raise InputError("trust must be True, False or None.")
        team = Team(self._engine.store, self._handle())
        team.review(_checked_ids(accept), _checked_ids(reject), None if trust is None else bool(trust))

    # Moving memories

    def export(self, *, notes_only: bool = False) -> builtins.list[str]:
        """This project's memories as JSON Lines, without line endings. The first line names the format.

        `notes_only` is for sharing. It leaves out every message, and the user's global notes.
        """
        return list(export(self._engine, self._handle(), self.list(kind="note") if notes_only else None).lines())

    def import_lines(self, lines: Iterable[str] | IO[bytes]) -> builtins.list[str]:
        """Keep all of an export, or none if a line is malformed, and return the ids. It may be a binary file.

        What was corrected or forgotten where the export was made is corrected or forgotten here too.
        """
        handle = self._handle()
        read = read_export(lines, handle.sanitizer)
        if handle.is_on:
            read.records = with_free_ids(self._engine, handle, read.records)
            apply_forgets(self._engine, handle, read)
            self._engine.store.sessions.add_parents(self._scope, read.parents)
        return self._engine.enqueue(self._scope, lambda handle: read.records)

    def switch(self, backend: str, *, carry: bool = False, save: bool = False) -> int:
        """Change the backend for every session and user of this `Memory`. If that fails, the old backend stays.

        `carry` first copies the memories of the project and of all its users, and their number is returned. If that is
        interrupted, call it again. `save` also writes the choice to config.yml, which other processes and projects
        follow, so then the users of every project are carried.
        """
        if not isinstance(backend, str) or not backend.strip():
            raise InputError('Name a backend, such as "local".')
        self._require_opened("switch")
        if carry:
            return carry_and_switch(self._engine, backend, save=save)
        self._engine.switch(backend, save=save)
        return 0

    def subscribe(self, listener: Callable[[str], None]) -> Callable[[], None]:
        """Call `listener` with the backend's name after each swap or change of bank. Returns a function to stop."""
        listeners = self._engine.listeners
        listeners.append(listener)

        def unsubscribe() -> None:
            with suppress(ValueError):
                listeners.remove(listener)

        return unsubscribe

    # Projects

    def projects(self, only: StrPath | None = None) -> builtins.list[Project]:
        """This user's projects, the last used first. `only` picks one by its key, name or folder, or raises."""
        engine, scope = self._engine, self._scope
        return projects.list_projects(engine, scope) if only is None else [projects.find_project(engine, scope, only)]

    def forget_project(self, project: StrPath) -> int:
        """Remove one of `projects` for good, even if it is gone or excluded. Returns how many items went."""
        return projects.forget_project(self._engine, self._scope, project)

    def attach_project(self, project: StrPath) -> int:
        """Say that one of `projects` has been moved to this memory's folder. Open memory again afterwards.

        What the folder has gathered since the move is merged into that project, and the number of items is returned.
        """
        return projects.attach_project(self._engine, self._scope, project)

    def set_excluded(self, excluded: bool, folder: StrPath | None = None) -> bool:
        """Add this project, or the one at `folder`, to `memory.exclude` in config.yml, or take it out.

        Returns whether that changed anything. What is stored is kept. Raises `ConfigError` if a wider entry stays.
        """
        self._handle()
        if not (isinstance(excluded, bool) and isinstance(folder, str | os.PathLike | None)):
            raise InputError("Give True or False, and then a project's folder if it is not this one's.")
        if folder is None and self.scope.is_named:
            raise InputError("A project that is opened by name has no folder, so it cannot be excluded.")
        config, given = self._engine.config, Path(folder or self._engine.options.cwd).expanduser()

        def open_briefly() -> None:
            with suppress(AfterwordError):
                named = config.path if config.path.exists() else None
                Memory.open(home=config.home, config=named, cwd=given, background=False).close()

        return set_excluded(config, given, excluded, open_briefly)

    # Pending work and health

    def flush(self, timeout: float = 60) -> None:
        """Return once every write is searchable, or was refused and shows in `status().set_aside`.

        That includes its users' writes. Raises `UnavailableError` if it takes over `timeout` seconds. The
        writes stay queued.
        """
        if self._handle().is_on:
            _check_timeout(timeout)
            pending.flush(self._engine, self._scope, timeout)

    def deliver(self, timeout: float = 60, *, retry: bool = False, redirect: bool = False) -> builtins.list[str]:
        """Try once to send what is due, and raise `UnavailableError` if that fails. Returns the refusals.

        Unlike `flush`, this calls no model. `retry` also sends what is held or was refused before, and waits for the
        forgets of earlier backends. `redirect` sends to the live backend what was queued for an earlier one.
        """
        handle = self._handle()
        if not handle.is_on:
            return []
        _check_timeout(timeout)
        return pending.deliver(self._engine, handle, timeout, retry=retry, redirect=redirect)

    @property
    def has_pending_work(self) -> bool:
        """Whether some process should call `maintain`, if this one was opened with `background=False`."""
        return pending.has_work(self._engine, self._scope, held_too=not self._engine.options.background)

    def maintain(self) -> None:
        """Do now what background threads would: deliver, update the briefing, and embed. Faults go to `status`.

        With `background=False` it also sends the turns that open sessions hold, since no timer will.
        """
        if self._handle().is_on:
            pending.maintain(self._engine, self._scope, held_too=not self._engine.options.background)

    def status(self) -> Status:
        """The state of the backend and of the queue, and the last fault. This never raises."""
        return health.status(self._engine, self._scope)

    def check(self, *, repair: bool = False) -> builtins.list[Check]:
        """Test the databases, the backend and its models. `repair` salvages what is damaged and rebuilds indexes."""
        return list(health.checks(self._engine, self._scope, repair=repair))

    def close(self) -> None:
        """Close every session, and deliver for up to `memory.closeDeadlineMs`. The next process does the rest.

        If a server has not confirmed every write by then, a warning is logged. To be sure, `flush` first.
        A call to a language model that is under way goes on, and the process waits for it before it exits.
        With `background=False` it does none of this, so that another process can go on with the same sessions.
        On a memory from `for_user`, it only closes that user's sessions.
        """
        engine = self._engine
        if not self._root:
            engine.close(self._close_sessions)
        elif engine.options.background and not engine.closed:
            self._root._close_sessions(self._scope)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _handle(self) -> Handle:
        return self._engine.open_or_raise(self._scope)

    def _queue_sizes(self) -> dict[tuple[str, str, str], int]:
        """By backend, project and state, with its users' writes. Unlike `status`, this asks no server."""
        if self._engine.closed or not self.is_on:
            return {}
        jobs = self._engine.store.jobs
        sizes = {"waiting": jobs.counts(self._scope)[0], "set_aside": len(jobs.refusals(self._scope))}
        return {(self.backend, self._scope.key, state): size for state, size in sizes.items()}

    def _require_opened(self, call: str) -> None:
        if self._scope is not self._engine.scope:
            raise InputError(f"All users share one backend, so only the memory that was opened can {call}.")

    def _memory_of(self, scope: Scope) -> Memory:
        with self._lock:
            if not (memory := self._users.get(scope)):
                memory = self._users[scope] = Memory(self._engine, scope, self)
        return memory

    def _close_sessions(self, scope: Scope) -> None:
        memory = self if scope == self._scope else self._memory_of(scope)
        for name in list(self._engine.tenant(scope).open_sessions):
            memory.session(name).close()


def given_scope(folder: Path, project: object, user: object) -> Scope:
    """The scope that the arguments of `Memory.open` name. The engine knows better if a repository has been moved."""
    checked_user = None if user is None else _checked_user(user)
    if project is None:
        return scope_of(folder, checked_user)
    if not (isinstance(project, str) and (name := Sanitizer().label(project.strip(), "project"))):
        raise InputError('project must be a name, such as "shop". For a folder, use cwd.')
    return named_scope(name, checked_user)


def _checked_user(user: object) -> str:
    """An empty id must not fall back to the memory that belongs to no user, where all such callers would meet."""
    if isinstance(user, bool):
        raise InputError("user must be a string, a number or a UUID, not a boolean.")
    label = Sanitizer().label(str(user) if isinstance(user, UUID) else user, "user")
    if not (label and str(user).strip()):
        raise InputError("user is empty. Pass the id of the user, as a string.")
    return label


def _check_functions(model: object, progress: object, on_event: object) -> None:
    if not (model is None or isinstance(model, str) or callable(model)):
        raise InputError("model must be a spec such as 'claude-code', or a function from a prompt to a reply.")
    if not (progress is None or callable(progress)):
        raise InputError("progress must be a function that takes (what, done, total).")
    if on_event is not None and (not callable(on_event) or inspect.iscoroutinefunction(on_event)):
        raise InputError("on_event must be an ordinary function, not an async one, that takes an Event.")


def _check_count(value: object, name: str, most: int = limits.RECALL_HITS) -> None:
    if not isinstance(value, int) or not 0 <= value <= most:
        raise InputError(f"{name} must be a whole number from 0 to {most:,}.")


def _check_page(offset: object, limit: object) -> None:
    _check_count(offset, "offset", most=limits.LISTED_ENTRIES)
    _check_count(0 if limit is None else limit, "limit", most=limits.LISTED_ENTRIES)


def _checked_ids(ids: Iterable[str]) -> list[str]:
    listed = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else list(ids)
    if not all(isinstance(id, str) for id in listed):
        raise InputError("accept and reject must be lists of the ids that `team_notes()` gives.")
    return listed


def _check_timeout(timeout: object) -> None:
    if not isinstance(timeout, int | float):
        raise InputError("timeout must be a number of seconds.")


def _checked_budget(handle: Handle, budget: Budget | None) -> Budget:
    if budget is not None and budget not in get_args(Budget):
        raise InputError("budget must be low, mid or high.")
    return budget or handle.settings.memory.recall_budget


def _checked_selection(handle: Handle, before: datetime | None, where: Metadata | None) -> Filter:
    time, metadata = aware_datetime(before, "before"), _checked_filter(handle, where)
    if where is not None and not metadata:
        raise InputError("where is empty, which would match everything. Name a key, or pass project=True.")
    return Filter(before=time.timestamp() if time else None, where=metadata)


def _checked_filter(handle: Handle, where: Metadata | None) -> Metadata:
    """Ignoring a filter would give the caller memories that it meant to leave out, so that is an error."""
    checked = handle.sanitizer.metadata(where, "where")
    if masked := [key for key, value in checked.items() if MASK in str(value)]:
        raise InputError(f"where[{masked[0]!r}] looks like a secret, and those are not stored. Filter by another key.")
    if checked and handle.is_on and not handle.backend_class.filters_by_metadata:
        raise BackendError(f"The {handle.name} backend cannot filter by metadata. Leave out `where`, or upgrade it.")
    return checked
