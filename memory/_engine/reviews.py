"""What this user has decided about a project's team notes. A note is known by a hash of its content, and no more."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database

EVERY_NOTE = "*"  # Accepting this is trusting the repository.


class Review(NamedTuple):
    """`source` is the id of the user's own note, if they shared it themselves."""

    is_accepted: bool
    source: str | None = None


class Reviews:
    def __init__(self, database: Database) -> None:
        self._db = database

    def all(self, scope: Scope) -> dict[str, Review]:
        rows = self._db.rows("SELECT content, is_accepted, source FROM reviews WHERE scope = ?", scope.id)
        return {content: Review(bool(is_accepted), source) for content, is_accepted, source in rows}

    def save(self, scope: Scope, content: str, review: Review) -> None:
        self._db.rows("REPLACE INTO reviews VALUES (?, ?, ?, ?)", scope.id, content, *review)

    def clear(self, scope: Scope) -> None:
        self._db.rows("DELETE FROM reviews WHERE scope = ?", scope.id)

    def shared_from(self, scope: Scope, ids: Iterable[str]) -> dict[str, bool]:
        """What was shared from these notes in any of the user's projects, by hash, and whether it is accepted."""
        chosen = f"{of_user(scope)} AND source IN (SELECT value FROM json_each(?))"
        return dict(self._db.rows(f"SELECT content, is_accepted FROM reviews WHERE {chosen}", json.dumps(list(ids))))

    def reject(self, scope: Scope, contents: Iterable[str]) -> None:
        """Those that have been reviewed, in any of the user's projects."""
        chosen = f"{of_user(scope)} AND content IN (SELECT value FROM json_each(?))"
        self._db.rows(f"UPDATE reviews SET is_accepted = 0 WHERE {chosen}", json.dumps(list(contents)))
