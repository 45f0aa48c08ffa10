"""Forget and erase: in the queue, in every backend that may hold a copy, and in the system prompts of open sessions.

The request is on disk before any backend is asked, so it is finished later if a server is down or this process dies.
"""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

from afterword._backend.registry import installed_backends, load_backends
from afterword._backend.shared import SharedBackend
from afterword._engine.destinations import Destination
from afterword._engine.engine import WAIT_SECONDS, Engine
from afterword._engine.handle import Handle, log
from afterword._engine.history import made_in_sessions_kept_out
from afterword._engine.ingest import survey
from afterword._engine.sessions import SavedPrompt, SessionState
from afterword._engine.team import Team
from afterword._errors import AfterwordError, RejectedError, UnavailableError
from afterword._records import GROUP_PREFIX, Filter, Listing, Record, Selector
from afterword._scope import Scope
from afterword._text.ids import is_team_id
from afterword._text.sanitize import with_metadata
from afterword._text.strings import shorten
from afterword._types import Entry
from afterword.transcripts.discovery import ProjectFinder, discover

_STILL_SHARED = "%s still has it, for the team, though your agents no longer get it. Delete that file, and commit."


def forget(engine: Engine, handle: Handle, selector: Selector) -> int:
    """Returns how many items went. An id that waits for its server counts as one."""
    store, scope = engine.store, handle.scope
    if not handle.is_on:  # Memory has never been on.
        return 0
    if selector.id and is_team_id(selector.id):
        was_given = store.withdraw(scope, [selector.id])  # Its file may have been deleted since.
        paths = Team(store, handle).forget(selector.id)
        for path in paths:
            log.warning(_STILL_SHARED, path)
        return int(was_given or bool(paths))
    engine.capture.add_waiting()
    entry = _entry_if_quick(engine, handle, selector.id)
    is_global = (
        entry.kind == "global"
        if entry
        else isinstance(selector, Filter) or not (handle.is_in_process or selector.project)
    )
    others = _other_destinations(engine, handle.destination, of_every_project=bool(entry) and is_global)
    if selector.project:  # On another backend it may be a team's, or the user's only other copy.
        for place in map(_place, others):
            log.warning("This project has also used %s. To clear it there too, switch to it and forget again.", place)
        others = []
    with ExitStack() as stack:
        stack.callback(store.db.scrub)
        stack.enter_context(engine.deliverer.awaiting(scope))
        other_handles = []
        for other in others:
            with _warning_if_not_reached(handle, other):
                other_handles.append(stack.enter_context(engine.opened(other)))
        cuts = _Cuts(engine, [handle, *other_handles], selector.id)
        earlier = store.policy.latest_forget(scope)  # Finding a session's copies may make requests of its own.
        selectors = _with_family(engine, handle, selector)
        selectors += _commits_made_in(engine, [handle, *other_handles], selectors)
        request, prompts = store.begin_forget(
            scope, selectors, [handle.destination, *others], replies=bool(selector.id)
        )
        if not _carry_out(engine, handle) and selector.id:
            store.record_removed(scope, [selector.id], request, selector)
        if not others and (reason := store.jobs.refusal(handle.destination, request)):
            raise RejectedError(reason)
        for other_handle in other_handles:
            with _warning_if_not_reached(handle, other_handle.destination):
                _carry_out(engine, other_handle)
        cuts.send()
        ids = store.policy.ids_removed_after(scope, earlier)
        store.sessions.put_back_prompts(_untouched(engine, handle, prompts, selector, ids, is_global=is_global))
    for path in Team(store, handle).shared_from(ids):
        log.warning(_STILL_SHARED, path)
    records = [id for id in ids if not id.startswith(GROUP_PREFIX)]
    if others and selector.id and selector.id.startswith(GROUP_PREFIX):  # The others know only its messages.
        for id in records:
            forget(engine, handle, Selector(id=id))
    return len(records or ids)


def forget_all(engine: Engine, handle: Handle, selectors: Sequence[Selector]) -> int:
    """Forget exactly these ids, in one request. Other backends that the project has used follow in the background."""
    store, scope = engine.store, handle.scope
    others = _other_destinations(engine, handle.destination, of_every_project=False)
    earlier = store.policy.latest_forget(scope)
    store.begin_forget(scope, selectors, [handle.destination, *others])
    _carry_out(engine, handle)
    for other in others:
        engine.runner.wake(other)
    return sum(not id.startswith(GROUP_PREFIX) for id in store.policy.ids_removed_after(scope, earlier))


def erase(engine: Engine, scope: Scope, everywhere: bool | None) -> bool:
    """Erase a user from every backend that any of their projects has used. Returns whether they were known."""
    handle, store = engine.open_or_raise(scope), engine.store
    if not (handle.is_on or any(engine.home.glob("*.db"))):
        return False
    with handle.timed("erase") as outcome, engine.deliverer.awaiting(scope):
        engine.capture.add_waiting()
        was_known = store.destinations.knows_user(scope)
        in_process = _in_process_destinations(engine, handle)
        with store.db.transaction():
            for destination in [*in_process, handle.destination] if handle.is_on else in_process:
                store.destinations.mark_used(destination)
            destinations = store.destinations.used(scope)
            spared = [] if everywhere else _of_other_apps(handle, destinations)
            destinations = [each for each in destinations if each not in spared]
            store.begin_erase(scope, destinations, spared, everywhere=bool(everywhere))
        engine.note_write(handle)
        names = {destination.backend for destination in in_process}
        failures = _erase_from(engine, handle, (each for each in destinations if each.backend in names))
        if servers := [each for each in destinations if each.backend not in names]:
            store.db.scrub()  # A server may keep us waiting, and the user's words need not stay meanwhile.
            failures += _erase_from(engine, handle, servers)
        store.db.scrub(is_thorough=True)
        outcome.count = len(destinations) - len(failures)
        if failures:
            raise UnavailableError(f"{failures[0]} That part of the erase is queued. Call erase again to confirm it.")
        was_known |= any(each.key in engine.deliverer.erased for each in servers)
        engine.deliverer.erased.difference_update(each.key for each in servers)
        if everywhere is None:
            _refuse_if_partial(engine, servers)
    engine.tenant(scope).faults.last = None
    for copy in sorted(engine.home.glob("*.damaged-*")):
        log.warning("%s is a copy that `doctor --repair` kept, and may hold the erased user. Delete it.", copy)
    return was_known


def _of_other_apps(live: Handle, destinations: Sequence[Destination]) -> list[Destination]:
    """Two apps on one host share the default agent dir, so that does not show whose a project on a server is."""
    backends = load_backends(installed_backends(), live.name)
    shared = {name for name, backend in backends.items() if issubclass(backend, SharedBackend)}
    return [each for each in destinations if each.backend in shared and each.scope.key != live.scope.key]


def _refuse_if_partial(engine: Engine, erased: Sequence[Destination]) -> None:
    """A server cannot tell this app's other projects from another app's, whose user of that id is someone else."""
    keys, holders = {key for each in erased for key in (each.scope.key, each.scope.remote) if key}, set[str]()
    for destination in erased:
        with engine.opened(destination) as handle, handle.use() as backend:
            holders.update(backend.other_holders(keys) if isinstance(backend, SharedBackend) else ())
    if names := shorten(", ".join(sorted(holders)), 300):
        raise RejectedError(
            f"The user was erased here, but the server also has memories under that id from {names}, "
            "which were kept. If that is the same person, erase with everywhere=True (`--everywhere`). "
            "If it is another app's user, pass everywhere=False (`--here`), and give each app its own hindsight.bankId."
        )


def _with_family(engine: Engine, handle: Handle, selector: Selector) -> list[Selector]:
    """A session takes its subagents with it, and those of its messages that are stored under a fork."""
    if not selector.session:
        return [selector]
    store, scope = engine.store, handle.scope
    store.policy.forget(scope, selector)  # From here on the gate refuses all of it, and so notes all its messages.
    _find_transcript(engine, handle, selector.session)
    family = store.sessions.descendants(scope, selector.session)
    survey(store, handle.sanitizer, engine.source(handle), family)
    shared = sorted(store.messages.shared_ids(scope, family))
    return [*(Selector(session=each) for each in family), *(Selector(id=id) for id in shared)]


def _commits_made_in(engine: Engine, handles: Iterable[Handle], selectors: Sequence[Selector]) -> list[Selector]:
    """Those of the selected sessions. The lock lets a reading that began before their rule come to its end."""
    sessions, ids = [each.session for each in selectors if each.session], list[str]()
    for handle in handles:
        if sessions and "commit" in handle.backend_class.record_kinds:
            with engine.deliverer.lock(handle.destination, WAIT_SECONDS):
                ids += made_in_sessions_kept_out(engine.store, handle, sessions)
    return [Selector(id=id) for id in ids]


def _find_transcript(engine: Engine, handle: Handle, session: str) -> None:
    """A session that was never read may have its history stored under a fork, and only its own file shows that."""
    sessions, scope = engine.store.sessions, handle.scope
    if scope.is_named or sessions.get(scope, session) != SessionState():
        return
    for path in discover(ProjectFinder(engine.options.cwd, engine.home, handle.settings.exclusions)):
        if session in path.stem:
            with sessions.changing(scope, session) as state:
                state.transcript = str(path)
            return


def _entry_if_quick(engine: Engine, handle: Handle, id: str | None) -> Entry | None:
    if id and handle.is_in_process:
        with suppress(AfterwordError), engine.reading(handle) as backend:
            return backend.get_entry(id, 0)
    return None


def _other_destinations(engine: Engine, own: Destination, *, of_every_project: bool) -> list[Destination]:
    """Where copies may be. Any project of the same user may have carried a global note to a server."""
    used = (each for each in engine.store.destinations.used(own.scope) if each.key != own.key)
    return [
        each for each in used if each.scope.id == own.scope.id or (of_every_project and each.backend != own.backend)
    ]


def _carry_out(engine: Engine, handle: Handle) -> bool:
    try:
        engine.deliverer.run_removals(handle, WAIT_SECONDS)
    except UnavailableError as error:
        cause = engine.deliverer.back_off(handle, error)
        engine.note_write(handle)
        engine.runner.wake(handle.destination)
        if engine.store.db.is_in_memory:
            raise UnavailableError(
                f"{cause} With no disk, the forget is queued only until this process ends."
            ) from error
        log.warning("%s The forget is queued, and nothing is read from %s until it is done.", cause, handle.name)
        return False
    return True


@contextmanager
def _warning_if_not_reached(handle: Handle, destination: Destination) -> Iterator[None]:
    try:
        yield
    except AfterwordError as error:
        cause = handle.sanitizer.error(error)
        log.warning("A copy may remain in %s, where the forget is queued: %s", _place(destination), cause)


def _place(destination: Destination) -> str:
    return " ".join([destination.backend, *(each for each in destination.address.values() if isinstance(each, str))])


def _untouched(
    engine: Engine,
    handle: Handle,
    prompts: Iterable[SavedPrompt],
    selector: Selector,
    ids: Collection[str],
    *,
    is_global: bool,
) -> list[SavedPrompt]:
    """The system prompts that cannot hold what was forgotten. They stay, and so does the provider's cache of them."""
    prompts = [each for each in prompts if each.sources.hits.keys().isdisjoint(ids)]
    # Only a global note is in another project's prompt.
    kept = [each for each in prompts if each.scope != handle.scope.id and not (is_global and each.sources.briefing)]
    own = [each for each in prompts if each.scope == handle.scope.id and selector.id]
    if not (own and handle.is_in_process):
        return kept + [each for each in own if not each.sources.briefing]
    with engine.reading(handle) as backend:

        def still_holds(id: str, text: str) -> bool:
            entry = team.entry(id) or backend.get_entry(id, 0)
            return bool(entry and text in entry.text)

        team = Team(engine.store, handle)
        lines = set(team.briefing(backend, engine.host()).text.splitlines())
        own = [each for each in own if lines.issuperset(each.sources.briefing.splitlines())]
        return kept + [each for each in own if all(still_holds(*hit) for hit in each.sources.hits.items())]


class _Cuts:
    """Forgetting a note cuts its sentences from the messages that it was made from. This repeats the cuts on a server.

    A server may hold those messages from a carry, but does not know which sentences made the note. Make one of these
    before the note is forgotten, and call `send` afterwards.
    """

    def __init__(self, engine: Engine, handles: Sequence[Handle], id: str | None) -> None:
        self._engine = engine
        self._servers = [handle for handle in handles if not handle.is_in_process]
        self._source = next((handle for handle in handles if handle.is_in_process), None)
        self._before: Mapping[str, Entry] = {}
        entry = _entry_if_quick(engine, self._source, id) if self._servers and self._source else None
        if entry and entry.kind not in ("turn", "note", "global"):
            self._before = self._messages()

    def send(self) -> None:
        if not (self._source and self._before):
            return
        jobs = self._engine.store.jobs
        cut = {id: each for id, each in self._messages().items() if each.text != self._before.get(id, each).text}
        jobs.rewrite(lambda each: replace(each, text=cut[each.id].text) if each.id in cut else each, self._source.scope)
        for server in self._servers if cut else ():
            try:
                with self._engine.reading(server) as backend:  # A message that it never had must not be sent to it.
                    held = [each for each in cut.values() if backend.get_entry(each.id, 0)]
                jobs.add_writes(server.destination, list(map(_to_record, held)), asked_at=time.time())
                self._engine.runner.drain(server, WAIT_SECONDS)
            except AfterwordError as error:
                warning = "The note's sentences may remain in %s, in these messages, which you can forget: %s. %s"
                log.warning(warning, server.name, ", ".join(cut), server.sanitizer.error(error))

    def _messages(self) -> dict[str, Entry]:
        assert self._source
        with self._engine.reading(self._source) as backend:
            return {each.id: each for each in backend.list_entries(Listing(kind="turn"))}


def _to_record(message: Entry) -> Record:
    fields = {name: getattr(message, name) for name in ("id", "text", "at", "speaker", "session", "ref")}
    return with_metadata(Record(kind="turn", **fields), message.metadata)


def _in_process_destinations(engine: Engine, live: Handle) -> list[Destination]:
    """These are erased whether or not the user is known to have used them, because that record may have been lost."""
    destinations = []
    for name, backend in load_backends(installed_backends(), live.name).items():
        if backend.runs_in_process and backend.stores_memories:
            settings = live.settings if name == live.name else engine.config.load(backend=name)
            with closing(engine.open_handle(settings, live.scope)) as handle:
                destinations.append(handle.destination)
    return destinations


def _erase_from(engine: Engine, live: Handle, destinations: Iterable[Destination]) -> list[str]:
    """Returns the cause of each failure."""
    failures = []
    for destination in destinations:
        try:
            with engine.opened(destination) as handle:
                engine.deliverer.run_removals(handle, WAIT_SECONDS)
        except AfterwordError as error:
            failures.append(live.sanitizer.error(error))
            retry_after = getattr(error, "retry_after", None)
            engine.store.destinations.back_off(destination, failures[-1], retry_after=retry_after, needs_fix=False)
            engine.runner.wake(destination)
    return failures
