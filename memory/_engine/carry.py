"""Carry a project and its users to another backend, while they go on using the old one, and then switch.

Each record that has been queued is noted, so a pass copies only what is new or changed. That is how a second call
resumes the first, and how the last passes catch up with what was said during the first.
"""

import json
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice

from afterword._backend.shared import SharedBackend
from afterword._engine.engine import WAIT_SECONDS, Engine
from afterword._engine.handle import Handle, log
from afterword._engine.transfer import sanitized_record
from afterword._errors import InputError, UnavailableError
from afterword._projects import ProjectsFile, exclusion_of_project
from afterword._records import record_to_json
from afterword._scope import Scope
from afterword._settings.schema import Settings
from afterword._system.threads import in_parallel
from afterword._text.strings import fingerprint, plural

_BATCH = 200
_MOST_LAST_PASSES, _MOST_TRIES = 5, 4
_SETTLE_SECONDS = 1  # Another process may have read the old settings just before they changed, for a turn.


def carry_and_switch(engine: Engine, backend: str, *, save: bool) -> int:
    """Returns the number of records. With `save` every project changes backend, so the users of all are carried."""
    live, target = engine.open_or_raise(engine.scope), engine.load_settings(backend)
    name = target.memory.backend
    if live.is_on and not target.backend_class.stores_memories:
        raise InputError(f"{name} keeps nothing, so nothing can be carried to it. Switch without carry.")
    store, source = engine.store, live.settings if live.is_on else None
    move = f"to {name} {'' if save else engine.scope.key}"
    if source and source.memory.backend == name:  # An earlier call may have stopped after its switch.
        source = next(map(engine.load_settings, store.carried(move)), None)
    if not source:
        engine.switch(backend, save=save)
        return 0
    carry = _Carry(engine, source, target, of_all_projects=save)
    try:
        store.mark_carried(move, [source.memory.backend])
        carry.copy_all()
        if not issubclass(source.backend_class, SharedBackend):  # For a server, that takes as long as the first pass.
            carry.catch_up()
        engine.switch(backend, save=save)
        carry.finish()
    except UnavailableError as error:
        state = f"already {name}" if engine.settings.memory.backend == name else f"still {source.memory.backend}"
        raise UnavailableError(
            f"Carrying stopped after {plural(carry.count, 'item')}, and memory is {state}: "
            f"{error} Repeat to resume, or switch without carry."
        ) from error
    store.finish_carry([move, *carry.routes])
    return carry.count


def list_users(engine: Engine, handle: Handle) -> list[str]:
    """Those whom the backend has anything of, or is about to."""
    if not handle.is_on:
        return []
    engine.take_waiting()
    # Only a shared backend knows of every erasure.
    here = engine.store.destinations.users(handle.scope.key, handle.name, only_queued=handle.is_shared)
    with handle.use() as backend:
        return sorted({*here, *backend._users()})


class _Carry:
    def __init__(self, engine: Engine, source: Settings, target: Settings, *, of_all_projects: bool) -> None:
        self._engine, self._store, self._source, self._target = engine, engine.store, source, target
        self._projects = {engine.scope.key: engine.scope}
        if of_all_projects and not engine.scope.user:
            known = ProjectsFile(engine.home).read()
            for scope in self._store.destinations.projects_with_users():
                if not (scope.key in known and exclusion_of_project(known[scope.key], source.exclusions)):
                    self._projects.setdefault(scope.key, scope)
        self._counts: dict[str, int] = {}
        self._refused: dict[str, int] = {}
        self._passed_at = time.time()
        self.routes: set[str] = set()

    @property
    def count(self) -> int:
        return sum(self._counts.copy().values()) - sum(self._refused.copy().values())

    def copy_all(self) -> bool:
        """Returns whether there was anything new, as `catch_up` does."""
        scopes = list(self._projects.values())
        for project in () if self._engine.scope.user else self._projects.values():
            with closing(self._engine.open_handle(self._source, project)) as source:
                users = set(list_users(self._engine, source))
            if source.is_shared:  # Another machine may have erased one, of whom the target has an old copy.
                users.update(self._store.destinations.users(project.key, self._target.memory.backend))
            scopes += [replace(project, user=user) for user in sorted(users)]
        return self._pass(scopes)

    def catch_up(self) -> bool:
        if issubclass(self._source.backend_class, SharedBackend):  # Other machines write to it too.
            return self.copy_all()
        since, self._passed_at = self._passed_at, time.time()
        changed = self._store.destinations.written_since(self._source.memory.backend, since)
        own = self._engine.scope
        return self._pass(each for each in changed if each.key in self._projects and own.user in (None, each.user))

    def finish(self) -> None:
        if refused := sum(self._refused.values()):
            advice = "They stay in the old backend too. `afterword status` says why, and `afterword sync` tries again."
            log.warning("%s refused %s. %s", self._target.memory.backend, plural(refused, "item"), advice)
        for _ in range(_MOST_LAST_PASSES):
            time.sleep(_SETTLE_SECONDS if len(self._counts) > 1 else 0)
            if not self.catch_up():
                return
        log.warning(
            "Another process is still writing to %s, and what it writes from now on is not carried. "
            "A process follows config.yml only if neither its code nor AFTERWORD_BACKEND chooses the backend.",
            self._source.memory.backend,
        )

    def _pass(self, scopes: Iterable[Scope]) -> bool:
        scopes, own = list(scopes), self._engine.scope
        others = [each for each in scopes if each.id != own.id]
        # The project's own records only go into the queue, so a carry without users works while the target is down.
        has_new = len(others) < len(scopes) and self._move(own, is_awaited=bool(others))
        moves = in_parallel(partial(self._move, each, is_awaited=True) for each in others)
        users_done = list(accumulate(int(bool(each.user)) for each in others))
        for done, is_new in zip(users_done, moves, strict=True):
            has_new |= is_new
            self._engine.options.progress("Carrying users", done, users_done[-1])
        return has_new

    def _move(self, scope: Scope, *, is_awaited: bool) -> bool:
        """Users are switched only once the target has their memories, or they would go without until it did."""
        engine = self._engine
        with (
            closing(engine.open_handle(self._source, scope)) as source,
            closing(engine.open_handle(self._target, scope)) as target,
        ):
            engine.keep_credentials(target.destination, target.settings)
            with suppress(*() if is_awaited else [UnavailableError]):
                engine.follower.follow(target)
            for _ in range(_MOST_TRIES):
                if (has_new := self._copy(source, target)) is not None:
                    break
            else:
                raise UnavailableError("One user's memories keep being forgotten while they are copied.")
            if is_awaited:
                self._deliver(target)
        if scope.user and (refusals := self._store.jobs.refusals(scope)):
            self._refused[scope.id] = len(refusals)
        return has_new

    def _copy(self, source: Handle, target: Handle) -> bool | None:
        """Returns whether anything was new. None means that a forget came, and what was read may be out of date."""
        engine, store, scope = self._engine, self._store, source.scope
        route = f"{scope.user_hash}/{fingerprint(source.destination.key, target.destination.key)}"
        latest_forget, done, has_new = store.policy.latest_forget(scope), store.carried(route), False
        self.routes.add(route)
        self._counts[scope.id] = 0
        with engine.reading_everything(source) as backend:
            records = iter(backend.export())
            while batch := list(islice(records, _BATCH)):
                versions = {fingerprint(json.dumps(fields)): fields for fields in map(record_to_json, batch)}
                new = [sanitized_record(versions[key], target.sanitizer) for key in versions if key not in done]
                with store.db.transaction():
                    if store.policy.latest_forget(scope) != latest_forget:
                        return None
                    # What a shared backend has is current, though it was once forgotten here.
                    ids = [each.id for each in batch]
                    forgotten = set() if source.is_shared else store.policy.removed(scope, ids, by_name_only=True)
                    if new := [each for each in new if each.id not in forgotten]:
                        store.destinations.mark_used(source.destination)
                        store.add_given(target.destination, new, engine.settings_hash)
                    store.mark_carried(route, versions)
                has_new |= bool(new)
                self._counts[scope.id] += len(batch) - len(forgotten)
                if scope == engine.scope:
                    engine.options.progress("Carrying", self._counts[scope.id], 0)
        return has_new

    def _deliver(self, target: Handle) -> None:
        """A server may take hours in all. It is given up on only once several tries in a row have delivered nothing."""
        jobs, failures = self._store.jobs, 0
        while True:
            before = jobs.counts(target.scope)[0]
            try:
                return self._engine.runner.drain(target, 2 * WAIT_SECONDS)
            except UnavailableError as error:
                failures = failures + 1 if jobs.counts(target.scope)[0] >= before else 0
                if error.needs_fix or failures == _MOST_TRIES:
                    raise
                time.sleep(failures)
