"""What memory has added to each conversation. It is kept as ids, hashes and times, and never as text."""

import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from afterword._records import Selector
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database

_KEPT_SECONDS = 90 * 24 * 3600  # A session may be resumed long after, with all that it was told.


class Injection(NamedTuple):
    """A hit with its `id`, or a briefing, which has none. `hashes` are those of its lines and sentences."""

    id: str | None
    hashes: frozenset[str] = frozenset()


class SessionInjections(NamedTuple):
    session: str
    ids: list[str | None]  # the latest first
    latest_at: float


class Injections:
    def __init__(self, database: Database) -> None:
        self._db = database

    def add(self, scope: Scope, session: str, injections: Iterable[Injection], *, is_in_history: bool) -> None:
        """What does not stay in the conversation's history is recorded only so that the user can see it."""
        now = time.time()
        rows = [
            (scope.id, session, now, each.id, " ".join(each.hashes) if is_in_history else "", is_in_history)
            for each in injections
        ]
        with self._db.transaction() as db:
            db.execute("DELETE FROM injections WHERE scope = ? AND at < ?", (scope.id, now - _KEPT_SECONDS))
            db.executemany("INSERT INTO injections VALUES (?, ?, ?, ?, ?, ?)", rows)

    def in_history(self, scope: Scope, session: str) -> list[Injection]:
        """All that the session's model can still see."""
        query = "SELECT id, hashes FROM injections WHERE scope = ? AND session = ? AND is_in_history = 1"
        return [Injection(id, frozenset(hashes.split())) for id, hashes in self._db.rows(query, scope.id, session)]

    def clear_history(self, scope: Scope, session: str) -> None:
        """The model no longer has the conversation so far, so any of it may be injected again."""
        chosen = "scope = ? AND session = ? AND is_in_history = 1"
        self._db.rows(f"UPDATE injections SET is_in_history = 0, hashes = '' WHERE {chosen}", scope.id, session)

    def of_latest_session(self, scope: Scope) -> SessionInjections | None:
        latest = self._db.rows("SELECT session, at FROM injections WHERE scope = ? ORDER BY at DESC LIMIT 1", scope.id)
        if not latest:
            return None
        session, at = latest[0]
        query = "SELECT id FROM injections WHERE scope = ? AND session = ? GROUP BY id ORDER BY max(rowid) DESC"
        return SessionInjections(session, [id for (id,) in self._db.rows(query, scope.id, session)], at)

    def forget(self, scope: Scope, selector: Selector) -> None:
        """All of the user's hashes go, because any of them may be of a quotation of what is forgotten."""
        self._db.rows(f"UPDATE injections SET hashes = '' WHERE hashes != '' AND {of_user(scope)}")
        query = "DELETE FROM injections WHERE scope = ? AND (? OR session = ?)"
        self._db.rows(query, scope.id, selector.project, selector.session)

    def forget_ids(self, scope: Scope, ids: Iterable[str]) -> None:
        """A global note may have been injected in any of the user's projects."""
        query = f"DELETE FROM injections WHERE {of_user(scope)} AND id IN (SELECT value FROM json_each(?))"
        self._db.rows(query, json.dumps(list(ids)))
