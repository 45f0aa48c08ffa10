"""What processes share besides the queue: the state of sessions, what was forgotten, and when memory was off."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from datetime import datetime

from afterword._records import Record
from afterword._scope import Scope
from afterword._system.sqlite import Database
from afterword._text.strings import fingerprint


@dataclass
class SessionState:
    """The fields are in the order of the table's columns."""

    held_turns: int = 0
    last_message: str | None = None  # its `message_key`
    reset_at: float = 0
    compacted_at: float = 0
    system_prompt: str | None = None
    system_prompt_destination: str | None = None
    active_at: float = 0
    in_own_request: bool = False  # The last prompt came from Afterword's summariser, so its reply is not stored.


@dataclass(frozen=True)
class Pauses:
    """The spans of time, in epoch seconds, during which memory was off."""

    spans: list[tuple[float, float]]

    def cover(self, at: datetime | None) -> bool:
        return any(at and since <= at.timestamp() < until for since, until in self.spans)


class SharedState:
    def __init__(self, database: Database) -> None:
        self._db = database

    def session(self, scope: Scope, session: str) -> SessionState:
        rows = self._db.rows("SELECT * FROM sessions WHERE scope = ? AND id = ?", scope.id, session)
        return SessionState(*rows[0][2:]) if rows else SessionState()

    def save_session(self, scope: Scope, session: str, state: SessionState) -> None:
        state.active_at = time.time()
        self._db.rows("REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", scope.id, session, *astuple(state))

    def drop_prompts(self, idle_for: float = 0) -> None:
        """A saved system prompt holds recalled text, so it is deleted on a forget, and once its session is idle."""
        stale, before = "prompt IS NOT NULL AND active_at <= ?", time.time() - idle_for
        if self._db.value(
            f"SELECT 1 FROM sessions WHERE {stale}", before
        ):  # Reading first spares most calls the write lock.
            self._db.rows(f"UPDATE sessions SET prompt = NULL WHERE {stale}", before)

    def count_occurrence(self, scope: Scope, key: str) -> int:
        """Count one more message with this `message_key`, and return the new count."""
        query = "INSERT INTO said VALUES (?, 1) ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times"
        return int(self._db.value(query, fingerprint(scope.id, key)))

    def occurrences(self, scope: Scope, key: str) -> int:
        return int(self._db.value("SELECT times FROM said WHERE words = ?", fingerprint(scope.id, key)) or 0)

    def raise_occurrences(self, scope: Scope, counts: Mapping[str, int]) -> None:
        """A session that is resumed after its transcript was read must go on counting from these numbers."""
        with self._db.transaction() as db:
            db.executemany(
                "INSERT INTO said VALUES (?1, ?2) ON CONFLICT DO UPDATE SET times = max(times, ?2)",
                [(fingerprint(scope.id, key), times) for key, times in counts.items()],
            )

    def bytes_read(self, file: str) -> int:
        return int(self._db.value("SELECT bytes_read FROM transcripts WHERE file = ?", file) or 0)

    def set_bytes_read(self, file: str, count: int) -> None:
        self._db.rows("REPLACE INTO transcripts VALUES (?, ?)", file, count)

    def record_replacements(self, scope: Scope, records: Iterable[Record]) -> None:
        """Record which notes replace which. A replaced note that is saved again is current again."""
        with self._db.transaction() as db:
            for record in records:
                if record.kind != "note":
                    continue
                db.execute("DELETE FROM replaced WHERE scope = ? AND old = ?", (scope.id, record.id))
                pairs = [(record.details.get("replaces"), record.id), (record.id, record.details.get("superseded_by"))]
                for old, new in pairs:
                    if old and new and old != new:
                        db.execute("REPLACE INTO replaced VALUES (?, ?, ?)", (scope.id, old, new))

    def replaced(self, scope: Scope, ids: Iterable[str]) -> set[str]:
        query = "SELECT old FROM replaced WHERE scope = ? AND old IN (SELECT value FROM json_each(?))"
        return {row[0] for row in self._db.rows(query, scope.id, json.dumps(list(ids)))}

    def mark_forgotten(self, scope: Scope, ids: Iterable[str], *, by_name: bool) -> None:
        with self._db.transaction() as db:
            db.executemany("REPLACE INTO forgotten VALUES (?, ?, ?)", ((scope.id, each, by_name) for each in ids))
            db.execute(
                "DELETE FROM replaced WHERE scope = ?1 AND new IN (SELECT id FROM forgotten WHERE scope = ?1)",
                (scope.id,),
            )
            db.execute("DELETE FROM carried")
            self.drop_prompts()

    def unmark_forgotten(self, scope: Scope, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("DELETE FROM forgotten WHERE scope = ? AND id = ?", ((scope.id, each) for each in ids))

    def forgotten(self, scope: Scope, *, by_name_only: bool = False) -> set[str]:
        """`by_name_only` leaves out what went because the whole project was cleared."""
        query = "SELECT id FROM forgotten WHERE scope = ? AND (by_name OR NOT ?)"
        return {row[0] for row in self._db.rows(query, scope.id, by_name_only)}

    def carried(self, route: str) -> set[str]:
        return {row[0] for row in self._db.rows("SELECT id FROM carried WHERE route = ?", route)}

    def mark_carried(self, route: str, ids: Iterable[str]) -> None:
        with self._db.transaction() as db:
            db.executemany("REPLACE INTO carried VALUES (?, ?)", ((route, each) for each in ids))

    def finish_carry(self, route: str) -> None:
        self._db.rows("DELETE FROM carried WHERE route = ?", route)

    def pause(self) -> None:
        """Memory was turned off. Transcripts go on recording, and what they record now must not be stored later."""
        self._db.rows(
            "INSERT INTO pauses SELECT ?, NULL WHERE NOT EXISTS (SELECT 1 FROM pauses WHERE until IS NULL)", time.time()
        )

    def resume(self) -> None:
        if self._db.value("SELECT 1 FROM pauses WHERE until IS NULL"):
            self._db.rows("UPDATE pauses SET until = ? WHERE until IS NULL", time.time())

    def pauses(self) -> Pauses:
        rows = self._db.rows("SELECT since, coalesce(until, ?) FROM pauses", time.time())
        return Pauses([(since, until) for since, until in rows])
