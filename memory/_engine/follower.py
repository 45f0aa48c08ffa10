"""Follow the forgets and erasures of other machines, where a backend is shared.

The backend keeps what they removed out of its own reads and writes. This takes it out of all that is kept here: system
prompts, the record of what sessions were given, transcripts that are yet to be read, and copies in other backends.
"""

import time

from afterword._backend.shared import SharedBackend
from afterword._engine.delivery import Owner
from afterword._engine.handle import Handle
from afterword._engine.runner import Runner
from afterword._errors import AfterwordError
from afterword._scope import Scope
from afterword._text.secrets import SessionSecrets

_EVERY_SECONDS = 60
_OVERLAP_SECONDS = 300  # since the server dates them by its own clock


class Follower:
    def __init__(self, owner: Owner, runner: Runner) -> None:
        self._owner, self._runner, self._store = owner, runner, owner.store

    def follow(self, handle: Handle) -> None:
        """One request. Call it before a read."""
        if not handle.is_shared:
            return
        store, destination = self._store, handle.destination
        with handle.use() as backend:
            assert isinstance(backend, SharedBackend)
            removals = backend.removals()
        if not (removals and store.destinations.new_removals(destination, removals)):
            return
        with store.db.transaction():
            had_text = store.destinations.knows_user(handle.scope)
            for removal in store.destinations.new_removals(
                destination, removals
            ):  # Another thread may have been first.
                store.apply_removal(destination, removal)
            # The backend drops those that are covered, and nothing else would take their text off this disk.
            store.jobs.retry_refused(handle.scope)
            store.jobs.release(handle.scope)
        for backlog in store.jobs.backlogs(handle.scope):
            self._runner.wake(backlog.destination)
        if had_text:
            self._runner.run_soon("scrub", store.db.scrub)

    def keep_up(self, project: Scope) -> None:
        """Call `catch_up` every minute, for as long as the backend is a shared one."""

        def step() -> float | None:
            if not ((root := self._owner.live_handle(project)) and root.is_shared):
                return None
            try:
                self.catch_up(project)
            except AfterwordError as error:
                self._owner.record_fault(project, error)
            return _EVERY_SECONDS

        self._runner.run_later("catch up", step, _EVERY_SECONDS)

    def catch_up(self, project: Scope) -> None:
        """Follow the removals of users who are not being served, as an erased one is not, and finish abandoned ones."""
        root, destinations, started = self._owner.live_handle(project), self._store.destinations, time.time()
        if not (root and root.is_shared):
            return
        since = None if project.user else destinations.users_followed_at(root.destination)
        with root.use() as backend:
            assert isinstance(backend, SharedBackend)
            hashes = backend.users_with_removals(since - _OVERLAP_SECONDS) if since else set()
            for scope in {each.scope for each in destinations.of_project(project.key)} if hashes else ():
                if scope.user_hash in hashes and (handle := self._owner.live_handle(scope)):
                    self.follow(handle)
            if since:
                destinations.save_users_followed_at(root.destination, started)
            backend.finish_abandoned()

    def take_masked(self, handle: Handle, session: str) -> str | None:
        """After `follow`: add what another machine has masked in the session since this one last had a turn of it."""
        sessions, scope = self._store.sessions, handle.scope
        with handle.use() as backend:
            assert isinstance(backend, SharedBackend)
            masked = backend.masked_since(session, sessions.get(scope, session).active_at)
        if masked is not None:
            with sessions.changing(scope, session) as state:
                state.masked = SessionSecrets().load(state.masked, with_request=False).load(masked).dump()
        return masked
