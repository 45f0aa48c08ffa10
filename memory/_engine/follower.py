"""Follow the forgets and erasures of other machines, where a backend is shared.

The backend keeps what they removed out of its own reads and writes. This takes it out of all that is kept here: system
prompts, the record of what sessions were given, transcripts that are yet to be read, and copies in other backends.
"""

import time
from contextlib import suppress
from functools import partial

from afterword._backend.shared import SharedBackend
from afterword._engine.handle import Handle
from afterword._engine.runner import Owner, Runner
from afterword._errors import AfterwordError
from afterword._scope import Scope

_USERS_EVERY_SECONDS = 60
_OVERLAP_SECONDS = 300  # since the server dates them by its own clock


class Follower:
    def __init__(self, owner: Owner, runner: Runner) -> None:
        self._owner, self._runner, self._store = owner, runner, owner.store
        self._users_due = 0.0

    def follow(self, handle: Handle) -> None:
        """One request. Call it before a read."""
        if not handle.is_shared:
            return
        store, destination = self._store, handle.destination
        with handle.use() as backend:
            assert isinstance(backend, SharedBackend)
            removals = backend.removals()
        if not (removals and store.jobs.new_removals(destination, removals)):
            return
        with store.db.transaction():
            had_text = store.jobs.knows_user(handle.scope)
            for removal in store.jobs.new_removals(destination, removals):  # Another thread may have been first.
                store.apply_removal(destination, removal)
        for backlog in store.jobs.backlogs(handle.scope):
            self._runner.wake(backlog.destination)
        if had_text:
            self._runner.run_soon("scrub", store.db.scrub)

    def follow_users_soon(self, project: Scope) -> None:
        if time.monotonic() >= self._users_due:
            self._users_due = time.monotonic() + _USERS_EVERY_SECONDS
            self._runner.run_later("users", partial(self._follow_users_quietly, project))

    def follow_users(self, project: Scope) -> None:
        """An erased user does not come back, so their text would otherwise stay here."""
        root, jobs, started = self._owner.live_handle(project), self._store.jobs, time.time()
        if not (root and root.is_shared) or project.user or not (since := jobs.users_followed_at(root.destination)):
            return
        with root.use() as backend:
            assert isinstance(backend, SharedBackend)
            hashes = backend.users_with_removals(since - _OVERLAP_SECONDS)
        known = {each.scope for each in jobs.destinations_of_project(project.key)} if hashes else set()
        for scope in known:
            if scope.user_hash in hashes and (handle := self._owner.live_handle(scope)):
                self.follow(handle)
        jobs.save_users_followed_at(root.destination, started)

    def _follow_users_quietly(self, project: Scope) -> None:
        with suppress(AfterwordError):  # The turn that started this has met the same fault, and recorded it.
            self.follow_users(project)
