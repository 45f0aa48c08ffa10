"""The record of what was forgotten, and the forgets that a backend has yet to carry out.

A transcript still holds what was forgotten, so this record is what keeps it from being read again. It has ids, hashes
and times, and no text.
"""

import json
import time
from collections.abc import Iterable, Mapping, Set
from datetime import datetime
from typing import NamedTuple

from afterword._backend.handle import Destination
from afterword._outbox.injections import Injections
from afterword._records import Record, Selector
from afterword._scope import Scope, of_user
from afterword._system.sqlite import Database

_IS_UNUSED = (
    "NOT EXISTS (SELECT 1 FROM outbox WHERE destination = key)"
    " AND NOT EXISTS (SELECT 1 FROM pending_forgets WHERE destination = key)"
)


class Forget(NamedTuple):
    seq: int
    selector: Selector
    is_erase: bool = False  # If so, it covers all of the user's projects, and their id.


class Forgotten(NamedTuple):
    """What must not be stored again for one session: some ids, and everything up to the time `until`."""

    ids: Set[str] = frozenset()
    until: float = 0

    def covers(self, id: str, at: datetime) -> bool:
        return id in self.ids or (self.until > 0 and at.timestamp() <= self.until)


class Forgets:
    def __init__(self, database: Database) -> None:
        self._db = database

    def begin(self, scope: Scope, selector: Selector, destinations: Iterable[Destination]) -> Forget:
        with self._db.transaction():
            Injections(self._db).forget(scope, selector)
            return Forget(self._add(scope.id, scope.user_hash, selector, destinations), selector)

    def begin_erase(self, scope: Scope, destinations: Iterable[Destination]) -> None:
        """Delete every row of the user's, except the destinations that have yet to erase them."""
        theirs = f"destination IN (SELECT key FROM destinations WHERE {of_user(scope)})"
        with self._db.transaction() as db:
            db.execute(f"DELETE FROM outbox WHERE {theirs}")
            db.execute(f"DELETE FROM pending_forgets WHERE {theirs}")
            db.execute("DELETE FROM said WHERE user_hash = ?", (scope.user_hash,))
            db.execute("DELETE FROM forgets WHERE user_hash = ?", (scope.user_hash,))
            for table in set(self._db.tables_with_column("scope")) - {"destinations"}:
                db.execute(f"DELETE FROM {table} WHERE {of_user(scope)}")
            self._add("", scope.user_hash, Selector(project=True), destinations)
            db.execute(f"DELETE FROM destinations WHERE {of_user(scope)} AND {_IS_UNUSED}")

    def pending(self, destination: Destination) -> list[Forget]:
        rows = self._db.rows(
            "SELECT seq, id, session, project, scope = '' FROM pending_forgets JOIN forgets ON seq = forget"
            " WHERE destination = ? ORDER BY seq",
            destination.key,
        )
        return [
            Forget(seq, Selector(id=id, session=session, project=bool(whole)), bool(is_erase))
            for seq, id, session, whole, is_erase in rows
        ]

    def finish(self, forget: Forget, destination: Destination, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.execute(
                "DELETE FROM pending_forgets WHERE destination = ? AND forget = ?", (destination.key, forget.seq)
            )
            if forget.is_erase:
                db.execute(f"DELETE FROM destinations WHERE key = ? AND {_IS_UNUSED}", (destination.key,))
            else:
                self.add_ids(forget, destination.scope, ids)
        if forget.is_erase:
            self._db.scrub()

    def refuse(self, forget: Forget, destination: Destination, reason: str) -> None:
        """The reason is kept for the caller, since a worker may have been the one to ask the backend."""
        with self._db.transaction() as db:
            self.finish(forget, destination, [])
            db.execute("UPDATE forgets SET refusal = ? WHERE seq = ?", (reason, forget.seq))

    def refusal(self, forget: Forget) -> str | None:
        reason: str | None = self._db.value("SELECT refusal FROM forgets WHERE seq = ?", forget.seq)
        return reason

    def add_ids(self, forget: Forget, scope: Scope, ids: Iterable[str]) -> None:
        by_name, ids = not forget.selector.project, list(ids)
        with self._db.transaction() as db:
            Injections(self._db).forget_ids(scope, ids)
            db.executemany(
                "REPLACE INTO forgotten VALUES (?, ?, ?, ?)", [(scope.id, id, by_name, forget.seq) for id in ids]
            )
            query = "DELETE FROM replaced WHERE scope = ?1 AND new IN (SELECT id FROM forgotten WHERE scope = ?1)"
            db.execute(query, (scope.id,))

    def ids_of(self, forget: Forget, scope: Scope) -> set[str]:
        query = "SELECT id FROM forgotten WHERE scope = ? AND forget = ?"
        return {id for (id,) in self._db.rows(query, scope.id, forget.seq)}

    def allow_again(self, scope: Scope, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM forgotten WHERE scope = ? AND id = ?", [(scope.id, id) for id in ids])

    def latest(self, scope: Scope) -> int:
        """A number that goes up with every forget in any of this user's projects, by any process."""
        return int(self._db.value("SELECT max(seq) FROM forgets WHERE user_hash = ?", scope.user_hash) or 0)

    def ids(self, scope: Scope, *, by_name_only: bool = False) -> set[str]:
        """`by_name_only` gives those forgotten by id or by session, and not those of a project that was cleared."""
        query = "SELECT id FROM forgotten WHERE scope = ? AND (by_name OR NOT ?)"
        return {id for (id,) in self._db.rows(query, scope.id, by_name_only)}

    def until(self, scope: Scope, session: str) -> float:
        """When the session, its whole project or its user was last forgotten. 0 if never."""
        query = "SELECT max(at) FROM forgets WHERE user_hash = ? AND scope IN (?, '') AND (project OR session = ?)"
        return float(self._db.value(query, scope.user_hash, scope.id, session) or 0)

    def of_session(self, scope: Scope, session: str) -> Forgotten:
        return Forgotten(self.ids(scope), self.until(scope, session))

    def add_originals(self, scope: Scope, by_key: Mapping[str, Record]) -> None:
        rows = [(scope.id, key, each.session, each.id, each.at.timestamp()) for key, each in by_key.items()]
        with self._db.transaction() as db:
            db.executemany("INSERT OR IGNORE INTO originals (scope, key, session, id, at) VALUES (?, ?, ?, ?, ?)", rows)

    def add_originals_from_while_off(self, scope: Scope, session: str, keys: Iterable[str]) -> None:
        """Memory may have been off for this session alone, and a session that resumes it has another id."""
        query = "REPLACE INTO originals (scope, key, session, at, was_off) SELECT ?, value, ?, ?, 1 FROM json_each(?)"
        self._db.rows(query, scope.id, session, time.time(), json.dumps(list(keys)))

    def with_forgotten_original(self, scope: Scope, keys: Iterable[str]) -> set[str]:
        """Those of the keys whose message was forgotten, or said while memory was off, where it was first seen."""
        query = (
            "SELECT o.key FROM json_each(?2) j CROSS JOIN originals o ON o.scope = ?1 AND o.key = j.value"
            " WHERE o.was_off OR EXISTS (SELECT 1 FROM forgotten f WHERE f.scope = ?1 AND f.id = o.id)"
            " OR EXISTS (SELECT 1 FROM forgets f WHERE f.scope = ?1 AND f.session = o.session AND f.at >= o.at)"
        )
        return {key for (key,) in self._db.rows(query, scope.id, json.dumps(list(keys)))}

    def _add(self, scope_id: str, user_hash: str, selector: Selector, destinations: Iterable[Destination]) -> int:
        with self._db.transaction() as db:
            seq: int = self._db.value(
                "INSERT INTO forgets (scope, user_hash, at, id, session, project)"
                " VALUES (?, ?, ?, ?, ?, ?) RETURNING seq",
                scope_id,
                user_hash,
                time.time(),
                selector.id,
                selector.session,
                selector.project,
            )
            db.executemany("INSERT INTO pending_forgets VALUES (?, ?)", [(each.key, seq) for each in destinations])
            db.execute("DELETE FROM carried")  # An interrupted carry must start again, without what is forgotten now.
        return seq
