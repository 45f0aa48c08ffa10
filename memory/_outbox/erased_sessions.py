"""The sessions that may have had a turn under way when their user was erased. Each is known only by a hash."""

import time

from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint

_LONGEST_TURN_SECONDS = 3600


class ErasedSessions:
    """Nothing is stored from such a session, by any process, until its next turn begins."""

    def __init__(self, database: Database) -> None:
        self._db = database

    def add_all_of_user(self, scope: Scope) -> None:
        """A session that has never asked for a system prompt does not say when its turns begin, so it is left out."""
        with self._db.transaction() as db:
            db.execute("DELETE FROM erased_sessions WHERE until < ?", (time.time(),))
            sessions = self._db.rows(
                f"SELECT scope, id FROM sessions WHERE {of_user(scope)} AND prompt_for IS NOT NULL"
            )
            until = time.time() + _LONGEST_TURN_SECONDS
            db.executemany(
                "REPLACE INTO erased_sessions VALUES (?, ?)", [(fingerprint(*row), until) for row in sessions]
            )

    def has(self, scope: Scope, session: str) -> bool:
        query = "SELECT 1 FROM erased_sessions WHERE hash = ? AND until > ?"
        return bool(scope.user and self._db.value(query, fingerprint(scope.id, session), time.time()))

    def begin_turn(self, scope: Scope, session: str) -> None:
        if self.has(scope, session):
            self._db.rows("DELETE FROM erased_sessions WHERE hash = ?", fingerprint(scope.id, session))
